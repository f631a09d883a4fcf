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
_LEVELS = tl.constexpr(4096)  # the most values that a code or a factor is looked up among
_ROWS = 8

# Fused, `code * scale - minimum` would round once where the CPU rounds twice, so that a weight
# would depend on where it lies, and one that is zero would not be. Sums ask for `tl.fma` instead.
OPTIONS = {"enable_fp_fusion": False}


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
    """Loads the code, the factor or the minimum's factor. A field's entry is 8 * byte + shift."""
    LOW: tl.constexpr = FORM[6 + 4 * WHICH]
    HIGH: tl.constexpr = FORM[7 + 4 * WHICH]
    ZERO: tl.constexpr = FORM[8 + 4 * WHICH]
    HAS_LEVELS: tl.constexpr = FORM[9 + 4 * WHICH]
    fields, levels = fields + 2 * WHICH * _CHUNK, levels + WHICH * _LEVELS
    bits = tl.zeros(mask.shape, tl.int32)
    if LOW > 0:
        entry = tl.load(fields + places)
        byte = tl.load(blocks + (entry >> 3), mask=mask, other=0).to(tl.int32)
        bits += (byte >> (entry & 7)) & ((1 << LOW) - 1)
    if HIGH > 0:
        entry = tl.load(fields + _CHUNK + places)
        byte = tl.load(blocks + (entry >> 3), mask=mask, other=0).to(tl.int32)
        bits += ((byte >> (entry & 7)) & ((1 << HIGH) - 1)) << LOW
    return tl.load(levels + bits) if HAS_LEVELS else (bits - ZERO).to(tl.float32)


@triton.jit
def _float(start: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Loads a scale or a minimum byte by byte, since blocks are not aligned."""
    bits = tl.load(start, mask=mask, other=0).to(tl.int32)
    if KIND == 2:
        value = tl.where(bits < 2, (bits + 1) << 21, (bits - 1) << 23).to(tl.float32, bitcast=True)
    else:
        for index in tl.static_range(1, 2 + 2 * KIND):
            bits |= tl.load(start + index, mask=mask, other=0).to(tl.int32) << (8 * index)
        if KIND == 1:
            value = bits.to(tl.float32, bitcast=True)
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
    fields = torch.zeros((3, 2, _CHUNK.value), dtype=torch.int32, device="cpu")
    levels = torch.zeros((3, _LEVELS.value), dtype=torch.float32, device="cpu")
    numbers = layout.code, layout.factor, layout.minimum_factor
    for index, tables in enumerate(tables_of(quant_type, fields.device)):
        for row, places, shifts in zip(fields[index], tables.bytes, tables.shifts, strict=False):
            row[: len(places)] = 8 * places + shifts
        levels[index, : len(tables.levels)] = tables.levels
        low_bits, high_bits = [*tables.widths, 0, 0][:2]
        form += [low_bits, high_bits, numbers[index].zero, int(bool(numbers[index].levels))]
    on_device = {"fields": fields.to(device), "levels": levels.to(device)}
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
