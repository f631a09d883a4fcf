"""Decides what follows a pass that has failed, so that as few requests as possible suffer."""

import logging
import time

from offload.activations.budget import LEAST_CHUNK
from offload.base.errors import BudgetError, one_line
from offload.base.notices import say_once
from offload.decoding.batching.chains import ChainPlanner
from offload.decoding.batching.reservations import CrowdedError, RequestMemory
from offload.decoding.batching.reuse import Reuse
from offload.decoding.batching.roster import Roster
from offload.decoding.batching.scheduling import TAKING_TURNS, Scheduler
from offload.decoding.batching.stepping import Part, Stepper, is_cache_intact
from offload.engine.packed_batch import UnpackableError
from offload.engine.runtime import Runtime

_MOST_FAILURES = 2  # failed packed batches in a row, after which none is tried
_LENDING_SECONDS = 0.05  # the wait for a pass's room, while a request being read holds it


class Recovery:
    """Gives up draft tokens first, then fused batches, then long chunks, and only then requests."""

    def __init__(
        self,
        runtime: Runtime,
        roster: Roster,
        scheduler: Scheduler,
        stepper: Stepper,
        chains: ChainPlanner,
        reuse: Reuse,
        memory: RequestMemory,
    ) -> None:
        self._runtime, self._roster, self._scheduler = runtime, roster, scheduler
        self._stepper, self._chains, self._reuse, self._memory = stepper, chains, reuse, memory
        self._failures = self._departures = 0

    def note_success(self, parts: list[Part]) -> None:
        if len(parts) > 1:
            self._failures = 0

    def review(self) -> None:
        """Precedes each step. What was given up is tried again once a request has left."""
        if self._departures != self._roster.departures:
            self._departures = self._roster.departures
            self._chains.restore_budget()
            self._stepper.resume_fusing_packs()

    def recover(self, parts: list[Part], error: Exception) -> None:
        self._roster.draft_for(None)
        had_prompts = not all(each.request.is_decoding for each in parts)
        for part in parts:
            if not is_cache_intact(part.request):
                self._roster.restart(part.request)
        if self._chains.give_way(parts, error):
            return
        if isinstance(error, BudgetError):
            self._make_room(parts, error)
        elif len(parts) == 1:
            self._failures = 0
            if (pager := self._runtime.parts.paging.pager_if_any) and pager.has_failed:
                self._reuse.clear()
            self._roster.end(parts[0].request, "error", error)
        elif isinstance(error, UnpackableError) or self._failures + 1 >= _MOST_FAILURES:
            self._stepper.give_up_packing(had_prompts)
            self._failures = 0
            logging.getLogger("offload").info(f"Such a batch cannot run: {one_line(error)}")
            if not self._stepper.can_pack:
                say_once(TAKING_TURNS)
        else:
            logging.getLogger("offload").warning(f"A pass failed: {one_line(error)}")
            self._failures += 1
            for part in parts:
                part.request.runs_alone = True

    def evict(self, error: BudgetError) -> None:
        """Frees the memory of a request. The last one ends, unless waiting can help it."""
        roster, memory = self._roster, self._memory
        if len(roster.active) > 1:
            roster.pause_youngest()
        elif memory.is_lent:
            time.sleep(_LENDING_SECONDS)
        elif memory.is_due_to_others(error, roster.active[0].memory):
            # Waiting cannot help, since queued requests free nothing until this one has ended.
            roster.end(roster.active[0], "error", CrowdedError())
        else:
            request = roster.active[0]
            roster.end(request, "budget" if request.answered else "error", error)

    def _make_room(self, parts: list[Part], error: BudgetError) -> None:
        stepper = self._stepper
        if self._memory.release_spare() or stepper.images.encoder.forget():
            return
        if stepper.stop_fusing_packs():
            return
        longest = max(each.tokens for each in parts)
        # The model cuts a lone prompt into chunks by itself, but not the logits that score it.
        may_shrink = longest > 1 and (len(parts) > 1 or parts[0].request.is_scoring)
        if self._scheduler.chunk > LEAST_CHUNK and may_shrink:
            self._roster.chunk_halvings += 1
        else:
            self.evict(error)
