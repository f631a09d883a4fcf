"""The native read queue's twin in Python, for an install without a compiler."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from offload.base.native import bytes_at
from offload.storage.files import move_fully

Read = tuple[int, int, int, int, int]  # descriptor, offset, nbytes, required nbytes, address
Turn = tuple[float, float, int, bool]  # start, end, bytes, and whether they were written


@dataclass(eq=False)
class _Batch:
    reads: Sequence[Read]
    writes: bool
    status: int | None = None


class ThreadQueue:
    """Each thread reads one whole batch at a time, and ends when there is none left.

    Unlike the native queue, it does not limit the bytes in flight. A prefetch of an expert starts
    as soon as a thread is free and no more urgent read is queued.
    """

    def __init__(self, threads: int, priorities: int) -> None:
        self._most_threads = threads
        self._workers: set[threading.Thread] = set()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._queues: list[deque[_Batch]] = [deque() for _ in range(priorities)]
        self._batches: dict[int, _Batch] = {}
        self._running: set[_Batch] = set()
        self._tickets = itertools.count()
        self._bytes_moved = {False: 0, True: 0}  # by whether they were written
        self._busy_seconds = self._busy_since = 0.0
        self._turns: list[Turn] | None = None

    def submit(self, reads: Sequence[Read], priority: int, writes: bool) -> int:
        with self._lock:
            ticket = next(self._tickets)
            self._batches[ticket] = batch = _Batch(reads, writes)
            self._queues[priority].append(batch)
            self._workers = {worker for worker in self._workers if worker.is_alive()}
            if len(self._workers) < self._most_threads:
                worker = threading.Thread(target=self._work, name="offload-read", daemon=True)
                worker.start()
                self._workers.add(worker)
        return ticket

    def promote(self, ticket: int) -> None:
        with self._lock:
            batch = self._batches[ticket]
            if self._unqueue(batch):
                self._queues[0].append(batch)

    def wait(self, ticket: int, seconds: float) -> int | None:
        with self._lock:
            batch = self._batches[ticket]
            if self._changed.wait_for(lambda: batch.status is not None, seconds):
                del self._batches[ticket]
            return batch.status

    def cancel(self, ticket: int) -> None:
        with self._lock:
            if batch := self._batches.pop(ticket, None):
                self._unqueue(batch)
                self._changed.wait_for(lambda: batch not in self._running)

    def cancel_all(self) -> None:
        with self._lock:
            for queue in self._queues:
                queue.clear()
            self._batches.clear()
            self._changed.wait_for(lambda: not self._running)

    def stop(self) -> None:
        for worker in list(self._workers):
            worker.join()

    def bytes_read(self) -> int:
        return self._bytes_moved[False]

    def bytes_written(self) -> int:
        return self._bytes_moved[True]

    def is_over(self, ticket: int) -> bool:
        return self._batches[ticket].status is not None

    def busy_seconds(self) -> float:
        with self._lock:
            running = time.perf_counter() - self._busy_since if self._running else 0
            return self._busy_seconds + running

    def take_turns(self, goes_on: bool) -> list[Turn]:
        with self._lock:
            taken = self._turns or []
            self._turns = [] if goes_on else None
            now = time.perf_counter()
        return [(now - start, now - end, nbytes, wrote) for start, end, nbytes, wrote in taken]

    def _unqueue(self, batch: _Batch) -> bool:
        queue = next((queue for queue in self._queues if batch in queue), None)
        if queue is not None:
            queue.remove(batch)
        return queue is not None

    def _work(self) -> None:
        while batch := self._start_next():
            status = done = 0
            for descriptor, offset, nbytes, required, address in batch.reads:
                memory = bytes_at(address, nbytes)
                if status := move_fully(descriptor, offset, memory, required, batch.writes):
                    break
                done += required
            with self._lock:
                batch.status = status
                self._bytes_moved[batch.writes] += done
                self._running.remove(batch)
                start, self._busy_since = self._busy_since, time.perf_counter()
                self._busy_seconds += self._busy_since - start
                if self._turns is not None:
                    self._turns.append((start, self._busy_since, done, batch.writes))
                self._changed.notify_all()

    def _start_next(self) -> _Batch | None:
        with self._lock:
            if (queue := next(filter(None, self._queues), None)) is None:
                self._workers.discard(threading.current_thread())
                return None
            if not self._running:
                self._busy_since = time.perf_counter()
            batch = queue.popleft()
            self._running.add(batch)
            return batch
