"""The experts in VRAM. The first few slots are for those that only pass through."""

import itertools
from collections.abc import Collection, Sequence
from functools import partial

import torch

from offload.base.native import tensor_at
from offload.base.sizes import round_up
from offload.devices.interface import Event, Gpu, GpuStream
from offload.experts.layer import Expert
from offload.experts.policy import Slots, Usage
from offload.experts.ram import RamCache
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.kernels.matmul import Block
from offload.memory.gpu.vram import VRAM_ALIGNMENT

_CLEAR_LEAD = 1.25  # over the weakest score, and one use more: near ties would swap for ever


class VramCache:
    """Not thread-safe. After any exception from a method, call `recover` before another."""

    def __init__(
        self,
        gpu: Gpu,
        experts: Sequence[Expert],
        needs: ExpertNeeds,
        usage: Usage,
        ram: RamCache,
        most_bytes: int,
    ) -> None:
        self._most_bytes = most_bytes
        self.gpu, self._experts, self._needs, self._ram = gpu, experts, needs, ram
        self._scores, self.slots = usage.scores, Slots(usage, len(experts))
        self._slabs: list[torch.Tensor] = []
        self._consumed: dict[int, Event] = {}  # after the last kernel that read each slot
        self._filled: dict[int, Event] = {}  # after copies that no kernel has waited for yet
        self._turn = 0
        self.bytes_sent = 0

    @property
    def held_bytes(self) -> int:
        return len(self._slabs) * self._needs.slab_bytes

    @property
    def kept_bytes(self) -> int:
        return sum(self._experts[number].length for number in self.slots.slot_of)

    @property
    def passing_slots(self) -> int:
        return min(self._needs.passing_slots, len(self._slabs) * self._needs.slab_slots)

    def bytes_within(self, allowance: int) -> int:
        return self._needs.slabs(min(allowance, self._most_bytes)) * self._needs.slab_bytes

    def reserve(self, allowance: int) -> int:
        return self.bytes_within(self._needs.vram_reserve(allowance))

    def shrink(self, allowance: int) -> None:
        if (count := self._needs.slabs(allowance)) < len(self._slabs):
            self.gpu.drain()
            self.slots.count = self._needs.vram_slots(allowance)
            self.recover()
            del self._slabs[count:]
            self.gpu.release_cached()

    def grow(self, allowance: int) -> None:
        """New slots stay empty until they are needed."""
        while self.held_bytes < self.bytes_within(allowance):
            self._slabs.append(self.gpu.allocate(self._needs.slab_bytes))
            self.slots.count = self._needs.vram_slots(self.held_bytes)

    def slot_to_keep(self, expert: Expert, held: Collection[int] = ()) -> int | None:
        """Where it would stay, if it has earned that."""
        if (slot := self.slots.weakest(held)) is None or (owner := self.slots.owner(slot)) is None:
            return slot
        return slot if self._scores[expert.number] > _CLEAR_LEAD * self._scores[owner] + 1 else None

    def load(self, expert: Expert, kept_slot: int | None) -> tuple[int, list[torch.Tensor]]:
        """Copies an expert that RAM has delivered, in the copy lane. Gives its place among all
        the slots, and its parts. Without a `kept_slot`, they last `passing_slots` such loads."""
        if kept_slot is None:
            self._turn = place = (self._turn + 1) % self.passing_slots
        else:
            place = self._needs.passing_slots + kept_slot
            self._evict(kept_slot)
        if consumed := self._consumed.pop(place, None):
            consumed.hold(GpuStream.COPY)
        slab, within = divmod(place, self._needs.slab_slots)
        sizes = (round_up(part.length, VRAM_ALIGNMENT) for part in expert.parts)
        starts = itertools.accumulate(sizes, initial=within * self._needs.vram_slot_bytes)
        views = []
        for part, start in zip(expert.parts, starts, strict=False):
            views.append(view := self._slabs[slab][start : start + part.length])
            row_bytes = part.length // sum(piece.rows for piece in part.pieces)
            self._ram.read(expert, part, partial(self._upload, view, row_bytes))
        self._filled[place] = self.gpu.mark(GpuStream.COPY)
        self.bytes_sent += expert.length
        if kept_slot is not None:
            self.slots.assign(kept_slot, expert.number)
            self._ram.slots.is_redundant[expert.number] = True
            expert.views = views
        return place, views

    def place_of(self, expert: Expert) -> int:
        return self._needs.passing_slots + self.slots.slot_of[expert.number]

    def await_copies(self, places: Sequence[int]) -> None:
        """Before the kernels that read these slots are queued."""
        for place in places:
            if filled := self._filled.pop(place, None):
                filled.hold(GpuStream.COMPUTE)

    def release(self, places: Sequence[int]) -> None:
        """After the kernels that read these slots have been queued."""
        self._consumed.update(dict.fromkeys(places, self.gpu.mark(GpuStream.COMPUTE)))

    def recover(self) -> None:
        self.gpu.drain()
        self._consumed.clear()
        self._filled.clear()
        count, slot_of = self.slots.count, self.slots.slot_of
        for expert in self._experts:
            if slot_of.get(expert.number, count) >= count:
                expert.views = None
            self._ram.slots.is_redundant[expert.number] = expert.views is not None
        self.slots.keep_only({expert.number for expert in self._experts if expert.views})

    def _evict(self, slot: int) -> None:
        if (number := self.slots.owner(slot)) is not None:
            self._experts[number].views = None
            self._ram.slots.is_redundant[number] = False
            self.slots.assign(slot, None)

    def _upload(self, view: torch.Tensor, row_bytes: int, blocks: list[Block]) -> Event:
        targets = [view[first * row_bytes : (first + n) * row_bytes] for _, first, n in blocks]
        sources = [tensor_at(address, rows * row_bytes) for address, _, rows in blocks]
        self.gpu.upload(targets, sources, self._ram.residency.is_pinned(blocks[0][0]))
        return self.gpu.mark(GpuStream.COPY)
