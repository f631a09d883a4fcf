"""The experts in VRAM. The first few slots are for those that only pass through."""

import itertools
from collections.abc import Collection, Sequence
from functools import partial

import torch

from offload.base.native import tensor_at
from offload.base.sizes import round_up
from offload.devices.interface import Event, Gpu, GpuStream
from offload.experts.layer import Expert
from offload.experts.policy import Slots
from offload.experts.ram import RamCache
from offload.kernels.matmul import Block
from offload.memory.client import Client
from offload.memory.gpu.slots import Slot, SlotPool
from offload.memory.gpu.vram import VRAM_ALIGNMENT
from offload.memory.resident_sets import Demand

_CLEAR_LEAD = 1.25  # over the weakest score, and one use more: near ties would swap for ever


class VramCache(Client):
    """Keeps the most used experts in the VRAM that the dense weights leave."""

    def __init__(self, gpu: Gpu, ram: RamCache, most_bytes: int) -> None:
        self.gpu, self._ram, self._most_bytes = gpu, ram, most_bytes
        self._experts, self._needs, self._scores = ram.experts, ram.needs, ram.usage.scores
        self.slots = Slots(ram.usage, len(ram.experts))
        self._buffers: list[Slot] = []  # those that pass, and then one for each of `slots`
        self._passing: list[Slot] = []
        self._pool = SlotPool()
        self.bytes_sent = 0

    @property
    def held_bytes(self) -> int:
        return len(self._buffers) // self._needs.slab_slots * self._needs.slab_bytes

    @property
    def kept_bytes(self) -> int:
        return sum(self._experts[number].length for number in self.slots.slot_of)

    @property
    def passing_slots(self) -> int:
        return len(self._passing)

    def bytes_within(self, allowance: int) -> int:
        return self._needs.slabs(min(allowance, self._most_bytes)) * self._needs.slab_bytes

    def dense_share(self, allowance: int, dense: Demand) -> int:
        return allowance - self.bytes_within(self._needs.vram_reserve(allowance))

    def resize(self, near: int, far: int = 0, spare: int = 0) -> None:
        """New slots stay empty until they are needed."""
        needs = self._needs
        count = needs.slabs(near) * needs.slab_slots
        if count < len(self._buffers):
            self.slots.count = needs.vram_slots(near)
            self.recover()
            self._use_buffers(self._buffers[:count])
            self.gpu.release_cached()
        while self.held_bytes < self.bytes_within(near):
            parts = self.gpu.allocate(needs.slab_bytes).split(needs.vram_slot_bytes)
            added = [Slot(self.gpu, part) for part in parts[: needs.slab_slots]]
            self._use_buffers(self._buffers + added)
            self.slots.count = needs.vram_slots(self.held_bytes)

    def slot_to_keep(self, expert: Expert, held: Collection[int] = ()) -> int | None:
        """Returns the slot in which the expert would stay, if it has earned one."""
        if (slot := self.slots.weakest(held)) is None or (owner := self.slots.owner(slot)) is None:
            return slot
        return slot if self._scores[expert.number] > _CLEAR_LEAD * self._scores[owner] + 1 else None

    def load(self, expert: Expert, kept_slot: int | None) -> tuple[Slot, list[torch.Tensor]]:
        """Copies an expert that RAM has delivered. Returns its buffer, and views of its parts.
        Without a `kept_slot` it takes a passing one, which is its own until `release`."""
        if kept_slot is None:
            buffer = self._pool.claim()
        else:
            self._evict(kept_slot)
            buffer = self._buffers[self._needs.passing_slots + kept_slot]
            buffer.claim()
        sizes = (round_up(part.length, VRAM_ALIGNMENT) for part in expert.parts)
        starts = itertools.accumulate(sizes, initial=0)
        views = []
        for part, start in zip(expert.parts, starts, strict=False):
            view = buffer.memory[start : start + part.length]
            views.append(view)
            row_bytes = part.length // sum(piece.rows for piece in part.pieces)
            self._ram.read(expert, part, partial(self._upload, view, row_bytes))
        buffer.publish()
        self.bytes_sent += expert.length
        if kept_slot is not None:
            self.slots.assign(kept_slot, expert.number)
            self._ram.usage.is_in_vram[expert.number] = True
            expert.views = views
        return buffer, views

    def buffer_of(self, expert: Expert) -> Slot:
        return self._buffers[self._needs.passing_slots + self.slots.slot_of[expert.number]]

    def release(self, buffers: Sequence[Slot]) -> None:
        """Follows the kernels that read these buffers. One event stands for them all."""
        done = self.gpu.mark(GpuStream.COMPUTE)
        for buffer in buffers:
            if buffer in self._passing:
                self._pool.release(buffer, done)
            else:
                buffer.release(done)

    def recover(self) -> None:
        self.gpu.drain()
        self._use_buffers(self._buffers)
        count, slot_of = self.slots.count, self.slots.slot_of
        for expert in self._experts:
            if slot_of.get(expert.number, count) >= count:
                expert.views = None
            self._ram.usage.is_in_vram[expert.number] = expert.views is not None
        self.slots.keep_only({expert.number for expert in self._experts if expert.views})

    def _use_buffers(self, buffers: list[Slot]) -> None:
        self._buffers = buffers
        self._passing = buffers[: self._needs.passing_slots]
        self._pool = SlotPool(self._passing)

    def _evict(self, slot: int) -> None:
        if (number := self.slots.owner(slot)) is not None:
            self._experts[number].views = None
            self._ram.usage.is_in_vram[number] = False
            self.slots.assign(slot, None)

    def _upload(self, view: torch.Tensor, row_bytes: int, blocks: list[Block]) -> Event:
        targets = [view[first * row_bytes : (first + n) * row_bytes] for _, first, n in blocks]
        sources = [tensor_at(address, rows * row_bytes) for address, _, rows in blocks]
        self.gpu.upload(targets, sources, self._ram.residency.is_pinned(blocks[0][0]))
        return self.gpu.mark(GpuStream.COPY)
