"""Moves requests between the queue and the batch, with all that each holds there."""

import logging
from collections import deque
from contextlib import suppress

from offload.base.errors import BudgetError, one_line
from offload.decoding.batching.counts import Counts
from offload.decoding.batching.request import Ending, Request
from offload.decoding.batching.reuse import Reuse
from offload.decoding.batching.stepping import Stepper, is_cache_intact
from offload.engine.runtime import Runtime


class Roster:
    """The requests that wait and those that run. It decides nothing."""

    def __init__(self, runtime: Runtime, stepper: Stepper, reuse: Reuse, keeps_ended: bool) -> None:
        self._runtime, self._stepper, self._reuse = runtime, stepper, reuse
        self._keeps_ended = keeps_ended
        self.waiting: deque[Request] = deque()
        self.active: list[Request] = []
        self.counts = Counts()
        # These two follow a lack of memory, and last until a request leaves.
        self.is_full = False  # If it is set, no request is admitted.
        self.chunk_halvings = 0
        self.departures = 0  # the running requests that have ended

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.active)

    def admit(self, request: Request) -> Request:
        self.draft_for(None)
        self.list_caches()
        self._reuse.start(request, self.active)
        self.active.append(request)
        self.waiting.remove(request)
        if request.cached_tokens is None:
            request.cached_tokens = request.read
            self.counts.cached_tokens += request.read
        return request

    def restart(self, request: Request) -> None:
        """Makes the request read its tokens again, from whatever prefix is kept."""
        self.draft_for(None)
        self._drop_cache(request)
        self._reuse.start(request, ())

    def pause_youngest(self) -> None:
        """Sends it to the front of the queue, with its keys on the drive if they can be."""
        self.draft_for(None)
        request = self.active.pop()
        self._reuse.keep(request)
        self._drop_cache(request)
        self.waiting.appendleft(request)
        self.is_full, self.chunk_halvings = True, 0
        self.counts.pauses += 1

    def end(self, request: Request, reason: str, error: Exception | None = None) -> None:
        """Ends a request. Its answer goes out before its prefix is kept."""
        ending = Ending(reason, request.answered, request.cached_tokens or 0, error)
        try:
            request.answerer.end(ending)
        except Exception as failure:  # in reading the last of its text
            request.answerer.end(ending._replace(reason="error", error=failure))
        if request not in self.active:
            return self.waiting.remove(request)
        try:
            self.draft_for(None)
            # A client that gave up waiting will ask again. Ctrl-C may have struck within a pass.
            is_whole = reason != "cancelled" or is_cache_intact(request)
            if self._keeps_ended and error is None and is_whole:
                self._reuse.keep(request)
        finally:
            self.active.remove(request)
            self._drop_cache(request)
            self.list_caches()
            self.is_full, self.chunk_halvings = False, 0
            self.departures += 1
        if not self.is_busy:
            # It fails if the process has outgrown the budget, which the next pass then reports.
            with suppress(BudgetError):
                self._runtime.runner.kv_tiers.release_room()
        return None

    def draft_for(self, request: Request | None) -> None:
        """Gives the model's own draft to a request. The one that had it may need a pass to catch
        its cache up, and starts again if that fails."""
        earlier = self._stepper.drafted
        if earlier and earlier is not request:
            try:
                self._stepper.draft_for(None)
            except Exception as error:
                logging.getLogger("offload").warning(f"A pass failed: {one_line(error)}")
                self.restart(earlier)
        self._stepper.draft_for(request)

    def list_caches(self) -> None:
        """Has every claim count the running requests' caches."""
        running = [each.cache for each in self.active if each.cache is not None]
        self._runtime.parts.activation_budget.track_caches(running)

    def _drop_cache(self, request: Request) -> None:
        self._stepper.drafters.take_back(request)
        request.drop_cache()
