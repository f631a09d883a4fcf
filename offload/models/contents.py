"""What a handle stands for: elements in a file, a recipe for them, or what was written."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from offload.base.device import CPU
from offload.models.store import Store
from offload.models.weight import Weight
from offload.storage.files import contiguous_stride, elements_spanned


class Layout(NamedTuple):
    """A strided view of flat contents."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def contiguous(cls, shape: tuple[int, ...]) -> "Layout":
        return cls(tuple(shape), contiguous_stride(tuple(shape)))

    @property
    def end(self) -> int:
        return self.offset + elements_spanned(self.shape, self.stride)

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.stride, contiguous_stride(self.shape), strict=True)
        return all(size == 1 or step == expected for size, step, expected in steps)

    def in_storage_order(self) -> "Layout":
        order = sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])
        shape, stride = (tuple(values[dim] for dim in order) for values in self[:2])
        return Layout(shape, stride, self.offset)


class Shortcut(NamedTuple):
    """Multiplies by a recipe's matrix without making it."""

    multiply: Callable[..., torch.Tensor]  # takes x, and then the recipe's inputs
    shape: tuple[int, ...]
    copied_bytes: int = 0  # of the inputs, that it reads in full


class Recipe(NamedTuple):
    """A conversion that is not a plain gather of bytes. It is applied after each read."""

    compute: Callable[[torch.device], torch.Tensor]
    inputs: list[Any]  # the handles that it reads
    numel: int
    shortcut: Shortcut | None = None
    is_stack: bool = False  # of its inputs, which are stored in different ways


class Contents:
    """Shared by a handle and its views, like a tensor's storage.

    The origin never changes, so a cast or a copy is just new contents with the same origin.
    """

    def __init__(
        self,
        store: Store,
        origin: Weight | Recipe | None,
        dtype: torch.dtype,
        device: torch.device = CPU,
    ) -> None:
        self.store = store
        self.origin = origin
        self.dtype, self.device = dtype, device
        self.written: torch.Tensor | None = None
        self.operands: list[Any] = []  # a shortcut's inputs, in this dtype and on this device
        self._client = object()  # names the claim without keeping these contents alive

    @property
    def weight(self) -> Weight | None:
        """The stored weight, while that is what these contents equal."""
        return self.origin if self.written is None and isinstance(self.origin, Weight) else None

    def bytes_to_read(self, layout: Layout) -> int:
        """The memory that `read` takes."""
        if self.written is not None:
            return 0
        if isinstance(self.origin, Recipe):
            inputs = sum(
                handle.contents.bytes_to_read(handle.view_of) for handle in self.origin.inputs
            )
            return inputs + 2 * self.origin.numel * self.dtype.itemsize
        assert self.origin is not None
        cast = 0 if self.dtype is self.origin.dtype else self.dtype.itemsize
        begin, end = self.origin.bytes_of(layout.offset, layout.end)
        packed = (end - begin) * self.origin.is_packed
        return (layout.end - layout.offset) * (self.origin.dtype.itemsize + cast) + packed

    def read(self, layout: Layout, device: torch.device) -> torch.Tensor:
        if self.written is not None and self.written.device != device:
            return self.read(layout, self.written.device).to(device)
        if self.written is not None:
            flat, offset = self.written, int(self.written.storage_offset()) + layout.offset
        elif isinstance(self.origin, Recipe):
            flat = self.origin.compute(device).to(self.dtype).contiguous()
            offset = int(flat.storage_offset()) + layout.offset
        else:
            assert self.origin is not None
            flat = self.store.read(self.origin, layout.offset, layout.end, device).to(self.dtype)
            flat = flat.contiguous()
            offset = int(flat.storage_offset())
        return flat.as_strided(layout.shape, layout.stride, offset)

    def make_writable(self) -> None:
        """Moves the contents into memory for good, at the budget's expense. The file stays."""
        if self.written is not None:
            return
        origin = self.origin
        assert origin is not None
        numel = origin.numel if isinstance(origin, Recipe) else origin.rows * origin.row_length
        whole = Layout.contiguous((numel,))
        self._claim(self.bytes_to_read(whole))
        with torch.inference_mode(False):
            self.write(self.read(whole, self.device))

    def write(self, values: torch.Tensor) -> None:
        self._claim(values.nbytes)
        self.written = values.to(self.device)

    def _claim(self, length: int) -> None:
        if self.store.is_started:
            purpose = "A weight that is changed, or whose address is taken, stays in memory. That"
            ledger = self.store.ledger_of(self.device)
            ledger.claim(self._client, length, purpose)
            weakref.finalize(self, ledger.disclaim, self._client)
