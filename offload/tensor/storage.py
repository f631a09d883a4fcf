"""What an offloaded tensor stands for: elements in a file, a conversion of those, or values that
were written, which lie in memory or in pages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from offload.devices.interface import CPU
from offload.memory.paging.page import Role
from offload.memory.paging.paged_array import PagedArray
from offload.storage.files import contiguous_stride, elements_spanned, lies_in_order
from offload.tensor.context import TensorContext
from offload.tensor.weight import Weight


class Layout(NamedTuple):
    """A strided view of a flat storage, in elements."""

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
        return lies_in_order(self.shape, self.stride)

    @property
    def storage_order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])

    def as_rows(self, length: int) -> tuple[int, int, bool] | None:
        """Returns the first row, the number of rows and whether it is transposed, if it is a matrix
        made of whole rows of this length."""
        if len(self.shape) != 2 or 0 in self.shape:
            return None
        (outputs, inputs), stride = self.shape, self.stride
        transposed = (inputs, *stride) != (length, length, 1)
        first, misalignment = divmod(self.offset, length)
        if misalignment or (transposed and (outputs, *stride) != (length, 1, length)):
            return None
        return first, inputs if transposed else outputs, transposed

    def in_storage_order(self) -> "Layout":
        order = self.storage_order
        shape, stride = (tuple(values[dim] for dim in order) for values in self[:2])
        return Layout(shape, stride, self.offset)


class DirectMatmul(NamedTuple):
    """Multiplies by a converted matrix without making it."""

    multiply: Callable[..., torch.Tensor]  # takes x, and then the conversion's inputs
    multiply_transposed: Callable[..., torch.Tensor]  # the same for a gradient, in backward
    shape: tuple[int, ...]
    copied_bytes: int = 0  # the bytes of the inputs that it reads in full
    look_up: Callable[..., torch.Tensor] | None = None  # takes rows' indices, and then the inputs

    def transposed(self) -> "DirectMatmul":
        rows, columns = self.shape
        return DirectMatmul(self.multiply_transposed, self.multiply, (columns, rows))


class Conversion(NamedTuple):
    """A conversion that is not a plain gather of bytes. It is applied after each read."""

    compute: Callable[[torch.device], torch.Tensor]
    inputs: list[Any]  # the offloaded tensors that it reads
    numel: int
    direct_matmul: DirectMatmul | None = None
    is_stack: bool = False  # whether it only stacks inputs that are stored in different ways
    is_gate_and_up: bool = False  # whether it only joins each expert's rows of two such stacks


@dataclass(eq=False, repr=False)
class OffloadedStorage:
    """The elements that an offloaded tensor and its views share, like a tensor's storage.

    The origin never changes, so a cast or a copy is just a new storage with the same origin.
    """

    context: TensorContext
    origin: Weight | Conversion | None
    dtype: torch.dtype
    device: torch.device = CPU
    written: torch.Tensor | None = None
    pages: PagedArray | None = None  # in float32, whatever the dtype is
    borrows: bool = False  # whether the pages belong to a storage of which this is a cast
    _client: object = field(default_factory=object)  # names the claim without keeping this alive

    @property
    def weight(self) -> Weight | None:
        """The checkpoint's weight, as long as this storage equals it."""
        return self.origin if not self.is_changed and isinstance(self.origin, Weight) else None

    @property
    def is_changed(self) -> bool:
        return self.written is not None or self.pages is not None

    @property
    def numel(self) -> int:
        if self.written is not None:
            return self.written.numel()
        held = self.pages or self.origin
        assert held is not None
        return held.numel if isinstance(held, Conversion) else held.rows * held.row_length

    def made_by(self, origin: Weight | Conversion | None) -> "OffloadedStorage":
        return OffloadedStorage(self.context, origin, self.dtype, self.device)

    def lazy_copy(
        self, dtype: torch.dtype | None, device: torch.device | None
    ) -> "OffloadedStorage":
        """Returns a storage with the same values. Only values that lie in memory are copied now."""
        dtype, device = dtype or self.dtype, device or self.device
        new = OffloadedStorage(self.context, self.origin, dtype, device)
        if self.written is not None:
            new.write(self.written.to(new.dtype, copy=True))
        new.pages = self.pages
        new.borrows = self.borrows or not (self.pages is None or self.context.is_converting)
        return new

    def zeros(self, role: Role, dtype: torch.dtype | None) -> "OffloadedStorage":
        assert self.pages
        pages = self.pages.another(role)
        return OffloadedStorage(self.context, None, dtype or self.dtype, self.device, pages=pages)

    def clear_gradient(self) -> None:
        """Takes new pages, which read as zeros, so that no byte is written."""
        assert self.pages
        self.pages = self.pages.another(Role.GRADIENTS)

    @cached_property
    def cast_inputs(self) -> list[Any]:
        """The inputs of the origin's conversion, in this dtype and on this device."""
        assert isinstance(self.origin, Conversion)
        return [each.lazy_copy(self.dtype, self.device) for each in self.origin.inputs]

    def bytes_to_read(self, layout: Layout) -> int:
        """Returns the bytes of memory that `read` takes for this view."""
        if self.written is not None:
            return 0
        if self.pages:
            return (layout.end - layout.offset) * self.dtype.itemsize
        if isinstance(self.origin, Conversion):
            inputs = sum(e.offloaded_storage.bytes_to_read(e.view_of) for e in self.origin.inputs)
            return inputs + 2 * self.origin.numel * self.dtype.itemsize
        assert self.origin is not None
        cast = 0 if self.dtype is self.origin.dtype else self.dtype.itemsize
        begin, end = self.origin.bytes_of(layout.offset, layout.end)
        packed = end - begin if self.origin.is_packed else 0
        return (layout.end - layout.offset) * (self.origin.dtype.itemsize + cast) + packed

    def read(self, layout: Layout, device: torch.device) -> torch.Tensor:
        if self.written is not None and self.written.device != device:
            return self.read(layout, self.written.device).to(device)
        if self.written is not None:
            flat, offset = self.written, int(self.written.storage_offset()) + layout.offset
        elif self.pages:
            flat, offset = self.pages.read(layout.offset, layout.end, self.dtype, device), 0
        elif isinstance(self.origin, Conversion):
            flat = self.origin.compute(device).to(self.dtype).contiguous()
            offset = int(flat.storage_offset()) + layout.offset
        else:
            assert self.origin is not None
            flat = self.context.read(self.origin, layout.offset, layout.end, device).to(self.dtype)
            flat = flat.contiguous()
            offset = int(flat.storage_offset())
        return flat.as_strided(layout.shape, layout.stride, offset)

    def make_writable(self) -> None:
        """Moves the values into memory for good, at the budget's expense. The file stays."""
        if self.written is not None:
            return
        whole = Layout.contiguous((self.numel,))
        self._claim(self.bytes_to_read(whole))
        with torch.inference_mode(False):
            self.write(self.read(whole, self.device))

    def write(self, values: torch.Tensor) -> None:
        self._claim(values.nbytes)
        self.written, self.pages, self.borrows = values.to(self.device), None, False
        self.context.changes += 1

    def page(self, row_length: int) -> PagedArray:
        """Gives the storage pages of its own, if it has none. The file stays."""
        if self.pages and not self.borrows:
            return self.pages
        numel, weight, context = self.numel, self.weight, self.context
        shape = (numel // row_length, row_length) if numel % row_length == 0 else (numel, 1)
        source = partial(context.read, weight, device=CPU) if weight else None
        pages = PagedArray(context.memory.pager, shape, Role.WEIGHTS, source=source)
        if self.pages:
            size = pages.step * pages.row_length
            for start in range(0, numel, size):
                stop = min(numel, start + size)
                pages.write(start, self.pages.read(start, stop, torch.float32, CPU))
        elif not weight:
            whole = Layout.contiguous((numel,))
            self._claim(max(self.bytes_to_read(whole), numel * self.dtype.itemsize))
            pages.write(0, self.read(whole, self.device))
            context.memory.disclaim(self._client, self.device)
        self.written, self.pages, self.borrows = None, pages, False
        context.changes += 1
        return pages

    def put(self, layout: Layout, values: torch.Tensor) -> None:
        """Writes a view of a paged storage."""
        assert self.pages
        if layout.is_contiguous:
            return self.pages.write(layout.offset, values.reshape(-1))
        flat = self.pages.read(layout.offset, layout.end, torch.float32, values.device)
        flat.as_strided(layout.shape, layout.stride).copy_(values)
        return self.pages.write(layout.offset, flat)

    def _claim(self, nbytes: int) -> None:
        if self.context.is_started:
            purpose = "A weight that is changed, or whose address is taken, stays in memory. That"
            self.context.memory.claim(self, self._client, self.device, nbytes, purpose)
