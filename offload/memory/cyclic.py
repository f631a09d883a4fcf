"""The policy for weights that are read in a cycle, where LRU would hit nothing.

A fixed subset, spread evenly over the cycle, is kept. The rest streams through a ring, read ahead
in the order that was last seen, and across the end of the cycle too. Where several passes use a
block's weights in turn, the ring is widened, and holds them from the first pass to the last.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from offload.devices.interface import Event, Gpu
from offload.kernels.matmul import Block
from offload.memory.client import Client
from offload.memory.far_tier import NO_FAR_TIER, FarTier
from offload.memory.native_ring import NativeRing
from offload.memory.residency import Residency, State, Unit
from offload.memory.resident_sets import MOST_RING_BYTES, USUAL_RING_BYTES, Demand, ResidentSet
from offload.memory.use_order import Ordered, UseOrder
from offload.storage.reader import Priority, Reader

_RATE_SECONDS = 0.1  # The drive's rate is judged from at least this long.


class Piece(NamedTuple):
    """The rows of a unit that a span covers."""

    unit: Unit
    skipped_bytes: int
    first_row: int
    rows: int


class Span(Ordered):
    """The rows of a weight that one operation reads, as pieces of units."""

    __slots__ = ("blocks", "epoch", "first_row", "length", "pieces")

    def __init__(self, pieces: list[Piece], first_row: int, length: int) -> None:
        super().__init__()
        self.pieces = pieces
        self.first_row = first_row  # in the weight; those of the pieces count from it
        self.length = length
        self.blocks: list[Block] = []  # where it lies, if all of it has been kept since `epoch`
        self.epoch = -1


class CyclicStream(Client):
    """Gives out the dense weights from RAM, and reads the others ahead from the drive."""

    _predicted: Iterator[Unit] | None

    def __init__(
        self,
        tiers: Sequence[Sequence[Unit]],
        most_bytes: int,
        reader: Reader,
        gpu: Gpu | None = None,
        for_vram: Sequence[Unit] = (),
        far: FarTier = NO_FAR_TIER,
    ) -> None:
        """Each of the `tiers` is in order of use, and is kept before any of the next. The allowance
        never exceeds `most_bytes`. VRAM will hold some prefix of `for_vram`."""
        self.units = [unit for tier in tiers for unit in tier]
        self._resident_sets: list[ResidentSet] = []
        for tier in tiers:
            start = self._resident_sets[-1].end if self._resident_sets else 0
            self._resident_sets.append(ResidentSet(tier, for_vram, start, most_bytes))
        self.demand = Demand.of(tiers)
        self.least = self.demand.least
        ring = max(2 * MOST_RING_BYTES, self.least) + min(most_bytes, self.demand.total)
        self.residency = Residency(self._resident_sets[-1].end, ring, gpu, reader, far)
        self._most_bytes = most_bytes
        self._near = self._far = 0
        self.room_to_hold = 0  # what the ring gets for `hold`, beyond the next `resize`'s allowance
        self._held: dict[Unit, Event | None] = {}  # each with the last copy that reads it
        self._seen: set[Span] | None = None  # those used since `hold`, while it holds
        self._is_repeating = False  # whether the span being read is served from held units
        self.epoch = 0  # changes whenever a unit may have moved
        self._order = UseOrder()
        self._borrower: NativeRing | None = None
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
    def far_bytes(self) -> int:
        return self.residency.far.nbytes

    @property
    def total(self) -> int:
        return self.demand.total

    @property
    def drive_share(self) -> float:
        """The share of the cycle's bytes outside VRAM that is read from the drive."""
        return 1 - self._resident_sets[0].kept_bytes / self.demand.cycle if self.demand.cycle else 0

    def ready_bytes(self) -> int:
        return sum(unit.size for unit in self._kept_in_use_order() if unit.state is State.READY)

    @property
    def keeps_everything(self) -> bool:
        return all(resident_set.kept >= resident_set.wanted for resident_set in self._resident_sets)

    def resize(self, near: int, far: int = 0, spare: int = 0) -> None:
        """Resizes the ring and the resident set. New resident units load in the background."""
        assert near >= self.demand.least
        self._near, self._far = near, far
        allowance = min(near + far, self._most_bytes)
        if self.room_to_hold and allowance + self.room_to_hold >= self.demand.total:
            self._arrange(0, self.demand.total)
            return
        ring = self.demand.ring_within(allowance, far)
        self._arrange(ring + self.room_to_hold, allowance - ring)

    def hold(self, is_holding: bool) -> None:
        """Lets go of the units that it holds. With `is_holding`, it then holds those that are used,
        and a span's second use is left out of the cycle."""
        self._let_go()
        self._seen = set() if is_holding and self.room_to_hold else None
        if self._predicted is not None:
            self._read_ahead()

    def keep_nothing(self, allowance: int) -> None:
        """Holds only a ring, for units that are on their way to VRAM."""
        self._near, self._far = allowance, 0
        self._arrange(max(self.least, min(allowance, USUAL_RING_BYTES, self.demand.total)), 0)

    def notice_vram(self) -> None:
        """Follows a change of the units' `in_vram`. A `resize` must come before the next read."""
        self.epoch += 1
        self._forget_prediction()
        for resident_set in self._resident_sets:
            resident_set.recount()
        wanted = [resident_set.wanted_bytes for resident_set in self._resident_sets]
        self.demand = Demand(sum(wanted), wanted[0], self.demand.largest_unit)

    def fill(self, on_read: Callable[[int], object], early_seconds: float = 0) -> None:
        """Waits for the kept units in order, until the rest would arrive within `early_seconds`."""
        reader, start = self.residency.reader, time.perf_counter()
        before, left = reader.bytes_read, self.kept_bytes
        for unit in self._kept_in_use_order():
            self.address_of(unit)
            on_read(unit.size)
            left -= unit.size
            spent, read = time.perf_counter() - start, reader.bytes_read - before
            if spent > _RATE_SECONDS and left * spent < read * early_seconds:
                break
        self.residency.finish_loading()

    def address_of(self, unit: Unit) -> int:
        """Returns where a kept unit lies. Only a new `epoch` moves it, so it needs no lease."""
        address = self.residency.acquire(unit)
        self.residency.release(unit)
        return address

    def make_ring(self, units: Sequence[Unit]) -> NativeRing | None:
        """Returns a native ring for this cycle of units, valid until the next `epoch`. It is None
        if a token streams any others, since two users would cancel each other's reads."""
        streamed = (unit for unit in self._resident_sets[0].ranked if unit.resident_slot is None)
        is_whole = units and set(units).issuperset(streamed)
        is_usable = is_whole and self.residency.reader.is_native
        return NativeRing(self.residency, units) if is_usable else None

    def lend_ring(self, borrower: NativeRing) -> None:
        """Leaves the ring's memory to a native ring, until this stream next needs it."""
        if self._borrower is not borrower:
            self._forget_prediction()
            self._empty_ring()
            self._borrower = borrower

    def count_fused(self, nbytes: int, missed_bytes: int, stall_seconds: float) -> None:
        """Counts the weights that a fused step has used."""
        self.bytes_used += nbytes
        self.bytes_missed += missed_bytes
        self.residency.stall_seconds += stall_seconds

    def pass_by(self, span: Span) -> None:
        """Notes the use of a span of which nothing comes from the drive."""
        self.bytes_used += span.length
        self._is_repeating = False
        if self._seen is not None:
            if span in self._seen and all(unit in self._held for unit in _streamed_units(span)):
                self._is_repeating = True
                return
            self._seen.add(span)
        if not self._order.note(span) or self._predicted is None:
            self._predict_from(span)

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
            if self._is_repeating:
                self._held[unit] = consume([(unit.address + skipped, first_row, rows)])
                continue
            self.bytes_missed += 0 if unit in self._held else min(unit.extent.length, span.length)
            self.give_back(unit, consume([(self.take(unit) + skipped, first_row, rows)]))
        if kept:
            consume(kept)
        if len(kept) == len(span.pieces):
            span.blocks = kept
            span.epoch = self.epoch

    def expect(self, units: Iterable[Unit]) -> None:
        """Reads ahead units that will be taken next, once and in this order, outside the cycle."""
        self._forget_prediction()
        self._empty_ring()
        self._predicted = (unit for unit in units if unit.resident_slot is None)
        self._read_ahead()

    def take(self, unit: Unit) -> int:
        """Returns the address of a kept unit, or of the next in the ring, until `give_back`."""
        if unit.resident_slot is None:
            while not self._claimed:
                # Copies, or what an older prediction left in the ring, are in the way.
                if not self.residency.wait_for_slot():
                    self._empty_ring()
                    self._read_ahead()
                    break
                self._read_ahead()
            assert self._claimed[0] is unit
        return self.residency.acquire(unit)

    def give_back(self, unit: Unit, copied: Event | None) -> None:
        if self._may_hold(unit):
            unit.is_leased, self._held[unit] = False, copied
        else:
            self.residency.release(unit, copied)
        if unit.resident_slot is None:
            self._claimed.popleft()
            self._read_ahead()

    def recover(self) -> None:
        self.epoch += 1
        self._forget_prediction()
        self._held, self._seen = {}, None
        self.residency.recover(self.units)
        for resident_set in self._resident_sets:
            resident_set.close_gaps()
            self.residency.release_slots(resident_set.offsets[resident_set.kept], resident_set.end)
        self.resize(self._near, self._far)

    def close(self) -> None:
        self.residency.close()

    def _may_hold(self, unit: Unit) -> bool:
        if self._seen is None or unit.resident_slot is not None:
            return False
        held = sum(each.size for each in self._held if each is not unit)
        return held + unit.size <= self.room_to_hold

    def _let_go(self) -> None:
        while self._held:
            unit, copied = self._held.popitem()
            if unit not in self._claimed:
                self.residency.release(unit, copied)
            elif copied:  # It stays for its next use, but a wrong prediction would drop it.
                copied.wait()

    def _empty_ring(self) -> None:
        self._let_go()
        self.residency.empty_ring()

    def _arrange(self, ring: int, room: int) -> None:
        """Sizes the ring, and keeps `room` bytes of units. It frees memory before it takes any."""
        residency = self.residency
        changes, kept = [], []
        for each in self._resident_sets:
            count = each.count_for(room)
            room = max(0, room - each.wanted_bytes)
            kept.append((each.offsets[0], each.offsets[count]))
            if count != each.kept:
                changes.append((each, each.kept, count))
        if changes or ring != residency.ring_bytes:
            self.epoch += 1
            self._forget_prediction()
            self._let_go()
        for each, before, count in changes:
            if count < before:
                for unit in each.ranked[count:before]:
                    residency.evict(unit)
                residency.release_slots(each.offsets[count], each.end)
                each.kept = count
        residency.far.hold(kept, self._far)
        residency.resize_ring(ring)
        if grown := [(each, before, count) for each, before, count in changes if count > before]:
            for each, before, count in grown:
                for index in range(before, count):
                    residency.keep(each.ranked[index], each.offsets[index])
                each.kept = count
            for unit in self._kept_in_use_order():
                residency.prefetch(unit, Priority.BACKGROUND)
            for each, before, count in grown:  # while the drive works
                residency.pin_slots(each.offsets[before : count + 1])

    def _kept_in_use_order(self) -> Iterator[Unit]:
        return (unit for unit in self.units if unit.resident_slot is not None)

    def _forget_prediction(self) -> None:
        if self._borrower:
            self._borrower.stop()
            self._borrower = None
        self._predicted = None
        self._next: Unit | None = None  # taken from the prediction, and waiting for room
        self._claimed: deque[Unit] = deque()  # in the ring, in the order that they will be used

    def _predict_from(self, span: Span) -> None:
        self._forget_prediction()
        if self.keeps_everything:
            self._predicted = iter(())
            return
        room, soon = self.residency.ring_bytes - sum(unit.size for unit in self._held), []
        for unit in span.upcoming(_streamed_units):
            room -= unit.size
            if room < 0:
                break
            soon.append(unit)
        self.residency.empty_ring(sparing=[*soon, *self._held])
        self._predicted = span.upcoming(_streamed_units)
        self._read_ahead()

    def _read_ahead(self) -> None:
        assert self._predicted is not None
        while unit := self._next or next(self._predicted, None):
            self._next = unit
            if unit in self._claimed or not self.residency.prefetch(unit):
                return
            self._claimed.append(unit)
            self._next = None


def _streamed_units(span: Span) -> list[Unit]:
    return [u for u, _, _, _ in span.pieces if u.resident_slot is None and not u.in_vram]
