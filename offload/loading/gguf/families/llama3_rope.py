"""Recovers the settings of Llama 3's rotary scaling from the factors that a file has instead."""

import math
from typing import Any

_TOLERANCE = 1e-4  # The converter computes the factors in float32.


def llama3_rope(factors: list[float], base: float, context: int) -> dict[str, Any] | None:
    """Returns rotary settings that give these factors, or None if Llama 3's rule cannot.

    That rule keeps a frequency that turns often within the original context, and slows one that
    turns rarely. The share that it keeps of those between is linear in the number of turns. Only
    that line matters, so `context` need not be the original context.
    """
    most, count = max(factors), len(factors)
    if min(factors) < 1 - _TOLERANCE or most <= 1:
        return None
    turns = [context * base ** (-index / count) / (2 * math.pi) for index in range(count)]
    kept = [(most / each - 1) / (most - 1) for each in factors]
    # The line passes through two points of the slope, or through one and a neighbour.
    sloping = [index for index in range(count) if _TOLERANCE < kept[index] < 1 - _TOLERANCE]
    first = next(index for index in range(count) if kept[index] < 1 - _TOLERANCE)
    ends = [(sloping[0], sloping[-1])] if len(sloping) > 1 else []
    for start, end in ends or [(first - 1, first), (first, first + 1)]:
        if start < 0 or end >= count or kept[start] <= kept[end]:
            continue
        width = (turns[start] - turns[end]) / (kept[start] - kept[end])
        low = turns[end] - kept[end] * width
        found = (min(1, max(0, (each - low) / width)) for each in turns)
        if low > 0 and all(abs(a - b) < _TOLERANCE for a, b in zip(found, kept, strict=True)):
            return {
                "rope_type": "llama3",
                "factor": most,
                "low_freq_factor": low,
                "high_freq_factor": low + width,
                "original_max_position_embeddings": context,
            }
    return None
