"""Which ranges of the arenas are pinned, so that the GPU can copy from them by itself."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from offload.base.device import Gpu
from offload.base.notices import say_once
from offload.base.sizes import MIB

_RANGE_BYTES = 64 * MIB  # shrinking unpins whole ranges, and pins the rest of one again


class Pins:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._ranges: list[tuple[int, int]] = []  # (start, end), in order
        self._skipped: list[tuple[int, int]] = []  # for touching one that is avoided
        self.avoided: list[tuple[int, int]] = []  # pinning would move their pages
        self.is_refused = False

    def pin(self, edges: Sequence[int]) -> None:
        """From the first address to the last. A copy may cross none of those between."""
        start = edges[0]
        for edge in edges[1:]:
            if edge - start >= _RANGE_BYTES or edge == edges[-1]:
                self._pin_range(start, edge)
                start = edge

    def unpin(self, start: int, end: int) -> None:
        """Must precede releasing memory: the GPU would go on reading the pages that it pinned."""
        if overlapping := self._take(start, end):
            self._pin_range(overlapping[0][0], start)

    @contextmanager
    def lifted(self, start: int, end: int) -> Iterator[None]:
        """So that the pages can move."""
        overlapping = self._take(start, end)
        yield
        for each in overlapping:
            self._pin_range(*each)

    def covers(self, address: int) -> bool:
        index = bisect.bisect(self._ranges, (address, 2**64)) - 1
        return index >= 0 and address < self._ranges[index][1]

    def close(self) -> None:
        self.unpin(0, 2**64)

    def _take(self, start: int, end: int) -> list[tuple[int, int]]:
        """Unpins the ranges that overlap this one, and gives them in order."""
        pinned, skipped = (_touching(each, start, end) for each in (self._ranges, self._skipped))
        if pinned:
            self._gpu.drain()
        for each in pinned:
            self._gpu.unpin(each[0])
            self._ranges.remove(each)
        self._skipped = [each for each in self._skipped if each not in skipped]
        return sorted(pinned + skipped)

    def _pin_range(self, start: int, end: int) -> None:
        if start >= end or self.is_refused:
            return
        if _touching(self.avoided, start, end):
            self._skipped.append((start, end))
            return
        # Noted first: to unpin what is not pinned is harmless, and the reverse is not.
        bisect.insort(self._ranges, (start, end))
        if not self._gpu.pin(start, end - start):
            self._ranges.remove((start, end))
            self.is_refused = True
            say_once(
                "The system refused to pin more RAM, so copies to the GPU will be slower. WSL2 "
                "limits pinned memory; elsewhere, raise `ulimit -l`."
            )


def _touching(ranges: list[tuple[int, int]], start: int, end: int) -> list[tuple[int, int]]:
    return [each for each in ranges if each[0] < end and start < each[1]]
