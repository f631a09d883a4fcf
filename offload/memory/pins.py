"""Which ranges of the arenas are pinned, so that the GPU can copy from them by itself."""

import bisect
from collections.abc import Sequence

from offload.base.device import Gpu
from offload.base.notices import say_once
from offload.base.sizes import MIB

_RANGE_BYTES = 64 * MIB  # shrinking unpins whole ranges, and pins the rest of one again


class Pins:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._ranges: list[tuple[int, int]] = []  # (start, end), in order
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
        if overlapping := [each for each in self._ranges if each[0] < end and start < each[1]]:
            self._gpu.drain()
            for each in overlapping:
                self._gpu.unpin(each[0])
                self._ranges.remove(each)
            self._pin_range(overlapping[0][0], start)

    def covers(self, address: int) -> bool:
        index = bisect.bisect(self._ranges, (address, 2**64)) - 1
        return index >= 0 and address < self._ranges[index][1]

    def close(self) -> None:
        self.unpin(0, 2**64)

    def _pin_range(self, start: int, end: int) -> None:
        if start >= end or self.is_refused:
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
