"""The memory that requests take outside the passes: their bodies, grammars and answers.

It is one claim on the governor. Only the batch's thread changes that claim, so a pass never loses
room that it has counted on. Any thread takes from what is claimed, and otherwise waits for the end
of the pass under way.
"""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

from offload.base.errors import BudgetError
from offload.base.sizes import MB
from offload.memory.budget import RefusalError
from offload.memory.governor import Governor

SPARE_BYTES = 8 * MB  # These are claimed ahead, so that an ordinary request waits for no pass.
_SPARE_SHARE = 4  # At most this part of the free room is claimed ahead.
_ANSWERS = "Holding the answers"


class CrowdedError(BudgetError):
    """A request was refused only because other requests hold the memory."""

    def __init__(self) -> None:
        super().__init__("Other requests hold the memory that this one needs. Try again soon.")


class Batch(Protocol):
    """What shares the budget with the reservations."""

    def least_pass_bytes(self) -> int:
        """Returns the bytes of RAM that a pass needs beside the caches."""

    def release_activations(self) -> int:
        """Lowers the passes' claim to the caches, and returns the RAM that those hold."""

    def advance(self) -> bool:
        """Runs a step, unless one is under way or there is no work. Returns whether it did."""


class _Ask(NamedTuple):
    reservation: "Reservation"
    nbytes: int
    purpose: str
    granted: Future[None]


class Reservation:
    """The bytes that one holder may use. They are given back when it is garbage collected."""

    def __init__(self, pool: "RequestMemory | None" = None) -> None:
        """Without a pool it only counts, as for a service that has no batch."""
        self.pool, self.nbytes = pool, 0

    def ask(self, nbytes: int, purpose: str) -> Future[None]:
        """Asks for more bytes. The future fails with a BudgetError if there is no room."""
        ask = _Ask(self, nbytes, purpose, Future())
        if self.pool:
            self.pool.submit(ask)
        else:
            self.charge(nbytes)
            ask.granted.set_result(None)
        return ask.granted

    def grow(self, nbytes: int, purpose: str) -> None:
        """Returns once so many more bytes may be used, or raises BudgetError."""
        self.ask(nbytes, purpose).result()

    def charge(self, nbytes: int) -> None:
        """Adds a few bytes without waiting. The batch makes room for them before its next pass."""
        if self.pool:
            self.pool.add(self, nbytes)
        else:
            self.nbytes += nbytes

    def shrink(self, nbytes: int) -> None:
        self.charge(-nbytes)

    @contextmanager
    def borrowing(self, nbytes: int, purpose: str) -> Iterator[None]:
        self.grow(nbytes, purpose)
        try:
            yield
        finally:
            self.shrink(nbytes)

    def share(self, nbytes: int) -> None:
        """Changes the count of the bytes that outlast requests, such as a table that all use. The
        request that first needs them borrows them until it has called this."""
        if self.pool:
            self.pool.add_shared(nbytes)

    def __del__(self) -> None:
        self.shrink(self.nbytes)


class RequestMemory:
    """The pool from which reservations take their bytes."""

    def __init__(self, governor: Governor, batch: Batch, wake: threading.Event) -> None:
        """`wake` is set when the batch's thread should call `settle`."""
        self._governor, self._batch, self._wake = governor, batch, wake
        self._lock = threading.RLock()  # A reservation can be collected while this is held.
        self._thread = threading.get_ident()
        self._asks: deque[_Ask] = deque()
        self.held_bytes = self._shared = self._claimed = self._arriving = 0
        # Whether bodies that were being read had a large part of the claim, as of `settle`.
        self.is_lent = self._is_closed = False

    def submit(self, ask: _Ask) -> None:
        with self._lock:
            if self.held_bytes + ask.nbytes <= self._claimed:
                self.add(ask.reservation, ask.nbytes)
                return ask.granted.set_result(None)
        if threading.get_ident() == self._thread:
            return self._grant(ask, may_wait=True)
        self._asks.append(ask)
        if self._is_closed:
            self.close()
        return self._wake.set()

    def add(self, reservation: Reservation, nbytes: int) -> None:
        with self._lock:
            reservation.nbytes += nbytes
            self.held_bytes += nbytes

    def add_shared(self, nbytes: int) -> None:
        with self._lock:
            self._shared += nbytes
            self.held_bytes += nbytes

    @contextmanager
    def arriving(self) -> Iterator[None]:
        """Surrounds the reading of a request, most of whose memory is soon free again."""
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def settle(self) -> BudgetError | None:
        """Serves those who wait, between passes. Returns the error if the charges do not fit."""
        self._thread = threading.get_ident()
        is_arriving = bool(self._arriving or self._asks)
        for _ in range(len(self._asks)):
            self._grant(self._asks.popleft(), may_wait=False)
        self._lower(beyond=2 * SPARE_BYTES, spare=SPARE_BYTES)
        self.is_lent = is_arriving and self._claimed - self._shared > 2 * SPARE_BYTES
        try:
            if self.held_bytes > self._claimed:
                self._claim(self.held_bytes, 0, _ANSWERS)
        except BudgetError as error:
            return error
        return None

    def close(self) -> None:
        """Cancels what waits for `settle`, once that is called no more."""
        self._is_closed = True
        with suppress(IndexError):
            while True:
                self._asks.popleft().granted.cancel()

    def release_spare(self) -> bool:
        """Gives back what was claimed ahead, and returns whether a pass has more room now."""
        return self._lower(beyond=0, spare=0)

    def is_due_to_others(self, error: BudgetError, own: Reservation | None) -> bool:
        """Whether what was refused could fit without the reservations of other requests."""
        of_others = self.held_bytes - self._shared - (own.nbytes if own else 0)
        if of_others <= 0:
            return False
        budget = self._governor.budget
        if isinstance(error, RefusalError) and error.tier == budget.tier:
            # A refusal may count the spare, and the process is measured with the others in it.
            return error.needed - of_others - 2 * SPARE_BYTES <= budget.usable
        return isinstance(error, CrowdedError)

    def _lower(self, beyond: int, spare: int) -> bool:
        before = self._governor.claim_of(self)
        with self._lock:
            if before <= self.held_bytes + beyond:
                return False
            self._claimed = min(before, self.held_bytes + spare)
        with suppress(BudgetError):
            self._governor.claim(self, self._claimed, _ANSWERS)
        return self._governor.claim_of(self) < before

    def _grant(self, ask: _Ask, may_wait: bool) -> None:
        if not ask.granted.set_running_or_notify_cancel():
            return
        try:
            while not self._try(ask, may_wait):
                pass
        except Exception as error:  # The thread that asked must hear of it, whatever it is.
            ask.granted.set_exception(error)
        else:
            ask.granted.set_result(None)

    def _try(self, ask: _Ask, may_wait: bool) -> bool:
        self.add(ask.reservation, ask.nbytes)
        try:
            held = self.held_bytes
            self._claim(held, held - self._shared - ask.reservation.nbytes, ask.purpose)
        except BaseException as error:
            self.add(ask.reservation, -ask.nbytes)
            if may_wait and isinstance(error, CrowdedError) and self._batch.advance():
                return False
            raise
        return True

    def _claim(self, nbytes: int, of_others: int, purpose: str) -> None:
        governor, needed = self._governor, nbytes + self._batch.least_pass_bytes()
        if needed > governor.room_for(self):
            of_others += self._batch.release_activations()
            try:
                governor.claim(self, needed, purpose)  # An automatic budget may grow for it.
            except BudgetError:
                if needed - of_others <= governor.room_for(self):
                    raise CrowdedError from None
                # The budget that is named leaves room for the request's later, smaller needs.
                alone = governor.needed_with(self, needed - of_others + 2 * SPARE_BYTES)
                raise governor.budget.refusal(alone, purpose) from None
        nbytes += max(0, min(SPARE_BYTES, (governor.room_for(self) - needed) // _SPARE_SHARE))
        governor.claim(self, nbytes, purpose)
        self._claimed = nbytes
