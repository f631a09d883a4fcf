"""The ring of the dense weights, while a fused step reads into it by itself."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from offload.base import native
from offload.memory.residency import Residency, Unit
from offload.storage.fetcher import make_fetcher


class NativeRing:
    """Streams these units in a cycle, through the residency's ring as that now is."""

    def __init__(self, residency: Residency, units: Sequence[Unit]) -> None:
        self._reader = residency.reader
        self._fetcher = make_fetcher(self._reader, [(unit.extent,) for unit in units])
        sizes, memory = [unit.size for unit in units], residency.ring_address
        self.core = native.core.WeightRing(self._fetcher, sizes, memory, residency.ring_bytes)

    def traced(self) -> AbstractContextManager[None]:
        return self._reader.traced(self._fetcher)

    def take_stall_seconds(self) -> float:
        """Returns the time spent waiting for the drive since the last call."""
        seconds, self._fetcher.stall_seconds = self._fetcher.stall_seconds, 0
        return seconds

    def stop(self) -> None:
        """Cancels its reads, so that the memory is free for other uses."""
        self._reader.require_threads()
        self.core.stop()
