"""Whether other programs disturbed a measurement, and what can still be learnt from it."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property

import torch

from offload.machine.cpu import best_thread_count
from offload.machine.load import BUSY_CORES, SHORTEST_SECONDS, LoadMeter, allowed_cpus

# A CPU that none of our threads needs may be this busy. It still shares the RAM, and often a core.
_HARMLESS_SHARE = 1 / 8
_SCALING = 0.75  # the share of one thread's arithmetic that each of several is taken to reach
_SAMPLES_ALONE = 5

_parts: ContextVar[list[float] | None] = ContextVar("parts", default=None)


class Conditions:
    """The load during a measurement, from when this is made until it is first asked."""

    def __init__(self) -> None:
        self._meter = LoadMeter()

    @cached_property
    def busy_cores(self) -> float:
        """The cores that other programs kept busy, or 0 if they were too few to matter."""
        time.sleep(max(0.0, SHORTEST_SECONDS - self._meter.seconds))
        busy, spare = self._meter.busy_cores(), len(allowed_cpus()) - torch.get_num_threads()
        if busy <= BUSY_CORES + _HARMLESS_SHARE * max(0, spare):
            return 0.0
        if (parts := _parts.get()) is not None:
            parts.append(busy)
        return busy

    def rate(self, samples: Iterable[float]) -> float:
        """Returns the median, or under load the best sample, since load only slows one."""
        return max(samples) if self.busy_cores else statistics.median(samples)

    def seconds(self, samples: Iterable[float]) -> float:
        """Returns the median duration, or under load the shortest."""
        return min(samples) if self.busy_cores else statistics.median(samples)

    def parallel_rate(
        self, samples: Iterable[float], sample: Callable[[], float], is_bound_by_cores: bool
    ) -> float:
        """As `rate`, for work that ends at a barrier. Under load, every sample may have waited
        there for a thread that was not running, so `sample` is also taken with one thread."""
        rate, threads = self.rate(samples), torch.get_num_threads()
        if not self.busy_cores or threads == 1:
            return rate
        gain = _SCALING * min(threads, best_thread_count()) if is_bound_by_cores else 1
        try:
            torch.set_num_threads(1)
            return max(rate, max(1, gain) * max(sample() for _ in range(_SAMPLES_ALONE)))
        finally:
            torch.set_num_threads(threads)


def measure_with_load(measure: Callable[[], dict[str, float]]) -> tuple[dict[str, float], float]:
    """Returns the result, and the `busy_cores` of the whole or of its most disturbed part."""
    conditions, parts = Conditions(), list[float]()
    token = _parts.set(parts)
    try:
        return measure(), max([conditions.busy_cores, *parts])
    finally:
        _parts.reset(token)


@dataclass
class Disturbances:
    """The most cores that other programs kept busy during some measurements, or None."""

    used: float | None = None  # among those whose rates were used, for want of better
    discarded: float | None = None  # among those that gave way to an earlier, undisturbed one


_collectors: ContextVar[tuple[Disturbances, ...]] = ContextVar("disturbances", default=())


@contextmanager
def collecting_disturbances() -> Iterator[Disturbances]:
    """Gathers what is reported within the block, for rates that were measured or looked up."""
    found = Disturbances()
    token = _collectors.set((*_collectors.get(), found))
    try:
        yield found
    finally:
        _collectors.reset(token)


def report_disturbance(busy_cores: float, is_used: bool = True) -> None:
    for found in _collectors.get() if busy_cores else ():
        if is_used:
            found.used = max(found.used or 0, busy_cores)
        else:
            found.discarded = max(found.discarded or 0, busy_cores)
