"""Chooses how many threads decode, on a machine that is also doing something else.

A decoded token has hundreds of short parallel loops, and outside a fused program each ends at a
barrier. A thread that shares its core with another program keeps the rest waiting there for a whole
time slice. So on a busy machine two counts compete: one for each free core, and the whole pool.
On an idle one, a fused program's threads may be bound to the cores instead.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch

from offload.base import native
from offload.machine.load import BUSY_CORES, SHORTEST_SECONDS, LoadMeter, allowed_cpus

Core = tuple[int, ...]  # the logical CPUs of a physical core

_TRIAL_SECONDS = 0.1  # several time slices
_SECONDS_FOR_A_BARRIER = 0.002  # About one slice. Where they come oftener, the pool cannot win.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 16.0  # Each trial that loses doubles the pause.
_PAUSE_FOR_A_LOST_SECOND = 50  # So trials of a much slower count take 2% of the time.
# A thread that has slept is favoured for a while, so a short trial flatters the whole pool.
_LEAST_GAIN_OF_THE_POOL = 1.2


@dataclass
class _Window:
    """Passes that ran one after another with the same count."""

    passes: int = 0
    seconds: float = 0

    @property
    def mean(self) -> float:
        return self.seconds / self.passes


class ThreadChoice:
    """Chooses the thread count from the free cores and the time of each pass."""

    def __init__(self, pool: int) -> None:
        self.pool = self._free = pool
        self._prefers_pool = self._is_in_trial = False
        self._window, self._before_trial = _Window(), _Window()
        self._pause = _FIRST_PAUSE_SECONDS

    @property
    def count(self) -> int:
        return self.pool if self._prefers_pool != self._is_in_trial else self._free

    def note_free_cores(self, free: int) -> None:
        free = max(1, min(free, self.pool))
        if (free == self.pool) != (self._free == self.pool):  # What was learned no longer holds.
            self._prefers_pool = self._is_in_trial = False
            self._window, self._pause = _Window(), _FIRST_PAUSE_SECONDS
        self._free = free

    def note_pass(self, seconds: float, barriers: int) -> None:
        if self._free == self.pool:
            return
        if seconds < barriers * _SECONDS_FOR_A_BARRIER:  # One trial could cost many tokens.
            self._prefers_pool = self._is_in_trial = False
            return
        window = self._window
        window.passes += 1
        window.seconds += seconds
        if window.seconds < (_TRIAL_SECONDS if self._is_in_trial else self._pause):
            return
        if self._is_in_trial:
            self._judge_trial(window)
        self._is_in_trial = not self._is_in_trial
        self._window, self._before_trial = _Window(), window

    def _judge_trial(self, trial: _Window) -> None:
        usual = self._before_trial
        least_gain = 1 if self._prefers_pool else _LEAST_GAIN_OF_THE_POOL
        if trial.mean * least_gain < usual.mean:
            self._prefers_pool, self._pause = not self._prefers_pool, _FIRST_PAUSE_SECONDS
        else:
            lost = trial.seconds - trial.passes * usual.mean
            doubled = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._pause = max(doubled, _PAUSE_FOR_A_LOST_SECOND * lost)


class DecodingThreads(threading.local):
    """Applies the choice to torch's pool, whose size belongs to the thread that calls it."""

    is_fixed: ClassVar[bool] = False  # The user has named a count.
    cores: ClassVar[tuple[Core, ...]] = ()  # to bind threads to, while no other program is busy

    def __init__(self) -> None:
        self._choice, self._meter = ThreadChoice(1), LoadMeter()
        self._is_lowered = self._is_in_call = self._is_idle = False
        self._start: float | None = None  # when the latest pass began, if it was short
        self._barriers = 0
        self._bound: tuple[Core, ...] = ()
        self._end = math.inf  # So the first pass knows the load while the model was loading.

    @contextmanager
    def around_call(self) -> Iterator[None]:
        """Restores the pool's size when the outermost of these blocks ends."""
        was_in_call = self._is_in_call
        try:
            self._is_in_call = True
            yield
        finally:
            self._is_in_call = was_in_call
            if self._is_lowered and not was_in_call:
                self._use(self._choice.pool)

    def begin_pass(self, is_short: bool) -> None:
        """Sets the pass's thread count. A long pass has long loops, so it gets the whole pool."""
        now, start = time.monotonic(), self._start
        self._start = now if is_short else None
        before = self._barriers
        self._barriers = 0 if native.MISSING else native.core.team_counts().barriers
        if self.is_fixed and not self.cores:
            self._bind(())
            return
        if not self._is_lowered and self._choice.pool != torch.get_num_threads():
            self._choice = ThreadChoice(torch.get_num_threads())
        if now - self._end > SHORTEST_SECONDS:  # The load during a pause says little about now.
            self._meter = LoadMeter()
        elif start is not None:  # The choice of a token between two passes counts too.
            self._choice.note_pass(now - start, self._barriers - before)
        if self._meter.seconds >= SHORTEST_SECONDS:
            busy, self._meter = self._meter.busy_cores(), LoadMeter()
            # A program that shares a core with one of our threads gets only a part of it.
            self._choice.note_free_cores(len(allowed_cpus()) - math.ceil(busy - BUSY_CORES))
            self._is_idle = busy <= BUSY_CORES
        if not self.is_fixed:
            self._use(self._choice.count if is_short else self._choice.pool)
        # A bound thread could not leave a core that another program has taken.
        self._bind(self.cores if self._is_idle else ())

    def end_pass(self) -> None:
        self._end = time.monotonic()

    def _bind(self, cores: tuple[Core, ...]) -> None:
        if cores is not self._bound and not native.MISSING:
            native.core.use_cores(cores)
            self._bound = cores

    def _use(self, count: int) -> None:
        self._is_lowered = count < self._choice.pool
        if count != torch.get_num_threads():
            torch.set_num_threads(count)


decoding_threads = DecodingThreads()
