"""Asynchronous reads of extents into aligned memory, bypassing the page cache where possible."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, cast

from offload.base import native
from offload.base.errors import OffloadError
from offload.base.sizes import MIB, round_up
from offload.storage.files import ALIGNMENT, Extent, LocalFile
from offload.storage.thread_queue import ThreadQueue

_THREADS = 32
_PYTHON_THREADS = 4
_PIECE_BYTES = 4 * MIB
_WINDOW_BYTES = 32 * MIB  # enough to keep a drive busy; a demand read waits behind no more
_SIGNAL_CHECK_SECONDS = 0.1


class Priority(IntEnum):
    DEMAND = 0
    PREFETCH = 1
    BACKGROUND = 2


class Ticket(NamedTuple):
    number: int
    extents: Sequence[Extent]


def lead(extent: Extent) -> int:
    """How many bytes precede the extent's own in the memory that it is read into."""
    return extent.offset % ALIGNMENT


def room_for(extent: Extent) -> int:
    return round_up(lead(extent) + extent.length, ALIGNMENT)


class Reader:
    """The memory given to `submit` must stay mapped until the ticket is waited for or cancelled."""

    def __init__(self) -> None:
        self._queue = (
            ThreadQueue(_PYTHON_THREADS)
            if native.MISSING
            else native.core.ReadQueue(_THREADS, _PIECE_BYTES, _WINDOW_BYTES)
        )
        self._is_inherited = False
        _readers.add(self)

    def submit(self, extents: Sequence[Extent], address: int, priority: Priority) -> Ticket:
        """Reads the extents one after another from `address`, each into `room_for` it."""
        self._require_threads()
        reads = []
        for extent in extents:
            descriptor = cast(LocalFile, extent.file).descriptor
            skip, room = lead(extent), room_for(extent)
            reads.append((descriptor, extent.offset - skip, room, skip + extent.length, address))
            address += room
        return Ticket(self._queue.submit(reads, int(priority)), extents)

    def wait(self, ticket: Ticket) -> None:
        """Makes the reads urgent, and returns when they are done and can be trusted."""
        self.promote(ticket)
        while (status := self._queue.wait(ticket.number, _SIGNAL_CHECK_SECONDS)) is None:
            pass
        for extent in ticket.extents:
            file = cast(LocalFile, extent.file)
            file.check(status)
            if not file.is_direct:
                file.forget_cached(extent.offset - lead(extent), room_for(extent))

    def promote(self, ticket: Ticket) -> None:
        self._require_threads()
        self._queue.promote(ticket.number)

    def withdraw(self, ticket: Ticket) -> bool:
        """Cancels reads of which none has started, and says whether it did. It never blocks."""
        self._require_threads()
        return self._queue.withdraw(ticket.number)

    def cancel(self, ticket: Ticket) -> None:
        self._require_threads()
        self._queue.cancel(ticket.number)

    def cancel_all(self) -> None:
        if not self._is_inherited:
            self._queue.cancel_all()

    def close(self) -> None:
        """Ends the threads. The counters stay readable."""
        if not self._is_inherited:
            self._queue.cancel_all()
            self._queue.stop()

    @property
    def bytes_read(self) -> int:
        return self._queue.bytes_read()

    @property
    def busy_seconds(self) -> float:
        return self._queue.busy_seconds()

    def _require_threads(self) -> None:
        if self._is_inherited:
            raise OffloadError(
                "A model cannot read weights in a forked process. Load it after the fork, or use "
                "the 'spawn' start method."
            )

    def _disown(self) -> None:
        # The threads stayed in the parent: the queue must never be destroyed, which joins them.
        self._is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._queue))


_readers: weakref.WeakSet[Reader] = weakref.WeakSet()


def _disown_readers() -> None:
    for reader in _readers:
        reader._disown()


os.register_at_fork(after_in_child=_disown_readers)
