"""Asynchronous reads and writes of extents in aligned memory, past the page cache if possible."""

import ctypes
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, cast

import numpy

from offload.base import native, tracing
from offload.base.errors import OffloadError, ReadError
from offload.base.sizes import MIB, round_up
from offload.storage.assembly import Assembly
from offload.storage.files import ALIGNMENT, Extent, LocalFile
from offload.storage.thread_queue import ThreadQueue

WAITING = "waiting for the drive"  # its name in a trace

_THREADS = 32
_PYTHON_THREADS = 4
_PIECE_BYTES = 4 * MIB
_WINDOW_BYTES = 32 * MIB  # enough to keep a drive busy; a demand read waits behind no more
_SIGNAL_CHECK_SECONDS = 0.1


class Priority(IntEnum):
    """The order in which queued reads start, from the most urgent."""

    DEMAND = 0
    PREFETCH = 1
    BACKGROUND = 2
    PREDICTED = 3  # a speculative prefetch, which starts only when the drive has nothing else to do


class Ticket(NamedTuple):
    """A batch of transfers that has been submitted."""

    number: int
    extents: Sequence[Extent]
    address: int
    parts: Sequence[Extent]  # the ranges on the drives that the extents come from


def lead(extent: Extent) -> int:
    """Returns the bytes that precede the extent's own in the memory that it is read into."""
    step = extent.file.step_bytes if isinstance(extent.file, Assembly) else ALIGNMENT
    return extent.offset % step


def room_for(extent: Extent) -> int:
    """Returns the bytes of aligned memory that reading the extent takes."""
    file, offset, length = extent
    if not isinstance(file, Assembly):
        return round_up(offset % ALIGNMENT + length, ALIGNMENT)
    rows = file.rows_of(offset, length)
    made = round_up(len(rows) * file.row_bytes, ALIGNMENT)
    return max(made, sum(map(room_for, file.sources(rows))))


def on_disk(extent: Extent) -> list[Extent]:
    """Returns the ranges of real files that the extent's bytes come from."""
    file, offset, length = extent
    return file.sources(file.rows_of(offset, length)) if isinstance(file, Assembly) else [extent]


class _DriveLog:
    def __init__(self, queue: Any) -> None:
        self._queue = queue
        queue.take_turns(True)

    def take(self, is_last: bool) -> Iterator[tracing.Slice]:
        now = time.perf_counter()
        for began, ended, length, wrote in self._queue.take_turns(not is_last):
            name = "write" if wrote else "read"
            yield tracing.Slice(tracing.DRIVE, name, now - began, now - ended, length)


class Reader:
    """Queues transfers. Their memory must stay mapped until they are waited for or cancelled."""

    def __init__(self, drives: int = 1, threads: int = _THREADS) -> None:
        self.queue: Any = (
            ThreadQueue(min(threads, _PYTHON_THREADS), len(Priority))
            if native.MISSING
            else native.core.ReadQueue(threads, _PIECE_BYTES, drives * _WINDOW_BYTES)
        )
        self._process = os.getpid()
        weakref.finalize(self, _leak_if_inherited, self.queue, self._process)
        self._scratch = numpy.empty(0, numpy.uint8)
        # A file that was collected would free its descriptor for another, under a queued transfer.
        self._files: dict[int, LocalFile] = {}

    def submit(self, extents: Sequence[Extent], address: int, priority: Priority) -> Ticket:
        """Reads the extents one after another from `address`, each into `room_for` it."""
        reads, parts, start = [], [], address
        for extent in extents:
            target = start
            for part in on_disk(extent):
                file, skip, room = cast(LocalFile, part.file), lead(part), room_for(part)
                if file.mirrors:
                    file = file.mirrors.choose(room)
                    part = part._replace(file=file)
                parts.append(part)
                descriptor = self.hold(file)
                reads.append((descriptor, part.offset - skip, room, skip + part.length, target))
                target += room
            start += room_for(extent)
        return Ticket(self._start(reads, priority), extents, address, parts)

    def write(self, extent: Extent, address: int) -> Ticket:
        """Starts a write. The extent must start on a sector, and its last one is written whole."""
        descriptor, room = self.hold(cast(LocalFile, extent.file)), room_for(extent)
        writes = [(descriptor, extent.offset, room, room, address)]
        return Ticket(self._start(writes, Priority.PREFETCH, True), (), address, (extent,))

    def is_over(self, ticket: Ticket) -> bool:
        return self.queue.is_over(ticket.number)

    def wait(self, ticket: Ticket) -> None:
        """Makes the reads urgent, and returns when they are done and can be trusted."""
        self.promote(ticket)
        while (status := self.queue.wait(ticket.number, _SIGNAL_CHECK_SECONDS)) is None:
            pass
        self.conclude(ticket, status)

    def conclude(self, ticket: Ticket, status: int) -> None:
        """Raises unless reads that have ended can be trusted, and then makes their bytes usable."""
        if status and len(names := {part.file.name for part in ticket.parts}) > 1:
            for part in ticket.parts:
                cast(LocalFile, part.file).check(0)  # names a file that has changed
            reason = os.strerror(status) if status > 0 else "it was cut short"
            raise ReadError(f"Reading {' or '.join(sorted(names))} failed: {reason}.")
        for part in ticket.parts:
            file = cast(LocalFile, part.file)
            file.check(status)
            if not file.is_direct:
                file.forget_cached(part.offset - lead(part), room_for(part))
        address = ticket.address
        for extent in ticket.extents:
            room = room_for(extent)
            if isinstance(extent.file, Assembly):
                self._assemble(extent.file, extent, native.bytes_at(address, room))
            address += room

    def promote(self, ticket: Ticket) -> None:
        self.require_threads()
        self.queue.promote(ticket.number)

    def cancel(self, ticket: Ticket) -> None:
        self.require_threads()
        self.queue.cancel(ticket.number)

    def cancel_all(self) -> None:
        if not self._is_inherited:
            self.queue.cancel_all()

    def close(self) -> None:
        """Ends the threads. The counters stay readable."""
        if not self._is_inherited:
            self.queue.cancel_all()
            self.queue.stop()
        self._files.clear()
        self._scratch = numpy.empty(0, numpy.uint8)

    @property
    def bytes_read(self) -> int:
        return self.queue.bytes_read()

    @property
    def bytes_written(self) -> int:
        return self.queue.bytes_written()

    @property
    def busy_seconds(self) -> float:
        return self.queue.busy_seconds()

    @property
    def is_native(self) -> bool:
        return not isinstance(self.queue, ThreadQueue)

    def traced(self, fetcher: Any) -> AbstractContextManager[None]:
        """Shows the reads and waits of a native fetcher in a trace that is active."""
        return self._traced(tracing.active, fetcher) if tracing.active else tracing.UNTRACED

    @contextmanager
    def _traced(self, timeline: tracing.Timeline, fetcher: Any) -> Iterator[None]:
        timeline.log_of(self.queue, lambda: _DriveLog(self.queue))
        fetcher.take_waits(True)
        try:
            yield
        finally:
            now = time.perf_counter()
            for began, ended in fetcher.take_waits(False):
                timeline.add_own(WAITING, now - began, now - ended)

    def hold(self, file: LocalFile) -> int:
        """Returns the file's descriptor, which stays open until the reader is closed."""
        self._files[file.descriptor] = file
        return file.descriptor

    def _start(self, transfers: list[Any], priority: Priority, writes: bool = False) -> int:
        self.require_threads()
        if timeline := tracing.active:
            timeline.log_of(self.queue, lambda: _DriveLog(self.queue))
        return self.queue.submit(transfers, int(priority), writes)

    def _assemble(self, file: Assembly, extent: Extent, room: memoryview) -> None:
        """Builds the rows in place, over the bytes that they are made from."""
        if len(self._scratch) < len(room):
            self._scratch = numpy.empty(len(room), numpy.uint8)
        memory, found, start = numpy.frombuffer(room, numpy.uint8), [], 0
        self._scratch[: len(room)] = memory
        for part in on_disk(extent):
            found.append(self._scratch[start + lead(part) :][: part.length])
            start += room_for(part)
        rows = file.rows_of(extent.offset, extent.length)
        file.build(rows, found, memory[: len(rows) * file.row_bytes].reshape(len(rows), -1))

    def require_threads(self) -> None:
        """Raises in a forked process, which has none of the threads."""
        if self._is_inherited:
            raise OffloadError(
                "A model cannot read weights in a forked process. Load it after the fork, or use "
                "the 'spawn' start method."
            )

    @property
    def _is_inherited(self) -> bool:
        return os.getpid() != self._process


def _leak_if_inherited(queue: object, process: int) -> None:
    """Keeps a forked child from destroying the queue, which would join the parent's threads."""
    if os.getpid() != process:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(queue))
