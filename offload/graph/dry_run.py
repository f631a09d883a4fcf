"""Runs a block's own code without its weights, and leaves no mark on the model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode

from offload.base.errors import one_line
from offload.devices.registry import is_out_of_memory
from offload.graph.arguments import join
from offload.graph.steps import UnfusableError
from offload.graph.taps import Sink, hand_over
from offload.integrations.patching import Forward, with_forwards
from offload.layers.adapters import AdaptedLinear, add_lora
from offload.layers.expert_forward import call_of
from offload.layers.indexer import UnknownIndexerError
from offload.layers.peft_layers import adapted_linear, is_adapting, is_stack_wrapper
from offload.tensor.offloaded import MATMULS, OffloadedTensor

_NOISE_SCALE = 0.5


class DryRun(TorchFunctionMode, ABC):
    """Intercepts each use of a weight. A subclass makes up the result."""

    def __init__(self, block: torch.nn.Module, seed: int) -> None:
        super().__init__()
        self._modules: list[Any] = list(block.modules())
        self._generator = torch.Generator().manual_seed(seed)
        # It is no method, so what keeps it makes no cycle that would hold the run's memory.
        self.noise = partial(_noise, self._generator)

    @abstractmethod
    def multiply(self, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor: ...

    @abstractmethod
    def look_up(self, indices: torch.Tensor, table: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def run_experts(self, module: Any, args: tuple[Any, ...], hints: tuple[Any, ...]) -> Any:
        """`module` may be PEFT's wrapper of the experts. `hints` are values from earlier in the
        pass, from which later experts are predicted."""

    def adapt(self, x: torch.Tensor, base: torch.Tensor, adapted: AdaptedLinear) -> torch.Tensor:
        """Returns a matmul's result with the adapters added."""
        return base

    def tap(self, states: torch.Tensor, sink: Sink) -> None:
        """Takes what a tap would hand to its sink."""

    def run(self, forward: Forward, description: Any, leaves: list[Any]) -> Any:
        args, kwargs = arguments = join(description, iter(leaves))
        states = [state for each in self._modules for state in (vars(each), each._buffers)]
        calls = [(each, call_of(each)) for each in self._modules]
        wrappers = [each for each in self._modules if is_stack_wrapper(each) and is_adapting(each)]
        calls += [(each, call_of(each.get_base_layer())) for each in wrappers]
        experts = {each: partial(self._experts, each, call) for each, call in calls if call}
        linears = ((each, adapted_linear(each)) for each in self._modules)
        adapted = {each: partial(_run_adapted, each, own) for each, own in linears if own}
        before = [dict(state) for state in states]
        try:
            with with_forwards({**experts, **adapted}), self:
                result = forward(*args.values(), **kwargs)
        finally:
            changed = [pair for pair in zip(states, before, strict=True) if not is_same(*pair)]
            for state, old in changed:
                state.clear()
                state.update(old)
        if changed or not is_same(arguments, join(description, iter(leaves))):
            raise UnfusableError("it keeps a state of its own")
        return result

    def _experts(self, module: Any, call: Any, *args: torch.Tensor) -> torch.Tensor:
        if not call.is_one_step(args):
            return type(module).forward(module, *args)
        return self.run_experts(module, args, call.take_extra_arguments())

    def product(self, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        """A weight that is stored in parts, or in another order, is multiplied by as its parts."""
        direct = weight.direct_matmul() if isinstance(weight, OffloadedTensor) else None
        if direct is None or direct.copied_bytes:
            return self.multiply(x, weight, bias)
        parts = cast(OffloadedTensor, weight).offloaded_storage.cast_inputs
        with self:
            out = direct.multiply(x, *(_Part(each) for each in parts))
        return out if bias is None else out + bias

    def integers(self, end: int, like: torch.Tensor) -> torch.Tensor:
        values = torch.randint(end, like.shape, generator=self._generator, device="cpu")
        return values.to(like.device, like.dtype)

    def mask_like(self, mask: torch.Tensor, length: int) -> torch.Tensor:
        """Returns a mask of this length with random holes, though none at the newest token."""
        is_seen = self.noise((*mask.shape[:-1], length), torch.float32, mask.device) > -0.2
        is_seen[..., -1], is_seen[..., 0] = True, length == 1
        if mask.ndim == 2 or not mask.is_floating_point():
            return is_seen.to(mask.dtype)
        return mask.new_zeros(is_seen.shape).masked_fill_(~is_seen, torch.finfo(mask.dtype).min)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is hand_over:
            return self.tap(*args)
        if func is add_lora:
            x, base, module, adapted = args
            # A prediction calls modules of other blocks, and does without their adapters.
            is_step = adapted.is_fusable and module in self._modules
            return self.adapt(x, base, adapted) if is_step else base
        if func is linear:
            x, weight, bias = _linear_operands(*args, **kwargs or {})
            if weight.ndim == 2:
                return self.product(x, weight, bias)
        elif func is torch.addmm and not kwargs and isinstance(args[2], OffloadedTensor):
            return self.product(args[1], args[2].t(), args[0])
        elif func in MATMULS and not kwargs and isinstance(args[1], OffloadedTensor):
            if args[1].ndim == 2:
                return self.product(args[0], args[1].t(), None)
        elif func is torch.bmm and not kwargs and isinstance(args[1], OffloadedTensor):
            groups = [self.product(x, args[1][n].t(), None) for n, x in enumerate(args[0])]
            return torch.stack(groups)
        elif func is embedding and kwargs.get("max_norm") is None:
            return self.look_up(*args)
        return func(*args, **kwargs or {})


def _run_adapted(module: Any, adapted: AdaptedLinear, x: torch.Tensor) -> torch.Tensor:
    """Takes the place of the forward of PEFT's linear module."""
    return add_lora(x, module.base_layer(x), module, adapted)


class MadeUpRun(DryRun):
    """Answers each use of a weight with noise."""

    def multiply(self, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        return self.noise((*x.shape[:-1], len(weight)), x.dtype, x.device)

    def look_up(self, indices: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        return self.noise((*indices.shape, table.shape[1]), table.dtype, indices.device)

    def run_experts(self, module: Any, args: tuple[Any, ...], hints: tuple[Any, ...]) -> Any:
        return self.noise(args[0].shape, args[0].dtype, args[0].device)


class _Part(NamedTuple):
    """Stands for a part of a weight, and multiplies by it in a way that a dry run sees."""

    weight: torch.Tensor

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return linear(x, self.weight, bias)


def _noise(
    generator: torch.Generator, shape: Any, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    wide = torch.complex64 if dtype.is_complex else torch.float32
    values = torch.randn(tuple(shape), generator=generator, dtype=wide, device="cpu")
    return values.mul_(_NOISE_SCALE).to(device, dtype)


def _linear_operands(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias


def is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if type(one) in (tuple, list):
        return len(one) == len(other) and all(map(is_same, one, other))
    return type(one) in (int, float, str) and one == other


@contextmanager
def running_dry() -> Iterator[None]:
    """Makes any failure an UnfusableError. It leaves inference mode, so operators decompose."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except UnfusableError:
        raise
    except UnknownIndexerError as error:
        raise UnfusableError(str(error)) from error
    except Exception as error:  # made-up inputs can upset a model in any way
        if is_out_of_memory(error):
            raise
        raise UnfusableError(f"it cannot be rehearsed ({one_line(error)})") from error


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides the operators that run within it from the recorder and the tracer."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class _Forbidden:
    """Stands for a layer of the cache whose contents a recording cannot follow."""

    def __init__(self, layer: Any) -> None:
        vars(self)["_class"] = type(layer)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._class

    def __getattr__(self, name: str) -> Any:
        raise UnfusableError(f"its cache has a {self._class.__name__}")


def cache_like(cache: Any, make_layer: Callable[[int, Any], Any]) -> Any:
    """Returns a copy of the cache with new layers. `make_layer` gives None to forbid one."""
    other = copy.copy(cache)
    other.layers = list(cache.layers)
    empty = {index for index, is_dummy in enumerate(getattr(cache, "is_dummy", ())) if is_dummy}
    for index, old in enumerate(cache.layers):
        if index not in empty:
            new = make_layer(index, old)
            other.layers[index] = _Forbidden(old) if new is None else new
    return other
