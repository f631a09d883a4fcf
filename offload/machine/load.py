"""How much of the processor other programs are using."""

import os
import sys
import time

import psutil

BUSY_CORES = 0.25  # Other programs that take more than this disturb a measurement.
SHORTEST_SECONDS = 0.2  # The system counts CPU time in hundredths of a second.


def allowed_cpus() -> list[int]:
    """Returns the numbers of the logical CPUs that this process may run on."""
    # Asked to bind its threads, OpenMP has narrowed this thread's own affinity to one place.
    if "torch" in sys.modules:  # OpenMP comes with it, and a command asks before importing it.
        from offload.base import native

        if not native.MISSING and (cpus := native.core.openmp_cpus()):
            return sorted(set(cpus))
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


class LoadMeter:
    """Measures the load since it was made, without this process and its finished children."""

    def __init__(self) -> None:
        self._start, self._others = time.monotonic(), _seconds_of_others()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def busy_cores(self) -> float:
        """Returns how many of the allowed CPUs other programs have kept busy, on average."""
        return max(0.0, _seconds_of_others() - self._others) / max(self.seconds, SHORTEST_SECONDS)


def _seconds_of_others() -> float:
    """Returns the CPU time of other programs. Only user time counts, since the kernel's threads
    also work for our reads. Programs of a low priority make way, so they count only if this is one.
    """
    cpus, own = psutil.cpu_times(percpu=True), os.times()
    allowed = [cpus[number] for number in allowed_cpus() if number < len(cpus)]
    nice_seconds = sum(each.nice for each in allowed) if os.nice(0) > 0 else 0
    return sum(each.user for each in allowed) + nice_seconds - own.user - own.children_user
