"""Divides RAM between the ring and kept units, and ranks the units to keep."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from offload.base.sizes import MIB, round_up
from offload.machine.arena import SLAB_BYTES
from offload.memory.residency import State, Unit

USUAL_RING_BYTES, MOST_RING_BYTES = 64 * MIB, 128 * MIB
_STREAMED_SHARE = 10  # A ring beyond the usual is worth a tenth of the bytes that stream.
_RING_SHARE = 4  # of the allowance, at most; a byte of ring is one more byte to read each cycle
_GOLDEN_RATIO = 0.6180339887498949

Item = TypeVar("Item")


@dataclass(frozen=True)
class Demand:
    """The sizes of the dense weights outside VRAM, in bytes of RAM."""

    total: int
    cycle: int  # the part that every cycle reads
    largest_unit: int

    @classmethod
    def of(cls, tiers: Sequence[Sequence[Unit]]) -> "Demand":
        sizes = [[unit.size for unit in tier] for tier in tiers]
        largest = max(itertools.chain(*sizes), default=0)
        return cls(sum(map(sum, sizes)), sum(sizes[0]), largest)

    @property
    def least(self) -> int:
        return min(self.total, 2 * self.largest_unit)

    @property
    def enough(self) -> int:
        """The allowance that keeps all that every cycle reads."""
        return min(self.total, self.cycle + self.least)

    def ring_within(self, allowance: int, far: int = 0) -> int:
        """Returns the ring's bytes. It must fit in the part of the allowance that is not `far`."""
        if allowance >= self.total:
            return 0
        useful = max(USUAL_RING_BYTES, (self.cycle - allowance) // _STREAMED_SHARE)
        wanted = min(useful, MOST_RING_BYTES, allowance // _RING_SHARE, allowance - far)
        if allowance >= self.enough:
            wanted = min(wanted, allowance - self.cycle)
        # Resizing the ring empties it, so its size changes only in doublings.
        ring = self.least
        while 2 * ring <= wanted * 1.01:
            ring *= 2
        return ring


def golden_draw(number: int) -> float:
    """Returns a draw from 0 to 1. The numbers whose draw is under any share are spread evenly."""
    return number * _GOLDEN_RATIO % 1


def spread(items: Sequence[Item]) -> list[Item]:
    """Returns the items in an order of which every prefix is spread evenly over the given one."""
    return [items[i] for i in sorted(range(len(items)), key=golden_draw)]


class ResidentSet:
    """One tier's units, ranked, each with a place in the arena. A prefix of them is kept.

    Those that VRAM may hold come last, in the order in which it would give them up.
    """

    def __init__(
        self, tier: Sequence[Unit], for_vram: Sequence[Unit], start: int, most_bytes: int
    ) -> None:
        own, shared = set(tier), set(for_vram)
        self.ranked = spread([unit for unit in tier if unit not in shared])
        self.ranked += [unit for unit in reversed(for_vram) if unit in own]
        sizes = (unit.size for unit in self.ranked)
        self.offsets = list(itertools.accumulate(sizes, initial=start))
        self.end = round_up(min(self.offsets[-1], start + most_bytes), SLAB_BYTES)
        self.kept = 0
        self.wanted = len(self.ranked)  # how many are not in VRAM

    @property
    def kept_bytes(self) -> int:
        return self.offsets[self.kept] - self.offsets[0]

    @property
    def wanted_bytes(self) -> int:
        return self.offsets[self.wanted] - self.offsets[0]

    def count_for(self, room: int) -> int:
        return min(self.wanted, bisect.bisect(self.offsets, self.offsets[0] + room) - 1)

    def recount(self) -> None:
        self.wanted = sum(not unit.in_vram for unit in self.ranked)

    def close_gaps(self) -> None:
        """Keeps only the units before the first gap that an interrupted resize has left."""
        unkept = (index for index, unit in enumerate(self.ranked) if unit.resident_slot is None)
        self.kept = next(unkept, len(self.ranked))
        for unit in self.ranked[self.kept :]:
            unit.state, unit.resident_slot = State.ABSENT, None
