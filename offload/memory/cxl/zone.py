"""CXL as a far tier: how much of the weights goes there, and moving their pages."""

import errno
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from offload.base.notices import say_once
from offload.base.sizes import round_up
from offload.machine import locality, numa
from offload.machine.arena import SLAB_BYTES, Arena
from offload.machine.rates import CxlRates, Rates
from offload.memory.far_tier import FarTier, FarZone, Range
from offload.memory.pins import Pins

_TRIES, _PAUSE_SECONDS = 100, 0.02  # a page cannot move while the drive reads into it
_LEAST_PLACED = 0.99


class CxlTier(FarTier):
    """A budget of `limit` bytes on these NUMA nodes."""

    def __init__(
        self, nodes: tuple[int, ...], limit: int, rates: CxlRates, can_pin: bool = True
    ) -> None:
        self.nodes, self.limit, self.rates, self.can_pin = nodes, limit, rates, can_pin

    def part_of(self, total: int, busy: int, ram: int, room: int) -> int:
        """Returns the bytes for CXL: RAM's overflow, or more if reading from both is faster."""
        spread = int(self.rates.best_share * min(busy, ram + room))
        return max(0, min(room, max(total - ram, spread)))

    def applied_to(self, rates: Rates, share: float) -> Rates:
        return self.rates.applied_to(rates, share)

    def zone_in(self, arena: Arena, pins: Pins | None) -> "CxlZone":
        return CxlZone(arena, self, pins)


class CxlZone(FarZone):
    """Binds whole slabs of an arena to the tier's nodes."""

    def __init__(self, arena: Arena, tier: CxlTier, pins: Pins | None) -> None:
        self._tier, self._arena, self._pins = tier, arena, pins
        self.can_pin = tier.can_pin
        self._ranges: list[Range] = []
        self._unsure: list[Range] = []  # where a move was cut short

    def hold(self, ranges: Sequence[Range], nbytes: int) -> None:
        """The first range gets its best share, and more only if all the others are there. Any run
        of a resident set is spread over the layers, so each matrix is read from both tiers."""
        busy, *others = (end - start for start, end in ranges)
        most = min(nbytes, max(int(self._tier.rates.best_share * busy), nbytes - sum(others)))
        chosen = [_last_slabs(*ranges[0], most)]
        for each in reversed(ranges[1:]):
            chosen.append(_last_slabs(*each, nbytes - _size_of(chosen)))
        self.become(chosen)

    def become(self, ranges: Sequence[Range]) -> None:
        """Moves pages until these whole slabs, and no others, lie on the tier."""
        base = self._arena.address
        new = sorted((start, end) for start, end in ranges if start < end)
        sure = [*_without(self._ranges, self._unsure)]
        leaving = [*_without(sorted(self._ranges + self._unsure), new)]
        entering = [*_without(new, sure)]
        self._unsure = sorted(leaving + entering)
        if self._pins and not self.can_pin:
            self._pins.avoided = [(base + start, base + end) for start, end in new]
        for start, end in leaving:
            self._move(base + start, base + end, is_to_cxl=False)
        for start, end in entering:
            self._move(base + start, base + end, is_to_cxl=True)
        self._ranges, self.nbytes = new, _size_of(new)
        self._unsure = []

    def verify(self) -> None:
        """Asks the kernel where the pages are, and says so if they have strayed."""
        placed = resident = 0
        for start, end in self._ranges:
            found = numa.nodes_of(self._arena.address + start, end - start, SLAB_BYTES // 8)
            placed += sum(found[node] for node in self._tier.nodes)
            resident += found.total()
        if placed < _LEAST_PLACED * resident:
            say_once(
                f"Only {placed / resident:.0%} of the CXL tier's pages are on its nodes. The rest "
                "take RAM, over its budget. Lower the CXL budget."
            )

    def _move(self, start: int, end: int, is_to_cxl: bool) -> None:
        nodes = self._tier.nodes if is_to_cxl else locality.ram_nodes()
        with self._pins.lifted(start, end) if self._pins else nullcontext():
            for _ in range(_TRIES):
                try:
                    return numa.bind(start, end - start, nodes, moves=True, stripes=is_to_cxl)
                except OSError as error:
                    if error.errno != errno.EIO:
                        break
                time.sleep(_PAUSE_SECONDS)
        return say_once("Some pages could not be moved between RAM and the CXL tier.")


def _size_of(ranges: Sequence[Range]) -> int:
    return sum(end - start for start, end in ranges)


def _last_slabs(start: int, end: int, most_bytes: int) -> Range:
    end = round_up(end, SLAB_BYTES)
    return max(start, end - most_bytes // SLAB_BYTES * SLAB_BYTES), end


def _without(ranges: Sequence[Range], holes: Sequence[Range]) -> Iterator[Range]:
    """Yields what is left of the ranges. `holes` must be sorted."""
    for start, end in ranges:
        for first, last in holes:
            if first < end and start < last:
                if start < first:
                    yield start, first
                start = last
        if start < end:
            yield start, end
