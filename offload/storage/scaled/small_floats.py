"""FP8 with a scale for each tile, row or tensor, and MXFP4."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy
import torch

from offload.formats.encodings import QUANT_TYPES
from offload.storage.assembly import Bytes, part_of
from offload.storage.files import Extent, StoredTensor
from offload.storage.scaled.parts import FLOATS, Parts, assembled, fill, fill_codes, floats_of
from offload.storage.scaled.settings import Settings, text_of

_USUAL_TILE = (128, 128)  # transformers takes this if the config has no weight_block_size


def join_fp8(parts: Parts, settings: Settings) -> None:
    _named_tile(parts, settings.common)
    for key, tensor in list(parts.tensors.items()):
        if tensor.encoding is not torch.float8_e4m3fn or len(tensor.shape) < 2:
            continue
        module = key.removesuffix(".weight")
        names = f"{key}_scale_inv", f"{key}_scale", f"{module}.scale"
        name = next((each for each in names if each in parts.tensors), names[0])
        own, weight = settings.of(module), parts.take(key)
        has_exponents = text_of(own.get("scale_fmt")) == "ue8m0"
        scales = parts.take(name, (*FLOATS, torch.uint8) if has_exponents else FLOATS)
        if scales.encoding is torch.uint8:
            scales = replace(scales, encoding=torch.float8_e8m0fnu)
        if name == f"{key}_scale" and math.prod(scales.shape) == 1:
            # transformers stores an embedding so, even where the other weights have tiles.
            own = {**own, "weight_block_size": None}
        if (tile := _tile(parts, own, weight, scales)) is None:
            raise parts.misfit(name, f"the shape {list(scales.shape)}")
        # Under the same name, GPTQModel stores a divisor where the others store a factor.
        divides = own.get("weight_scale_semantics") is not None
        parts.tensors[key] = _fp8(weight, scales, *tile, divides)
        parts.drop(f"{key}_activation_scale")  # activations are not rounded to FP8 here


def _named_tile(parts: Parts, settings: Mapping[str, Any]) -> Any:
    tile = settings.get("weight_block_size")
    is_pair = isinstance(tile, list | tuple) and [type(n) for n in tile] == [int, int]
    if tile is not None and not (is_pair and min(tile) > 0 and tile[1] % 32 == 0):
        raise parts.unsupported(f"FP8 in blocks of {str(tile)[:40]}")
    return tile


def _tile(
    parts: Parts, settings: Mapping[str, Any], weight: StoredTensor, scales: StoredTensor
) -> tuple[int, int] | None:
    """Returns the rows and columns that share a scale, or None if the scales do not fit."""
    *outer, rows, length = weight.shape
    count, named = math.prod(scales.shape) / math.prod(outer), _named_tile(parts, settings)
    if named is None and count in (1, rows):
        return (rows if count == 1 else 1), length
    height, width = named or _USUAL_TILE
    grid = (*outer, -(-rows // height), -(-length // width))
    fits = [n for n in scales.shape if n != 1] == [n for n in grid if n != 1]
    return (height, width) if fits else None


def join_mxfp4(parts: Parts, settings: Settings) -> None:
    """Joins each weight as a transposed view, which is how transformers multiplies by it."""
    for key in parts.prefixes("_blocks"):
        codes = parts.take(f"{key}_blocks", [torch.uint8], (-1, -1, -1, 16))
        stored = _mxfp4(codes, parts.take(f"{key}_scales", [torch.uint8], codes.shape[:3]))
        (experts, rows, length), (step, _, _) = stored.shape, stored.stride
        shape, stride = (experts, length, rows), (step, 1, length)
        parts.tensors[key] = StoredTensor(stored.extent, stored.encoding, shape, stride)


def _fp8(
    weight: StoredTensor, scales: StoredTensor, height: int, width: int, divides: bool
) -> StoredTensor:
    rows, length = weight.shape[-2:]
    quant_type = QUANT_TYPES["FP8/32" if width % 128 and width < length else "FP8/128"]
    down, across = -(-rows // height), -(-length // width)
    scale_bytes = across * int(scales.encoding.itemsize)

    def band(row: Any) -> Any:
        return row // rows * down + row % rows // height

    def sources(wanted: range) -> list[Extent]:
        bands = range(band(wanted.start), band(wanted.stop - 1) + 1)
        return [part_of(weight.extent, wanted, length), part_of(scales.extent, bands, scale_bytes)]

    def build(wanted: range, found: list[Bytes], out: Bytes) -> None:
        table = floats_of(found[1], scales).reshape(-1, across)
        table = numpy.reciprocal(table) if divides else table
        table = table[:, numpy.arange(0, length, quant_type.block) // width]
        bands = band(numpy.arange(wanted.start, wanted.stop)) - band(wanted.start)
        fill(quant_type, out, 0, table[bands])
        fill_codes(quant_type, out, 4, found[0])

    return assembled(quant_type, weight.shape, 1, sources, build)


def _mxfp4(codes: StoredTensor, scales: StoredTensor) -> StoredTensor:
    quant_type, blocks = QUANT_TYPES["MXFP4/paired"], scales.shape[2]

    def sources(wanted: range) -> list[Extent]:
        return [part_of(codes.extent, wanted, 16 * blocks), part_of(scales.extent, wanted, blocks)]

    def build(wanted: range, found: list[Bytes], out: Bytes) -> None:
        fill(quant_type, out, 0, found[1].reshape(-1, blocks))
        fill_codes(quant_type, out, 1, found[0])

    return assembled(quant_type, (*scales.shape[:2], 32 * blocks), 1, sources, build)
