"""Logs every allocation and release while code runs on the meta device."""

import itertools
import weakref
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental import _config as fx_config
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from offload.integrations.keywords import tensors_in

META = torch.device("meta")
MOST_OPERATORS = 10_000  # Only a pass that loops over its tokens runs more.

_aten = torch.ops.aten
_Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype
_known_results: dict[Hashable, _Form] = {}
_MOST_KNOWN_RESULTS = 4096


class TooManyOperatorsError(Exception):
    """The pass has run more than `MOST_OPERATORS`."""


class Allocation(NamedTuple):
    """One storage that an operator made, and the block that it is charged to."""

    number: int
    nbytes: int
    owner: object


class AllocationLog(TorchDispatchMode):
    """Records the tensors that operators make. Code that asks for values gets ones.

    What is computed from weights alone is left out, since offload keeps their casts and views lazy
    and claims their copies itself.
    """

    def __init__(self, weights: Collection[torch.Tensor]) -> None:
        super().__init__()
        self.owner: object = None  # the block to which new allocations are charged
        self.live: dict[int, Allocation] = {}  # by the id of the storage
        self.made = Counter[object]()  # the bytes that each owner has allocated in all
        self._events: list[tuple[int, int]] = []  # an allocation's number, and the change in bytes
        self._of_weights = weakref.WeakSet(each.untyped_storage() for each in weights)
        self._references: dict[int, Any] = {}
        self._operators = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        patch = fx_config.patch  # type: ignore[attr-defined]
        with _WithoutData(), self, patch(meta_nonzero_assume_all_nonzero=True):
            yield

    def peak_without(self, left_out: Collection[Allocation | None]) -> int:
        """Returns the most bytes that were alive at once, but for these allocations."""
        numbers = {each.number for each in left_out if each}
        changes = (change for number, change in self._events if number not in numbers)
        return max(itertools.accumulate(changes), default=0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operators += 1
        if self._operators > MOST_OPERATORS:
            raise TooManyOperatorsError
        if func is _aten._local_scalar_dense.default and args[0].is_meta:
            return _one_like(args[0]).item()
        if func.is_view:
            return func(*args, **kwargs or {})
        inputs = [e.untyped_storage() for e in tensors_in((*args, *(kwargs or {}).values()))]
        result = _run(func, args, kwargs or {})
        is_of_weights = bool(inputs) and all(each in self._of_weights for each in inputs)
        for storage in (each.untyped_storage() for each in tensors_in([result])):
            if is_of_weights:
                self._of_weights.add(storage)
            elif not any(storage is each for each in inputs):
                self._note(storage)
        return result

    def _note(self, storage: torch.UntypedStorage) -> None:
        key, number, nbytes = id(storage), len(self._events), storage.nbytes()
        if key in self.live:
            return

        def release(_: object) -> None:
            del self.live[key], self._references[key]
            self._events.append((number, -nbytes))

        self._events.append((number, nbytes))
        self.made[self.owner] += nbytes
        self.live[key] = Allocation(number, nbytes, self.owner)
        self._references[key] = weakref.ref(storage, release)


class _WithoutData(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr:  # A kernel would be launched on a null pointer.
            raise NotImplementedError("The code runs a kernel of its own.")
        if func is torch.Tensor.tolist and args[0].is_meta:
            return _one_like(args[0]).expand(args[0].shape).tolist()
        return func(*args, **kwargs or {})


def _run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Most of torch's meta kernels are slow Python, so the form of each result is remembered."""
    if not all(each.is_meta for each in tensors_in(args)) or not args:
        return func(*args, **kwargs)
    if func._schema.name.endswith("_") and torch.Tag.inplace_view not in func.tags:
        return args[0]
    key = func, _described(args), _described(tuple(kwargs.items()))
    if form := _known_results.get(key):
        return torch.empty_strided(form[0], form[1], dtype=form[2], device=META)
    is_plain = not (func._schema.is_mutable or any(map(torch.is_tensor, kwargs.values())))
    if is_plain and torch.Tag.pointwise in func.tags and func is not _aten.clone.default:
        result = _pointwise(func, args, kwargs)
    else:
        result = func(*args, **kwargs)
    is_new = isinstance(result, torch.Tensor) and result.is_meta
    inputs = (each.untyped_storage() for each in tensors_in(args))
    if is_new and not any(result.untyped_storage() is each for each in inputs):
        if len(_known_results) >= _MOST_KNOWN_RESULTS:
            _known_results.clear()
        _known_results[key] = tuple(result.shape), result.stride(), result.dtype
    return result


def _pointwise(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The dtype comes from running the operator on one real element."""
    real = (_one_like(each) if torch.is_tensor(each) else each for each in args)
    if not torch.is_tensor(sample := func(*real, **kwargs)):
        return func(*args, **kwargs)
    shape = np.broadcast_shapes(*(each.shape for each in tensors_in(args)))
    return torch.empty(shape, dtype=sample.dtype, device=META)


def _one_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ones([1] * tensor.ndim, dtype=tensor.dtype, device="cpu")


def _described(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value), value
