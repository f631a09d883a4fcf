"""The tiles of a weight that is stored by row. Each tile has an entry in a table of scales."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from offload.formats.encodings import QuantType
from offload.storage.assembly import Bytes, part_of
from offload.storage.files import Extent, StoredTensor
from offload.storage.scaled.parts import assembled, fill, fill_codes

# The rows and the columns that share a scale. None stands for all of them.
Tile = tuple[int | None, int | None]
BY_TENSOR: Tile = None, None
BY_ROW: Tile = 1, None


class Tiles(NamedTuple):
    """A matrix, or a stack of them, cut into tiles. Those at its edges may be smaller."""

    shape: tuple[int, ...]
    height: int
    width: int

    @classmethod
    def of(cls, shape: tuple[int, ...], tile: Tile) -> "Tiles":
        return cls(shape, tile[0] or shape[-2], tile[1] or shape[-1])

    @property
    def down(self) -> int:
        return -(-self.shape[-2] // self.height)

    @property
    def across(self) -> int:
        return -(-self.shape[-1] // self.width)

    def fit(self, table: StoredTensor) -> bool:
        """Whether the table has an entry for each tile. Writers differ in their sizes of 1."""
        grid = *self.shape[:-2], self.down, self.across
        return [n for n in table.shape if n != 1] == [n for n in grid if n != 1]

    def hold(self, block: int) -> bool:
        """Whether every block of this many columns lies within one tile."""
        return self.width % block == 0 or self.across == 1

    def source(self, table: StoredTensor, rows: range) -> Extent:
        """Returns the part of the table that these rows need."""
        bands = range(self._band(rows.start), self._band(rows.stop - 1) + 1)
        return part_of(table.extent, bands, self.across * int(table.encoding.itemsize))

    def spread(self, entries: NDArray[Any], rows: range, block: int) -> NDArray[Any]:
        """Takes the entries of `source`, and returns what broadcasts to [rows, blocks]."""
        table = entries.reshape(-1, self.across)
        if self.across > 1 and self.width != block:
            table = table[:, numpy.arange(0, self.shape[-1], block) // self.width]
        if self.height > 1:
            table = table[self._band(numpy.arange(rows.start, rows.stop)) - self._band(rows.start)]
        return table

    def codes(self, codes: StoredTensor, rows: range) -> Extent:
        """Returns these rows of the weight's own tensor."""
        return part_of(codes.extent, rows, codes.extent.length // math.prod(self.shape[:-1]))

    def _band(self, row: Any) -> Any:
        return row // self.shape[-2] * self.down + row % self.shape[-2] // self.height


def scale_then_codes(
    quant_type: QuantType,
    codes: StoredTensor,
    scales: StoredTensor,
    tiles: Tiles,
    convert: Callable[[Bytes], NDArray[Any]],
) -> StoredTensor:
    """Returns a weight whose blocks hold a scale, and then the codes as the file has them.
    `convert` turns the bytes of stored scales into the blocks' own."""

    def sources(rows: range) -> list[Extent]:
        return [tiles.codes(codes, rows), tiles.source(scales, rows)]

    def build(rows: range, found: list[Bytes], out: Bytes) -> None:
        table = convert(found[1])
        fill(quant_type, out, 0, tiles.spread(table, rows, quant_type.block))
        fill_codes(quant_type, out, table.itemsize, found[0])

    return assembled(quant_type, tiles.shape, 1, sources, build)
