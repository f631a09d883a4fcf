"""bitsandbytes' NF4, FP4 and 8-bit weights."""

import json
import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray

from offload.formats.encodings import QUANT_TYPES, QuantType
from offload.storage.assembly import Bytes, part_of, read_extent
from offload.storage.files import Extent, StoredTensor
from offload.storage.scaled.parts import Parts, assembled, fill, fill_codes, floats_of
from offload.storage.scaled.settings import Settings

_MOST_STATE_BYTES = 4096
_SINGLE = [torch.float32]


class _State(NamedTuple):
    """The shape and the block sizes, which each 4-bit weight stores as JSON."""

    rows: int
    length: int
    block: int
    nested_block: int


def join_bitsandbytes(parts: Parts, settings: Settings) -> None:
    # Old releases could save 8-bit weights in a GPU's tiled order, and did so for all or none.
    for module in parts.prefixes(".weight_format")[:1]:
        if read_extent(parts.take(f"{module}.weight_format").extent).any():
            raise parts.unsupported(f"8-bit weights in tiles ({module}.weight_format)")
    for module in parts.prefixes(".SCB"):
        codes = parts.take(f"{module}.weight", [torch.int8], (-1, -1))
        scales = parts.take(f"{module}.SCB", _SINGLE, codes.shape[:1])
        parts.tensors[f"{module}.weight"] = _int8(codes, scales)
        parts.drop(f"{module}.weight_format")
    # Reading one may be a request to a server, so like weights share the first's until they load.
    states: dict[object, _State] = {}
    for kind in ("nf4", "fp4"):
        suffix = f".quant_state.bitsandbytes__{kind}"
        for key in parts.prefixes(suffix):
            codes, stored = parts.take(key), parts.take(key + suffix, [torch.uint8], (-1,))
            read = cache(partial(_read_state, parts, key, stored))
            like = re.sub(r"\.\d+\.", ".", key), codes.extent.length
            if like not in states:
                states[like] = read()[0]
            state = states[like]
            absmax = _Scales(parts, key, state, read)
            if codes.extent.length != -(-state.rows * state.length // 2):
                raise parts.misfit(key, f"{codes.extent.length} bytes")
            levels = parts.take(f"{key}.quant_map", _SINGLE, (16,))
            parts.tensors[key] = _four_bit(QUANT_TYPES[kind.upper()], codes, levels, absmax)


def _read_state(parts: Parts, key: str, stored: StoredTensor) -> tuple[_State, float]:
    try:
        if stored.extent.length > _MOST_STATE_BYTES:
            raise ValueError
        state = json.loads(read_extent(stored.extent).tobytes())
        sizes = *state["shape"], state["blocksize"], state.get("nested_blocksize", 1)
        if not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError
        return _State(*sizes), float(state.get("nested_offset", 0))
    except (ValueError, TypeError, LookupError, RecursionError):
        raise parts.misfit(key, "an unreadable quant_state") from None


class _Scales:
    """The scale of each block of the flattened weight. The scales may be quantized too."""

    def __init__(
        self, parts: Parts, key: str, state: _State, read: Callable[[], tuple[_State, float]]
    ) -> None:
        self.state, self._read = state, read
        self._misfit = parts.misfit(key, "another shape than the layers before it")
        count, self._nested = -(-state.rows * state.length // state.block), []
        if f"{key}.nested_absmax" in parts.tensors:
            self._nested = [
                parts.take(f"{key}.nested_absmax", _SINGLE, (-(-count // state.nested_block),)),
                parts.take(f"{key}.nested_quant_map", _SINGLE, (256,)),
            ]
        dtypes = [torch.uint8] if self._nested else _SINGLE
        self._own = parts.take(f"{key}.absmax", dtypes, (count,))

    def blocks(self, rows: range) -> range:
        _, length, block, _ = self.state
        return range(rows.start * length // block, -(-rows.stop * length // block))

    def sources(self, rows: range) -> list[Extent]:
        blocks, size = self.blocks(rows), self.state.nested_block
        if not self._nested:
            return [part_of(self._own.extent, blocks, 4)]
        outer = range(blocks.start // size, -(-blocks.stop // size))
        absmax, levels = self._nested
        own = part_of(self._own.extent, blocks, 1)
        return [own, part_of(absmax.extent, outer, 4), levels.extent]

    def at(self, rows: range, found: list[Bytes], step: int) -> NDArray[numpy.float32]:
        """Returns the scale of every `step`-th element of these rows."""
        (state, offset), blocks = self._read(), self.blocks(rows)
        if state != self.state:
            raise self._misfit
        if self._nested:
            absmax, levels = (floats_of(data, self._nested[0]) for data in found[1:])
            outer = absmax.repeat(state.nested_block)[blocks.start % state.nested_block :]
            scales = levels[found[0]] * outer[: len(blocks)] + numpy.float32(offset)
        else:
            scales = floats_of(found[0], self._own)
        skipped = rows.start * state.length % state.block // step
        spread = scales.repeat(state.block // step)[skipped:][: len(rows) * state.length // step]
        return spread.reshape(len(rows), -1)


def _four_bit(
    quant_type: QuantType, codes: StoredTensor, levels: StoredTensor, scales: _Scales
) -> StoredTensor:
    count, length, block, _ = scales.state
    shape = count, length

    def sources(rows: range) -> list[Extent]:
        own = range(rows.start * length // 2, -(-rows.stop * length // 2))
        return [part_of(codes.extent, own, 1), *scales.sources(rows)]

    def build(rows: range, found: list[Bytes], out: Bytes) -> None:
        fill(quant_type, out, 0, scales.at(rows, found[1:], quant_type.block))
        fill_codes(quant_type, out, 4, found[0])

    def expand(rows: range, found: list[Bytes], out: Bytes) -> None:
        nibbles = numpy.stack([found[0] >> 4, found[0] & 15], 1).reshape(-1)[: len(rows) * length]
        values = floats_of(found[-1], levels)[nibbles].reshape(len(rows), length)
        numpy.multiply(values, scales.at(rows, found[1:-1], 1), out=out.view(numpy.float32))

    if length % quant_type.block == block % quant_type.block == 0:
        return assembled(quant_type, shape, 1, sources, build)
    # Blocks that cross rows have no kernel, so the few such weights are widened as they are read.
    return assembled(torch.float32, shape, 2, lambda rows: [*sources(rows), levels.extent], expand)


def _int8(codes: StoredTensor, scales: StoredTensor) -> StoredTensor:
    quant_type, length = QUANT_TYPES["INT8"], codes.shape[1]

    def sources(rows: range) -> list[Extent]:
        return [part_of(codes.extent, rows, length), part_of(scales.extent, rows, 4)]

    def build(rows: range, found: list[Bytes], out: Bytes) -> None:
        fill(quant_type, out, 0, floats_of(found[1], scales)[:, None] / numpy.float32(127))
        fill_codes(quant_type, out, 4, found[0])

    return assembled(quant_type, codes.shape, 1, sources, build)
