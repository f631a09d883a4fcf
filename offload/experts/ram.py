"""The experts in RAM. Without room for two, none is kept, and they stream a unit at a time."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence

from offload.devices.interface import Event, Gpu
from offload.experts.layer import Expert
from offload.experts.policy import Slots, Usage, fit_among
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.kernels.matmul import Block
from offload.memory.cyclic import Span
from offload.memory.far_tier import FarTier
from offload.memory.residency import Residency, State, Unit
from offload.memory.resident_sets import USUAL_RING_BYTES
from offload.storage.reader import Priority, Reader

_PASSING_SHARE = 8  # the most of the slots that one layer's reads may take at once


class RamCache:
    """Keeps an expert in each of its slots, and reads the others when they are needed. It is not
    thread-safe, and after any exception `recover` must be called first."""

    def __init__(
        self,
        experts: Sequence[Expert],
        needs: ExpertNeeds,
        most_bytes: int,
        reader: Reader,
        gpu: Gpu | None,
        far: FarTier,
    ) -> None:
        self.experts, self.needs, self.usage = experts, needs, Usage(len(experts))
        self._capacity = needs.ram_slots(most_bytes)
        self.slots = Slots(self.usage, self._capacity)
        self._slot_offsets, self._end = needs.slot_offsets, needs.slot_offsets[self._capacity]
        sizes = {expert.length: expert.size for expert in sorted(experts, key=lambda e: e.size)}
        self._fits = {length: fit_among(needs.slots, size) for length, size in sizes.items()}
        self.residency = Residency(self._end, max(USUAL_RING_BYTES, needs.least), gpu, reader, far)
        self._held: set[int] = set()  # the experts that the current layer needs
        self._prefetched: set[int] = set()  # those that a later one may need
        self.spared: Collection[int] = ()
        self._upcoming: deque[Unit] = deque()  # while streaming
        self._version = 0

    @property
    def whole_version(self) -> int | None:
        """A number that changes when an expert comes or goes. It is None unless each has a slot."""
        return self._version if len(self.slots.slot_of) == len(self.experts) else None

    @property
    def held_bytes(self) -> int:
        return self._slot_offsets[self.slots.count] + self.residency.ring_bytes

    @property
    def _window(self) -> int:
        return max(2, min(self.needs.window, self.slots.count // _PASSING_SHARE))

    @property
    def kept_bytes(self) -> int:
        return sum(expert.length for expert in self.experts if expert.is_ready)

    def ready_bytes(self) -> int:
        return sum(expert.size for expert in self.experts if expert.is_ready)

    def has(self, expert: Expert) -> bool:
        """Whether the expert is in RAM, or will be once the reads that were asked for are done."""
        return expert.is_ready or expert.units[-1].state is not State.ABSENT

    def resize(self, allowance: int, far: int) -> None:
        """Holds `allowance` bytes, `far` of them on the far tier. New slots stay empty for now."""
        before = self.slots.count
        count = min(self._capacity, self.needs.ram_slots(allowance))
        if count < before:
            for slot in range(count, before):
                self._evict(slot)
            self.slots.count = count
            self.residency.release_slots(self._slot_offsets[count], self._end)
        self.residency.far.hold([(0, self._slot_offsets[count])], far)
        ring = 0 if count else max(self.needs.least, min(allowance - far, USUAL_RING_BYTES))
        # Resizing the ring empties it, so it is left while it fits and is near the right size.
        if not ring // 2 < self.residency.ring_bytes <= ring:
            self.residency.resize_ring(ring)
        if count > before:
            self.slots.count = count
            self.residency.pin_slots(self._slot_offsets[before : count + 1])

    def fill(self, wanted: Sequence[Expert], on_read: Callable[[int], object]) -> None:
        """Reads as many of these as fit, for which any others make way."""
        wanted, sizes = wanted[: self.slots.count], self.needs.slots
        kept, free = {expert.number for expert in wanted}, dict[int, list[int]]()
        others = (slot for slot in range(self.slots.count) if self.slots.owner(slot) not in kept)
        for slot in sorted(others, key=lambda slot: (self.slots.owner(slot) is None, -slot)):
            free.setdefault(sizes[slot], []).append(slot)
        absent = []
        for expert in sorted(wanted, key=lambda each: (-each.length, each.number)):
            fitting = [size for size, slots in free.items() if slots and size >= expert.size]
            if fitting and not expert.is_ready:
                self._place(expert, free[min(fitting)].pop())
                absent.append(expert)
        absent.sort(key=lambda each: each.number)
        for expert in absent:
            self._start(expert, Priority.BACKGROUND)
        for expert in absent:
            self.wait_for(expert)
            on_read(expert.size)

    def deliver(self, needed: Sequence[Expert]) -> Iterator[list[Expert]]:
        """Starts reading at once, and returns batches: those in RAM first, and then the others as
        they arrive. Each may be read until the next batch is asked for."""
        ready = [expert for expert in needed if expert.is_ready]
        if not self.slots.count:
            self._expect(unit for expert in needed for unit in expert.units)
            return iter([[expert] for expert in needed])
        if len(ready) == len(needed):
            self._held = {expert.number for expert in ready}
            return self._batches(ready, deque(), deque())
        slot_of, others = self.slots.slot_of, [each for each in needed if not each.is_ready]
        self._held = {expert.number for expert in needed if expert.number in slot_of}
        coming = deque(expert for expert in others if expert.number in slot_of)
        absent = deque(expert for expert in others if expert.number not in slot_of)
        for expert in coming:
            for request in expert.requests:
                self.residency.hurry(request[0])
            self._start(expert, Priority.PREFETCH)
        self._ask(coming, absent)
        return self._batches(ready, coming, absent)

    def prefetch_expert(self, expert: Expert) -> bool:
        """Reads it when nothing else is waiting. Returns False if enough prefetches are open."""
        if len(self._prefetched) >= min(self._window, self.slots.count - 2):
            return False
        if expert.number not in self.slots.slot_of and not self._take_slot(expert):
            return False
        self._prefetched.add(expert.number)
        self._start(expert, Priority.PREDICTED)
        return True

    def settle_prefetch(self, expert: Expert, is_right: bool) -> None:
        """Closes a prefetch. What the drive has not started on of a wrong one is left unread."""
        if expert.number in self._prefetched and not is_right:
            for request in reversed(expert.requests):
                self.residency.withdraw(request)
        self._prefetched.discard(expert.number)

    def read(
        self, expert: Expert, part: Span, consume: Callable[[list[Block]], Event | None]
    ) -> None:
        """Gives `consume` a part of an expert that was just delivered. A block is valid only in
        that call, or until the event that it returns."""
        if expert.is_ready:
            expert.copied = consume(blocks_of(part)) or expert.copied
            return
        if not self._upcoming or self._upcoming[0] is not part.pieces[0].unit:
            self._expect(piece.unit for piece in part.pieces)
        for unit, _, first_row, rows in part.pieces:
            while not self.residency.prefetch(unit) and self.residency.wait_for_slot():
                pass
            copied = consume([(self.residency.acquire(unit), first_row, rows)])
            self.residency.release(self._upcoming.popleft(), copied)
            self._read_ahead()

    def recover(self) -> None:
        self._held, self._prefetched, self._upcoming = set(), set(), deque()
        self.slots.keep_only({expert.number for expert in self.experts if expert.is_ready})
        for expert in self.experts:
            for unit in () if expert.is_ready else expert.units:
                unit.resident_slot = None
        self.residency.recover(unit for expert in self.experts for unit in expert.units)
        self.residency.release_slots(self._slot_offsets[self.slots.count], self._end)

    def _batches(
        self, ready: list[Expert], coming: deque[Expert], absent: deque[Expert]
    ) -> Iterator[list[Expert]]:
        while ready or coming:
            while coming and (not ready or self._has_arrived(coming[0])):
                self.wait_for(coming[0])
                ready.append(coming.popleft())
            yield ready
            self._held.difference_update(expert.number for expert in ready)
            ready = []
            self._ask(coming, absent)
        assert not absent

    def _ask(self, coming: deque[Expert], absent: deque[Expert]) -> None:
        """Starts only a few reads, so that a prompt's experts pass through the same few slots."""
        while absent and len(coming) < self._window:
            if not self._take_slot(absent[0]):
                if coming or self._held or not self._prefetched:
                    return
                self._prefetched.clear()  # the cache has shrunk since they were made
                continue
            self._held.add(absent[0].number)
            # In turn rather than all at once, so that the first can be computed meanwhile.
            self._start(absent[0], Priority.PREFETCH)
            coming.append(absent.popleft())

    def _take_slot(self, expert: Expert) -> bool:
        held, fit = self._held | self._prefetched, self._fits[expert.length]
        if (slot := self.slots.weakest(held, self.spared, fit)) is not None:
            self._place(expert, slot)
        return slot is not None

    def _place(self, expert: Expert, slot: int) -> None:
        self._evict(slot)
        resident_slot = self._slot_offsets[slot]
        for unit in expert.units:
            self.residency.keep(unit, resident_slot)
            resident_slot += unit.size
        self.slots.assign(slot, expert.number)

    def _evict(self, slot: int) -> None:
        if (number := self.slots.owner(slot)) is None:
            return
        expert = self.experts[number]
        self._version += 1
        if expert.copied:
            expert.copied.wait()
        expert.is_ready, expert.located, expert.copied = False, None, None
        for unit in expert.units:
            self.residency.evict(unit)
        self._prefetched.discard(number)
        self.slots.assign(slot, None)

    def _start(self, expert: Expert, priority: Priority) -> None:
        for request in expert.requests:
            self.residency.prefetch_together(request, priority)

    def _has_arrived(self, expert: Expert) -> bool:
        return all(self.residency.has_arrived(request[0]) for request in expert.requests)

    def wait_for(self, expert: Expert) -> None:
        for request in expert.requests:
            self.residency.finish_together(request)
        self._version += 1
        expert.is_ready = True

    def _expect(self, units: Iterator[Unit]) -> None:
        self.residency.empty_ring()
        self._upcoming = deque(units)
        self._read_ahead()

    def _read_ahead(self) -> None:
        for unit in self._upcoming:
            if not self.residency.prefetch(unit):
                return


def blocks_of(part: Span) -> list[Block]:
    """Returns where a part lies in RAM, for an expert that is ready."""
    return [(unit.address, first_row, rows) for unit, _, first_row, rows in part.pieces]
