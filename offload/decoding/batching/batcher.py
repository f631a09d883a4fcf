"""Runs a batch step by step, and hands each request the tokens of its passes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from offload.activations.budget import LEAST_CHUNK
from offload.activations.footprint import Call
from offload.base.errors import BudgetError
from offload.decoding.batching.chains import ChainPlanner
from offload.decoding.batching.recovery import Recovery
from offload.decoding.batching.request import Request
from offload.decoding.batching.reservations import RequestMemory
from offload.decoding.batching.reuse import Reuse, ReuseSettings
from offload.decoding.batching.roster import Roster
from offload.decoding.batching.scheduling import Scheduler
from offload.decoding.batching.stepping import Part, Stepper
from offload.decoding.timing import without_gradients
from offload.engine.runtime import runtime_of
from offload.hybrid.planning.pass_seconds import PassSeconds
from offload.machine.system import trim_heap


class Batcher:
    """Answers requests together. Any thread may `submit`, and one calls `step` in `running`."""

    def __init__(
        self,
        model: Any,
        costs: PassSeconds,
        context: int | None,
        batch_size: int | None = None,
        reusing: ReuseSettings | None = None,
    ) -> None:
        """Without a `batch_size`, the cost model picks it."""
        reusing = reusing or ReuseSettings()
        self._model, self._context, runtime = model, context, runtime_of(model)
        self.rates = costs.rates
        self._runner = runtime.runner
        self._activation_budget = budget = runtime.parts.activation_budget
        self._stepper = stepper = Stepper(model, runtime, context)
        self.has_work = threading.Event()  # It is set when `step` has something new to do.
        self.reuse = reuse = Reuse(model, runtime, stepper, reusing, costs.chunk(), self.has_work)
        self._roster = roster = Roster(runtime, stepper, reuse, reusing.keeps_ended)
        self.waiting, self.active, self.counts = roster.waiting, roster.active, roster.counts
        self._scheduler = Scheduler(roster, stepper, reuse, budget, costs, batch_size)
        self._chains = ChainPlanner(stepper, costs, runtime.settings.options)
        self._is_stepping = False
        self.memory = RequestMemory(budget.governor, self, self.has_work)
        self._recovery = Recovery(
            runtime, roster, self._scheduler, stepper, self._chains, reuse, self.memory
        )

    @property
    def is_busy(self) -> bool:
        return self._roster.is_busy

    @property
    def cache_bytes(self) -> int:
        """The bytes of the running requests' KV caches, as last claimed."""
        return self._activation_budget.cache_bytes if self.active else 0

    def submit(self, request: Request) -> None:
        self.waiting.append(request)
        self.has_work.set()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the steps. If they have ended all requests, it finishes the prompt cache."""
        try:
            with without_gradients(self._model), self._runner.exclusive_use():
                yield
                if not self.is_busy:
                    self.reuse.flush()
        finally:
            self._roster.draft_for(None)
            self._stepper.share_claims(0)
            self._activation_budget.track_caches(())

    def step(self) -> None:
        """Gives each request that is being answered a token, and reads a chunk of the prompts."""
        self._is_stepping = True
        try:
            for request in [e for e in (*self.active, *self.waiting.copy()) if e.is_cancelled]:
                self._roster.end(request, "cancelled")
            self._recovery.review()
            if (error := self.memory.settle()) and self.active:
                self._recovery.evict(error)
            else:
                self._run_passes()
            self.reuse.write_some()
        finally:
            self._is_stepping = False

    def abandon(self, error: Exception) -> None:
        """Ends the running requests after a `step` that raised, so that later ones can be served.
        If none is running, it ends the first that waits, which could not be started."""
        for request in self.active.copy() or [*self.waiting.copy()][:1]:
            with suppress(Exception):
                self._roster.end(request, "error", error)
        self.reuse.clear()

    def advance(self) -> bool:
        """Runs a step, unless one is under way or there is no work. Returns whether it did."""
        if self._is_stepping or not self.is_busy:
            return False
        self.step()
        return True

    def least_pass_bytes(self) -> int:
        """Returns the bytes of RAM that a pass needs beside the caches."""
        activation_budget, rows = self._activation_budget, max(1, len(self.active))
        if activation_budget.ledger is not activation_budget.governor:
            return 0
        call = Call(1, max(rows, LEAST_CHUNK), logit_rows=rows)
        return activation_budget.footprint.pass_bytes(call, call.length, self._model.dtype.itemsize)

    def release_activations(self) -> int:
        """Lowers the passes' claim to the caches, and returns the RAM that those hold."""
        activation_budget, held = self._activation_budget, 0
        self._roster.list_caches()
        trim_heap()
        if activation_budget.ledger is activation_budget.governor:
            held = activation_budget.held_bytes(None)
            activation_budget.governor.review(held)
            with suppress(BudgetError):
                activation_budget.hold_only(held, "The KV cache")
        return held

    def _run_passes(self) -> None:
        start, parts = time.perf_counter(), self._scheduler.choose_parts()
        if not parts:
            return
        is_decoding = all(each.request.is_decoding for each in parts)
        packed = [each for each in parts if self._stepper.may_be_packed(each)]
        alone = [[each] for each in parts if not self._stepper.may_be_packed(each)]
        is_lone = len(self.active) == 1 and parts[0].is_last and not parts[0].request.is_scoring
        self._roster.draft_for(parts[0].request if is_lone else None)
        self.counts.largest_batch = max(self.counts.largest_batch, len(self.active))
        alone.sort(key=lambda group: group[0].tokens)
        answered = self.counts.answer_tokens
        for group in (*self._stepper.packs_of(packed), *alone):
            if not self._run(self._chains.with_drafts(group)):
                return
        if is_decoding:
            self.counts.decode_tokens += self.counts.answer_tokens - answered
            self.counts.decode_seconds += time.perf_counter() - start

    def _run(self, parts: list[Part]) -> bool:
        """Runs one pass. Returns False if the step must be planned again."""
        self._roster.list_caches()
        # The steps of one token lead, so that they run together.
        parts.sort(key=lambda part: (not part.request.is_decoding, part.length > 1))
        prompts = [each for each in parts if not each.request.is_decoding]
        start = time.perf_counter()
        try:
            done = self._stepper.run(parts)
        except Exception as error:  # whatever it is, the other requests go on
            self._recovery.recover(parts, error)
            return False
        seconds, counts = time.perf_counter() - start, self.counts
        counts.passes += not done.was_verified
        counts.accepted_tokens += done.was_verified
        counts.draft_tokens += done.draft_tokens
        counts.prompt_tokens += sum(each.tokens for each in prompts)
        self._recovery.note_success(parts)
        for part, logits in zip(parts, done.logits, strict=True):
            seconds += self._advance(part, logits)
        if done.is_typical and not prompts:
            self._chains.observe(parts, seconds)
        return True

    def _advance(self, part: Part, rows: torch.Tensor) -> float:
        """Gives a request the tokens of its logits, for as long as they are those of its draft.
        Returns the seconds that it took to drop the other draft tokens from its cache."""
        request, reason, error, accepted = part.request, None, None, 0
        request.runs_alone = False
        try:
            if request.is_scoring:
                rows = _score_prompt(part, rows)
            if len(rows) and request.most_tokens == 0:
                reason, rows = "length", rows[:0]
            for accepted, logits in enumerate(rows):
                reason = self._answer(request, logits)
                if reason or part.draft[accepted : accepted + 1] != (request.ids[-1],):
                    break
        except Exception as failure:
            reason, error = "error", failure
        start = time.perf_counter()
        self._stepper.settle(part, accepted)
        seconds = time.perf_counter() - start
        self.counts.accepted_tokens += accepted
        self.reuse.follow(request, is_mid_prompt=not len(rows))
        if reason:
            self._roster.end(request, reason, error)
        return seconds

    def _answer(self, request: Request, logits: torch.Tensor) -> str | None:
        """Gives the request its next token, and returns why the answer ends there, if it does."""
        token = request.answerer.choose(request.ids, logits)
        request.ids.append(token.id)
        request.note_token()
        self.counts.answer_tokens += 1
        if not request.answerer.accept(token):
            return "stop"
        if token.finish_reason:
            return token.finish_reason
        if request.answered == request.most_tokens:
            return "length"
        return "context" if self._context and len(request.ids) >= self._context else None


def _score_prompt(part: Part, rows: torch.Tensor) -> torch.Tensor:
    """Gives the answerer the rows that predict tokens of the prompt, and returns the one that
    predicts the answer, if it is there. A request that starts again skips what it has scored."""
    request, first = part.request, part.request.read + 1  # the token that the first row predicts
    start, end = request.next_scored, min(first + part.tokens, len(request.ids))
    if request.score and start < end:
        request.score(request.ids[start:end], rows[start - first : end - first])
        request.next_scored = end
    return rows[-1:] if part.is_last else rows[:0]
