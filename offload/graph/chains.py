"""Merges neighbouring `Map` steps into one, whose intermediate results never reach memory.

Between two matmuls the weights have pushed every buffer out of the CPU's caches, so a norm or a
gate costs about as much as the buffers that it touches.
"""

import math
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

import torch

from offload.graph.steps import Buffer, Chain, Link, Map, Recording, Step, Value

_MOST_LINKS, _MOST_VIEWS, _MOST_DIMENSIONS = 8, 10, 6  # as in csrc/steps/


def merge_chains(recording: Recording) -> None:
    steps, merged = recording.steps, list[Step]()
    last_use = {e.buffer: place for place, s in enumerate(steps) for e in _values(*s.ins, *s.outs)}
    last_use |= {each.buffer: len(steps) for each in _values(*recording.outputs)}
    first = 0
    while first < len(steps):
        step, end = steps[first], first + 1
        while _can_link(steps[first]) and end < len(steps) and _can_link(steps[end]):
            if not (chain := _chain_of(steps[first : end + 1], last_use, end)):
                break
            step, end = chain, end + 1
        merged.append(step)
        first = end
    recording.steps = merged


def _values(*operands: Any) -> list[Value]:
    return [each for each in operands if type(each) is Value]


def _can_link(step: Step) -> bool:
    if type(step) is not Map or not step.outs[0].dtype.is_floating_point:
        return False
    return all(e.shape and e.stride[-1] <= 1 for e in _values(*step.outs, *step.ins))


def _chain_of(maps: list[Any], last_use: dict[Buffer, int], last: int) -> Chain | None:
    """Returns the steps as one, if each element depends only on its like. The last has this place."""
    shape = _common_shape([step.outs[0].shape for step in maps])
    if shape is None or len(maps) > _MOST_LINKS:
        return None
    operands = [
        [_reshaped(e, shape) if type(e) is Value else e for e in (*step.outs, *step.ins)]
        for step in maps
    ]
    written = {out.buffer: out for out, *_ in operands}
    if any(written.get(e.buffer, e) != e for row in operands for e in _values(*row)):
        return None

    ins, made_by, links = list[Any](), dict[Value, int](), list[Link]()
    for step, (out, *own) in zip(maps, operands, strict=True):
        sources = []
        for each in own:
            if each in made_by:
                link = made_by[each]
                links[link] = links[link]._replace(rounds=each.dtype is torch.bfloat16)
                sources.append(-1 - link)
            else:
                if type(each) is not Value or each not in ins:
                    ins.append(each)
                sources.append(ins.index(each) if type(each) is Value else len(ins) - 1)
        made_by[out] = len(links)
        links.append(Link(step.function, tuple(sources), rounds=False))
    outs = [e for e in made_by if last_use[e.buffer] > last or not e.buffer.is_in_arena]
    if not outs or len(outs) + len(ins) > _MOST_VIEWS:
        return None
    return Chain((*outs,), (*ins,), (*links,), tuple(made_by[each] for each in outs))


def _common_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    """Returns the shape that each of these becomes when some of its dimensions are split."""
    if len({math.prod(each) for each in shapes}) > 1:
        return None
    cuts = sorted({1, *(cut for each in shapes for cut in accumulate(reversed(each), mul))})
    if len(cuts) > _MOST_DIMENSIONS or any(outer % inner for inner, outer in pairwise(cuts)):
        return None
    return tuple(outer // inner for inner, outer in pairwise(cuts))[::-1] or (1,)


def _reshaped(value: Value, shape: tuple[int, ...]) -> Value:
    dims = (each for each in zip(value.shape[::-1], value.stride[::-1], strict=True) if each[0] > 1)
    strides, left, step = [], 1, 0
    for size in reversed(shape):
        if left == 1:
            left, step = next(dims, (1, 0))
        strides.append(step)
        left, step = left // size, step * size
    return value._replace(shape=shape, stride=tuple(reversed(strides)))
