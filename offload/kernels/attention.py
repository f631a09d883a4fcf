"""softmax(query . keys) . values, without ever holding all of the scores."""

from typing import NamedTuple

import torch

from offload.base import native
from offload.base.sizes import MIB
from offload.kernels.levels import Level

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.int64: 2, torch.int32: 3, torch.bool: 4}
"""As in csrc/kernels/view.h."""
TILE_BYTES = 16 * MIB  # the most that the torch twin holds, unless one query's scores are more

View = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # address, type, shape, strides in bytes
NO_VIEW: View = (0, 0, (), ())

_BYTES_FOR_A_SCORE = 16


class Scoring(NamedTuple):
    scale: float
    softcap: float = 0
    is_causal: bool = False  # query i sees keys 0 to i


def is_native(level: Level, dtype: torch.dtype) -> bool:
    return level.index is not None and dtype in (torch.float32, torch.bfloat16)


def attend(
    level: Level,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scoring: Scoring,
) -> torch.Tensor:
    """From [batch, heads, tokens, size] to [batch, queries, heads, size]. Heads may share keys. The
    mask is boolean or is added, and broadcasts to the scores."""
    batch, heads, queries, _ = query.shape
    out = query.new_empty((batch, queries, heads, values.shape[-1]))
    if mask is not None:
        mask = mask.expand(batch, -1, queries, keys.shape[-2])
    is_known = all(each is None or each.dtype in TYPES for each in (mask, sinks))
    if not (query.is_cpu and is_known and is_native(level, query.dtype)):
        _attend_in_torch(query, keys, values, mask, sinks, scoring, out)
        return out
    keys, values = (each if each.stride(-1) == 1 else each.contiguous() for each in (keys, values))
    mask = None if mask is None else mask.expand(-1, heads, -1, -1)
    views = map(_view, (query, keys, values, out.transpose(1, 2), None, mask, sinks))
    is_additive = mask is not None and mask.is_floating_point()
    assert level.index is not None
    native.core.Attention(
        list(views), is_additive, scoring.is_causal, scoring.scale, scoring.softcap
    ).run(level.index, torch.get_num_threads())
    return out


def _view(tensor: torch.Tensor | None) -> View:
    if tensor is None:
        return NO_VIEW
    strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
    return tensor.data_ptr(), TYPES[tensor.dtype], tensor.shape, strides


def _attend_in_torch(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scoring: Scoring,
    out: torch.Tensor,
) -> None:
    """The native kernel's twin, a few queries at a time."""
    (batch, heads, queries, size), length = query.shape, keys.shape[-2]
    wide = torch.promote_types(query.dtype, torch.float32)
    step = max(1, TILE_BYTES // (_BYTES_FOR_A_SCORE * batch * heads * length))
    for start in range(0, queries, step):
        part = query[:, :, start : start + step] * scoring.scale
        scores = part.reshape(batch, keys.shape[1], -1, size) @ keys.mT
        scores = scores.view(batch, heads, -1, length).to(wide)
        if scoring.softcap:
            scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
        if mask is not None:
            own = mask[:, :, start : start + step]
            scores.add_(own) if own.is_floating_point() else scores.masked_fill_(~own, -torch.inf)
        if scoring.is_causal:
            later = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu_(start + 1)
            scores.masked_fill_(later, -torch.inf)
        highest = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(wide).min)
        totals = scores.sub_(highest).exp_().sum(-1, keepdim=True)
        if sinks is not None:
            totals += (sinks.view(-1, 1, 1) - highest).exp_()
        weights = scores.div_(totals.clamp_(min=1)).to(values.dtype)
        found = weights.view(batch, keys.shape[1], -1, length) @ values
        out[:, start : start + step] = found.view(batch, heads, -1, out.shape[-1]).transpose(1, 2)
