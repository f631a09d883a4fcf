"""Describes a model's experts to the planner, and turns an allowance into slots for them."""

import bisect
import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from offload.base.sizes import MIB
from offload.hybrid.planning.cost import MatrixWork
from offload.memory.gpu.vram import LEAST_SLABS, VRAM_SLAB_BYTES, slab_size
from offload.memory.resident_sets import Demand

_WINDOW_BYTES = 96 * MIB  # the reads that are asked for at once; the drive needs a third of it
_PASSING_BYTES = 128 * MIB


class LayerWork(NamedTuple):
    """The sizes of one layer of experts."""

    experts: int
    top_k: int
    nbytes: int  # the size of one expert
    itemsize: float
    is_decoding: bool
    matrices: tuple[MatrixWork, ...] = ()  # an expert's own, which may differ in their types


@dataclass(frozen=True)
class ExpertNeeds:
    """The sizes of a model's experts, in bytes. The default describes a dense model."""

    layers: tuple[LayerWork, ...] = ()
    slots: tuple[int, ...] = ()  # the size of each slot in RAM, in the order that they are added
    vram_slot_bytes: int = 0
    largest_unit: int = 0
    token_bytes: int = 0  # the RAM that the CPU needs to run them, for each token

    def __bool__(self) -> bool:
        return bool(self.layers)

    @cached_property
    def count(self) -> int:
        return sum(layer.experts for layer in self.layers)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(layer.experts * layer.nbytes for layer in self.layers)

    @cached_property
    def slot_bytes(self) -> int:
        """The size of a slot in RAM that holds any expert."""
        return max(self.slots, default=0)

    @cached_property
    def slot_offsets(self) -> list[int]:
        """The offset at which each slot starts, and that at which the last ends."""
        return list(itertools.accumulate(self.slots, initial=0))

    @property
    def total(self) -> int:
        return self.slot_offsets[-1]

    @property
    def least(self) -> int:
        return min(self.total, 2 * self.largest_unit)

    @property
    def window(self) -> int:
        """How many experts may be read at once."""
        return max(2, _WINDOW_BYTES // max(1, self.slot_bytes))

    def ram_slots(self, allowance: int) -> int:
        """Returns the slots that fit, or 0 for one, which could not overlap reads and matmuls."""
        slots = bisect.bisect(self.slot_offsets, allowance) - 1
        return slots if slots >= min(2, self.count) else 0

    def dense_share(self, allowance: int, dense: Demand) -> int:
        """Returns the RAM for dense weights. A byte that every token uses is worth more than any
        expert's, and one that only a prompt or a lookup uses is worth less."""
        passing = max(self.least, min(self.window * self.slot_bytes, allowance // 4, self.total))
        wanted = min(allowance - passing, dense.cycle + dense.least)
        return max(dense.least, wanted, allowance - self.total)

    @cached_property
    def passing_slots(self) -> int:
        return max(2, min(8, self.count // 4, _PASSING_BYTES // max(1, self.vram_slot_bytes)))

    @cached_property
    def slab_slots(self) -> int:
        fitting = VRAM_SLAB_BYTES // max(1, self.vram_slot_bytes)
        return max(1, min(fitting, self.count // LEAST_SLABS))

    @cached_property
    def slab_bytes(self) -> int:
        return slab_size(self.slab_slots * self.vram_slot_bytes)

    @property
    def vram_total(self) -> int:
        return -(-(self.count + self.passing_slots) // self.slab_slots) * self.slab_bytes

    def slabs(self, allowance: int) -> int:
        return max(0, min(allowance, self.vram_total)) // max(1, self.slab_bytes)

    def vram_slots(self, allowance: int) -> int:
        """Returns how many slots in VRAM keep an expert, beside those for passing ones."""
        return min(self.count, max(0, self.slabs(allowance) * self.slab_slots - self.passing_slots))

    def vram_reserve(self, allowance: int) -> int:
        """Returns the VRAM that dense weights leave, so that a prompt's experts run on the GPU."""
        wanted = -(-self.passing_slots // self.slab_slots) * self.slab_bytes
        return self.slabs(min(wanted, allowance // 3)) * self.slab_bytes
