"""Decodes and encodes blocks in torch, on any device. It is the reference for the other kernels."""

from functools import cache
from typing import NamedTuple

import torch

from offload.formats.encodings import QuantType
from offload.formats.layouts import LAYOUTS, Bits, Float, Number

BYTES_FOR_AN_ELEMENT = 24  # the most temporary memory that decoding one weight takes

_SIZES = {
    Float.HALF: torch.float16,
    Float.SINGLE: torch.float32,
    Float.EXPONENT: torch.uint8,
    Float.BFLOAT: torch.bfloat16,
}


class Field(NamedTuple):
    """A `Bits` as tensors, with an item for each element or group."""

    bytes: torch.Tensor
    shifts: torch.Tensor
    width: int
    next_bytes: torch.Tensor | None  # where it ends, if it ever runs on into another byte


class Tables(NamedTuple):
    """A `Number` as tensors. Its value is levels[bits], or with vectors levels[bits + starts]."""

    fields: list[Field]
    levels: torch.Tensor
    starts: torch.Tensor | None


@cache
def tables_of(quant_type: QuantType, device: torch.device) -> tuple[Tables, Tables, Tables, Tables]:
    """Returns the tables of the code, the factor, the minimum's factor and the sign."""
    layout, block = LAYOUTS[quant_type], quant_type.block
    with torch.inference_mode(False):
        return (
            _tables(layout.code, block, device),
            _tables(layout.factor, block // layout.group, device),
            _tables(layout.minimum_factor, block // layout.group, device),
            _tables(layout.sign, block, device),
        )


def _tables(number: Number, count: int, device: torch.device) -> Tables:
    fields = [_field(each, count, device) for each in number.fields]
    if not number.vectors:
        levels = number.levels or [code - number.zero for code in range(256)]
        return Tables(fields, torch.tensor(levels, dtype=torch.float32, device=device), None)
    table = number.vectors.table()
    starts = [number.vectors.column(i) * len(table) for i in range(count)]
    by_column = table.t().flatten().to(device, torch.float32)
    return Tables(fields, by_column, torch.tensor(starts, dtype=torch.int32, device=device))


def _field(bits: Bits, count: int, device: torch.device) -> Field:
    firsts, shifts = [*map(bits.byte, range(count))], [*map(bits.shift, range(count))]
    lasts = [at + (shift + bits.width > 8) for at, shift in zip(firsts, shifts, strict=True)]
    return Field(
        torch.tensor(firsts, device=device),
        torch.tensor(shifts, device=device).byte(),
        bits.width,
        None if lasts == firsts else torch.tensor(lasts, device=device),
    )


def decode(quant_type: QuantType, blocks: torch.Tensor) -> torch.Tensor:
    """Decodes [blocks, bytes] of uint8 into [blocks, elements] of float32."""
    layout = LAYOUTS[quant_type]
    code, factor, minimum_factor, sign = tables_of(quant_type, blocks.device)
    values = _number(code, blocks)
    if sign.fields:
        values *= _number(sign, blocks)
    values = values.view(len(blocks), -1, layout.group)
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
    for number, (fields, _, _) in zip(numbers, tables, strict=False):
        number = number.reshape(count, -1)
        for place, shift, width, _ in fields:
            field = (number & 2**width - 1).byte() << shift
            blocks.scatter_add_(1, place.expand(count, -1), field)
            number = number >> min(width, 7)
    for values, start in zip(floats, (layout.scale_at, layout.minimum_at or 0), strict=False):
        stored = values.reshape(count, 1).to(_SIZES[layout.kind]).contiguous().view(torch.uint8)
        blocks[:, start : start + stored.shape[1]] = stored
    return blocks


def _number(tables: Tables, blocks: torch.Tensor) -> torch.Tensor:
    if not tables.fields:
        return tables.levels[:1]
    bits, low = None, 0
    for place, shift, width, next_place in tables.fields:
        field = blocks.index_select(1, place)
        if next_place is not None:
            field = field | blocks.index_select(1, next_place).short() << 8
        field = field >> shift & 2**width - 1
        field = (field.short() if low + width > 8 else field) << low
        bits = field if bits is None else bits | field
        low += width
    assert bits is not None
    indices = bits.int() if tables.starts is None else bits + tables.starts
    return tables.levels.index_select(0, indices.flatten()).view(bits.shape)


def _float(blocks: torch.Tensor, start: int, kind: Float) -> torch.Tensor:
    if kind is Float.ABSENT:
        return blocks.new_ones((1, 1), dtype=torch.float32)
    if kind is Float.SCATTERED_HALF:
        tops = blocks[:, start + 1 : start + 8 : 2]
        return _float(tops[:, ::2] >> 4 | tops[:, 1::2] & 0xF0, 0, Float.HALF)
    if kind is Float.EXPONENT:
        exponent = blocks[:, start : start + 1].int()
        bits = torch.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
        return bits.view(torch.float32)
    size = _SIZES[kind].itemsize
    aligned = blocks.new_empty((len(blocks), size)).copy_(blocks[:, start : start + size])
    return aligned.view(_SIZES[kind]).float()
