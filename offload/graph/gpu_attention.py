"""Attention in a form that can be captured: over all of a layer's pages, with the new token's place
and the mask in slots that the host fills."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from offload.graph.executor import Cursors
from offload.graph.steps import Append, Attend, Recording

_HIDDEN = torch.finfo(torch.float32).min
_SINK_COLUMNS = 8  # of which one is used; the rows stay aligned
_SCRATCHES = 3


class CacheSlots:
    """The device tensors that tell a graph where the cache ends. Layers in step share them."""

    def __init__(
        self, recording: Recording, attends: list[Attend], operand: Callable[[Any], Any]
    ) -> None:
        self._device, self._attends, self._operand = recording.device, attends, operand
        self.release()

    def release(self) -> None:
        self._pages: dict[int, list[weakref.ref[Any]]] = {}
        self._leaders: dict[int, int] = {}
        self._places: dict[int, torch.Tensor] = {}
        self._masks: dict[tuple[int, int | None, int | None], torch.Tensor] = {}
        self._scratch: torch.Tensor | None = None

    def have_moved(self, layers: Any, cursors: Cursors) -> bool:
        return self._leaders != _leaders(layers, cursors) or any(
            self._pages[index][0]() is not layers[index].pages[0] for index in cursors
        )

    def fill(self, layers: Any, cursors: Cursors, leaves: list[Any]) -> None:
        if cursors and not self._leaders:
            with torch.inference_mode(False):
                self._allocate(layers, cursors, leaves)
        for leader, slot in self._places.items():
            slot.fill_(cursors[leader][1])
        for (leader, argument, window), slot in self._masks.items():
            first, place = cursors[leader]
            start = max(first, place + 1 - window) if window else first
            seen = slot.fill_(_HIDDEN)[..., start : place + 1]
            if argument is None:
                seen.zero_()
                continue
            mask = leaves[argument][..., -seen.shape[-1] :]
            if mask.ndim == 4 and mask.is_floating_point():
                seen.copy_(mask)
            else:
                seen.masked_fill_((mask[:, None, None] if mask.ndim == 2 else mask).bool(), 0)

    def append(self, step: Append) -> None:
        new = self._operand(step.ins[0]).movedim(2, 0)
        place = self._places[self._leaders[step.layer]]
        self._tokens(step.layer)[step.is_values].index_copy_(0, place, new)

    def attend(self, step: Attend) -> None:
        query, sinks, _, out = map(self._operand, (*step.ins, *step.outs))
        keys, values = (each.flatten(1, 2).transpose(0, 1) for each in self._tokens(step.layer))
        (groups, length, size), (batch, heads) = keys.shape, query.shape[:2]
        query = query.view(groups, -1, query.shape[-1])
        width = length if sinks is None else length + _SINK_COLUMNS

        def room(index: int, columns: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            assert self._scratch is not None
            flat = self._scratch[index].view(dtype)[: batch * heads * columns]
            return flat.view(batch, heads, 1, columns)

        scores = _multiply(query[..., :size], keys, room(0, length))
        if step.is_latent:
            scores += _multiply(query[..., size:], values, room(1, length))
            values = keys
        scale, softcap = step.scoring[:2]
        if softcap:
            scores.mul_(scale / softcap).tanh_()
        mask, wide = self._masks[self._leaders[step.layer], step.mask, step.window], room(1, width)
        torch.add(mask, scores, alpha=softcap or scale, out=wide[..., :length])
        if sinks is not None:
            wide[..., length:].fill_(_HIDDEN)[..., 0, 0].copy_(sinks)
        weights = torch._softmax(wide, -1, False, out=room(2, width))[..., :length]
        if values.dtype is not weights.dtype or width != length:
            weights = room(0, length, values.dtype).copy_(weights)
        torch.bmm(weights.view(groups, -1, length), values, out=out.view(groups, -1, out.shape[-1]))

    def _tokens(self, layer: int) -> list[torch.Tensor]:
        pages: list[Any] = [each() for each in self._pages[layer]]
        return [each.tokens(0, each.capacity) for each in pages]

    def _allocate(self, layers: Any, cursors: Cursors, leaves: list[Any]) -> None:
        leaders, most = _leaders(layers, cursors), 0
        self._pages = {index: [*map(weakref.ref, layers[index].pages)] for index in cursors}
        for leader in set(leaders.values()):
            self._places[leader] = torch.empty(1, dtype=torch.long, device=self._device)
        for step in self._attends:
            batch, heads = step.ins[0].shape[:2]
            length = layers[step.layer].pages[0].capacity
            most = max(most, math.prod((batch, heads, length + _SINK_COLUMNS)))
            if (key := (leaders[step.layer], step.mask, step.window)) not in self._masks:
                given = None if step.mask is None else leaves[step.mask]
                mask_heads = given.shape[1] if given is not None and given.ndim == 4 else 1
                shape = (batch, mask_heads, 1, length)
                self._masks[key] = torch.empty(shape, dtype=torch.float32, device=self._device)
        self._scratch = torch.empty((_SCRATCHES, most), dtype=torch.float32, device=self._device)
        self._leaders = leaders


def _leaders(layers: Any, cursors: Cursors) -> dict[int, int]:
    first: dict[Any, int] = {}
    return {
        index: first.setdefault((cursor, layers[index].pages[0].capacity), index)
        for index, cursor in cursors.items()
    }


def _multiply(query: torch.Tensor, keys: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Scores stay in float32, since 16 bits would round large ones coarsely."""
    out = scores.view(len(keys), -1, keys.shape[1])
    if query.dtype is out.dtype:
        torch.bmm(query, keys.mT, out=out)
    else:
        torch.bmm(query, keys.mT, out_dtype=out.dtype, out=out)
    return scores
