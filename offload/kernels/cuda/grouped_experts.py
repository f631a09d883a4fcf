"""A wave of experts for many tokens, in two launches.

The second adds each expert's share to the sums atomically, so their last bits may differ by run.
"""

from collections.abc import Sequence

import numpy
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from offload.devices.interface import Gpu
from offload.devices.launches import Launch
from offload.kernels.cuda import indexed_experts
from offload.kernels.cuda.building import FLOATS, Long, launch_of
from offload.kernels.cuda.matmul import (
    TILE_OUTPUTS,
    Strides,
    can_multiply,
    cut_into_tiles,
    decoder_for,
    tiled_kernel,
)
from offload.kernels.mixture import ExpertShape

_TILE = numpy.dtype([("slot", numpy.int64), ("first", numpy.int32), ("count", numpy.int32)])


def can_run(gpu: Gpu, shape: ExpertShape, dtype: torch.dtype) -> bool:
    """A rotation is for the caller to apply to `inner`, between the launches."""
    if not indexed_experts.can_run(shape._replace(rotation=None)):
        return False
    return all(can_multiply(gpu, dtype, each) for each in shape.matrices)


def list_work(
    slots: ArrayLike, counts: ArrayLike, pairs: ArrayLike, dtype: torch.dtype
) -> NDArray[numpy.int32]:
    """Returns the `work` for `run`, given each expert's address and how many `pairs` it has.

    A pair is a place in the flattened choices, and the first expert's come first. Each expert's are
    cut into tiles of about one size.
    """
    owners, firsts, sizes = cut_into_tiles(numpy.asarray(counts), dtype)
    tiles = numpy.empty(owners.size, _TILE)
    tiles["slot"], tiles["first"], tiles["count"] = numpy.asarray(slots)[owners], firsts, sizes
    return numpy.concatenate([tiles.view(numpy.int32), numpy.asarray(pairs, numpy.int32)])


def run(
    shape: ExpertShape,
    offsets: Sequence[int],
    work: Tensor,
    x: Tensor,
    weights: Tensor,
    inner: Tensor,
    sums: Tensor,
) -> list[Launch]:
    """Adds the listed experts' weighted outputs to float32 `sums`.

    `offsets` say where an expert's parts lie in its slot, and like the slots are multiples of 16.
    `weights` is [tokens, top_k], and `inner` is scratch of [pairs, width] in x's dtype. All tensors
    are contiguous.
    """
    assert shape.gate is not None
    hidden, width, first_matmul = shape.up.inputs, shape.down.inputs, [*shape.first_matmul.values()]
    if not (tiles := (work.nbytes - len(inner) * work.itemsize) // _TILE.itemsize):
        return []
    if shape.gate.has_up:
        function, neurons, sides = "gate_and_up", TILE_OUTPUTS // 2, [0, -1]
    else:
        function, neurons, sides = "gate_alone", TILE_OUTPUTS, [0]
    decoders = [decoder_for(first_matmul[side]) for side in sides]
    up = tiled_kernel("grouped_experts", function, "Wave", x, decoders)
    decoders = [decoder_for(shape.down)]
    down = tiled_kernel("grouped_experts", "down_and_sum", "Wave", inner, decoders)
    up_tiles, down_tiles = -(-width // neurons), -(-hidden // TILE_OUTPUTS)
    gate_strides, up_strides = _gate_and_up(shape, offsets)
    strides = *gate_strides, *up_strides, *Strides.of(shape.down, offsets[1])
    fields = (
        *(work, Long(work.data_ptr() + tiles * _TILE.itemsize), x, weights, inner, sums),
        *map(Long, (*strides, *(offsets[2:4] if shape.bias_dtype else (-1, -1)))),
        *(weights.shape[1], hidden, width, up_tiles, down_tiles),
        *(FLOATS.index(weights.dtype), FLOATS.index(shape.bias_dtype or x.dtype)),
        *map(int, shape.gate[:3]),
        *map(float, shape.gate[3:]),
    )
    return [launch_of(up, tiles * up_tiles, *fields), launch_of(down, tiles * down_tiles, *fields)]


def _gate_and_up(shape: ExpertShape, offsets: Sequence[int]) -> tuple[Strides, Strides]:
    assert shape.gate is not None
    if shape.gate_encoding:
        gate, up = (Strides.of(each, offsets[part]) for part, each in shape.first_matmul.items())
        return gate, up
    start, step, to_next_input = both = Strides.of(shape.up, offsets[0])
    if shape.gate.interleaved:
        return Strides(start, 2 * step, to_next_input), Strides(
            start + step, 2 * step, to_next_input
        )
    return both, both._replace(offset=start + shape.down.inputs * step)
