"""Quantizes weights, by finding the scales and codes that come closest to them."""

import torch

from offload.formats import bit_fields
from offload.formats.encodings import QuantType
from offload.formats.layouts import LAYOUTS, Float, Layout, Number

_STRETCHES = (-0.5, 0.0, 0.5, 1.0)  # more steps than the codes have, which clips a group's ends
_LARGEST_HALF = 65504


def pack(quant_type: QuantType, values: torch.Tensor) -> torch.Tensor:
    """Quantizes finite float32 [rows, length] into uint8 [rows, bytes]."""
    layout, rows = LAYOUTS[quant_type], len(values)
    blocks = torch.nn.functional.pad(values, (0, -values.shape[1] % quant_type.block))
    blocks = blocks.reshape(-1, quant_type.block)
    if layout.minimum_at is not None:
        numbers, floats = _affine(layout, blocks.view(len(blocks), -1, layout.group))
    elif quant_type.keeps_bf16:
        numbers, floats = _float12(blocks)
    elif layout.code.fields[0].width == 8:
        # bitsandbytes has one scale for a whole row.
        spread = values if layout.kind is Float.SINGLE else blocks
        largest = spread.abs().amax(1, keepdim=True)
        largest = largest.repeat_interleave(len(blocks) // len(spread), 0)
        scale = _storable(layout, largest / 127)
        numbers, floats = [_codes(blocks, scale, -127, 127).char().view(torch.uint8)], [scale]
    else:
        largest = blocks.abs().amax(1, keepdim=True)
        numbers, floats = [_nearest(layout.code, blocks * _inverse(largest))], [largest]
    return bit_fields.encode(quant_type, numbers, floats).view(rows, -1)


def _float12(blocks: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Under its block's highest power of two, a bfloat16 is a half of which four bits are zero.
    Only one that is 2^14 times below that power loses its last bits."""
    most = torch.finfo(torch.bfloat16).max
    values = blocks.clamp(-most, most).bfloat16().float()
    exponents = (values.abs().amax(1, keepdim=True).view(torch.int32) >> 23).clamp_(min=1)
    halves = values.div_((exponents << 23).view(torch.float32)).half().view(torch.int16)
    return [((halves & 0x7FFF) + 4 >> 3) | (halves >> 4 & 0x800)], [exponents + 1]


def _affine(layout: Layout, groups: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    top = _top(layout.code)
    steps, lows = _fit(groups, top)
    if not layout.factor.fields:
        steps, lows = _storable(layout, steps), _storable(layout, lows)
        return [_codes(groups - lows, steps, 0, top).byte()], [steps, lows]
    most = _top(layout.factor)
    scale = _storable(layout, steps.amax(1, keepdim=True) / most)
    minimum = _storable(layout, -lows.amin(1, keepdim=True) / most)
    factors, minimum_factors = _codes(steps, scale, 0, most), _codes(-lows, minimum, 0, most)
    codes = _codes(groups + minimum * minimum_factors, scale * factors, 0, top)
    return [codes.byte(), factors.byte(), minimum_factors.byte()], [scale, minimum]


def _fit(groups: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each group's step and its lowest value, which is never positive. Of a few ways to
    round, it takes the one with the least squared error, in which large weights count for more."""
    squares = groups.square()
    importance = groups.abs().add_(squares.mean(-1, keepdim=True).sqrt_()).add_(1e-30)
    importance /= importance.sum(-1, keepdim=True)
    weighted = importance * groups
    mean = weighted.sum(-1, keepdim=True)
    low = groups.amin(-1, keepdim=True).clamp_(max=0)
    span, raised = groups.amax(-1, keepdim=True) - low, groups - low
    best = [torch.full_like(low, torch.inf), span / top, low]
    for stretch in _STRETCHES:
        codes = _codes(raised, span / (top + stretch), 0, top)
        both, scaled = (weighted * codes).sum(-1, keepdim=True), importance * codes
        first, second = scaled.sum(-1, keepdim=True), scaled.mul_(codes).sum(-1, keepdim=True)
        step = (both - first * mean) * _inverse((second - first.square()).clamp_(min=1e-4))
        start = (mean - step * first).clamp_(max=0)
        step = ((both - start * first) * _inverse(second)).clamp_(min=0)
        # The squared error, less what is the same for every way.
        error = step * (step * second + 2 * (start * first - both)) + start * (start - 2 * mean)
        is_better = error < best[0]
        found = error, step, start
        best = [torch.where(is_better, new, old) for new, old in zip(found, best, strict=True)]
    return best[1], best[2]


def _nearest(code: Number, values: torch.Tensor) -> torch.Tensor:
    levels, order = values.new_tensor(code.levels).sort(stable=True)
    return order.byte()[torch.bucketize(values, (levels[1:] + levels[:-1]) / 2, out_int32=True)]


def _codes(values: torch.Tensor, step: torch.Tensor, least: int, most: int) -> torch.Tensor:
    return (values * _inverse(step)).round_().clamp_(least, most)


def _inverse(values: torch.Tensor) -> torch.Tensor:
    return torch.where(values > 1e-36, values.reciprocal(), 0)


def _storable(layout: Layout, values: torch.Tensor) -> torch.Tensor:
    is_half = layout.kind is Float.HALF
    return values.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().float() if is_half else values


def _top(number: Number) -> int:
    return 2 ** sum(field.width for field in number.fields) - 1
