"""Tensors that are computed only if something needs their elements."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from offload.devices.interface import CPU

_WITHOUT_ELEMENTS = ("__get__", "size", "dim", "numel", "is_floating_point", "__len__")
_OPERATORS = {"__mul__": "mul", "__rmul__": "mul", "__truediv__": "div", "__matmul__": "matmul"}


class Deferred(torch.Tensor):
    """Stands for the result of `compute`, which runs at the first use that is not foreseen.

    So a model's own code gives its own answer whatever it does with one. A subclass says in
    `follow` which operations it can take note of instead.
    """

    _compute: Callable[[], torch.Tensor] | None = None
    _value: torch.Tensor | None = None

    def __new__(cls, shape: Any, dtype: torch.dtype, *_: Any) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=CPU)

    def __init__(self, shape: Any, dtype: torch.dtype) -> None:
        pass

    def computed_by(self, compute: Callable[[], torch.Tensor]) -> Any:
        self._compute = compute
        return self

    @property
    def is_pending(self) -> bool:
        return self._value is None

    def value(self) -> torch.Tensor:
        if self._value is None:
            assert self._compute
            self._value, self._compute = self._compute(), None
        return self._value

    def follow(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Deferred | None":
        """Returns what stands for the result of torch's function of this name, or None."""
        return None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        own = [each for each in args if isinstance(each, Deferred)]
        with torch._C.DisableTorchFunctionSubclass():
            if name in _WITHOUT_ELEMENTS:
                return func(*args, **kwargs)
            is_open = len(own) == 1 and own[0].is_pending
            found = own[0].follow(_OPERATORS.get(name, name), args, kwargs) if is_open else None
        run = partial(_run, func, args, kwargs)
        return run() if found is None else found.computed_by(run)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run(func, args, kwargs or {})


def computed(tensor: Any) -> Any:
    return tensor.value() if isinstance(tensor, Deferred) else tensor


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Deferred, computed, (args, kwargs))
    return func(*args, **kwargs)
