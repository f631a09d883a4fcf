"""Joins integer codes with their scales and zero points: weight = scale * (code - zero point).

A row's codes are one run of bits, the first code lowest. The kernels take 4 or 8 bits to a code,
so narrower codes are widened.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy
import torch
from numpy.typing import NDArray

from offload.formats.encodings import QUANT_TYPES, QuantType
from offload.storage.assembly import Bytes, part_of, read_extent
from offload.storage.files import Extent, StoredTensor
from offload.storage.scaled.parts import Parts, assembled, fill, fill_codes, floats_of
from offload.storage.scaled.tiles import Tiles, scale_then_codes

Columns = Callable[[], torch.Tensor]
Words = NDArray[numpy.uint32]

LEAST_GROUP = 32
WORD_BITS = 32
BAND = 128  # outputs that are transposed at a time, within the cache
ZERO_AT, CODES_AT = 4, 5  # in a block, after its float32 scale


def integer_type(bits: int, tiles: Tiles) -> QuantType:
    block = 128 if tiles.hold(128) else LEAST_GROUP
    return QUANT_TYPES[f"INT4/{block}" if bits <= 4 else f"UINT8/{block}"]


def block_codes(packed: Bytes, bits: int, columns: Columns | None) -> Bytes:
    """Returns rows of codes as a block holds them, with each group's columns together."""
    width = 4 if bits <= 4 else 8
    codes = _widened(packed, bits, width)
    if columns is None:
        return codes
    words = codes.view("u4")
    bands = (words[first : first + BAND].T.copy() for first in range(0, len(words), BAND))
    return numpy.concatenate([transposed(regrouped(each, width, columns)) for each in bands])


def regrouped(words: Words, bits: int, columns: Columns) -> Words:
    """Reorders the codes of 4 or 8 bits in each column of words. It moves whole rows of words,
    which is several times faster than picking codes one by one."""
    count = WORD_BITS // bits
    order = columns().numpy().astype("u4").reshape(-1, count)
    out = numpy.zeros(words.shape, words.dtype)
    for place in range(count):
        picked = words[order[:, place] // count]
        picked >>= order[:, place, None] % count * bits
        picked &= (1 << bits) - 1
        picked <<= place * bits
        out |= picked
    return out


def unpacked(packed: Bytes, bits: int) -> Bytes:
    """Returns rows with a byte for each code."""
    return _widened(packed, bits, 8)


def _widened(packed: Bytes, bits: int, width: int) -> Bytes:
    """Eight codes fill `bits` bytes. They are put in one word, and moved apart in three rounds."""
    if bits == width:
        return packed
    if lacking := -packed.shape[1] % bits:
        packed = numpy.pad(packed, ((0, 0), (0, lacking)))
    words = numpy.zeros((len(packed), packed.shape[1] // bits), f"u{width}")
    words.view(f"V{bits},V{width - bits}")["f0"] = packed.view(f"V{bits}")
    for count in (4, 2, 1):
        starts = range(0, 8 * width, 2 * count * width)
        mask = sum((1 << count * bits) - 1 << start for start in starts)
        upper = words >> count * bits
        upper &= mask
        upper <<= count * width
        words &= mask
        words |= upper
    return words.view(numpy.uint8)


def transposed(words: Words) -> Bytes:
    """Returns the bytes of each column of 32-bit words, as a row."""
    return numpy.ascontiguousarray(words.T).view(numpy.uint8)


def input_order(parts: Parts, module: str, groups: StoredTensor, size: int) -> Columns:
    """Returns a function that sorts the inputs by group. `groups` names each input's group."""
    if ".experts." in module:
        raise parts.unsupported("an order for the inputs of experts (desc_act or actorder)")
    return cache(partial(_by_group, parts.misfit(module, "uneven groups"), groups, size))


def owners_of(groups: StoredTensor) -> NDArray[numpy.int32]:
    return read_extent(groups.extent).view("i4")


def _by_group(misfit: Exception, groups: StoredTensor, size: int) -> torch.Tensor:
    owners = owners_of(groups)
    order = owners.argsort(kind="stable")
    is_unset = (owners == -1).all()  # compressed-tensors' placeholder for the plain order
    if not is_unset and (owners[order] != numpy.arange(len(owners)) // size).any():
        raise misfit
    return torch.from_numpy(order)


def signed_integers(
    codes: StoredTensor,
    bits: int,
    scales: StoredTensor,
    tiles: Tiles,
    zeros: StoredTensor | None,
    columns: Columns | None,
) -> StoredTensor:
    """Returns a weight that is stored by row. Its codes and zero points are each either int8, or
    packed in int32 with half their range added. Zero points are packed down the rows."""
    if zeros is None and columns is None and (plain := _symmetric(codes, bits, scales, tiles)):
        return plain
    is_packed = codes.encoding is torch.int32
    bits = bits if is_packed else 8
    quant_type, middle = integer_type(bits, tiles), numpy.uint8(1 << bits - 1)

    def zero_source(zeros: StoredTensor, rows: range) -> Extent:
        if zeros.encoding is torch.int8:
            return tiles.source(zeros, rows)
        first, last = rows.start // WORD_BITS * bits, -(-rows.stop * bits // WORD_BITS)
        return part_of(zeros.extent, range(first, last), 4 * tiles.across)

    def zero_points(zeros: StoredTensor, rows: range, data: Bytes) -> Bytes:
        if zeros.encoding is torch.int8:
            return data + middle
        by_group = unpacked(transposed(data.view("u4").reshape(-1, tiles.across)), bits)
        return by_group[:, rows.start % WORD_BITS :][:, : len(rows)].T

    def sources(rows: range) -> list[Extent]:
        found = [tiles.codes(codes, rows), tiles.source(scales, rows)]
        return [*found, zero_source(zeros, rows)] if zeros else found

    def build(rows: range, found: list[Bytes], out: Bytes) -> None:
        spread = partial(tiles.spread, rows=rows, block=quant_type.block)
        fill(quant_type, out, 0, spread(floats_of(found[1], scales)))
        points = spread(zero_points(zeros, rows, found[2])) if zeros else numpy.array(middle)
        fill(quant_type, out, ZERO_AT, points)
        unsigned = (found[0] if is_packed else found[0] + middle).reshape(len(rows), -1)
        fill_codes(quant_type, out, CODES_AT, block_codes(unsigned, bits, columns))

    return replace(assembled(quant_type, tiles.shape, 1, sources, build), columns=columns)


def _symmetric(
    codes: StoredTensor, bits: int, scales: StoredTensor, tiles: Tiles
) -> StoredTensor | None:
    """Returns the weight in a smaller type that has no zero points, if one holds it."""
    if codes.encoding is torch.int8 and tiles.hold(128):
        convert = partial(floats_of, tensor=scales)
        return scale_then_codes(QUANT_TYPES["INT8"], codes, scales, tiles, convert)
    has_nibbles = codes.encoding is torch.int32 and bits == 4
    if has_nibbles and scales.encoding is torch.bfloat16 and not tiles.hold(128):
        quant_type = QUANT_TYPES["INT4/bf16"]
        return scale_then_codes(quant_type, codes, scales, tiles, lambda data: data.view("u2"))
    return None
