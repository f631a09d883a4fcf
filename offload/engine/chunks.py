"""Chunked prefill: runs a long prompt a part at a time."""

import inspect
from itertools import pairwise
from typing import Any

import torch

from offload.activations.budget import ActivationBudget
from offload.activations.context import APPENDING_LAYERS, continues_states, longest_split
from offload.activations.footprint import Call
from offload.engine.images.chunking import ImageChunks
from offload.engine.inputs import Invocation
from offload.engine.kv_tiers import KvTiers
from offload.integrations.keywords import CACHE_NAMES, TOKEN_AXES, asks, used_names
from offload.kv_cache import caches
from offload.kv_cache.recurrent import has_states

_CHUNKABLE = {
    *TOKEN_AXES,
    *CACHE_NAMES,
    *("attention_mask", "use_cache", "logits_to_keep", "return_dict", "output_hidden_states"),
}


class ChunkedPrefill:
    """Splits one call of `forward` into several, and joins their outputs."""

    def __init__(
        self, model: Any, cache_name: str, activation_budget: ActivationBudget, kv_tiers: KvTiers
    ) -> None:
        self._activation_budget, self._kv_tiers = activation_budget, kv_tiers
        self._cache_name, self._images = cache_name, ImageChunks(model)
        self._longest, self._is_recurrent = longest_split(model), continues_states(model)
        names = inspect.signature(model.forward).parameters
        self._picks_logits = "logits_to_keep" in names
        # Left to itself, a hybrid such as Bamba would count each chunk's positions from zero.
        self._needs_positions = self._is_recurrent and "position_ids" in names

    def can_split(self, model: Any, given: dict[str, Any], call: Call, cache: Any) -> bool:
        """Whether chunks would give the same answer as this call does."""
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        mask_shape = call.batch, call.past + call.length
        return (
            not call.sequences
            and call.past + call.length <= self._longest
            and used_names(given) <= _CHUNKABLE | self._images.splittable_names(given, call.past)
            and not call.keeps_attentions
            and not asks(model, given, "output_router_logits")
            and not model.training
            and not isinstance(given.get("logits_to_keep"), torch.Tensor)
            and (mask is None or getattr(mask, "shape", ()) == mask_shape)
            and all(map(self._takes_chunks, caches.layers_of(cache)))
            # A multimodal model works out positions from the whole input.
            and (positions is not None or not model.config.sub_configs)
            and (mask is not None or positions is None or _is_one_sequence(positions))
        )

    def _takes_chunks(self, layer: Any) -> bool:
        return type(layer) in APPENDING_LAYERS or (self._is_recurrent and has_states(layer))

    def _bounds(self, length: int, chunk: int) -> list[int]:
        """A recurrent layer takes a lone token for a decoded one: it ignores the padding mask, and
        Mamba-2 does not limit the time step. So its last chunk has at least two."""
        starts = [*range(0, length, chunk)]
        if self._is_recurrent and length > chunk > 2:
            starts[-1] = min(starts[-1], length - 2)
        return [*starts, length]

    def run(
        self, invocation: Invocation, call: Call, cache: Any, chunk: int, is_callers_cache: bool
    ) -> Any:
        model, given, cache_name = invocation.model, invocation.given, self._cache_name
        if self._needs_positions and given.get("position_ids") is None:
            positions = torch.arange(call.past, call.past + call.length, device=model.device)
            given = given | {"position_ids": positions[None]}
        common = {name: value for name, value in given.items() if name not in CACHE_NAMES}
        common |= {"use_cache": True, "return_dict": True}
        first_kept = call.length - call.logit_rows
        logits, states = _Joined(call.logit_rows), list[_Joined]()
        for start, end in pairwise(self._images.bounds(given, self._bounds(call.length, chunk))):
            count = end - start
            part = common | {cache_name: cache} | self._images.part_of(given, call.past, start, end)
            for name, axis in TOKEN_AXES.items():
                if given.get(name) is not None:
                    part[name] = given[name].narrow(axis, start, count)
            if given.get("attention_mask") is not None:
                part["attention_mask"] = given["attention_mask"][:, : call.past + end]
            if self._picks_logits:
                # With no index at all, the head's weight is not read.
                part["logits_to_keep"] = torch.arange(count)[max(0, first_kept - start) :]
            if start:
                self._kv_tiers.expect_again(cache)
            output = invocation.forward(**part)
            cache = output[cache_name]
            caches.grow_in_place(cache)
            self._activation_budget.make_room(cache, call)
            logits.append(output.logits)
            for index, state in enumerate(output.get("hidden_states") or ()):
                if index == len(states):
                    states.append(_Joined(call.length))
                states[index].append(state)
        returns_cache = is_callers_cache or asks(model, given, "use_cache")
        fields = dict(output, logits=logits.whole)
        fields[cache_name] = cache if returns_cache else None
        if states:
            fields["hidden_states"] = tuple(state.whole for state in states)
        output = type(output)(**fields)
        return output if asks(model, given, "return_dict") else output.to_tuple()


def _is_one_sequence(positions: torch.Tensor) -> bool:
    """Without a mask, positions that restart mark sequences that are packed together. Three rotary
    axes, which stand still within an image, mark nothing."""
    return (positions.ndim == 3 and len(positions) == 3) or bool((positions.diff() == 1).all())


class _Joined:
    """Joins chunks along the token axis without holding them twice."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._filled = 0
        self.whole = torch.empty(0)

    def append(self, part: torch.Tensor) -> None:
        if not self._filled:
            self.whole = part.new_empty((*part.shape[:-2], self._length, part.shape[-1]))
        self.whole[..., self._filled : self._filled + part.shape[-2], :] = part
        self._filled += part.shape[-2]
