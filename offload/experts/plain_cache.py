"""The cache of experts in plain Python, without prefetching.

It serves an install without a compiler, and is the reference for csrc/experts/.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from offload.base.native import bytes_at
from offload.experts.layer import ExpertLayer
from offload.experts.policy import NONE, Slots, Sweep, Usage, fit_among
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.memory.residency import Residency
from offload.storage.reader import Priority, Ticket

_PASSING_SHARE = 8  # One layer's reads take at most this share of the slots at once.


@dataclass
class Counts:
    """How many experts the passes have needed, by where each was then, and the CPU's work."""

    uses: int = 0
    in_vram: int = 0
    in_ram: int = 0
    bytes_used: int = 0
    bytes_missed: int = 0  # those prefetched too
    prefetches: int = 0
    right_prefetches: int = 0
    kernel_bytes: int = 0
    kernel_seconds: float = 0


class PlainCache:
    """Has the methods of csrc/experts/cache.h, which describes them, but for those that compute."""

    depth = 0

    def __init__(
        self,
        layers: Sequence[ExpertLayer],
        needs: ExpertNeeds,
        capacity: int,
        usage: Usage,
        residency: Residency,
    ) -> None:
        self._layers, self._needs, self._usage, self._residency = layers, needs, usage, residency
        self._experts = [expert for layer in layers for expert in layer.experts]
        self._slots = Slots(usage, capacity)
        self._fits = {
            size: fit_among(needs.slots, size) for size in {e.size for e in self._experts}
        }
        self._tickets: dict[int, Ticket] = {}
        self._held: set[int] = set()
        self._batch: list[int] = []
        self._coming, self._absent = deque[int](), deque[int]()
        self.counts = Counts()

    @property
    def slot_count(self) -> int:
        return self._slots.count

    @property
    def ready_length(self) -> int:
        return sum(self._experts[number].length for number in self._ready())

    @property
    def ready_size(self) -> int:
        return sum(self._experts[number].size for number in self._ready())

    def owner(self, slot: int) -> int | None:
        return self._slots.owner(slot)

    def slot_of(self, number: int) -> int | None:
        return self._slots.slot_of.get(number)

    def note(
        self, index: int, chosen: int, tokens: int, top_k: int, sweep: Sweep = Sweep.INFERENCE
    ) -> list[int]:
        layer, indices = self._layers[index], bytes_at(chosen, 8 * tokens * top_k)
        routing = numpy.frombuffer(indices, numpy.int64).reshape(tokens, top_k)
        tokens_of = self._usage.note(layer.numbers, routing)
        if not layer.is_decoding:
            self._usage.discount(layer.numbers)
        return tokens_of.tolist()

    def count(self, needed: Sequence[int], is_on_gpu: bool) -> None:
        counts = self.counts
        counts.uses += len(needed)
        for number in needed:
            counts.bytes_used += self._experts[number].length
            if is_on_gpu and self._usage.is_in_vram[number]:
                counts.in_vram += 1
            elif number in self._slots.slot_of:
                counts.in_ram += 1
            else:
                counts.bytes_missed += self._experts[number].length

    def request(self, needed: Sequence[int]) -> None:
        self._coming = deque(number for number in needed if number in self._slots.slot_of)
        self._held, self._batch = set(self._coming), []
        self._absent = deque(number for number in needed if number not in self._held)
        self._ask()

    def next(self) -> list[int]:
        self._held.difference_update(self._batch)
        self._ask()
        self._batch = []
        while self._coming and (not self._batch or self._coming[0] not in self._tickets):
            self.wait_for(self._coming[0])
            self._batch.append(self._coming.popleft())
        assert self._batch or not self._absent
        return self._batch

    def resize(self, count: int) -> None:
        for slot in range(count, self._slots.count):
            self._evict(slot)
        self._slots.count = count

    def load(self, number: int, slot: int, priority: Priority = Priority.BACKGROUND) -> None:
        self._evict(self._slots.slot_of.get(number, slot))
        self._evict(slot)
        self._slots.assign(slot, number)
        address = self._residency.resident_slots.address + self._needs.slot_offsets[slot]
        extents = [unit.extent for unit in self._experts[number].units]
        self._tickets[number] = self._residency.reader.submit(extents, address, priority)

    def wait_for(self, number: int) -> None:
        if ticket := self._tickets.pop(number, None):
            self._residency.wait(ticket)
            self._usage.ready_slots[number] = self._slots.slot_of[number]

    def recover(self) -> None:
        self._tickets, self._held, self._batch = {}, set(), []
        self._coming, self._absent = deque(), deque()
        self._slots.keep_only(set(self._ready()))

    def _ready(self) -> list[int]:
        return numpy.flatnonzero(self._usage.ready_slots != NONE).tolist()

    def _ask(self) -> None:
        window = max(2, min(self._needs.window, self._slots.count // _PASSING_SHARE))
        while self._absent and len(self._tickets) < window:
            fit = self._fits[self._experts[self._absent[0]].size]
            if (slot := self._slots.weakest(self._held, fit, self._usage.is_in_vram)) is None:
                return
            self._held.add(self._absent[0])
            self.load(self._absent[0], slot, Priority.PREFETCH)
            self._coming.append(self._absent.popleft())

    def _evict(self, slot: int) -> None:
        if (number := self._slots.owner(slot)) is not None:
            self._usage.ready_slots[number] = NONE
            if ticket := self._tickets.pop(number, None):
                self._residency.reader.cancel(ticket)
            self._slots.assign(slot, None)
