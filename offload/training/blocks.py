"""Recomputing each block of a model in backward. What it keeps lies in pages."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from offload.devices.registry import attention_kernels
from offload.hybrid.paged_matmul import is_in_backward
from offload.integrations.patching import surround, with_forwards
from offload.kernels.isa import Isa
from offload.memory.paging.lazy_pager import LazyPager
from offload.memory.paging.page import Role
from offload.memory.paging.paged_array import PagedArray
from offload.memory.paging.saved_activations import SavedActivations
from offload.tensor.matmul import WeightMatmul
from offload.training import tiling
from offload.training.attention import BlockAttention

_MARK = "_offload_recomputes"


class Saving(NamedTuple):
    """What a block keeps for its backward. By default everything, as autograd does."""

    recomputes: bool = False  # from its input, which waits in pages with the next two
    products: bool = False
    attention: bool = False
    tile: int | None = None  # tokens


class Recomputing:
    def __init__(
        self, isa: Isa, matmul: WeightMatmul, paging: LazyPager, on_untiled: Callable[[], None]
    ) -> None:
        """`on_untiled` is called when a module turns out to mix its tokens, before it runs."""
        self.saving = Saving()  # of the pass that is running
        self.untiled: set[type] = set()
        self._isa, self._matmul, self._paging, self._on_untiled = isa, matmul, paging, on_untiled
        self._tiled: set[type] = set()

    def install(self, block: Any) -> None:
        if getattr(block, "gradient_checkpointing", False):  # or it would be recomputed twice
            block.gradient_checkpointing = False
        if _MARK not in vars(block):
            surround(block, "forward", self._run_block)
            setattr(block, _MARK, True)

    def _run_block(
        self,
        block: nn.Module,
        run: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        x, saving = args[0] if args else kwargs.get("hidden_states"), self.saving
        if not (saving.recomputes and isinstance(x, torch.Tensor)):
            return run(*args, **kwargs)
        # These must not hold the input, or it would stay in memory.
        rest, keywords = args[1:], {**kwargs}
        name = None if args else "hidden_states"
        keywords.pop(name or "", None)
        attention = BlockAttention(
            self._isa, SavedActivations(self._paging.pager) if saving.attention else None
        )
        # Backward runs outside the model's call, where torch may prefer another kernel of
        # attention. That one would save other tensors than those which backward is waiting for.
        kernels = attention_kernels()

        def run_on(x: torch.Tensor) -> Any:
            with (
                nullcontext() if x.is_cpu else sdpa_kernel(kernels),
                attention if x.is_cpu or saving.attention else nullcontext(),
                self._tiling(block, saving),
            ):
                return run(**{name: x}, **keywords) if name else run(x, *rest, **keywords)

        if not torch.is_grad_enabled():
            return run_on(x)
        with saved_tensors_hooks(functools.partial(_save, self._paging), lambda load: load()):
            return checkpoint(self._taped(run_on, saving.products), x, use_reentrant=False)

    def _tiling(self, block: nn.Module, saving: Saving) -> AbstractContextManager[None]:
        """Only for the while, since decoding recognises some modules by their `forward`."""
        modules = tiling.find_tiled(block, self.untiled) if saving.tile else ()
        return with_forwards(
            {e: functools.partial(self._run_tiled, e, e.forward, saving) for e in modules}
        )

    def _run_tiled(
        self, module: nn.Module, run: Callable[..., Any], saving: Saving, *args: Any, **kwargs: Any
    ) -> Any:
        assert saving.tile
        tokens, kind = None if kwargs else tiling.as_tokens(args), tiling.kind_of(module)
        if tokens and tokens[0].shape[-2] <= saving.tile:
            return run(*args)
        untaped = functools.partial(self._with_saved_activations, None, run)
        if kind not in self._tiled and not is_in_backward():
            is_tiled = tokens and tiling.treats_tokens_alone(module, untaped, tokens)
            (self._tiled if is_tiled else self.untiled).add(kind)
            if not is_tiled:
                self._on_untiled()
        if not tokens or kind in self.untiled:
            return run(*args, **kwargs)
        out = tiling.run_in_tiles(
            lambda: self._taped(run, saving.products), untaped, tokens, saving.tile
        )
        return out.view(*args[0].shape[:-1], -1)

    def _taped(self, run: Callable[..., Any], keeps_matmuls: bool) -> Callable[..., Any]:
        """Its first call records the products, and later ones replay them."""
        return functools.partial(
            self._with_saved_activations,
            SavedActivations(self._paging.pager) if keeps_matmuls else None,
            run,
        )

    def _with_saved_activations(
        self, saved_activations: SavedActivations | None, run: Callable[..., Any], *args: Any
    ) -> Any:
        with self._matmul.saving_in(saved_activations):
            return run(*args)


def _save(paging: LazyPager, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    if not tensor.numel():
        return tensor.detach().clone
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    rows = tensor.numel() // shape[-1], shape[-1]
    pages = PagedArray(paging.pager, rows, Role.ACTIVATIONS, dtype)
    pages.write(0, tensor.reshape(-1))
    return lambda: pages.read(0, shape.numel(), dtype, device).view(shape)
