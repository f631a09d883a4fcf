"""A trained block's attention: by our kernels on a CPU, and kept so that recomputing skips it."""

import operator
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from offload.kernels.isa import Level
from offload.kernels.trained_attention import attend_with_gradient
from offload.memory.paging.saved_activations import Tape

aten = torch.ops.aten

_FUSED = {
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
}


class BlockAttention(TorchFunctionMode):
    """With a tape, the first time that it is entered it records, and then it replays."""

    def __init__(self, level: Level, tape: Tape | None) -> None:
        super().__init__()
        self._level, self._tape = level, tape

    def __exit__(self, *error: Any) -> None:
        if self._tape:
            self._tape.rewind()
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not scaled_dot_product_attention or not torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        keep = self._tape.results if self._tape else operator.call
        if (out := attend_with_gradient(self._level, keep, *args, **kwargs or {})) is not None:
            return out
        # Only here: under a dispatch mode, other operators take slower paths.
        with _BelowAutograd(self._tape) if self._tape else nullcontext():
            return func(*args, **kwargs or {})


class _BelowAutograd(TorchDispatchMode):
    """There the kernel also gives the sums that its backward needs."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A replay would leave the random state behind.
        drops = func in _FUSED and _dropout(func, args, kwargs or {})
        if func not in _FUSED or drops:
            return func(*args, **kwargs or {})
        return self._tape.results(lambda: func(*args, **kwargs or {}))


def _dropout(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    names = (argument.name for argument in func._schema.arguments)
    return (dict(zip(names, args, strict=False)) | kwargs).get("dropout_p", 0)
