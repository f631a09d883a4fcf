"""The contract of a far tier: memory that is addressed as RAM is, with a budget of its own.

These classes stand for a machine without one, so that their users need no branch for that case.
"""

from collections.abc import Sequence

from offload.machine.arena import Arena
from offload.machine.rates import Rates
from offload.memory.pins import Pins

Range = tuple[int, int]  # the offsets of its start and its end in an arena


class FarZone:
    """The part of one arena that lies on the far tier. Addresses stay the same when pages move."""

    nbytes = 0
    can_pin = False  # whether its pages may be pinned for a GPU

    def hold(self, ranges: Sequence[Range], nbytes: int) -> None:
        """Puts at most `nbytes` of these ranges on the far tier, and the rest of the arena in RAM.
        The first range is the one that is read most often."""

    def verify(self) -> None:
        """Warns if the pages are not where they were put."""


class FarTier:
    """One model's budget on the far tier, and what it gains by using it."""

    limit = 0  # in bytes

    def part_of(self, total: int, busy: int, ram: int, room: int) -> int:
        """Returns how many of `total` bytes of weights to put in its `room`, beside `ram` bytes of
        RAM. `busy` of them are read for every token."""
        return 0

    def applied_to(self, rates: Rates, share: float) -> Rates:
        """Returns the machine's rates when this share of the busy weights lies there."""
        return rates

    def zone_in(self, arena: Arena, pins: Pins | None) -> FarZone:
        return FarZone()


NO_FAR_TIER = FarTier()
