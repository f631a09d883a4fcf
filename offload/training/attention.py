"""Runs a trained block's attention with our CPU kernels, and saves it for the recomputation."""

import operator
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from offload.kernels.isa import Isa
from offload.kernels.trained_attention import attend_with_gradient
from offload.memory.paging.saved_activations import SavedActivations

aten = torch.ops.aten

_FUSED = {
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
}


class BlockAttention(TorchFunctionMode):
    """Takes over attention. With saved activations, it records once and afterwards replays."""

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
