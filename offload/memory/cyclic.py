"""The policy for weights that are read in a cycle, where LRU would hit nothing.

A fixed subset, spread evenly over the cycle, is kept. The rest streams through a ring, read ahead
in the order that was last seen, and across the end of the cycle too.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from offload.base.sizes import MIB
from offload.kernels.product import Block
from offload.memory.residency import Residency, State, Unit
from offload.storage.reader import Priority

MOST_RING_BYTES = 64 * MIB
_RING_SHARE = 4  # of the allowance, at most; a byte of ring is one more byte to read each cycle
_GOLDEN_RATIO = 0.6180339887498949


class Piece(NamedTuple):
    """The rows of a unit that a span covers."""

    unit: Unit
    skipped_bytes: int
    first_row: int
    rows: int


class Span:
    """What one operation reads."""

    __slots__ = ("blocks", "epoch", "length", "pieces", "successor")

    def __init__(self, pieces: list[Piece], length: int) -> None:
        self.pieces = pieces
        self.length = length
        self.successor: Span | None = None
        self.blocks: list[Block] = []  # where it lies, if all of it has been kept since `epoch`
        self.epoch = -1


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

    def ring_for(self, allowance: int) -> int:
        if allowance >= self.total:
            return 0
        wanted = min(MOST_RING_BYTES, allowance // _RING_SHARE)
        if allowance - self.least >= self.cycle:
            wanted = min(wanted, allowance - self.cycle)
        # Resizing the ring empties it, so its size changes only in doublings.
        ring = self.least
        while 2 * ring <= wanted * 1.01:
            ring *= 2
        return ring


def spread(units: Sequence[Unit]) -> list[Unit]:
    """An order of which every prefix is spread evenly over the given one."""
    return [units[i] for i in sorted(range(len(units)), key=lambda i: i * _GOLDEN_RATIO % 1)]


class CyclicStream:
    """Not thread-safe. After any exception from a method, call `recover` before another."""

    def __init__(self, tiers: Sequence[Sequence[Unit]], most_bytes: int) -> None:
        """Each tier is in order of use, and is kept before any of the next."""
        self._in_use_order = [unit for tier in tiers for unit in tier]
        self._ranked = [unit for tier in tiers for unit in spread(tier)]
        self._homes = [0, *itertools.accumulate(unit.size for unit in self._ranked)]
        self.demand = demand = Demand.of(tiers)
        self.residency = Residency(
            min(self._homes[-1], most_bytes), max(2 * MOST_RING_BYTES, demand.least)
        )
        self._kept = 0
        self._allowance = 0
        self._epoch = 0
        self._last: Span | None = None
        self._forget_prediction()
        self.bytes_used = 0
        self.bytes_missed = 0

    @property
    def kept_bytes(self) -> int:
        return self._homes[self._kept]

    @property
    def held_bytes(self) -> int:
        return self.kept_bytes + self.residency.ring_bytes

    def ready_bytes(self) -> int:
        """The kept bytes that have certainly arrived."""
        return sum(unit.size for unit in self._ranked[: self._kept] if unit.state is State.READY)

    @property
    def keeps_everything(self) -> bool:
        return self._kept == len(self._ranked)

    def resize(self, allowance: int) -> None:
        """Holds at most `allowance` bytes from now on. Newly kept units load in the background."""
        assert allowance >= self.demand.least
        self._allowance = allowance = min(allowance, self.residency.homes.capacity)
        residency = self.residency
        ring = self.demand.ring_for(allowance)
        count, before = bisect.bisect(self._homes, allowance - ring) - 1, self._kept
        if count == before and ring == residency.ring_bytes:
            return
        self._forget_prediction()
        if count < before:
            self._epoch += 1
            for unit in self._ranked[count:before]:
                residency.evict(unit)
            residency.homes.release_from(self._homes[count])
        residency.resize_ring(ring)
        for index in range(before, count):
            residency.keep(self._ranked[index], self._homes[index])
        self._kept = count
        if count > before:
            for unit in self._kept_in_use_order():
                residency.prefetch(unit, Priority.BACKGROUND)

    def fill(self, on_read: Callable[[int], object]) -> None:
        """Waits until every kept unit is in RAM."""
        for unit in self._kept_in_use_order():
            self.residency.acquire(unit)
            self.residency.release(unit)
            on_read(unit.size)

    def read(self, span: Span, consume: Callable[[list[Block]], None]) -> None:
        """Gives `consume` all of the span's rows, in order. A block is valid only in that call."""
        self._follow(span)
        self.bytes_used += span.length
        if span.epoch == self._epoch:
            consume(span.blocks)
            return
        residency = self.residency
        kept: list[Block] = []
        for unit, skipped, first_row, rows in span.pieces:
            if unit.home is not None:
                # Only `resize` evicts, so a kept unit needs no lease while it is consumed.
                kept.append((residency.acquire(unit) + skipped, first_row, rows))
                residency.release(unit)
                continue
            if kept:
                consume(kept)
                kept = []
            if not self._claimed:  # what an older prediction left in the ring is in the way
                residency.empty_ring()
                self._read_ahead()
            assert self._claimed[0] is unit
            consume([(residency.acquire(unit) + skipped, first_row, rows)])
            residency.release(self._claimed.popleft())
            self.bytes_missed += min(unit.extent.length, span.length)
            self._read_ahead()
        if kept:
            consume(kept)
        if len(kept) == len(span.pieces):
            span.blocks = kept
            span.epoch = self._epoch

    def recover(self) -> None:
        self._epoch += 1
        self._forget_prediction()
        # An interrupted resize may have left gaps among the kept units.
        homeless = (index for index, unit in enumerate(self._ranked) if unit.home is None)
        self._kept = next(homeless, len(self._ranked))
        for unit in self._ranked[self._kept :]:
            unit.state = State.ABSENT
            unit.home = None
        self.residency.recover(self._ranked)
        self.residency.homes.release_from(self.kept_bytes)
        self.resize(self._allowance)

    def _kept_in_use_order(self) -> Iterator[Unit]:
        return (unit for unit in self._in_use_order if unit.home is not None)

    def _forget_prediction(self) -> None:
        self._predicted: Iterator[Unit] | None = None
        self._next: Unit | None = None  # taken from the prediction, and waiting for room
        self._claimed: deque[Unit] = deque()  # in the ring, in the order that they will be used

    def _follow(self, span: Span) -> None:
        last, self._last = self._last, span
        if last is not None and last.successor is not span:
            last.successor = span
        elif self._predicted is not None:
            return
        self._forget_prediction()
        if self.keeps_everything:
            self._predicted = iter(())
            return
        room, soon = self.residency.ring_bytes, []
        for unit in _streamed_from(span):
            if (room := room - unit.size) < 0:
                break
            soon.append(unit)
        self.residency.empty_ring(sparing=soon)
        self._predicted = _streamed_from(span)
        self._read_ahead()

    def _read_ahead(self) -> None:
        assert self._predicted is not None
        while unit := self._next or next(self._predicted, None):
            self._next = unit
            if unit in self._claimed or not self.residency.prefetch(unit):
                return
            self._claimed.append(unit)
            self._next = None


def _streamed_from(span: Span | None) -> Iterator[Unit]:
    """The units without a home that will be used if the order repeats; endless in a cycle."""
    barren: set[Span] = set()
    while span is not None and span not in barren:
        barren.add(span)
        for piece in span.pieces:
            if piece.unit.home is None:
                barren.clear()
                yield piece.unit
        span = span.successor
