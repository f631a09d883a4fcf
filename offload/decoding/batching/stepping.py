"""Runs a batch's passes, with their draft tokens: sequences packed together, or one alone."""

import inspect
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import CacheLayerMixin

from offload.activations.context import longest_split, rope_switch
from offload.decoding.batching.drafters import Drafters
from offload.decoding.batching.images import ImageFeed, Reading
from offload.decoding.batching.request import Request
from offload.decoding.speculation.drafter import ALL_ROWS
from offload.decoding.speculation.limits import Limits
from offload.decoding.speculation.speculator import Speculator
from offload.engine.packed_batch import PackedBatch, PackedSequence
from offload.engine.packed_mixers import find_mixers
from offload.engine.runtime import Runtime
from offload.hybrid.planning.speculation import FUSED_CHAIN_TOKENS
from offload.integrations.keywords import CACHE_NAMES
from offload.integrations.model_facts import default_cache_layers, takes_dynamic_cache
from offload.kv_cache import caches
from offload.kv_cache.recurrent import is_half_updated, is_recurrent
from offload.kv_cache.rollback import Rollback
from offload.layers.adapters import AdaptedSequence, adapters_of
from offload.layers.time_steps import limited_mixers, unlimited_time_steps


class Part(NamedTuple):
    """The tokens of a request that one pass reads."""

    request: Request
    tokens: int
    draft: tuple[int, ...] = ()  # It follows them, if the request decodes.

    @property
    def is_last(self) -> bool:
        return self.tokens == self.request.unread

    @property
    def length(self) -> int:
        return self.tokens + len(self.draft)

    @property
    def ids(self) -> list[int]:
        start = self.request.read
        return [*self.request.ids[start : start + self.tokens], *self.draft]

    @property
    def reading(self) -> Reading:
        return Reading(self.request, self.length)

    @property
    def logit_rows(self) -> int:
        """How many of its last tokens need logits."""
        if self.request.is_scoring:
            return self.tokens
        return 1 + len(self.draft) if self.is_last else 0


class Pass(NamedTuple):
    """What came of running some parts."""

    logits: Sequence[torch.Tensor]  # each part's `logit_rows`
    draft_tokens: int
    was_verified: bool = False  # whether the model's own draft had the logits from an earlier pass
    is_typical: bool = True  # whether its time says how long the next of its size will take


class Stepper:
    """Calls the model on parts of requests."""

    def __init__(self, model: Any, runtime: Runtime, context: int | None) -> None:
        self._model, self._runner, self._context = model, runtime.runner, context
        self._ledger = runtime.parts.activation_budget.ledger
        names = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in names), None)
        self._makes_cache = bool(
            self._cache_name
            and model.can_generate()
            and takes_dynamic_cache(model)
            and default_cache_layers(model.config)
        )
        self.is_recurrent = self._makes_cache and is_recurrent(self.new_cache(False))
        # Up to this length, a prompt may come in parts.
        self.longest_split = longest_split(model)
        # A lone token would skip neurons as a decoding step does, while a prompt uses them all.
        self.shortest_chunk = 2 if runtime.settings.options.sparsity else 1
        self.rope_switch = rope_switch(model.config)
        self.can_pack = bool(
            (self.longest_split or self.is_recurrent)
            and self._makes_cache
            and runtime.settings.options.fuse
            and names.keys() >= {"position_ids", "logits_to_keep"}
        )
        # Up to this length, tokens may come in chains. An answer's last token is never read.
        self._longest_chained = min(Limits.of(model).length, (context or math.inf) - 1)
        self._limited_mixers = limited_mixers(model) if self.is_recurrent else []
        self._mixers = find_mixers(model) if self.is_recurrent else {}
        self._adapters = adapters_of(model)
        self._packs_prompts = self._fuses_packs = True
        self.images = ImageFeed(model, runtime)
        self._drafting = ExitStack()
        self.drafted: Request | None = None
        speculation = self._runner.speculation
        self._speculator = speculation if isinstance(speculation, Speculator) else None
        vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
        network = self._speculator.network if self._speculator and self._longest_chained else None
        self.drafters = Drafters(network, vocabulary or math.inf)

    @property
    def itemsize(self) -> int:
        """The bytes of an activation."""
        return int(self._model.dtype.itemsize)

    def new_cache(self, keeps_windows: bool) -> Any:
        """Returns an empty KV cache, or None if the model must make its own."""
        return caches.new_cache(self._model.config, keeps_windows) if self._makes_cache else None

    def may_be_packed(self, part: Part) -> bool:
        request = part.request
        if not self.can_pack or request.runs_alone or not self.images.may_be_packed(part.reading):
            return False
        if self.is_recurrent and request.is_decoding and not request.lacking:
            return True
        return self._packs_prompts and len(request.ids) <= self.longest_split

    def packs_of(self, parts: Sequence[Part]) -> list[list[Part]]:
        """Divides parts that may be packed among passes, since some adapters need their own."""
        packs: dict[int | None, list[Part]] = {}
        for part in parts:
            key = self._adapters.group_of(part.request.adapter) if self._adapters else None
            packs.setdefault(key, []).append(part)
        return list(packs.values())

    def give_up_packing(self, had_prompts: bool) -> None:
        """Stops packing after a batch that failed. If that had prompts, a hybrid may still pack
        its decoding steps."""
        if self.is_recurrent and had_prompts:
            self._packs_prompts = False
        else:
            self.can_pack = False

    def stop_fusing_packs(self) -> bool:
        """Frees the programs of packed batches, and makes none until `resume_fusing_packs`. Returns
        whether that has freed any memory."""
        fuser = self._runner.fusers.of(self._model) if self._runner.fusers else None
        had_programs = bool(fuser and fuser.release_packs())
        self._fuses_packs &= not had_programs
        return had_programs

    def resume_fusing_packs(self) -> None:
        self._fuses_packs = True

    def room_for_drafts(self, request: Request, is_packed: bool) -> float:
        """Returns how many tokens the model can take after those of a request that decodes."""
        if (request is self.drafted and self._speculator) or self.drafters.is_in_prompt(request):
            return 0
        if is_packed and not self._packs_prompts:  # A chain is packed as a part of a prompt is.
            return 0
        return self._longest_chained - len(request.ids)

    def share_claims(self, tokens: int) -> None:
        """Has the passes of up to so many tokens share one claim, so that few weights come and go
        while the lengths of chains vary."""
        self._runner.steady_length = tokens

    def run(self, parts: Sequence[Part]) -> Pass:
        """Runs one pass. Each part must then be given to `settle`, before the next pass."""
        drafted = [each for each in parts if each.draft]
        self.images.encode([each.reading for each in parts])
        self.drafters.listen(_rows_of(parts))
        with self._adapted(parts), ExitStack() as rounds:
            for part in drafted:
                request = part.request
                request.rollback = request.rollback or Rollback(request.cache, self._ledger)
                rounds.enter_context(request.rollback.tentative(part.length, may_fuse=True))
            if len(parts) > 1:
                done = Pass(self._run_packed(parts), sum(len(each.draft) for each in drafted))
            else:
                done = self._run_alone(parts[0])
        for part in parts:
            self.drafters.note_pass(part.request, part.draft)
        rollback = drafted[0].request.rollback if drafted else None
        return done._replace(is_typical=False) if rollback and rollback.was_set_up else done

    def settle(self, part: Part, accepted: int) -> None:
        """Leaves the part's own tokens in its cache, and so many of its draft tokens."""
        request, kept = part.request, part.tokens + accepted
        request.lacking = 0
        if part.draft:
            assert request.rollback
            for place in range(kept):
                request.rollback.accept(place)
            request.lacking = request.rollback.settle()
        if request.cache is not None:
            request.read += kept - request.lacking

    def draft_for(self, request: Request | None) -> None:
        """Gives the model's own draft to a request that is alone, or takes it back."""
        if request is self.drafted:
            return
        earlier, self.drafted = self.drafted, None
        with self._adapted([Part(earlier, 1)] if earlier else ()):  # Its cache may catch up.
            self._drafting.close()
        self.drafted = request
        if request and (speculation := self._speculator):
            temperature = request.answerer.temperature
            settings = {"temperature": temperature, "do_sample": temperature > 0}
            if request.most_tokens:
                settings["max_new_tokens"] = request.most_tokens - request.answered
            ids = torch.tensor([request.ids])
            answering = speculation.answering(self._model, ids, settings.get, self._context)
            self._drafting.enter_context(
                speculation.drafting_with(self.drafters.hand_over(request))
            )
            self._drafting.enter_context(answering)

    def _adapted(self, parts: Sequence[Part]) -> AbstractContextManager[None]:
        """Returns the context in which each part's tokens get its request's adapter."""
        if not self._adapters:
            return nullcontext()
        return self._adapters.selected(
            [AdaptedSequence(e.request.adapter, e.length, e.logit_rows) for e in parts]
        )

    def _run_alone(self, part: Part) -> Pass:
        request, rows = part.request, part.logit_rows
        # A chain is fused only with the logits of all its tokens.
        kept = part.length if part.draft and part.length <= FUSED_CHAIN_TOKENS else max(1, rows)
        given: dict[str, Any] = {
            "input_ids": torch.tensor([part.ids]),
            **self.images.arguments([part.reading], (1, -1)),
            "logits_to_keep": kept,
            "use_cache": True,
            "return_dict": True,
        }
        if request.cache is not None and self._cache_name:
            given[self._cache_name] = request.cache
        speculation = self._runner.speculation if request is self.drafted else None
        before = speculation.stats() if speculation else None
        is_chain = request.is_decoding and part.length > 1
        with unlimited_time_steps(self._limited_mixers if is_chain else ()):
            output = self._model(**self._runner.accepted(given))
        if request.cache is None:
            request.cache = output.get(self._cache_name)
        logits = [output.logits[0, output.logits.shape[1] - rows :]]
        if not (speculation and before):
            return Pass(logits, len(part.draft))
        done = speculation.stats() - before
        return Pass(logits, done.guesses, done.tokens > done.passes, is_typical=False)

    def _run_packed(self, parts: Sequence[Part]) -> Sequence[torch.Tensor]:
        ids, wanted, sequences = list[int](), list[int](), []
        for part in parts:
            request = part.request
            ids += part.ids
            wanted += range(len(ids) - part.logit_rows, len(ids))
            sequences.append(PackedSequence(request.cache, request.read, part.length))
        chains = {i for i, part in enumerate(parts) if part.request.is_decoding and part.length > 1}
        may_fuse = self._fuses_packs and all(each.request.is_decoding for each in parts)
        batch = PackedBatch(sequences, max(len(wanted), len(parts)), chains, self._mixers, may_fuse)
        shape = (-1, 1) if batch.is_in_rows else (1, -1)
        with unlimited_time_steps(self._limited_mixers if may_fuse else ()):
            output = self._model(
                input_ids=torch.tensor(ids).view(shape),
                **self.images.arguments([each.reading for each in parts], shape),
                logits_to_keep=1 if batch.is_in_rows else torch.tensor(wanted, dtype=torch.long),
                use_cache=True,
                return_dict=True,
                **{str(self._cache_name): batch},
            )
        rows, counts = output.logits.flatten(0, 1), [each.logit_rows for each in parts]
        if batch.is_in_rows:
            return [row[:count] for row, count in zip(rows.split(1), counts, strict=True)]
        return rows.split(counts)


def _rows_of(parts: Sequence[Part]) -> dict[Request, slice]:
    """Returns where each request's tokens lie in the pass. A lone one's may come in chunks."""
    if len(parts) == 1:
        return {parts[0].request: ALL_ROWS}
    bounds = pairwise(accumulate((each.length for each in parts), initial=0))
    return {each.request: slice(*own) for each, own in zip(parts, bounds, strict=True)}


def is_cache_intact(request: Request) -> bool:
    """Whether the request's cache is as it was before a pass that failed."""
    layers = caches.layers_of(request.cache)
    lengths = {int(each.get_seq_length()) for each in layers if isinstance(each, CacheLayerMixin)}
    return lengths == {request.read} and not is_half_updated(request.cache)
