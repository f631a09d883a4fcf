"""Rows that no file holds as the kernels want them. They are put together after each read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy
from numpy.typing import NDArray

from offload.formats.encodings import row_bytes
from offload.storage.files import Extent, ReadableFile, StoredTensor, contiguous_stride

Bytes = NDArray[numpy.uint8]
Order = Callable[[NDArray[numpy.int64]], NDArray[numpy.int64]]
Sources = Callable[[range], list[Extent]]
Build = Callable[[range, list[Bytes], Bytes], None]

COPIES = 4  # the temporary copies of a unit that assembling it may take


class Assembly(ReadableFile):
    """A virtual file of rows, which are made `step` at a time. `sources` names the extents that a
    range of rows needs. `build` takes that range, those extents' bytes, and the rows to fill."""

    _latest: tuple["Assembly", range, Bytes] | None = None

    def __init__(
        self, rows: int, row_bytes: int, step: int, sources: Sources, build: Build
    ) -> None:
        self.name, self.size = "an assembled weight", rows * row_bytes
        self.rows, self.row_bytes, self.step_bytes = rows, row_bytes, step * row_bytes
        self.sources, self.build, self._step = sources, build, step

    @property
    def whole(self) -> Extent:
        return Extent(self, 0, self.size)

    def rows_of(self, offset: int, length: int) -> range:
        """Returns the rows that must be made to give these bytes."""
        first, last = offset // self.step_bytes, -(-(offset + length) // self.step_bytes)
        return range(first * self._step, min(self.rows, last * self._step))

    def read_into(self, offset: int, target: memoryview) -> None:
        """Keeps the latest rows, since a step of them is made whole and may be read in slices."""
        rows, latest = self.rows_of(offset, len(target)), Assembly._latest
        if latest and latest[:2] == (self, rows):
            made = latest[2]
        else:
            Assembly._latest = latest = None
            made = numpy.empty((len(rows), self.row_bytes), numpy.uint8)
            self.build(rows, [read_extent(each) for each in self.sources(rows)], made)
        start = offset - rows.start * self.row_bytes
        is_used_up = start + len(target) == made.size or len(rows) > self._step
        Assembly._latest = None if is_used_up else (self, rows, made)
        target[:] = made.reshape(-1)[start : start + len(target)].data


def read_extent(extent: Extent) -> Bytes:
    file, offset, length = extent
    data = numpy.empty(length, numpy.uint8)
    if isinstance(file, ReadableFile):
        file.read_into(offset, data.data)
    else:
        data[:] = numpy.frombuffer(file.read(offset, length), numpy.uint8)
    return data


def part_of(extent: Extent, rows: range, row_bytes: int) -> Extent:
    return Extent(extent.file, extent.offset + rows.start * row_bytes, len(rows) * row_bytes)


def rows_of(tensor: StoredTensor, rows: range) -> StoredTensor:
    extent = part_of(tensor.extent, rows, tensor.extent.length // tensor.shape[0])
    return StoredTensor.contiguous(extent, tensor.encoding, (len(rows), *tensor.shape[1:]))


def reordered(
    parts: Sequence[StoredTensor], shape: tuple[int, ...], order: Order, step: int, length: int
) -> StoredTensor:
    """Returns the rows of `parts`, each of `length` elements, in another order. `order` ranks each
    row by where it is stored. Each `step` rows must take an equal run from each part."""
    size = row_bytes(parts[0].encoding, length)
    count = math.prod(shape) // length

    def sources(rows: range) -> list[Extent]:
        own = range(rows.start // len(parts), rows.stop // len(parts))
        return [part_of(part.extent, own, size) for part in parts]

    def build(rows: range, found: list[Bytes], out: Bytes) -> None:
        places = order(numpy.arange(rows.start, rows.stop)).argsort().reshape(len(parts), -1)
        for own, source in zip(places, found, strict=True):
            out[own] = cast(Bytes, source.reshape(-1, size))

    extent = Assembly(count, size, step, sources, build).whole
    return replace(parts[0], extent=extent, shape=shape, stride=contiguous_stride(shape))
