"""The experts in RAM. Without room for two, none is kept, and they stream a unit at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import numpy
import torch

from offload.base import native, tracing
from offload.devices.interface import Event, Gpu
from offload.experts.layer import Expert, ExpertLayer
from offload.experts.native_cache import make_native_cache
from offload.experts.plain_cache import PlainCache
from offload.experts.policy import HELD_SCORE, NONE, Mask, Numbers, Usage
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.kernels.isa import Isa
from offload.kernels.matmul import Block
from offload.memory.cyclic import Span
from offload.memory.far_tier import FarTier
from offload.memory.residency import Residency, Unit
from offload.memory.resident_sets import USUAL_RING_BYTES
from offload.storage.reader import Reader


class SlotCopies:
    """The copies to the GPU that may still read slots. The cache passes over those, since it could
    not wait for one without calling Python."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._pending: deque[tuple[Numbers, Event]] = deque()

    def add(self, numbers: Numbers, copied: Event) -> None:
        self._pending.append((numbers, copied))
        self._usage.copies[numbers] += 1

    def may_overlap(self, numbers: Numbers, slot_count: int) -> Mask:
        """Returns those of these experts that can be copied and still leave room for reads: half
        of the slots, and one of the first two, which hold any expert."""
        is_early = self._usage.ready_slots[numbers] < 2
        is_second = is_early & (is_early.cumsum() > 1)
        return ~is_second & (numpy.arange(numbers.size) < slot_count // 2)

    def leave_room(self, slot_count: int) -> None:
        """Waits, if it must, until the copies leave room for reads."""
        self.forget_done()
        while self._pending:
            if self.may_overlap(self._usage.copies.nonzero()[0], slot_count).all():
                return
            self._pending[0][1].wait()
            self.forget_done()

    def forget_done(self) -> None:
        while self._pending and self._pending[0][1].is_done():
            self._usage.copies[self._pending.popleft()[0]] -= 1

    def finish(self) -> None:
        """Waits for all. It also repairs counts that an exception has left wrong."""
        if self._pending:
            self._pending[-1][1].wait()
        self._pending.clear()
        self._usage.copies[:] = 0


class RamCache:
    """Owns the memory of the experts' slots, whose contents `cache` decides. It is not thread-safe,
    and after any exception `recover` must be called first."""

    cache: "native.core.ExpertCache | PlainCache"

    def __init__(
        self,
        isa: Isa,
        layers: Sequence[ExpertLayer],
        needs: ExpertNeeds,
        most_bytes: int,
        reader: Reader,
        gpu: Gpu | None,
        far: FarTier,
    ) -> None:
        self.experts = [expert for layer in layers for expert in layer.experts]
        self.needs, self.usage = needs, Usage(len(self.experts))
        self._capacity = needs.ram_slots(most_bytes)
        self._slot_offsets, self._end = needs.slot_offsets, needs.slot_offsets[self._capacity]
        self.residency = Residency(self._end, max(USUAL_RING_BYTES, needs.least), gpu, reader, far)
        self.copies = SlotCopies(self.usage)
        self._upcoming: deque[Unit] = deque()  # while streaming
        self._held: dict[int, float] | None = None  # the held experts' own scores, while it holds
        self.native: native.core.ExpertCache | None = None
        self._fetcher: native.core.Fetcher | None = None
        described = layers, needs, self._capacity, self.usage, self.residency
        if reader.is_native:
            self.native, self._fetcher = make_native_cache(isa, *described)
        self.cache = self.native or PlainCache(*described)

    @property
    def slot_count(self) -> int:
        return self.cache.slot_count

    @property
    def held_bytes(self) -> int:
        return self._slot_offsets[self.slot_count] + self.residency.ring_bytes

    @property
    def stall_seconds(self) -> float:
        return self.residency.stall_seconds + (self._fetcher.stall_seconds if self._fetcher else 0)

    def is_ready(self, expert: Expert) -> bool:
        """Whether all of the expert is in RAM."""
        return bool(self.usage.ready_slots[expert.number] != NONE)

    def are_ready(self) -> Mask:
        """Returns `is_ready` for every expert."""
        return self.usage.ready_slots != NONE

    def traced(self) -> AbstractContextManager[None]:
        """Shows the core's reads and waits in a trace that is active."""
        return self.residency.reader.traced(self._fetcher) if self._fetcher else tracing.UNTRACED

    def resize(self, allowance: int, far: int) -> None:
        """Holds `allowance` bytes, `far` of them on the far tier. New slots stay empty for now."""
        before = self.slot_count
        count = min(self._capacity, self.needs.ram_slots(allowance))
        if count < before:
            self.copies.finish()
            self.cache.resize(count)
            self.residency.release_slots(self._slot_offsets[count], self._end)
        self.residency.far.hold([(0, self._slot_offsets[count])], far)
        ring = 0 if count else max(self.needs.least, min(allowance - far, USUAL_RING_BYTES))
        # Resizing the ring empties it, so it is left while it fits and is near the right size.
        if not ring // 2 < self.residency.ring_bytes <= ring:
            self.residency.resize_ring(ring)
        if count > before:
            self.cache.resize(count)
            self.residency.pin_slots(self._slot_offsets[before : count + 1])

    def fill(self, wanted: Sequence[Expert], on_read: Callable[[int], object]) -> None:
        """Reads as many of these as fit, for which any others make way."""
        cache, wanted, sizes = self.cache, wanted[: self.slot_count], self.needs.slots
        kept, free = {expert.number for expert in wanted}, dict[int, list[int]]()
        others = (slot for slot in range(self.slot_count) if cache.owner(slot) not in kept)
        for slot in sorted(others, key=lambda slot: (cache.owner(slot) is None, -slot)):
            free.setdefault(sizes[slot], []).append(slot)
        places = {}
        self.copies.finish()
        for expert in sorted(wanted, key=lambda each: (-each.length, each.number)):
            fitting = [size for size, slots in free.items() if slots and size >= expert.size]
            if fitting and not self.is_ready(expert):
                places[expert.number] = free[min(fitting)].pop()
        with self.traced():
            for number in sorted(places):
                cache.load(number, places[number])
            for number in sorted(places):
                cache.wait_for(number)
                on_read(self.experts[number].size)

    def finish_loading(self) -> None:
        """Follows the first reads, whose waits are not counted as stalls."""
        self.residency.finish_loading()
        if self.slot_count < len(self.experts):  # The slots will be read into again.
            self.residency.collapse_slots(self._slot_offsets[self.slot_count])
        if self._fetcher:
            self._fetcher.stall_seconds = 0

    def hold(self, is_holding: bool) -> None:
        """Lets go of the held experts. With `is_holding`, it then holds those that it delivers."""
        if self._held:
            self.usage.scores[list(self._held)] = list(self._held.values())
        self._held = {} if is_holding else None

    def deliver(
        self, needed: Sequence[Expert], parts_of: Callable[[Expert], list[Span]] | None = None
    ) -> Iterator[list[Expert]]:
        """Starts reading at once, and returns the experts in batches as they are in RAM. Each batch
        may be read until the next is asked for. `parts_of` gives the order in which the parts of an
        expert will be read, if that is not the order of its units."""
        if not self.slot_count:
            if parts_of:
                parts = (part for expert in needed for part in parts_of(expert))
                self._expect(piece.unit for part in parts for piece in part.pieces)
            else:
                self._expect(unit for expert in needed for unit in expert.units)
            return iter([[expert] for expert in needed])
        numbers = [expert.number for expert in needed]
        if self._held is not None:
            for number in numbers:
                self._held.setdefault(number, self.usage.scores[number])
            self.usage.scores[list(self._held)] = HELD_SCORE
        self.copies.forget_done()
        if must_read := NONE in self.usage.ready_slots[numbers]:
            self.copies.leave_room(self.slot_count)
        self.cache.request(numbers)
        return self._batches(len(numbers), must_read)

    def read(
        self, expert: Expert, part: Span, consume: Callable[[list[Block]], Event | None]
    ) -> None:
        """Gives `consume` a part of an expert that was just delivered. A block is valid only in
        that call, or for an expert that streams, until the event that it returns."""
        if (slot := self.cache.slot_of(expert.number)) is not None:
            address = self.residency.resident_slots.address + self._slot_offsets[slot]
            consume(expert.blocks(address)[expert.parts.index(part)])
            return
        if not self._upcoming or self._upcoming[0] is not part.pieces[0].unit:
            self._expect(piece.unit for piece in part.pieces)
        for unit, _, first_row, rows in part.pieces:
            while not self.residency.prefetch(unit) and self.residency.wait_for_slot():
                pass
            copied = consume([(self.residency.acquire(unit), first_row, rows)])
            self.residency.release(self._upcoming.popleft(), copied)
            self._read_ahead()

    def copy(self, expert: Expert, part: Span) -> torch.Tensor:
        """Returns the bytes of a part of one row, such as a bias."""
        found: list[torch.Tensor] = []

        def keep(blocks: list[Block]) -> None:
            found.append(native.tensor_at(blocks[0][0], part.length).clone())

        self.read(expert, part, keep)
        return found[0]

    def recover(self) -> None:
        self._upcoming = deque()
        self.hold(False)
        self.copies.finish()
        self.residency.recover(unit for expert in self.experts for unit in expert.units)
        self.cache.recover()
        self.residency.release_slots(self._slot_offsets[self.slot_count], self._end)

    def _batches(self, count: int, must_read: bool) -> Iterator[list[Expert]]:
        for batch in iter(self.cache.next, []):
            yield [self.experts[number] for number in batch]
            count -= len(batch)
            if count and must_read:  # so that the next reads take these slots, and not better ones
                self.copies.finish()

    def _expect(self, units: Iterator[Unit]) -> None:
        self.residency.empty_ring()
        self._upcoming = deque(units)
        self._read_ahead()

    def _read_ahead(self) -> None:
        for unit in self._upcoming:
            if not self.residency.prefetch(unit):
                return
