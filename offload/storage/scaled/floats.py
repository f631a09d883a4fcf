"""Joins the rows of FP8 and FP4 weights with their scales, whichever library wrote them."""

from dataclasses import replace

import numpy
import torch
from numpy.typing import NDArray

from offload.formats.encodings import QUANT_TYPES
from offload.storage.assembly import Bytes
from offload.storage.files import Extent, StoredTensor
from offload.storage.scaled.parts import assembled, fill, fill_codes, floats_of
from offload.storage.scaled.tiles import Tiles, scale_then_codes

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # a byte e stands for 2^(e - 127)
MX_BLOCK, NVFP4_GROUP = 32, 16


def fp8(
    codes: StoredTensor, scales: StoredTensor, tiles: Tiles, divides: bool = False
) -> StoredTensor:
    """Returns an E4M3 weight. Scales that are stored as bytes are exponents."""
    if scales.encoding in EXPONENTS:
        if not (divides or tiles.hold(128)):
            return scale_then_codes(QUANT_TYPES["MXFP8"], codes, scales, tiles, numpy.asarray)
        scales = replace(scales, encoding=torch.float8_e8m0fnu)

    def factors(data: Bytes) -> NDArray[numpy.float32]:
        return numpy.reciprocal(floats_of(data, scales)) if divides else floats_of(data, scales)

    quant_type = QUANT_TYPES["FP8/128" if tiles.hold(128) else "FP8/32"]
    return scale_then_codes(quant_type, codes, scales, tiles, factors)


def mxfp4(codes: StoredTensor, exponents: StoredTensor, tiles: Tiles) -> StoredTensor:
    """Returns an E2M1 weight with two codes to a byte, the first in the low bits."""
    return scale_then_codes(QUANT_TYPES["MXFP4/paired"], codes, exponents, tiles, numpy.asarray)


def nvfp4(
    codes: StoredTensor, scales: StoredTensor, tiles: Tiles, overall: StoredTensor, divides: bool
) -> StoredTensor:
    """Returns an E2M1 weight whose E4M3 scales are multiplied or divided by one overall scale."""
    quant_type = QUANT_TYPES["NVFP4/paired"]
    groups = quant_type.block // NVFP4_GROUP

    def sources(rows: range) -> list[Extent]:
        return [tiles.codes(codes, rows), tiles.source(scales, rows), overall.extent]

    def build(rows: range, found: list[Bytes], out: Bytes) -> None:
        scale = floats_of(found[2], overall)
        fill(quant_type, out, 0, numpy.reciprocal(scale) if divides else scale)
        factors = tiles.spread(found[1], rows, NVFP4_GROUP)
        factors = numpy.broadcast_to(factors, (len(rows), tiles.shape[-1] // NVFP4_GROUP))
        fill_codes(quant_type, out, 4, numpy.ascontiguousarray(factors), groups)
        fill_codes(quant_type, out, 4 + groups, found[0])

    return assembled(quant_type, tiles.shape, 1, sources, build)
