"""Decides which requests are in each pass."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from offload.activations.budget import LEAST_CHUNK
from offload.activations.footprint import Call
from offload.base.errors import BudgetError, one_line
from offload.base.notices import say_once
from offload.decoding.batching.chains import ChainPlanner
from offload.decoding.batching.request import Ending, Request
from offload.decoding.batching.reservations import CrowdedError, RequestMemory
from offload.decoding.batching.reuse import Reuse
from offload.decoding.batching.stepping import Part, Stepper, is_cache_intact
from offload.decoding.timing import without_gradients
from offload.engine.packed_batch import UnpackableError
from offload.engine.runtime import runtime_of
from offload.hybrid.planning.pass_seconds import PassSeconds
from offload.kv_cache import caches
from offload.machine.system import trim_heap

MOST_SEQUENCES = 256
_MOST_UNPACKED = 4  # the most running requests if they can only take turns
_USUAL_ANSWER = 128  # A request is admitted if there is room for this many tokens of answer.
_TAKING_TURNS = "Requests take turns, since this model cannot share a pass."
_MOST_FAILURES = 2  # failed packed batches in a row, after which none is tried
_LENDING_SECONDS = 0.05  # the wait for a pass's room, while a request being read holds it


@dataclass
class Counts:
    """What a batcher has done so far."""

    passes: int = 0
    prompt_tokens: int = 0  # those that were computed, and not cached
    cached_tokens: int = 0
    answer_tokens: int = 0
    pauses: int = 0
    largest_batch: int = 0
    decode_tokens: int = 0  # those of steps in which no prompt was read
    decode_seconds: float = 0
    draft_tokens: int = 0  # those that passes verified
    accepted_tokens: int = 0  # the draft tokens that were right, each of which saved a pass


class Batcher:
    """Answers requests together. Any thread may `submit`, and one calls `step` in `running`."""

    def __init__(
        self,
        model: Any,
        costs: PassSeconds,
        context: int | None,
        batch_size: int | None = None,
        prefix_bytes: int | None = None,
        keeps_ended: bool = True,
    ) -> None:
        """Without a `batch_size`, the cost model picks it. Unless it `keeps_ended` requests, only
        prefixes that running ones share are kept."""
        self._model, self._runtime = model, runtime_of(model)
        self._costs, self._context, self._batch_size = costs, context, batch_size
        self._activation_budget = self._runtime.parts.activation_budget
        self._keeps_ended = keeps_ended
        self._stepper = Stepper(model, self._runtime, context)
        self.reuse = Reuse(model, self._runtime, self._stepper, prefix_bytes)
        self._chains = ChainPlanner(self._stepper, costs, self._runtime.settings.options)
        self.waiting: deque[Request] = deque()
        self.active: list[Request] = []
        self.counts = Counts()
        self._chunk = self._best_chunk = costs.chunk()
        self._is_full = False  # If set, no request is admitted until one ends.
        self._failures = 0
        self._is_stepping = False
        self.has_work = threading.Event()  # It is set when `step` has something new to do.
        self.memory = RequestMemory(self._activation_budget.governor, self, self.has_work)

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.active)

    @property
    def cache_bytes(self) -> int:
        """The bytes of the running requests' KV caches, as last claimed."""
        return self._activation_budget.cache_bytes if self.active else 0

    def submit(self, request: Request) -> None:
        self.waiting.append(request)
        self.has_work.set()

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with without_gradients(self._model), self._runtime.runner.exclusive_use():
                yield
        finally:
            self._draft_for(None)
            self._stepper.share_claims(0)
            self._activation_budget.track_caches(())

    def step(self) -> None:
        """Gives each request that is being answered a token, and reads a chunk of the prompts."""
        self._is_stepping = True
        try:
            for request in [e for e in (*self.active, *self.waiting.copy()) if e.is_cancelled]:
                self._end(request, "cancelled")
            if (error := self.memory.settle()) and self.active:
                self._evict(error)
            else:
                self._run_passes()
        finally:
            self._is_stepping = False

    def abandon(self, error: Exception) -> None:
        """Ends the running requests after a `step` that raised, so that later ones can be served.
        If none is running, it ends the first that waits, which could not be started."""
        for request in self.active.copy() or [*self.waiting.copy()][:1]:
            with suppress(Exception):
                self._end(request, "error", error)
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
        self._list_caches()
        trim_heap()
        if activation_budget.ledger is activation_budget.governor:
            held = activation_budget.held_bytes(None)
            activation_budget.governor.review(held)
            with suppress(BudgetError):
                activation_budget.hold_only(held, "The KV cache")
        return held

    def _run_passes(self) -> None:
        start, parts = time.perf_counter(), self._choose_parts()
        if not parts:
            return
        is_decoding = all(each.request.is_decoding for each in parts)
        packed = [each for each in parts if self._stepper.may_be_packed(each)]
        alone = [[each] for each in parts if not self._stepper.may_be_packed(each)]
        is_lone = len(self.active) == 1 and parts[0].is_last
        self._draft_for(parts[0].request if is_lone else None)
        self.counts.largest_batch = max(self.counts.largest_batch, len(self.active))
        alone.sort(key=lambda group: group[0].tokens)
        answered = self.counts.answer_tokens
        for group in filter(None, (packed, *alone)):
            if not self._run(self._chains.with_drafts(group)):
                return
        if is_decoding:
            self.counts.decode_tokens += self.counts.answer_tokens - answered
            self.counts.decode_seconds += time.perf_counter() - start

    def _choose_parts(self) -> list[Part]:
        """Prompts are read in their order, but shorter ones may overtake one that needs further
        passes. They get up to half of the chunk, so the long one is never starved."""
        for each in self.active:
            if 0 < each.read <= self._stepper.rope_switch < len(each.ids):
                self._restart(each)
        parts = [Part(each, each.unread) for each in self.active if each.is_decoding]
        reading = [each for each in self.active if not each.is_decoding]
        room = max(self._chunk - len(parts), self._chunk // 2)
        if reading and reading[0].unread > room:
            ahead = self._overtake(reading, room // 2)
            parts += ahead
            room -= sum(each.tokens for each in ahead)
        while room > 0 and (request := reading.pop(0) if reading else self._admit_first()):
            parts.append(self._part_of(request, room))
            room -= parts[-1].tokens
        return parts

    def _overtake(self, reading: list[Request], room: int) -> list[Part]:
        """Returns parts of the shortest prompts, which it admits or removes from `reading`."""
        unread = {each: each.unread for each in reading[1:]}
        unread |= {each: self.reuse.expected_unread(each) for each in self.waiting.copy()}
        parts, has_room = list[Part](), True
        for request in sorted(unread, key=unread.__getitem__):
            if room <= 0 or unread[request] >= reading[0].unread:
                break
            if request in reading:
                reading.remove(request)
            elif not has_room or self.reuse.should_wait(request, self.active):
                continue
            elif has_room := self._has_room_for(request, is_overtaking=True):
                self._admit(request)
            else:
                continue
            parts.append(self._part_of(request, room))
            room -= parts[-1].tokens
        return parts

    def _part_of(self, request: Request, room: int) -> Part:
        if len(request.ids) > self._stepper.longest_split:
            return Part(request, request.unread)
        stops = (each - request.read for each in request.stops if each > request.read)
        return Part(request, min(request.unread, room, *stops))

    def _admit_first(self) -> Request | None:
        if not self.waiting or (self.active and not self._has_room_for(self.waiting[0])):
            return None
        return self._admit(self.waiting[0])

    def _admit(self, request: Request) -> Request:
        self._draft_for(None)
        self._list_caches()
        self.reuse.start(request, self.active)
        self.active.append(request)
        self.waiting.remove(request)
        if request.cached_tokens is None:
            request.cached_tokens = request.read
            self.counts.cached_tokens += request.read
        return request

    def _has_room_for(self, request: Request, is_overtaking: bool = False) -> bool:
        """Whether it may join. One that overtakes needs room only beside what others hold now."""
        if not self._stepper.can_pack:
            say_once(_TAKING_TURNS)
        most = self._batch_size or (MOST_SEQUENCES if self._stepper.can_pack else _MOST_UNPACKED)
        is_full = self._is_full or len(self.active) >= most
        if is_full or self.reuse.should_wait(request, self.active):
            return False
        activation_budget, itemsize = self._activation_budget, self._model.dtype.itemsize
        # A packed batch holds a second copy of each sequence's recurrent states.
        states = activation_budget.footprint.state(1, 1) if self._stepper.is_recurrent else 0
        sizes = [states + self._expected_bytes(each) for each in (*self.active, request)]
        if is_overtaking:
            sizes[:-1] = (states + caches.held_bytes(each.cache) for each in self.active)
        call = Call(1, max(len(sizes), self._chunk // 2), logit_rows=len(sizes))
        working = activation_budget.footprint.pass_bytes(call, call.length, itemsize)
        if sum(sizes) + working > activation_budget.ledger.room_for(activation_budget):
            return False
        return is_overtaking or bool(self._batch_size) or self._costs.pays_to_join(sizes)

    def _expected_bytes(self, request: Request) -> int:
        left = request.most_tokens - request.answered if request.most_tokens else _USUAL_ANSWER
        tokens = len(request.ids) + min(left, _USUAL_ANSWER)
        return self._activation_budget.footprint.cache(1, tokens, 0, self._model.dtype.itemsize)

    def _draft_for(self, request: Request | None) -> None:
        """Gives the model's own draft to a request. The one that had it may need a pass to catch
        its cache up, and starts again if that fails."""
        earlier = self._stepper.drafted
        if earlier and earlier is not request:
            try:
                self._stepper.draft_for(None)
            except Exception as error:
                logging.getLogger("offload").warning(f"A pass failed: {one_line(error)}")
                self._restart(earlier)
        self._stepper.draft_for(request)

    def _restart(self, request: Request) -> None:
        """Makes the request read its tokens again, from whatever prefix is kept."""
        self._draft_for(None)
        request.drop_cache()
        self.reuse.start(request, ())

    def _list_caches(self) -> None:
        running = [each.cache for each in self.active if each.cache is not None]
        self._activation_budget.track_caches(running)

    def _run(self, parts: list[Part]) -> bool:
        """Runs one pass. Returns False if the step must be planned again."""
        self._list_caches()
        # The steps of one token lead, so that they run together.
        parts.sort(key=lambda part: (not part.request.is_decoding, part.length > 1))
        prompts = [each for each in parts if not each.request.is_decoding]
        start = time.perf_counter()
        try:
            done = self._stepper.run(parts)
        except Exception as error:  # whatever it is, the other requests go on
            self._recover(parts, error)
            return False
        seconds, counts = time.perf_counter() - start, self.counts
        counts.passes += not done.was_verified
        counts.accepted_tokens += done.was_verified
        counts.draft_tokens += done.draft_tokens
        counts.prompt_tokens += sum(each.tokens for each in prompts)
        if len(parts) > 1:
            self._failures = 0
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
            self._end(request, reason, error)
        return seconds

    def _answer(self, request: Request, logits: torch.Tensor) -> str | None:
        """Gives the request its next token, and returns why the answer ends there, if it does."""
        token = request.answerer.choose(request.ids, logits)
        request.ids.append(token.id)
        request.answered += 1
        self.counts.answer_tokens += 1
        if not request.answerer.accept(token):
            return "stop"
        if token.finish_reason:
            return token.finish_reason
        if request.answered == request.most_tokens:
            return "length"
        return "context" if self._context and len(request.ids) >= self._context else None

    def _recover(self, parts: list[Part], error: Exception) -> None:
        self._draft_for(None)
        had_prompts = not all(each.request.is_decoding for each in parts)
        for part in parts:
            if not is_cache_intact(part.request):
                self._restart(part.request)
        if self._chains.give_way(parts, error):
            return
        if isinstance(error, BudgetError):
            self._make_room(parts, error)
        elif len(parts) == 1:
            self._failures = 0
            if (pager := self._runtime.parts.paging.pager_if_any) and pager.has_failed:
                self.reuse.clear()
            self._end(parts[0].request, "error", error)
        elif isinstance(error, UnpackableError) or self._failures + 1 >= _MOST_FAILURES:
            self._stepper.give_up_packing(had_prompts)
            self._failures = 0
            logging.getLogger("offload").info(f"Such a batch cannot run: {one_line(error)}")
            if not self._stepper.can_pack:
                say_once(_TAKING_TURNS)
        else:
            logging.getLogger("offload").warning(f"A pass failed: {one_line(error)}")
            self._failures += 1
            for part in parts:
                part.request.runs_alone = True

    def _make_room(self, parts: list[Part], error: BudgetError) -> None:
        if self.memory.release_spare() or self._stepper.stop_fusing_packs():
            return
        longest = max(each.tokens for each in parts)
        if self._chunk > LEAST_CHUNK and longest > 1 and len(parts) > 1:
            self._chunk //= 2
        else:
            self._evict(error)

    def _evict(self, error: BudgetError) -> None:
        if len(self.active) > 1:  # the youngest waits, with its keys on the drive if they can be
            self._draft_for(None)
            request = self.active.pop()
            self.reuse.keep(request)
            request.drop_cache()
            self.waiting.appendleft(request)
            self._is_full, self._chunk = True, self._best_chunk
            self.counts.pauses += 1
        elif self.memory.is_lent:
            time.sleep(_LENDING_SECONDS)
        elif self.memory.is_due_to_others(error, self.active[0].memory):
            # Waiting cannot help, since queued requests free nothing until this one has ended.
            self._end(self.active[0], "error", CrowdedError())
        else:
            request = self.active[0]
            self._end(request, "budget" if request.answered else "error", error)

    def _end(self, request: Request, reason: str, error: Exception | None = None) -> None:
        """Ends a request. Its answer goes out before its prefix is kept."""
        ending = Ending(reason, request.answered, request.cached_tokens or 0, error)
        try:
            request.answerer.end(ending)
        except Exception as failure:  # in reading the last of its text
            request.answerer.end(ending._replace(reason="error", error=failure))
        if request not in self.active:
            return self.waiting.remove(request)
        try:
            self._draft_for(None)
            if self._keeps_ended and error is None and reason != "cancelled":
                self.reuse.keep(request)
        finally:
            self.active.remove(request)
            request.drop_cache()
            self._list_caches()
            self._is_full, self._chunk = False, self._best_chunk
            self._chains.restore_budget()
            self._stepper.resume_fusing_packs()
        if not self.is_busy:
            # It fails if the process has outgrown the budget, which the next pass then reports.
            with suppress(BudgetError):
                self._runtime.runner.kv_tiers.release_room()
        return None
