"""A timeline of the drive, the link, the CPU and the GPU, in the JSON format that Perfetto opens.

Events go to the file as they come, so a long trace takes no more memory than a short one.
"""

import itertools
import json
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeVar

from offload.base.errors import UsageError, explaining_os_errors
from offload.base.folders import replacing

DRIVE, TO_GPU, FROM_GPU, CPU, GPU = ROWS = ("Drive", "PCIe to GPU", "PCIe from GPU", "CPU", "GPU")
MOST_EVENTS = 2_000_000  # about 250 MB
UNTRACED = nullcontext()

_USES_BETWEEN_TAKES = 64
_ROUNDING_SECONDS = 1e-4  # by which slices that were timed on another clock may seem to overlap


class Slice(NamedTuple):
    """A span of work on one row of the timeline."""

    row: str
    name: str
    start: float  # in seconds of time.perf_counter
    end: float
    nbytes: int


class Log(Protocol):
    """Records work that the host does not wait for, until the timeline takes it."""

    def take(self, is_last: bool) -> Iterable[Slice]: ...


SomeLog = TypeVar("SomeLog", bound=Log)


class Timeline:
    """Writes the events of one trace. Any thread may add to it."""

    def __init__(self, output: BinaryIO) -> None:
        self._output, self._origin, self._lock = output, time.perf_counter(), threading.RLock()
        self._logs: dict[object, tuple[Any, Iterator[int]]] = {}
        self._tracks: dict[tuple[str, int], int] = {}
        self._ends: dict[str, list[float]] = defaultdict(list)  # by row: when each track ends
        self._events, self._is_open = 0, True
        self.failure: OSError | None = None
        self._write(b'{"displayTimeUnit": "ms", "traceEvents": [\n')
        self._write(_encode(ph="M", name="process_name", args={"name": "offload"}))

    def add_own(self, name: str, start: float, end: float, **figures: int) -> None:
        """Adds a slice to the calling thread's track, on which slices nest."""
        with self._lock:
            self._add((CPU, threading.get_ident()), name, start, end, figures)

    def log_of(self, owner: object, make: Callable[[], SomeLog]) -> SomeLog:
        """Returns the owner's log, which is made on first use and drained now and then."""
        with self._lock:
            if owner not in self._logs:
                self._logs[owner] = make(), itertools.count(1)
            log, uses = self._logs[owner]
            if next(uses) % _USES_BETWEEN_TAKES == 0:
                self._take(log, is_last=False)
            return log

    def close(self) -> None:
        with self._lock:
            for log, _ in self._logs.values():
                self._take(log, is_last=True)
            self._write(b"\n]}\n")
            self._is_open = False
        if self._events > MOST_EVENTS:
            logging.getLogger("offload").warning(
                f"The trace holds the first {MOST_EVENTS:,} of {self._events:,} events."
            )

    def _take(self, log: Log, is_last: bool) -> None:
        """Drains a log. A viewer drops overlapping slices, so each goes on a track that is free."""
        for row, name, start, end, nbytes in log.take(is_last):
            ends = self._ends[row]
            free = (n for n, last in enumerate(ends) if last < start + _ROUNDING_SECONDS)
            number = next(free, len(ends))
            if number == len(ends):
                ends.append(self._origin)
            start = max(start, ends[number])
            ends[number] = end = max(start, end)
            self._add((row, number), name, start, end, {"bytes": nbytes})

    def _add(
        self, track: tuple[str, int], name: str, start: float, end: float, figures: dict[str, int]
    ) -> None:
        self._events += 1
        if self._events > MOST_EVENTS:
            return
        first, last = (round(max(0, each - self._origin) * 1e9) for each in (start, end))
        times = {"ts": first / 1e3, "dur": (last - first) / 1e3}
        shown = {key: value for key, value in figures.items() if value}
        event = _encode(ph="X", tid=self._number(track), name=name, **times, args=shown)
        self._write(b",\n" + event)

    def _number(self, track: tuple[str, int]) -> int:
        """Returns the track's number, by which viewers order it, and declares a new track."""
        if track not in self._tracks:
            earlier = sum(row == track[0] for row, _ in self._tracks)
            self._tracks[track] = number = 1000 * (1 + ROWS.index(track[0])) + earlier
            name = f"{track[0]} {earlier + 1}" if earlier else track[0]
            event = _encode(ph="M", tid=number, name="thread_name", args={"name": name})
            self._write(b",\n" + event)
        return self._tracks[track]

    def _write(self, data: bytes) -> None:
        """A full disk ends the trace, and not the work that it watches."""
        try:
            if self._is_open:
                self._output.write(data)
        except OSError as error:
            self.failure, self._is_open = error, False


def _encode(**event: Any) -> bytes:
    return json.dumps(event | {"pid": 1}, separators=(",", ":")).encode()


active: Timeline | None = None


@contextmanager
def trace(path: str | os.PathLike[str] = "offload-trace.json") -> Iterator[Path]:
    """Records what every offloaded model does inside the `with` block, for ui.perfetto.dev.

    The file is written however the block ends.
    """
    global active
    if active:
        raise UsageError("A trace is being recorded already.")
    target = Path(path).expanduser().absolute()
    if target.exists() and not target.is_file():
        raise UsageError(f"The trace cannot replace {target}, which is not a plain file.")
    staging = ExitStack()
    failure = f"Cannot write the trace {target}"
    with explaining_os_errors(failure):
        timeline = active = Timeline(staging.enter_context(replacing(target)))
    try:
        yield target
    finally:
        active = None
        with explaining_os_errors(failure), staging:
            timeline.close()
            if timeline.failure:
                raise timeline.failure


def since(start: float, name: str, nbytes: int = 0) -> float:
    """Returns the seconds since `start`, and shows them as `name` in a trace that is active."""
    end = time.perf_counter()
    if timeline := active:
        timeline.add_own(name, start, end, bytes=nbytes)
    return end - start


def span(name: str, **figures: int) -> AbstractContextManager[None]:
    return _span(active, name, figures) if active else UNTRACED


@contextmanager
def _span(timeline: Timeline, name: str, figures: dict[str, int]) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        timeline.add_own(name, start, time.perf_counter(), **figures)


def _leave_to_parent() -> None:
    global active
    active = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
