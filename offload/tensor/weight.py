"""A weight as a description: its encoding, and the extents that hold its elements in order."""

import bisect
import itertools
from collections.abc import Sequence

import torch

from offload.base.sizes import MIB
from offload.formats.encodings import Encoding, QuantType, dtype_of, row_bytes, storage_dtype_of
from offload.memory.cyclic import Piece, Span
from offload.memory.gpu.vram import GpuShard
from offload.memory.residency import Unit
from offload.storage.files import Extent

UNIT_BYTES = 4 * MIB
_ROW_STEP = 96  # the kernels work on whole multiples of this without waste


class Weight:
    """A stored matrix, with the units that it moves in and the spans that operations read."""

    def __init__(self, extents: Sequence[Extent], encoding: Encoding, row_length: int) -> None:
        """A quantized weight's extents hold whole rows, and nothing less can be taken from it."""
        self.extents = tuple(extent for extent in extents if extent.length)
        self.encoding, self.is_packed = encoding, isinstance(encoding, QuantType)
        self.dtype, self.storage_dtype = dtype_of(encoding), storage_dtype_of(encoding)
        self._starts = [0, *itertools.accumulate(extent.length for extent in self.extents)]
        self.nbytes = self._starts[-1]
        size = row_bytes(encoding, max(1, row_length))
        has_whole_rows = all(extent.length % size == 0 for extent in self.extents)
        assert has_whole_rows or not self.is_packed
        self.row_length = max(1, row_length) if has_whole_rows else 1
        self.row_bytes = row_bytes(encoding, self.row_length)
        self.rows = self.nbytes // self.row_bytes
        self.is_head = False  # whether it gives the logits
        self.holds_experts = False
        self.active_share = 1.0  # the share of its rows that one token needs
        self.units: list[Unit] = []
        self.kind: int | None = None  # as in MatrixWork, if every token uses it
        self._shard: GpuShard | None = None
        self._first_rows = [0]
        self._spans: dict[tuple[int, int, int], Span] = {}

    @property
    def in_vram(self) -> torch.Tensor | None:
        """Its first bytes or all of them, as far as VRAM holds them now."""
        return self._shard.memory if self._shard else None

    def can_cut(self, start: int, stop: int, row_length: int) -> bool:
        """Whether these elements, in rows of this length, could be a weight of their own."""
        is_by_rows = row_length == self.row_length and not (start % row_length or stop % row_length)
        return is_by_rows or not self.is_packed

    def bytes_of(self, start: int, stop: int) -> tuple[int, int]:
        """Returns the start and the end of the bytes that hold these elements."""
        if self.is_packed:
            first, last = start // self.row_length, -(-stop // self.row_length)
            return first * self.row_bytes, last * self.row_bytes
        return start * self.dtype.itemsize, stop * self.dtype.itemsize

    def extents_of(self, start: int, stop: int) -> list[Extent]:
        """Returns where these elements lie in the files."""
        start, stop = self.bytes_of(start, stop)
        index, found = bisect.bisect(self._starts, start) - 1, []
        while start < stop:
            file, offset, _ = self.extents[index]
            end = min(stop, self._starts[index + 1])
            found.append(Extent(file, offset + start - self._starts[index], end - start))
            start, index = end, index + 1
        return found

    def divide(self, expert_rows: int | None = None) -> None:
        """Cuts the weight into units of whole rows, none of which belongs to two experts."""
        rows, extents = max(1, UNIT_BYTES // self.row_bytes), list(self.extents)
        step = (rows // _ROW_STEP * _ROW_STEP or rows) * self.row_bytes
        if expert_rows:
            self.holds_experts, run = True, expert_rows * self.row_length
            starts = range(0, self.rows * self.row_length, run)
            extents = [each for start in starts for each in self.extents_of(start, start + run)]
        for file, offset, length in extents:
            if expert_rows:  # evenly, since a small last read would cost as much as a full one
                count = -(-length // self.row_bytes // rows)
                step = -(-length // self.row_bytes // count) * self.row_bytes
            size = max(file.step_bytes, step // file.step_bytes * file.step_bytes)
            for start in range(0, length, size):
                extent = Extent(file, offset + start, min(size, length - start))
                self.units.append(Unit(extent))
                self._first_rows.append(self._first_rows[-1] + extent.length // self.row_bytes)

    def cut_shard(self, nbytes: int) -> GpuShard:
        """Returns the whole units within its first `nbytes`, as the part that VRAM may hold."""
        ends = itertools.accumulate(unit.extent.length for unit in self.units)
        self._shard = GpuShard(self.units[: sum(end <= nbytes for end in ends)])
        return self._shard

    def locate(self, row: int) -> tuple[Unit, int]:
        """Returns the unit that holds a row, and the bytes before the row in it."""
        index = bisect.bisect(self._first_rows, row) - 1
        return self.units[index], (row - self._first_rows[index]) * self.row_bytes

    def span(self, start: int, stop: int, turn: int = 0) -> Span:
        """Returns these rows, numbered from 0. Each `turn` that they have in a cycle is one lasting
        object, which remembers what follows it."""
        key = start, stop, turn
        if (span := self._spans.get(key)) is None:
            pieces, row = [], start
            while row < stop:
                unit, skipped = self.locate(row)
                rows = min(stop - row, (unit.extent.length - skipped) // self.row_bytes)
                pieces.append(Piece(unit, skipped, row - start, rows))
                row += rows
            span = self._spans[key] = Span(pieces, start, (stop - start) * self.row_bytes)
        return span
