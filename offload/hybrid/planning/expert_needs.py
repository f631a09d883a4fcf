"""A model's experts, as far as planning goes, and how an allowance becomes slots for them."""

import bisect
import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from offload.base.sizes import MIB
from offload.memory.gpu.vram import LEAST_SLABS, VRAM_SLAB_BYTES, slab_size
from offload.memory.resident_sets import Demand

_WINDOW_BYTES = 96 * MIB  # of reads that are asked for at once; the drive needs a third of it
_PASSING_BYTES = 128 * MIB


class LayerWork(NamedTuple):
    experts: int
    top_k: int
    length: int  # of one expert
    itemsize: float
    is_decoding: bool


@dataclass(frozen=True)
class ExpertNeeds:
    """The default describes a dense model. Sizes are in bytes."""

    layers: tuple[LayerWork, ...] = ()
    slots: tuple[int, ...] = ()  # in RAM: a size for each expert, in the order that they are added
    vram_slot_bytes: int = 0
    largest_unit: int = 0
    token_bytes: int = 0  # that the CPU needs to run them, for each token

    def __bool__(self) -> bool:
        return bool(self.layers)

    @cached_property
    def count(self) -> int:
        return sum(layer.experts for layer in self.layers)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(layer.experts * layer.length for layer in self.layers)

    @cached_property
    def slot_bytes(self) -> int:
        """For any expert."""
        return max(self.slots, default=0)

    @cached_property
    def slot_offsets(self) -> list[int]:
        """Where each slot starts, and the last ends."""
        return list(itertools.accumulate(self.slots, initial=0))

    @property
    def total(self) -> int:
        return self.slot_offsets[-1]

    @property
    def least(self) -> int:
        return min(self.total, 2 * self.largest_unit)

    @property
    def window(self) -> int:
        return max(2, _WINDOW_BYTES // max(1, self.slot_bytes))

    def ram_slots(self, allowance: int) -> int:
        """One slot could not overlap reading and computing, which streaming does."""
        slots = bisect.bisect(self.slot_offsets, allowance) - 1
        return slots if slots >= min(2, self.count) else 0

    def dense_share(self, allowance: int, dense: Demand) -> int:
        """Of RAM. A byte that every token uses is worth more than any expert's, and one that only
        a prompt or a lookup uses is worth less."""
        passing = max(self.least, min(self.window * self.slot_bytes, allowance // 4, self.total))
        wanted = min(allowance - passing, dense.cycle + dense.least)
        return max(dense.least, wanted, allowance - self.total)

    @cached_property
    def passing_slots(self) -> int:
        return max(2, min(8, self.count // 4, _PASSING_BYTES // max(1, self.vram_slot_bytes)))

    @cached_property
    def slab_slots(self) -> int:
        return max(
            1, min(VRAM_SLAB_BYTES // max(1, self.vram_slot_bytes), self.count // LEAST_SLABS)
        )

    @cached_property
    def slab_bytes(self) -> int:
        return slab_size(self.slab_slots * self.vram_slot_bytes)

    @property
    def vram_total(self) -> int:
        return -(-(self.count + self.passing_slots) // self.slab_slots) * self.slab_bytes

    def slabs(self, allowance: int) -> int:
        return max(0, min(allowance, self.vram_total)) // max(1, self.slab_bytes)

    def vram_slots(self, allowance: int) -> int:
        """Those that keep an expert."""
        return min(self.count, max(0, self.slabs(allowance) * self.slab_slots - self.passing_slots))

    def vram_reserve(self, allowance: int) -> int:
        """What even dense weights leave, so that a prompt's experts can run on the GPU."""
        wanted = -(-self.passing_slots // self.slab_slots) * self.slab_bytes
        return self.slabs(min(wanted, allowance // 3)) * self.slab_bytes
