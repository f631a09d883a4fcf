"""Triton kernels for quantized weights. One decoder serves every type, from its layout."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from offload.formats.bit_fields import tables_of
from offload.formats.encodings import QuantType
from offload.formats.layouts import LAYOUTS

_CHUNK = tl.constexpr(256)  # columns that are decoded together; a multiple of every block
_FIELDS = tl.constexpr(3)  # the most that a number has
_ROWS = 8

# Fused, `code * scale - minimum` would round once where the CPU rounds twice, so that a weight
# would depend on where it lies, and one that is zero would not be. Sums ask for `tl.fma` instead.
OPTIONS = {"enable_fp_fusion": False}


@triton.jit
def _field(
    blocks: tl.tensor,
    entries: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
    RUNS_ON: tl.constexpr,
) -> tl.tensor:
    entry = tl.load(entries)
    bits = tl.load(blocks + (entry >> 3), mask=mask, other=0).to(tl.int32)
    if RUNS_ON:
        bits |= tl.load(blocks + ((entry + WIDTH - 1) >> 3), mask=mask, other=0).to(tl.int32) << 8
    return (bits >> (entry & 7)) & ((1 << WIDTH) - 1)


@triton.jit
def _number(
    blocks: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    fields: tl.tensor,
    levels: tl.tensor,
    FORM: tl.constexpr,
    WHICH: tl.constexpr,
) -> tl.tensor:
    """Loads one of the numbers of `tables_of`. Its rows of `fields` are 8 * byte + shift for each
    field, and then where each element's levels start."""
    AT: tl.constexpr = 6 + 7 * WHICH
    FIRST: tl.constexpr = FORM[AT]
    SECOND: tl.constexpr = FORM[AT + 1]
    THIRD: tl.constexpr = FORM[AT + 2]
    RUNS_ON: tl.constexpr = FORM[AT + 3]
    ZERO: tl.constexpr = FORM[AT + 4]
    LEVELS_AT: tl.constexpr = FORM[AT + 5]
    HAS_VECTORS: tl.constexpr = FORM[AT + 6]
    entries = fields + (_FIELDS + 1) * WHICH * _CHUNK + places
    bits = tl.zeros(mask.shape, tl.int32)
    if FIRST > 0:
        bits += _field(blocks, entries, mask, FIRST, RUNS_ON)
    if SECOND > 0:
        bits += _field(blocks, entries + _CHUNK, mask, SECOND, RUNS_ON) << FIRST
    if THIRD > 0:
        bits += _field(blocks, entries + 2 * _CHUNK, mask, THIRD, RUNS_ON) << (FIRST + SECOND)
    if HAS_VECTORS:
        bits += tl.load(entries + _FIELDS * _CHUNK)
    return tl.load(levels + LEVELS_AT + bits) if LEVELS_AT >= 0 else (bits - ZERO).to(tl.float32)


@triton.jit
def _float(start: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Loads a scale or a minimum byte by byte, since blocks are not aligned. KIND is a `Float`."""
    bits = tl.zeros(mask.shape, tl.int32)
    if KIND == 4:
        for index in tl.static_range(4):
            top = tl.load(start + 2 * index + 1, mask=mask, other=0).to(tl.int32) >> 4
            bits |= top << (4 * index)
    elif KIND != 5:
        SIZE: tl.constexpr = 2 + 2 * (KIND == 1) - (KIND == 2)
        for index in tl.static_range(SIZE):
            bits |= tl.load(start + index, mask=mask, other=0).to(tl.int32) << (8 * index)
    if KIND == 1:
        value = bits.to(tl.float32, bitcast=True)
    elif KIND == 2:
        value = tl.where(bits < 2, (bits + 1) << 21, (bits - 1) << 23).to(tl.float32, bitcast=True)
    elif KIND == 3:
        value = (bits << 16).to(tl.float32, bitcast=True)
    elif KIND == 5:
        value = tl.full(mask.shape, 1, tl.float32)
    else:
        value = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return value


@triton.jit
def _decode(
    rows: tl.tensor,
    has_row: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    fields: tl.tensor,
    levels: tl.tensor,
    FORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a chunk as [row, group, element], and its columns. `arguments` builds FORM."""
    BLOCK: tl.constexpr = FORM[0]
    GROUP: tl.constexpr = FORM[2]
    starts = first + tl.arange(0, _CHUNK // GROUP)[None, :, None] * GROUP
    columns = starts + tl.arange(0, GROUP)[None, None, :]
    blocks = rows + starts // BLOCK * FORM[1]
    has_group, groups = has_row & (starts < length), starts % BLOCK // GROUP
    mask = has_row & (columns < length)
    values = _number(blocks, columns % BLOCK, mask, fields, levels, FORM, 0)
    if FORM[6 + 7 * 3] > 0:
        values *= _number(blocks, columns % BLOCK, mask, fields, levels, FORM, 3)
    factor = _number(blocks, groups, has_group, fields, levels, FORM, 1)
    values *= _float(blocks + FORM[4], has_group, FORM[3]) * factor
    if FORM[5] >= 0:
        factor = _number(blocks, groups, has_group, fields, levels, FORM, 2)
        values -= _float(blocks + FORM[5], has_group, FORM[3]) * factor
    return values, columns


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["stored"])
def expand_kernel(
    stored: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    row_bytes: tl.tensor,
    fields: tl.tensor,
    levels: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    first = tl.program_id(1) * _CHUNK
    values, columns = _decode(
        stored + rows * row_bytes, rows < count, first, length, fields, levels, FORM
    )
    tl.store(out + rows * length + columns, values, mask=(rows < count) & (columns < length))


@triton.jit(
    do_not_specialize=["count", "x_stride", "out_stride"],
    do_not_specialize_on_alignment=["stored", "x", "out"],
)
def matmul_kernel(
    stored: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    row_bytes: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    fields: tl.tensor,
    levels: tl.tensor,
    LENGTH: tl.constexpr,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    numbers = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    rows, token = numbers[:, None, None], tl.program_id(1)
    GROUP: tl.constexpr = FORM[2]  # Triton 3.6 takes no bare item of a tuple in a shape
    sums = tl.zeros((ROWS, _CHUNK // GROUP, GROUP), tl.float32)
    for first in range(0, LENGTH, _CHUNK):
        values, columns = _decode(
            stored + rows * row_bytes, rows < count, first, LENGTH, fields, levels, FORM
        )
        inputs = tl.load(x + token * x_stride + columns, mask=columns < LENGTH, other=0)
        sums = tl.fma(values, tl.broadcast_to(inputs.to(tl.float32), values.shape), sums)
    tl.store(out + token * out_stride + numbers, tl.sum(tl.sum(sums, 2), 1), mask=numbers < count)


@cache
def arguments(quant_type: QuantType, device: torch.device) -> dict[str, Any]:
    """Returns the keywords that describe a quant type to both kernels."""
    layout = LAYOUTS[quant_type]
    minimum_at = -1 if layout.minimum_at is None else layout.minimum_at
    form = [quant_type.block, quant_type.block_bytes, layout.group]
    form += [int(layout.kind), layout.scale_at, minimum_at]
    fields = torch.zeros((4, _FIELDS.value + 1, _CHUNK.value), dtype=torch.int32, device="cpu")
    numbers = layout.code, layout.factor, layout.minimum_factor, layout.sign
    levels: list[torch.Tensor] = []
    all_tables = tables_of(quant_type, fields.device)
    for number, tables, rows in zip(numbers, all_tables, fields, strict=True):
        for row, field in zip(rows, tables.fields, strict=False):
            row[: len(field.bytes)] = 8 * field.bytes + field.shifts
        if tables.starts is not None:
            rows[-1, : len(tables.starts)] = tables.starts
        widths = [*(each.width for each in tables.fields), 0, 0, 0][: _FIELDS.value]
        runs_on = any(each.next_bytes is not None for each in tables.fields)
        levels_at = sum(map(len, levels)) if number.levels or number.vectors else -1
        form += [*widths, int(runs_on), number.zero, levels_at, int(bool(number.vectors))]
        levels.append(tables.levels)
    on_device = {"fields": fields.to(device), "levels": torch.cat(levels).to(device)}
    return on_device | {"FORM": tuple(form), "ROWS": _ROWS}


def expand(quant_type: QuantType, stored: torch.Tensor, out: torch.Tensor) -> None:
    count, length = out.shape
    grid = -(-count // _ROWS), -(-length // _CHUNK.value)
    shared = arguments(quant_type, stored.device) | OPTIONS
    expand_kernel[grid](stored, out, count, length, stored.shape[1], **shared)


def multiply(
    quant_type: QuantType, x: torch.Tensor, stored: torch.Tensor, out: torch.Tensor
) -> None:
    """Sets out = x @ weight.T. Each row of `x` and of `out` must be contiguous."""
    count, row_bytes = stored.shape
    sizes = count, row_bytes, x.stride(0), out.stride(0)
    shared = arguments(quant_type, stored.device) | OPTIONS
    matmul_kernel[-(-count // _ROWS), len(x)](stored, x, out, *sizes, LENGTH=x.shape[1], **shared)
