"""The policy for weights that are read in a cycle, where LRU would hit nothing.

A fixed subset, spread evenly over the cycle, is kept. The rest streams through a ring, read ahead
in the order that was last seen, and across the end of the cycle too.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from offload.devices.interface import Event, Gpu
from offload.kernels.matmul import Block
from offload.memory.cxl.budget import CxlBudget
from offload.memory.cxl.zone import Range, last_slabs
from offload.memory.residency import Residency, State, Unit
from offload.memory.resident_sets import MOST_RING_BYTES, USUAL_RING_BYTES, Demand, ResidentSet
from offload.storage.reader import Priority, Reader


class Piece(NamedTuple):
    """The rows of a unit that a span covers."""

    unit: Unit
    skipped_bytes: int
    first_row: int
    rows: int


class Span:
    """What one operation reads."""

    __slots__ = ("blocks", "epoch", "first_row", "length", "pieces", "successor")

    def __init__(self, pieces: list[Piece], first_row: int, length: int) -> None:
        self.pieces = pieces
        self.first_row = first_row  # in the weight; those of the pieces count from it
        self.length = length
        self.successor: Span | None = None
        self.blocks: list[Block] = []  # where it lies, if all of it has been kept since `epoch`
        self.epoch = -1


class CyclicStream:
    """Not thread-safe. After any exception from a method, call `recover` before another."""

    _predicted: Iterator[Unit] | None

    def __init__(
        self,
        tiers: Sequence[Sequence[Unit]],
        most_bytes: int,
        gpu: Gpu | None = None,
        for_vram: Sequence[Unit] = (),
        cxl: CxlBudget | None = None,
        drives: int = 1,
    ) -> None:
        """Each tier is in order of use, and is kept before any of the next. VRAM will hold some
        prefix of `for_vram`."""
        self._in_use_order = [unit for tier in tiers for unit in tier]
        self._resident_sets: list[ResidentSet] = []
        for tier in tiers:
            start = self._resident_sets[-1].end if self._resident_sets else 0
            self._resident_sets.append(ResidentSet(tier, for_vram, start, most_bytes))
        self.demand = Demand.of(tiers)
        self.least = self.demand.least
        ring = max(2 * MOST_RING_BYTES, self.least)
        self.residency = Residency(self._resident_sets[-1].end, ring, gpu, Reader(drives), cxl)
        self._most_bytes = most_bytes
        self._allowance = self._on_cxl = 0
        self.epoch = 0  # changes whenever a unit's home does
        self._last: Span | None = None
        self._forget_prediction()
        self.bytes_used = 0
        self.bytes_missed = 0

    @property
    def kept_bytes(self) -> int:
        return sum(resident_set.kept_bytes for resident_set in self._resident_sets)

    @property
    def held_bytes(self) -> int:
        return self.kept_bytes + self.residency.ring_bytes

    @property
    def cxl_bytes(self) -> int:
        return self.residency.cxl_bytes

    @property
    def drive_share(self) -> float:
        """Of the cycle's bytes that are not in VRAM."""
        return 1 - self._resident_sets[0].kept_bytes / self.demand.cycle if self.demand.cycle else 0

    def ready_bytes(self) -> int:
        """The kept bytes that have certainly arrived."""
        return sum(unit.size for unit in self._kept_in_use_order() if unit.state is State.READY)

    @property
    def keeps_everything(self) -> bool:
        return all(resident_set.kept >= resident_set.wanted for resident_set in self._resident_sets)

    def resize(self, allowance: int, on_cxl: int = 0) -> None:
        """Holds at most `allowance` bytes from now on, of which `on_cxl` are not RAM. Newly kept
        units load in the background."""
        assert allowance - on_cxl >= self.demand.least
        self._allowance = allowance = min(allowance, self._most_bytes)
        self._on_cxl, ring = on_cxl, self.demand.ring_within(allowance, on_cxl)
        self._arrange(ring, allowance - ring)

    def keep_nothing(self, allowance: int) -> None:
        """Holds only a ring, for units that are on their way to VRAM."""
        self._allowance, self._on_cxl = allowance, 0
        self._arrange(max(self.least, min(allowance, USUAL_RING_BYTES, self.demand.total)), 0)

    def notice_vram(self) -> None:
        """After `in_vram` has changed. A `resize` must follow before the next read."""
        self.epoch += 1
        self._forget_prediction()
        for resident_set in self._resident_sets:
            resident_set.recount()
        wanted = [resident_set.wanted_bytes for resident_set in self._resident_sets]
        self.demand = Demand(sum(wanted), wanted[0], self.demand.largest_unit)

    def fill(self, on_read: Callable[[int], object]) -> None:
        """Waits until every kept unit is in RAM."""
        for unit in self._kept_in_use_order():
            self.address_of(unit)
            on_read(unit.size)

    def address_of(self, unit: Unit) -> int:
        """Of a kept unit. Only a new `epoch` moves it, so it needs no lease."""
        address = self.residency.acquire(unit)
        self.residency.release(unit)
        return address

    def pass_by(self, span: Span) -> None:
        """Notes the use of a span of which nothing comes from the drive."""
        self._follow(span)
        self.bytes_used += span.length

    def read(self, span: Span, consume: Callable[[list[Block]], Event | None]) -> None:
        """Gives `consume` the span's rows that are not in VRAM, in order. A block is valid only in
        that call, or until the event that it returns."""
        self.pass_by(span)
        if span.epoch == self.epoch:
            consume(span.blocks)
            return
        kept: list[Block] = []
        for unit, skipped, first_row, rows in span.pieces:
            if unit.in_vram:
                continue
            if unit.resident_slot is not None:
                kept.append((self.address_of(unit) + skipped, first_row, rows))
                continue
            if kept:
                consume(kept)
                kept = []
            self.give_back(unit, consume([(self.take(unit) + skipped, first_row, rows)]))
            self.bytes_missed += min(unit.extent.length, span.length)
        if kept:
            consume(kept)
        if len(kept) == len(span.pieces):
            span.blocks = kept
            span.epoch = self.epoch

    def expect(self, units: Iterable[Unit]) -> None:
        """These will be taken next, once and in this order, whatever the cycle is."""
        self._forget_prediction()
        self.residency.empty_ring()
        self._predicted = (unit for unit in units if unit.resident_slot is None)
        self._read_ahead()

    def take(self, unit: Unit) -> int:
        """The address of a kept unit, or of the next one in the ring, until `give_back`."""
        if unit.resident_slot is None:
            while not self._claimed:
                # Copies, or what an older prediction left in the ring, are in the way.
                if not self.residency.wait_for_slot():
                    self.residency.empty_ring()
                    self._read_ahead()
                    break
                self._read_ahead()
            assert self._claimed[0] is unit
        return self.residency.acquire(unit)

    def give_back(self, unit: Unit, copied: Event | None) -> None:
        self.residency.release(unit, copied)
        if unit.resident_slot is None:
            self._claimed.popleft()
            self._read_ahead()

    def recover(self) -> None:
        self.epoch += 1
        self._forget_prediction()
        self.residency.recover(self._in_use_order)
        for resident_set in self._resident_sets:
            resident_set.close_gaps()
            self.residency.release_slots(
                resident_set.resident_slots[resident_set.kept], resident_set.end
            )
        self.resize(self._allowance, self._on_cxl)

    def _arrange(self, ring: int, room: int) -> None:
        residency, counts = self.residency, []
        for resident_set in self._resident_sets:
            counts.append(resident_set.count_for(room))
            room = max(0, room - resident_set.wanted_bytes)
        changes = [
            (s, s.kept, n) for s, n in zip(self._resident_sets, counts, strict=True) if n != s.kept
        ]
        if changes or ring != residency.ring_bytes:
            self.epoch += 1
            self._forget_prediction()
        for resident_set, before, count in changes:
            if count < before:
                for unit in resident_set.ranked[count:before]:
                    residency.evict(unit)
                residency.release_slots(resident_set.resident_slots[count], resident_set.end)
                resident_set.kept = count
        if residency.cxl:
            residency.cxl.become(self._cxl_ranges(counts, residency.cxl.budget))
        residency.resize_ring(ring)
        if grown := [change for change in changes if change[2] > change[1]]:
            for resident_set, before, count in grown:
                for index in range(before, count):
                    residency.keep(resident_set.ranked[index], resident_set.resident_slots[index])
                resident_set.kept = count
            for unit in self._kept_in_use_order():
                residency.prefetch(unit, Priority.BACKGROUND)
            for resident_set, before, count in grown:  # while the drive works
                residency.pin_slots(resident_set.resident_slots[before : count + 1])

    def _cxl_ranges(self, counts: list[int], cxl: CxlBudget) -> list[Range]:
        """The cycle has its best share there, and more only if the other weights are all there.
        Any run of a shelf is spread over the depth, so each matrix is read from both tiers."""
        kept = [
            (s.resident_slots[0], s.resident_slots[n])
            for s, n in zip(self._resident_sets, counts, strict=True)
        ]
        cycle, *others = (end - start for start, end in kept)
        left = self._on_cxl
        most = min(left, max(int(cxl.rates.best_share * cycle), left - sum(others)))
        ranges = [last_slabs(*kept[0], most)]
        for each in reversed(kept[1:]):
            ranges.append(last_slabs(*each, left - sum(end - start for start, end in ranges)))
        return ranges

    def _kept_in_use_order(self) -> Iterator[Unit]:
        return (unit for unit in self._in_use_order if unit.resident_slot is not None)

    def _forget_prediction(self) -> None:
        self._predicted = None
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
    """The units on the drive that will be used if the order repeats; endless in a cycle."""
    barren: set[Span] = set()
    while span is not None and span not in barren:
        barren.add(span)
        for piece in span.pieces:
            if piece.unit.resident_slot is None and not piece.unit.in_vram:
                barren.clear()
                yield piece.unit
        span = span.successor
