"""Keeps the result of a block's fused attention in pages, so that recomputing skips it."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from offload.memory.pages import Pager
from offload.memory.tape import Tape

aten = torch.ops.aten

_FUSED = {
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
}


class KeptAttention(TorchFunctionMode):
    """The first time that it is entered it records, and then it replays."""

    def __init__(self, pager: Pager) -> None:
        super().__init__()
        self._tape = Tape(pager)

    def __exit__(self, *error: Any) -> None:
        self._tape.rewind()
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not scaled_dot_product_attention or not torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        # Only here: under a dispatch mode, other operators take slower paths.
        with _BelowAutograd(self._tape):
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
