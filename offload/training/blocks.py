"""Recomputes each block of a model in backward, from activations that are saved in pages."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from offload.devices.registry import attention_kernels
from offload.hybrid.paged_matmul import is_in_backward
from offload.integrations.blocks import with_present_modes
from offload.integrations.patching import Forward, surround, with_forwards
from offload.kernels.isa import Isa
from offload.kernels.trained_attention import attend_with_gradient
from offload.kernels.widening import widened
from offload.memory.paging.lazy_pager import LazyPager
from offload.memory.paging.page import Role
from offload.memory.paging.paged_array import PagedArray
from offload.memory.paging.saved_activations import SavedActivations
from offload.tensor.matmul import WeightMatmul
from offload.training import tiling

_MARK = "_offload_recomputes"
_FUSED = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
}


Surround = Callable[[], AbstractContextManager[Any]]


class Saving(NamedTuple):
    """What a block keeps for its backward. By default everything, as autograd does."""

    recomputes: bool = False  # whether it is computed again from its input, which waits in pages
    matmuls: bool = False  # whether the results of its matmuls wait in pages too
    attention: bool = False  # the same for the results of its attention
    tile: int | None = None  # the most tokens that a feed-forward module takes at once
    experts: bool = False  # whether its experts' results wait in pages, even if no matmul's do


_OUTSIDE: tuple[Saving, Surround] = Saving(), nullcontext


class Recomputing:
    """Wraps the forward of each block, so that it keeps only what `saving` says."""

    def __init__(
        self, isa: Isa, matmul: WeightMatmul, paging: LazyPager, on_untiled: Callable[[], None]
    ) -> None:
        """`on_untiled` is called when a module turns out to mix its tokens, before it runs."""
        # Passes that take turns have a context each.
        self._pass = ContextVar[tuple[Saving, Surround]]("pass")
        self.untiled: set[type] = set()  # the classes of module that mix their tokens
        self._isa, self._matmul, self._paging, self._on_untiled = isa, matmul, paging, on_untiled
        self._tiled: set[type] = set()

    @property
    def saving(self) -> Saving:
        """That of the pass which is running."""
        return self._pass.get(_OUTSIDE)[0]

    @contextmanager
    def passing(self, saving: Saving, around: Surround) -> Iterator[None]:
        """Surrounds a forward pass. Each run of a block, in backward too, is within `around()`."""
        token = self._pass.set((saving, around))
        try:
            yield
        finally:
            self._pass.reset(token)

    def install(self, block: Any) -> None:
        if getattr(block, "gradient_checkpointing", False):  # It would be recomputed twice.
            block.gradient_checkpointing = False
        if _MARK not in vars(block):
            surround(block, "forward", self._run_block)
            setattr(block, _MARK, True)

    def _run_block(self, block: nn.Module, run: Forward, args: tuple[Any, ...], kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        saving, around = self._pass.get(_OUTSIDE)
        if isinstance(x, torch.Tensor) and torch.is_grad_enabled():
            # Both are here, since a recomputation must save what its forward did.
            run = with_present_modes(block, widened(run, x))
        if not (saving.recomputes and isinstance(x, torch.Tensor)):
            return run(*args, **kwargs)
        # These must not hold the input, or it would stay in memory.
        rest, is_positional = args[1:], bool(args)
        keywords = {name: value for name, value in kwargs.items() if name != "hidden_states"}
        attention = _BlockAttention(self._isa, self._new_saved(saving.attention))
        # Backward runs outside the model's call, where torch may prefer another kernel of
        # attention. That one would save other tensors than those which backward is waiting for.
        kernels = attention_kernels()

        def run_on(x: torch.Tensor) -> Any:
            with (
                nullcontext() if x.is_cpu else sdpa_kernel(kernels),
                attention if x.is_cpu or saving.attention else nullcontext(),
                self._tiling(block, saving),
                around(),
            ):
                if is_positional:
                    return run(x, *rest, **keywords)
                return run(hidden_states=x, **keywords)

        if not torch.is_grad_enabled():
            return run_on(x)
        with saved_tensors_hooks(functools.partial(save_in_pages, self._paging), operator.call):
            return checkpoint(self._saving_matmuls(run_on, saving), x, use_reentrant=False)

    def _tiling(self, block: nn.Module, saving: Saving) -> AbstractContextManager[None]:
        """Tiles modules only for a while, since decoding recognises some by their `forward`."""
        modules = tiling.find_tiled(block, self.untiled) if saving.tile else ()
        return with_forwards(
            {e: functools.partial(self._run_tiled, e, e.forward, saving) for e in modules}
        )

    def _run_tiled(
        self, module: nn.Module, run: Forward, saving: Saving, *args: Any, **kwargs: Any
    ) -> Any:
        assert saving.tile
        tokens = None if kwargs else tiling.as_tokens(args)
        kind = tiling.kind_of(module)
        if tokens and tokens[0].shape[-2] <= saving.tile:
            return run(*args)
        run = widened(run, tokens[0] if tokens else None)  # A tile is recomputed by itself.
        unsaved = self._saving_matmuls(run, Saving())
        if kind not in self._tiled and not is_in_backward():
            if tokens and tiling.treats_tokens_alone(module, unsaved, tokens):
                self._tiled.add(kind)
            else:
                self.untiled.add(kind)
                self._on_untiled()
        if not tokens or kind in self.untiled:
            return run(*args, **kwargs)
        make_run = functools.partial(self._saving_matmuls, run, saving)
        keep = (
            self._matmul.run_or_restore_experts if tiling.holds_experts(module) else operator.call
        )
        out = tiling.run_in_tiles(make_run, unsaved, tokens, saving.tile, keep)
        return out.view(*args[0].shape[:-1], -1)

    def _saving_matmuls(self, run: Forward, saving: Saving) -> Forward:
        """Returns `run`, whose first call may record its matmuls for later ones to replay."""
        saved, for_experts = self._new_saved(saving.matmuls), self._new_saved(saving.experts)

        def run_saving(*args: Any) -> Any:
            with self._matmul.saving_in(saved, for_experts):
                return run(*args)

        return run_saving

    def _new_saved(self, is_wanted: bool) -> SavedActivations | None:
        return SavedActivations(self._paging.pager) if is_wanted else None


class _BlockAttention(TorchFunctionMode):
    """Runs attention with our CPU kernels. With saved activations, it records and then replays."""

    def __init__(self, isa: Isa, saved_activations: SavedActivations | None) -> None:
        super().__init__()
        self._isa, self._saved_activations = isa, saved_activations

    def __exit__(self, *error: Any) -> None:
        if self._saved_activations:
            self._saved_activations.rewind()
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not scaled_dot_product_attention or not torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        keep = self._saved_activations.results if self._saved_activations else operator.call
        if (out := attend_with_gradient(self._isa, keep, *args, **kwargs or {})) is not None:
            return out
        # Only here: under a dispatch mode, other operators take slower paths.
        with _BelowAutograd(self._saved_activations) if self._saved_activations else nullcontext():
            return func(*args, **kwargs or {})


class _BelowAutograd(TorchDispatchMode):
    """Saves a fused kernel's results below autograd, where they include the sums for backward."""

    def __init__(self, saved_activations: SavedActivations) -> None:
        super().__init__()
        self._saved_activations = saved_activations

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # With dropout, a replay would not advance the random state.
        if func not in _FUSED or _dropout(func, args, kwargs or {}):
            return func(*args, **kwargs or {})
        return self._saved_activations.results(lambda: func(*args, **kwargs or {}))


def _dropout(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    names = (argument.name for argument in func._schema.arguments)
    return (dict(zip(names, args, strict=False)) | kwargs).get("dropout_p", 0)


def save_in_pages(paging: LazyPager, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Returns what reads the tensor back."""
    if not tensor.numel():
        return tensor.detach().clone
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    rows = tensor.numel() // shape[-1], shape[-1]
    pages = PagedArray(paging.pager, rows, Role.ACTIVATIONS, dtype)
    pages.write(0, tensor.reshape(-1))
    return lambda: pages.read(0, shape.numel(), dtype, device).view(shape)
