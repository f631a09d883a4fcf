"""Dividing RAM between the ring and kept units, and which units are kept first."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from offload.base.sizes import MIB, round_up
from offload.machine.arena import SLAB_BYTES
from offload.memory.residency import State, Unit

USUAL_RING_BYTES, MOST_RING_BYTES = 64 * MIB, 128 * MIB
_STREAMED_SHARE = 10  # the larger keeps a drive busier, and is worth this part of what streams
_RING_SHARE = 4  # of the allowance, at most; a byte of ring is one more byte to read each cycle
_GOLDEN_RATIO = 0.6180339887498949

Item = TypeVar("Item")


@dataclass(frozen=True)
class Demand:
    """What the policy must serve, in bytes of RAM."""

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
        """To keep all that every cycle reads."""
        return min(self.total, self.cycle + self.least)

    def ring_within(self, allowance: int, on_cxl: int = 0) -> int:
        """It lies in the part of the allowance that is RAM."""
        if allowance >= self.total:
            return 0
        most = min(
            MOST_RING_BYTES, max(USUAL_RING_BYTES, (self.cycle - allowance) // _STREAMED_SHARE)
        )
        wanted = min(most, allowance // _RING_SHARE, allowance - on_cxl)
        if allowance >= self.enough:
            wanted = min(wanted, allowance - self.cycle)
        # Resizing the ring empties it, so its size changes only in doublings.
        ring = self.least
        while 2 * ring <= wanted * 1.01:
            ring *= 2
        return ring


def golden_draw(number: int) -> float:
    """From 0 to 1. The numbers whose draw is under any share are spread evenly."""
    return number * _GOLDEN_RATIO % 1


def spread(items: Sequence[Item]) -> list[Item]:
    """An order of which every prefix is spread evenly over the given one."""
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
        self.ranked.sort(key=lambda unit: -unit.worth)
        self.ranked += [unit for unit in reversed(for_vram) if unit in own]
        self.resident_slots = list(
            itertools.accumulate((unit.size for unit in self.ranked), initial=start)
        )
        self.end = round_up(min(self.resident_slots[-1], start + most_bytes), SLAB_BYTES)
        self.kept = 0
        self.wanted = len(self.ranked)  # those that are not in VRAM

    @property
    def kept_bytes(self) -> int:
        return self.resident_slots[self.kept] - self.resident_slots[0]

    @property
    def wanted_bytes(self) -> int:
        return self.resident_slots[self.wanted] - self.resident_slots[0]

    def count_for(self, room: int) -> int:
        return min(
            self.wanted, bisect.bisect(self.resident_slots, self.resident_slots[0] + room) - 1
        )

    def recount(self) -> None:
        self.wanted = sum(not unit.in_vram for unit in self.ranked)

    def close_gaps(self) -> None:
        """An interrupted resize may have left some among the kept units."""
        homeless = (index for index, unit in enumerate(self.ranked) if unit.resident_slot is None)
        self.kept = next(homeless, len(self.ranked))
        for unit in self.ranked[self.kept :]:
            unit.state, unit.resident_slot = State.ABSENT, None
