"""Decodes and encodes blocks in torch, on any device. It is the reference for the other kernels."""

from functools import cache
from typing import NamedTuple

import torch

from offload.formats.encodings import QuantType
from offload.formats.layouts import LAYOUTS, Float, Number

BYTES_FOR_AN_ELEMENT = 24  # the most temporary memory that decoding one weight takes

_SIZES = {Float.HALF: torch.float16, Float.SINGLE: torch.float32, Float.EXPONENT: torch.uint8}


class Tables(NamedTuple):
    """A `Number` as tensors: the byte, shift and width of each field, and the codebook."""

    bytes: list[torch.Tensor]
    shifts: list[torch.Tensor]
    widths: list[int]
    levels: torch.Tensor


@cache
def tables_of(quant_type: QuantType, device: torch.device) -> tuple[Tables, Tables, Tables]:
    """Returns the tables of the code, the factor and the minimum's factor."""

    def tables(number: Number, count: int) -> Tables:
        fields, places = number.fields, range(count)
        levels = number.levels or [code - number.zero for code in range(256)]
        return Tables(
            [torch.tensor([*map(each.byte, places)], device=device) for each in fields],
            [torch.tensor([*map(each.shift, places)], device=device).byte() for each in fields],
            [each.width for each in fields],
            torch.tensor(levels, dtype=torch.float32, device=device),
        )

    layout = LAYOUTS[quant_type]
    groups = quant_type.block // layout.group
    with torch.inference_mode(False):
        factors = tables(layout.factor, groups), tables(layout.minimum_factor, groups)
        return tables(layout.code, quant_type.block), *factors


def decode(quant_type: QuantType, blocks: torch.Tensor) -> torch.Tensor:
    """Decodes [blocks, bytes] of uint8 into [blocks, elements] of float32."""
    layout = LAYOUTS[quant_type]
    code, factor, minimum_factor = tables_of(quant_type, blocks.device)
    values = _number(code, blocks).view(len(blocks), -1, layout.group)
    values *= (_float(blocks, layout.scale_at, layout.kind) * _number(factor, blocks))[..., None]
    if layout.minimum_at is not None:
        minimum = _float(blocks, layout.minimum_at, layout.kind) * _number(minimum_factor, blocks)
        values -= minimum[..., None]
    return values.view(len(blocks), -1)


def encode(
    quant_type: QuantType, numbers: list[torch.Tensor], floats: list[torch.Tensor]
) -> torch.Tensor:
    """Returns [blocks, bytes] of uint8. `numbers` are the bits of the codes and of any factors, and
    `floats` the scale and any minimum. Each has a row for each block."""
    layout, count = LAYOUTS[quant_type], len(numbers[0])
    blocks = numbers[0].new_zeros((count, quant_type.block_bytes), dtype=torch.uint8)
    tables = tables_of(quant_type, blocks.device)
    for number, (places, shifts, widths, _) in zip(numbers, tables, strict=False):
        number = number.reshape(count, -1)
        for place, shift, width in zip(places, shifts, widths, strict=True):
            field = (number & 2**width - 1).byte() << shift
            blocks.scatter_add_(1, place.expand(count, -1), field)
            number = number >> min(width, 7)
    for values, start in zip(floats, (layout.scale_at, layout.minimum_at or 0), strict=False):
        stored = values.reshape(count, 1).to(_SIZES[layout.kind]).contiguous().view(torch.uint8)
        blocks[:, start : start + stored.shape[1]] = stored
    return blocks


def _number(tables: Tables, blocks: torch.Tensor) -> torch.Tensor:
    if not tables.widths:
        return tables.levels[:1]
    bits, low = None, 0
    for place, shift, width in zip(tables.bytes, tables.shifts, tables.widths, strict=True):
        field = blocks.index_select(1, place) >> shift & 2**width - 1
        field = (field.short() if low + width > 8 else field) << low
        bits = field if bits is None else bits | field
        low += width
    assert bits is not None
    return tables.levels.index_select(0, bits.flatten().int()).view(bits.shape)


def _float(blocks: torch.Tensor, start: int, kind: Float) -> torch.Tensor:
    if kind is Float.EXPONENT:
        exponent = blocks[:, start : start + 1].int()
        bits = torch.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
        return bits.view(torch.float32)
    size = _SIZES[kind].itemsize
    aligned = blocks.new_empty((len(blocks), size)).copy_(blocks[:, start : start + size])
    return aligned.view(_SIZES[kind]).float()
