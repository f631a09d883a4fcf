"""Runs a batch's passes: sequences in a packed batch, or one alone, fused and with its draft."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import CacheLayerMixin

from offload.activations.context import longest_split, rope_switch
from offload.decoding.batching.request import Request
from offload.engine.packed_batch import PackedBatch, PackedSequence
from offload.engine.runtime import Runtime
from offload.integrations.keywords import CACHE_NAMES
from offload.integrations.model_facts import default_cache_layers, takes_dynamic_cache
from offload.kv_cache import caches
from offload.kv_cache.layers import SlidingLayer
from offload.kv_cache.recurrent import is_half_updated, is_recurrent


class Part(NamedTuple):
    """The tokens of a request that one pass reads."""

    request: Request
    tokens: int

    @property
    def is_last(self) -> bool:
        return self.tokens == self.request.unread


class Stepper:
    """Calls the model on parts of requests."""

    def __init__(self, model: Any, runtime: Runtime) -> None:
        self._model, self._runner = model, runtime.runner
        names = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in names), None)
        self._makes_cache = bool(
            self._cache_name and takes_dynamic_cache(model) and default_cache_layers(model.config)
        )
        self.is_recurrent = self._makes_cache and is_recurrent(self.new_cache(False))
        # Up to this length, a prompt may come in parts.
        self.longest_split = longest_split(model)
        self.rope_switch = rope_switch(model.config)
        self.can_pack = bool(
            (self.longest_split or self.is_recurrent)
            and self._makes_cache
            and runtime.settings.options.fuse
            and names.keys() >= {"position_ids", "logits_to_keep"}
        )
        self._packs_prompts = True
        self._drafting = ExitStack()
        self._drafted: Request | None = None

    def new_cache(self, keeps_windows: bool) -> Any:
        """Returns an empty KV cache, or None if the model must make its own."""
        if not self._makes_cache:
            return None
        cache = caches.new_cache(self._model.config)
        for layer in cache.layers:
            if keeps_windows and isinstance(layer, SlidingLayer):
                layer.record_past = True
        return cache

    def may_be_packed(self, part: Part) -> bool:
        request = part.request
        if not self.can_pack or request.runs_alone:
            return False
        if self.is_recurrent and request.is_decoding:
            return True
        return self._packs_prompts and len(request.ids) <= self.longest_split

    def give_up_packing(self, had_prompts: bool) -> None:
        """Stops packing after a batch that failed. If that had prompts, a hybrid may still pack
        its decoding steps."""
        if self.is_recurrent and had_prompts:
            self._packs_prompts = False
        else:
            self.can_pack = False

    def run(self, parts: Sequence[Part]) -> list[torch.Tensor]:
        """Runs one pass, and returns the logits of the parts that reach their sequence's end."""
        logits = self._run_packed(parts) if len(parts) > 1 else self._run_alone(parts[0])
        for request, tokens in parts:
            request.read += tokens if request.cache is not None else 0
        return logits

    def draft_for(self, request: Request | None) -> None:
        """Gives the draft to a request that has the passes to itself, or takes it back."""
        if request is self._drafted:
            return
        self._drafting.close()
        self._drafted = request
        if request and (speculation := self._runner.speculation):
            temperature = request.answerer.temperature
            settings = {"temperature": temperature, "do_sample": temperature > 0}
            if request.most_tokens:
                settings["max_new_tokens"] = request.most_tokens - request.answered
            ids = torch.tensor([request.ids])
            self._drafting.enter_context(speculation.answering(self._model, ids, settings.get))

    def _run_alone(self, part: Part) -> list[torch.Tensor]:
        request, start = part.request, part.request.read
        given: dict[str, Any] = {
            "input_ids": torch.tensor([request.ids[start : start + part.tokens]]),
            "position_ids": torch.arange(start, start + part.tokens)[None],
            "logits_to_keep": 1,
            "use_cache": True,
            "return_dict": True,
        }
        if request.cache is not None and self._cache_name:
            given[self._cache_name] = request.cache
        output = self._model(**self._runner.accepted(given))
        if request.cache is None:
            request.cache = output.get(self._cache_name)
        return [output.logits[0, -1]] if part.is_last else []

    def _run_packed(self, parts: Sequence[Part]) -> list[torch.Tensor]:
        batch = PackedBatch([PackedSequence(each.cache, each.read, count) for each, count in parts])
        ids, positions, ends = list[int](), list[int](), list[int]()
        for part in parts:
            start, end = part.request.read, part.request.read + part.tokens
            ids += part.request.ids[start:end]
            positions += range(start, end)
            if part.is_last:
                ends.append(len(ids) - 1)
        shape = (-1, 1) if batch.is_in_rows else (1, -1)
        output = self._model(
            input_ids=torch.tensor(ids).view(shape),
            position_ids=torch.tensor(positions).view(shape),
            logits_to_keep=1 if batch.is_in_rows else torch.tensor(ends, dtype=torch.long),
            use_cache=True,
            return_dict=True,
            **{str(self._cache_name): batch},
        )
        rows = output.logits.flatten(0, 1)
        return [rows[end] for end in ends] if batch.is_in_rows else list(rows)


def is_cache_intact(request: Request) -> bool:
    """Whether the request's cache is as it was before a pass that failed."""
    layers = caches.layers_of(request.cache)
    lengths = {int(each.get_seq_length()) for each in layers if isinstance(each, CacheLayerMixin)}
    return lengths == {request.read} and not is_half_updated(request.cache)
