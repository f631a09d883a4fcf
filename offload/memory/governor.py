"""Holds the RAM and CXL budgets: whatever nothing else has claimed goes to the weights."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Protocol, TypeVar, TypeVarTuple

from offload.base.errors import OffloadError
from offload.base.forks import Locked
from offload.machine.system import process_bytes, system_memory, trim_heap
from offload.memory.budget import Budget, margin_for
from offload.memory.cyclic import CyclicStream
from offload.memory.division import Chosen, divide_weights
from offload.memory.ledger import Ledger

WATCH_SECONDS = 0.25

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class UpperTier(Protocol):
    """Whatever else is used under the governor's lock, and can be cut short with it."""

    def recover(self) -> None: ...

    def close(self) -> None: ...


class Cache(UpperTier, Chosen, Protocol):
    @property
    def held_bytes(self) -> int: ...

    @property
    def cxl_bytes(self) -> int: ...

    def ready_bytes(self) -> int: ...

    def resize(self, allowance: int, on_cxl: int) -> None: ...


class Pages(Protocol):
    """Bytes that change. They move more often than weights do, so they are served first."""

    @property
    def held_bytes(self) -> int: ...

    @property
    def cxl_bytes(self) -> int: ...

    def resize(self, room: int, cxl_room: int, spare: int) -> tuple[int, int]: ...

    def close(self) -> None: ...


class Governor(Ledger, Locked):
    """Every use of the stream and of the cache goes through `run`."""

    pager: Pages | None = None

    def __init__(
        self, stream: CyclicStream, budget: Budget, overhead: int, cache: Cache | None = None
    ) -> None:
        self.stream, self._cache = stream, cache
        self.least = stream.least + (cache.least if cache else 0)  # for weights
        Ledger.__init__(self, budget, overhead + self.least)
        Locked.__init__(self)
        self.upper_tiers: list[UpperTier] = [cache] if cache else []
        self._ring_of_pages = self.cxl_peak_bytes = 0
        self._first_outside = budget.outside
        self._overhead = overhead
        self._baseline = process_bytes()  # the process, without weights and what is claimed
        self._is_interrupted = False
        self._closed = threading.Event()
        if budget.margin is not None:
            watched = (weakref.ref(self), self._closed)
            threading.Thread(target=_watch, args=watched, name="offload-watch", daemon=True).start()

    def run(self, action: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Runs an action alone, on a stream that is whole even if the last one was cut short."""
        with self._lock:
            self.require_open()
            if self._is_interrupted:
                self.stream.recover()
                for tier in self.upper_tiers:
                    tier.recover()
                self.rebalance()
            # A flag, not a `finally`: Ctrl-C can strike between any two lines, cleanup included.
            self._is_interrupted = True
            result = action(*arguments)
            self._is_interrupted = False
            return result

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps other threads out, and may have a `run` inside it."""
        with self._lock:
            self.require_open()
            yield

    def raise_least(self, length: int, purpose: str) -> None:
        """For the pager's ring."""
        self.claim(client := object(), length, purpose)
        self.disclaim(client)
        self.least += length
        self._fixed += length
        self._ring_of_pages += length

    def require_open(self) -> None:
        if self._closed.is_set():
            raise OffloadError("This model was closed with offload.close. Load it again.")

    def claim(self, client: object, length: int, purpose: str, hint: str = "") -> None:
        with self._lock:
            shortfall, budget = length - self.room_for(client), self.budget
            # An automatic budget dips into its margin rather than fail in mid-answer.
            if shortfall > 0 and budget.margin is not None:
                extra = min(budget.ceiling - budget.limit, system_memory().available // 2)
                if shortfall <= extra:
                    self.budget = replace(budget, limit=budget.limit + shortfall)
            if length > self.room_for(client):
                raise self.budget.refusal(self.needed_with(client, length), purpose, hint)
            self.run(self._set_claim, client, length)

    def review(self, in_use: int) -> None:
        """Corrects the budget by measurement, between passes. `in_use` is the claimed bytes that
        are really held."""
        with self._lock:
            budget, held = self.budget, self.held_bytes + in_use
            self._baseline = self._process_ram() - held
            if budget.covers_process:
                outside = max(self._first_outside, self._baseline - self._overhead)
                budget = replace(budget, outside=outside)
            if budget.margin is not None:
                ready = self.stream.ready_bytes() + (
                    self._cache.ready_bytes() if self._cache else 0
                )
                ready += self.pager.held_bytes if self.pager else 0
                usable = max(0, ready - self.cxl_bytes) + in_use + system_memory().available
                margin = margin_for(usable, self._enough)
                limit = min(budget.ceiling, budget.outside + usable - margin)
                if limit > budget.limit + margin // 4:
                    budget = replace(budget, limit=limit, margin=margin)
            self.budget = budget

    def trim_unless_room(self, client: object, length: int) -> None:
        """Trims the heap unless the process, as measured, can grow by this much within budget."""
        allowed = self._baseline + self.least + self.room_for(client)
        if self._process_ram() + length > allowed:
            trim_heap()

    def relieve_pressure(self) -> None:
        """Gives kept weights back when the system has under half of the margin left."""
        margin, available = self.budget.margin or 0, system_memory().available
        if available < margin // 2:
            self.run(self._shrink_by, margin - available)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            while self.upper_tiers:
                self.upper_tiers.pop().close()
            if pager := self.pager:
                self.pager = None
                pager.close()
            self.stream.residency.close()
        trim_heap()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    @property
    def allowance(self) -> int:
        """For weights."""
        return self.least + max(0, self.room_for(None))

    @property
    def room_for_pages(self) -> int:
        """In RAM and on CXL."""
        return self.allowance - self.least + self.budget.cxl_limit

    @property
    def held_bytes(self) -> int:
        """In RAM."""
        clients = self.stream, self._cache, self.pager
        return max(0, sum(each.held_bytes for each in clients if each) - self.cxl_bytes)

    @property
    def cxl_bytes(self) -> int:
        clients = (self.stream, self._cache, self.pager) if self.budget.cxl else ()
        return sum(each.cxl_bytes for each in clients if each)

    @property
    def prompt_bytes(self) -> int:
        """The weights outside VRAM that each chunk of a prompt may need."""
        return self.stream.demand.cycle + (self._cache.total if self._cache else 0)

    @property
    def weight_bytes(self) -> int:
        """All that could be kept."""
        return self.stream.demand.total + (self._cache.total if self._cache else 0)

    def rebalance(self) -> None:
        """Only within `run`."""
        ram, budget, for_pages = self.allowance, self.budget, (0, 0)
        if self.pager:
            spare = ram - self._ring_of_pages + budget.cxl_limit - self.weight_bytes
            for_pages = self.pager.resize(ram - self.least, budget.cxl_limit, spare)
        ram -= for_pages[0] + self._ring_of_pages
        shares = divide_weights(ram, self.stream.demand, self._cache, budget.cxl, for_pages[1])
        cache, (dense, cached) = self._cache, shares
        if cache and (
            cached.ram < cache.held_bytes - cache.cxl_bytes or cached.cxl < cache.cxl_bytes
        ):
            cache.resize(cached.total, cached.cxl)
        self.stream.resize(dense.total, dense.cxl)
        if cache:
            cache.resize(cached.total, cached.cxl)
        held = self.needed_with(None, 0) - self.least + self.held_bytes
        self.peak_bytes = max(self.peak_bytes, budget.outside + held)
        self.cxl_peak_bytes = max(self.cxl_peak_bytes, self.cxl_bytes)

    @property
    def _enough(self) -> int:
        """For the weights to stay off the drive, beside what is claimed now."""
        weights = self.stream.demand.enough + (self._cache.total if self._cache else 0)
        return self.needed_with(None, 0) - self.least + weights

    def _process_ram(self) -> int:
        return process_bytes() - self.cxl_bytes

    def _shrink_by(self, length: int) -> None:
        spare = self.held_bytes - self.least
        least = self.budget.outside + self.needed_with(None, 0)
        self.budget = replace(self.budget, limit=least + max(0, spare - length))
        self.rebalance()

    def _set_claim(self, client: object, length: int) -> None:
        if length < self._claims.get(client, 0):
            trim_heap()
        self._claims[client] = length
        self.rebalance()


def _watch(reference: weakref.ref[Governor], closed: threading.Event) -> None:
    while not closed.wait(WATCH_SECONDS) and (governor := reference()):
        with suppress(OffloadError, OSError):  # such as a full disk, or no descriptor to spare
            governor.relieve_pressure()
        del governor
