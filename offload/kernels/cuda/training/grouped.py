"""Matmuls and their weights' gradients for a group of experts, each in one launch.

A pair is a place in a layer's flattened choices, and so names a token and one of its experts.
grouped_training.cuh has the kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from offload.devices.launches import Kernel, Launch
from offload.formats.encodings import row_bytes
from offload.kernels.cuda.building import C_TYPES, FLOATS, Long, kernel_of, launch_of
from offload.kernels.cuda.decoders import PIECE, Decoder, decoder_of, is_aligned, prelude_of
from offload.kernels.cuda.matmul import (
    RESIDENT_BLOCKS,
    THREADS,
    TILE_OUTPUTS,
    cut_into_tiles,
    has_whole_vectors,
    tile_tokens,
)
from offload.kernels.matmul import Matrix

_ALL_ROWS = 2**31 - PIECE
_INTS = ("expert", "first", "count", "first_row", "rows")
_TILE = numpy.dtype([("address", numpy.int64), *((name, numpy.int32) for name in _INTS)], True)


class Members(NamedTuple):
    """The experts of a group, with an element for each. Each must have a pair."""

    addresses: ArrayLike  # multiples of 16, of their slots or of their rows in a page
    experts: ArrayLike  # their indices in the layer
    counts: ArrayLike  # of their pairs
    first_rows: ArrayLike = (
        0  # If a page has only some of an expert's stored rows, these say which.
    )
    rows: ArrayLike = _ALL_ROWS


class Group(NamedTuple):
    """Lists the members in VRAM: cut into tiles of pairs, then whole, and then their pairs."""

    listed: Tensor
    tiles: int
    members: int
    has_whole_pieces: bool  # whether every member's rows start and end at a multiple of 32

    @classmethod
    def of(
        cls,
        members: Members,
        pairs: ArrayLike,
        dtype: torch.dtype,
        send: Callable[[NDArray[Any]], Tensor],
    ) -> "Group":
        """The first member's `pairs` come first. `send` returns a copy of an array in VRAM."""
        counts = numpy.asarray(members.counts)
        whole = numpy.zeros(counts.size, _TILE)
        whole["address"], whole["expert"] = members.addresses, members.experts
        whole["first"], whole["count"] = counts.cumsum() - counts, counts
        whole["first_row"], whole["rows"] = members.first_rows, members.rows
        owners, firsts, sizes = cut_into_tiles(counts, dtype)
        tiles = whole[owners]
        tiles["first"], tiles["count"] = firsts, sizes
        parts = tiles.view(numpy.int32), whole.view(numpy.int32), numpy.asarray(pairs, numpy.int32)
        is_whole = not ((whole["first_row"] | whole["rows"]) % PIECE).any()
        return cls(send(numpy.concatenate(parts)), len(tiles), len(whole), is_whole)

    def fields(self, is_cut: bool = True) -> tuple[Long, Long]:
        start = self.listed.data_ptr()
        tiles = start if is_cut else start + self.tiles * _TILE.itemsize
        return Long(tiles), Long(start + (self.tiles + self.members) * _TILE.itemsize)


class Operand(NamedTuple):
    """Activations with contiguous rows: one for each pair, or one for each token's `top_k`."""

    values: Tensor
    top_k: int = 1

    @property
    def length(self) -> int:
        return self.values.shape[1]

    def columns(self, start: int, count: int) -> "Operand":
        return self._replace(values=self.values[:, start : start + count])

    def fields(self) -> tuple[Tensor, Long, int, int]:
        return self.values, Long(self.values.stride(0)), self.top_k, self.length


class Stack(NamedTuple):
    """A matrix for each expert, as it is multiplied, and where its stored rows lie."""

    matrix: Matrix
    first: int  # the address of the first expert's, or 0 if each lies by its member's address
    offset: int  # from one expert's to the next, or else from a member's address
    to_next_row: int

    @classmethod
    def by_members(cls, matrix: Matrix, offset: int = 0) -> "Stack":
        return cls(matrix, 0, offset, row_bytes(matrix.encoding, matrix.row_length))

    @classmethod
    def of(cls, values: Tensor) -> "Stack":
        """Takes [experts, outputs, inputs] with contiguous rows."""
        matrix = Matrix(values.dtype, values.shape[2], values.shape[1], transposed=False)
        strides = (each * values.itemsize for each in values.stride()[:2])
        return cls(matrix, values.data_ptr(), *strides)

    def turned(self) -> "Stack":
        """Returns the same rows as the transposed matrix."""
        encoding, inputs, outputs, transposed = self.matrix
        return self._replace(matrix=Matrix(encoding, outputs, inputs, not transposed))

    @property
    def decoder(self) -> Decoder:
        encoding, inputs, outputs, transposed = self.matrix
        nbytes = (inputs if transposed else outputs) * self.to_next_row
        # A plain tensor's rows may lie further apart than their length.
        address = self.first | self.offset | (self.to_next_row if self.first else 0)
        return decoder_of(encoding, is_aligned(encoding, self.matrix.row_length, address, nbytes))

    def fields(self) -> tuple[Long, ...]:
        return tuple(map(Long, self[1:]))


class LowRank(NamedTuple):
    """Adds `low` times each expert's factor, which is float32 [experts, rank, outputs]."""

    low: Operand
    factor: Tensor


class Bias(NamedTuple):
    offset: int  # from a member's address, or negative if there is none
    dtype: torch.dtype


NO_BIAS = Bias(-1, torch.float32)


def product(
    group: Group,
    x: Operand,
    stack: Stack,
    out: Operand,
    *,
    adds: bool = False,
    scale: float = 1.0,
    routing: Tensor | None = None,
    bias: Bias = NO_BIAS,
    low_rank: LowRank | None = None,
) -> Launch:
    """Sets each pair's row of `out` to its row of x times its expert's matrix, with the bias and
    the low-rank part, times `scale` and its element of float32 `routing`.

    `out` has x's dtype, to which the weights are rounded. If it `adds`, `out` is float32, and the
    last bits of a row that several pairs add to may differ by run.
    """
    assert (x.length, out.length) == stack.matrix[1:3]
    assert out.values.dtype is (torch.float32 if adds else x.values.dtype)
    factor = Stack.of(low_rank.factor) if low_rank else None
    decoders = stack.decoder, factor.decoder if factor else decoder_of(torch.float32)
    is_whole = has_whole_vectors(x.values) and group.has_whole_pieces
    types = [_flag(is_whole), *(each.name for each in decoders), _flag(stack.matrix.transposed)]
    low = low_rank.low.fields() if low_rank else (None, Long(0), 1, 0)
    tiles = -(-out.length // TILE_OUTPUTS)
    fields = (
        *(*group.fields(), *x.fields(), *out.fields(), *low),
        *(*stack.fields(), *(factor or stack).fields(), routing, Long(bias.offset)),
        *(tiles, adds, FLOATS.index(bias.dtype), float(scale)),
    )
    kernel = kernel_for("product", "GroupedProduct", x.values.dtype, types, decoders)
    return launch_of(kernel, group.tiles * tiles, *fields)


def add_outer(group: Group, left: Operand, right: Operand, out: Stack) -> Launch:
    """Adds left.T @ right, over each expert's pairs, to its float32 rows of `out`."""
    dtype = left.values.dtype
    decoders = _plain_decoder(left, group.has_whole_pieces), _plain_decoder(right, True)
    tiles = -(-left.length // tile_tokens(dtype)), -(-right.length // TILE_OUTPUTS)
    fields = *group.fields(is_cut=False), *left.fields(), *right.fields(), *out.fields(), *tiles
    kernel = kernel_for("outer", "GroupedOuter", dtype, [each.name for each in decoders], decoders)
    return launch_of(kernel, group.members * tiles[0] * tiles[1], *fields)


def kernel_for(
    step: str,
    arguments: str,
    dtype: torch.dtype,
    types: Sequence[str] = (),
    decoders: Sequence[Decoder] = (),
) -> Kernel:
    """Returns the kernel that calls one of the header's function templates."""
    prelude = f"#include <grouped_training.cuh>\n{prelude_of(*decoders)}"
    body = f"grouped_{step}<{', '.join([C_TYPES[dtype], *types])}>(a);"
    return kernel_of(f"train_{step}", prelude, arguments, body, THREADS, RESIDENT_BLOCKS)


def _plain_decoder(operand: Operand, starts_at_pieces: bool) -> Decoder:
    values = operand.values
    is_whole = has_whole_vectors(values) and operand.length % PIECE == 0
    return decoder_of(values.dtype, is_whole and starts_at_pieces)


def _flag(value: bool) -> str:
    return str(bool(value)).lower()
