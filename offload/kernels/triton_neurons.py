"""Triton kernels for one token and the neurons that it needs. The others' rows are not loaded."""

import torch
import triton
import triton.language as tl

_NEURONS, _SUMMED_NEURONS, _COLUMNS = 8, 64, 256
_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns unless this is chosen


@triton.jit
def dots_kernel(
    rows: tl.tensor,
    x: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    count: int,
    stride: int,
    HIDDEN: tl.constexpr,
    NEURONS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    neurons, part = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS), tl.program_id(1)
    is_needed = tl.load(mask + neurons, mask=neurons < count, other=0) != 0
    starts = rows + neurons.to(tl.int64) * stride + part * HIDDEN
    sums = tl.zeros((NEURONS, COLUMNS), tl.float32)
    for first in range(0, HIDDEN, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        is_loaded = is_needed[:, None] & (columns < HIDDEN)[None, :]
        weights = tl.load(starts[:, None] + columns[None, :], mask=is_loaded, other=0)
        values = tl.load(x + columns, mask=columns < HIDDEN, other=0)
        sums += weights.to(tl.float32) * values.to(tl.float32)[None, :]
    tl.store(out + part * count + neurons, tl.sum(sums, 1), mask=neurons < count)


@triton.jit
def sum_kernel(
    rows: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    count: int,
    stride: int,
    HIDDEN: tl.constexpr,
    NEURONS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    neurons = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own = tl.load(factors + neurons, mask=neurons < count, other=0)
    starts = rows + (neurons.to(tl.int64) + 1) * stride - HIDDEN
    is_loaded = (own != 0)[:, None] & (columns < HIDDEN)[None, :]
    weights = tl.load(starts[:, None] + columns[None, :], mask=is_loaded, other=0)
    sums = tl.sum(weights.to(tl.float32) * own[:, None], 0)
    tl.store(out + tl.program_id(0) * HIDDEN + columns, sums, mask=columns < HIDDEN)


def dots(rows: torch.Tensor, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Returns x's dot products as float32 [gate and up, neurons], zero outside the mask."""
    count, stride = rows.shape
    hidden = x.shape[-1]
    out = x.new_empty((stride // hidden - 1, count), dtype=torch.float32)
    operands = rows, x.contiguous(), mask.view(torch.uint8), out, count, stride
    grid = triton.cdiv(count, _NEURONS), len(out)
    dots_kernel[grid](*operands, hidden, _NEURONS, _COLUMNS, **_OPTIONS)
    return out


def weighted_sum(rows: torch.Tensor, factors: torch.Tensor, hidden: int) -> torch.Tensor:
    """Returns the sum of the neurons' down columns, each times its float32 factor."""
    count, stride = rows.shape
    grid = triton.cdiv(count, _SUMMED_NEURONS), triton.cdiv(hidden, _COLUMNS)
    out = factors.new_empty((grid[0], hidden))
    sum_kernel[grid](
        rows, factors, out, count, stride, hidden, _SUMMED_NEURONS, _COLUMNS, **_OPTIONS
    )
    return out.sum(0)


def check(device: torch.device) -> None:
    """Raises unless both kernels agree with torch."""
    generator = torch.Generator().manual_seed(0)
    count, hidden = 75, 300
    rows, x, factors = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
        for shape in ((count, 3, hidden), (1, hidden), (1, count))
    )
    mask, rows = factors > 0, rows.half()
    flat, wide = rows.view(count, -1), rows.float()
    found = dots(flat, x, mask), weighted_sum(flat, factors * mask, hidden)
    expected = (wide[:, :2] * x).sum(2).t() * mask, (wide[:, 2] * (factors * mask).t()).sum(0)
    if not all(torch.allclose(*pair, atol=1e-3) for pair in zip(found, expected, strict=True)):
        raise ArithmeticError("the kernels give wrong values")
