"""Holds the budgets of RAM and of the far tier. What nothing has claimed goes to the weights."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeVar, TypeVarTuple

from offload.base.errors import OffloadError
from offload.base.forks import Locked
from offload.machine.system import process_bytes, system_memory, trim_heap
from offload.memory.budget import Budget, margin_for
from offload.memory.client import Client
from offload.memory.division import HostWeights
from offload.memory.ledger import Ledger

WATCH_SECONDS = 0.25

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Governor(Ledger, Locked):
    """Divides what is not claimed among its clients, every use of which goes through `run`."""

    def __init__(self, weights: HostWeights, budget: Budget, overhead: int) -> None:
        """`overhead` is the bytes that the model takes outside every claim and client."""
        Ledger.__init__(self, budget, overhead + weights.least)
        Locked.__init__(self)
        self.weights = weights
        self.least = weights.least  # the least allowance, what is set aside included
        self.far_peak_bytes = 0
        self._clients: list[Client] = [weights]
        self._first_outside = budget.outside
        self._overhead = overhead
        self._baseline = process_bytes()  # the process, without weights and what is claimed
        self._is_interrupted = False
        self._closed = threading.Event()
        if budget.margin is not None:
            watched = (weakref.ref(self), self._closed)
            threading.Thread(target=_watch, args=watched, name="offload-watch", daemon=True).start()

    def add(self, client: Client) -> None:
        """From the next `rebalance` on, the client is served before the weights."""
        self._clients.append(client)

    def run(self, action: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Runs an action under the lock. If the last was cut short, the clients recover first."""
        with self._lock:
            self.require_open()
            if self._is_interrupted:
                for client in self._clients:
                    client.recover()
                self.rebalance()
            # A flag, not a `finally`: Ctrl-C can strike between any two lines, cleanup included.
            self._is_interrupted = True
            result = action(*arguments)
            self._is_interrupted = False
            return result

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps other threads out. `run` may be called within it."""
        with self._lock:
            self.require_open()
            yield

    def set_aside(self, nbytes: int, purpose: str) -> None:
        """Takes these bytes out of the division for good, for a client's fixed buffers."""
        trial = object()
        self.claim(trial, nbytes, purpose)
        self.disclaim(trial)
        self.least += nbytes
        self._fixed += nbytes

    def require_open(self) -> None:
        if self._closed.is_set():
            raise OffloadError("This model was closed with offload.close. Load it again.")

    def claim(self, owner: object, nbytes: int, purpose: str, hint: str = "") -> None:
        with self._lock:
            shortfall, budget = nbytes - self.room_for(owner), self.budget
            # An automatic budget dips into its margin rather than fail in mid-answer.
            if shortfall > 0 and budget.margin is not None:
                extra = min(budget.ceiling - budget.limit, system_memory().available // 2)
                if shortfall <= extra:
                    self.budget = replace(budget, limit=budget.limit + shortfall)
            if nbytes > self.room_for(owner):
                raise self.budget.refusal(self.needed_with(owner, nbytes), purpose, hint)
            self.run(self._set_claim, owner, nbytes)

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
                ready = sum(client.ready_bytes() for client in self._clients)
                usable = max(0, ready - self.far_bytes) + in_use + system_memory().available
                enough = self.needed_with(None, 0) - self.least + self.weights.enough
                margin = margin_for(usable, enough)
                limit = min(budget.ceiling, budget.outside + usable - margin)
                if limit > budget.limit + margin // 4:
                    budget = replace(budget, limit=limit, margin=margin)
            self.budget = budget

    def trim_unless_room(self, owner: object, nbytes: int) -> None:
        """Trims the heap unless the process, as measured, can grow by this much within budget."""
        allowed = self._baseline + self.least + self.room_for(owner)
        if self._process_ram() + nbytes > allowed:
            trim_heap()

    def relieve_pressure(self) -> None:
        """Gives kept weights back when the system has under half of the margin left."""
        margin, available = self.budget.margin or 0, system_memory().available
        if available < margin // 2:
            self.run(self._shrink_by, margin - available)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            while self._clients:
                self._clients.pop().close()
        trim_heap()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    @property
    def allowance(self) -> int:
        """The bytes of RAM that the clients may hold together."""
        return self.least + max(0, self.room_for(None))

    @property
    def room_for_pages(self) -> int:
        """The bytes of RAM and far memory that are left if the weights get only their buffers."""
        room = self.allowance - self.least
        return room - self.weights.buffers_within(room) + self.budget.far.limit

    @property
    def held_bytes(self) -> int:
        """The bytes that the clients hold in RAM."""
        return max(0, sum(client.held_bytes - client.far_bytes for client in self._clients))

    @property
    def far_bytes(self) -> int:
        return sum(client.far_bytes for client in self._clients)

    @property
    def prompt_bytes(self) -> int:
        """The weights outside VRAM that each chunk of a prompt may need."""
        return self.weights.prompt_bytes

    def rebalance(self) -> None:
        """Resizes every client, the weights last. It may be called only within `run`."""
        weights, far = self.weights, self.budget.far.limit
        ram = self.allowance - self.least + weights.least  # without what is set aside
        least = weights.least + weights.buffers_within(ram - weights.least)
        for client in self._clients[1:]:
            client.resize(ram - least, far, ram + far - weights.total)
            in_ram, in_far = client.taken
            ram, far = ram - in_ram, far - in_far
        weights.resize(ram, far)
        held = self.needed_with(None, 0) - self.least + self.held_bytes
        self.peak_bytes = max(self.peak_bytes, self.budget.outside + held)
        self.far_peak_bytes = max(self.far_peak_bytes, self.far_bytes)

    def _process_ram(self) -> int:
        return process_bytes() - self.far_bytes

    def _shrink_by(self, nbytes: int) -> None:
        spare = self.held_bytes - self.least
        least = self.budget.outside + self.needed_with(None, 0)
        self.budget = replace(self.budget, limit=least + max(0, spare - nbytes))
        self.rebalance()

    def _set_claim(self, owner: object, nbytes: int) -> None:
        if nbytes < self._claims.get(owner, 0):
            trim_heap()
        self._claims[owner] = nbytes
        self.rebalance()


def _watch(reference: weakref.ref[Governor], closed: threading.Event) -> None:
    while not closed.wait(WATCH_SECONDS) and (governor := reference()):
        with suppress(OffloadError, OSError):  # such as a full disk, or no descriptor to spare
            governor.relieve_pressure()
        del governor
