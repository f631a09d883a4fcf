"""The ranges of an arena that lie on the CXL tier. Their addresses stay when they move."""

import errno
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from offload.base.notices import say_once
from offload.base.sizes import round_up
from offload.machine import locality, numa
from offload.machine.arena import SLAB_BYTES, Arena
from offload.memory.cxl.budget import CxlBudget
from offload.memory.pins import Pins

Range = tuple[int, int]  # start and end

_TRIES, _PAUSE_SECONDS = 100, 0.02  # a page cannot move while the drive reads into it
_LEAST_PLACED = 0.99


def last_slabs(start: int, end: int, most: int) -> Range:
    """Those of a range that hold no more than `most` bytes."""
    end = round_up(end, SLAB_BYTES)
    return max(start, end - most // SLAB_BYTES * SLAB_BYTES), end


class CxlZone:
    def __init__(self, arena: Arena, budget: CxlBudget, pins: Pins | None) -> None:
        self.budget, self._arena, self._pins = budget, arena, pins
        self._ranges: list[Range] = []
        self._unsure: list[Range] = []  # that a change was cut short in

    @property
    def length(self) -> int:
        return sum(end - start for start, end in self._ranges)

    def become(self, ranges: Sequence[Range]) -> None:
        """They are whole slabs. Pages that are there already are moved."""
        base = self._arena.address
        new = sorted((start, end) for start, end in ranges if start < end)
        sure = [*_without(self._ranges, self._unsure)]
        leaving = [*_without(sorted(self._ranges + self._unsure), new)]
        entering = [*_without(new, sure)]
        self._unsure = sorted(leaving + entering)
        if self._pins and not self.budget.can_pin:
            self._pins.avoided = [(base + start, base + end) for start, end in new]
        for start, end in leaving:
            self._move(base + start, base + end, is_to_cxl=False)
        for start, end in entering:
            self._move(base + start, base + end, is_to_cxl=True)
        self._ranges, self._unsure = new, []

    def verify(self) -> None:
        """Asks the kernel where the pages are, and says so if they have strayed."""
        placed = resident = 0
        for start, end in self._ranges:
            found = numa.nodes_of(self._arena.address + start, end - start, SLAB_BYTES // 8)
            placed += sum(found[node] for node in self.budget.nodes)
            resident += found.total()
        if placed < _LEAST_PLACED * resident:
            say_once(
                f"Only {placed / resident:.0%} of the CXL tier's pages are on its nodes. The rest "
                "take RAM, over its budget. Lower the CXL budget."
            )

    def _move(self, start: int, end: int, is_to_cxl: bool) -> None:
        nodes = self.budget.nodes if is_to_cxl else locality.ram_nodes()
        with self._pins.lifted(start, end) if self._pins else nullcontext():
            for _ in range(_TRIES):
                try:
                    return numa.bind(start, end - start, nodes, moves=True, stripes=is_to_cxl)
                except OSError as error:
                    if error.errno != errno.EIO:
                        break
                time.sleep(_PAUSE_SECONDS)
        return say_once("Some pages could not be moved between RAM and the CXL tier.")


def _without(ranges: Sequence[Range], holes: Sequence[Range]) -> Iterator[Range]:
    """`holes` is in order."""
    for start, end in ranges:
        for first, last in holes:
            if first < end and start < last:
                if start < first:
                    yield start, first
                start = last
        if start < end:
            yield start, end
