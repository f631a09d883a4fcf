"""What a pass keeps for backward, and what it computes again: whichever takes less time."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from offload.machine.probes.training import matmul_rate
from offload.machine.rates import Rates
from offload.memory.paging.stripes import Scratch
from offload.training.blocks import Saving
from offload.training.needs import Batch, TrainingNeeds
from offload.training.tiling import TILE_TOKENS

_LEAST_GAIN = 2  # writes wear the drive, and slow down once its cache is full
_LEAST_ROOM = 2  # times what would be written
_ATTENTION_SLOWDOWN = 2  # beside large products, for the same arithmetic
_DEAR_FLOP = 4096  # for an element of attention
_SUSTAINED_SHARE = 2  # a described drive is taken to write at this part of its read rate
_GPU_WORKING_SHARE = 2


class Spare(NamedTuple):
    """What the weights and their state leave of each tier; less than zero if they overflow it."""

    vram: int
    host: int  # RAM and CXL, with that VRAM

    @classmethod
    def beside(cls, held: int, vram_room: int, host_room: int) -> "Spare":
        """So many bytes take VRAM first."""
        return cls(vram_room - held, vram_room + host_room - held)


@dataclass(frozen=True)
class Costs:
    dtype: torch.dtype
    scratch: Scratch | None  # None on a described machine
    rates: Rates | None = None  # which a GPU and a described machine must have
    is_on_gpu: bool = False

    @property
    def flops(self) -> float:
        if self.rates and self.rates.gpu and self.is_on_gpu:
            return self.rates.gpu.flops_for(self.dtype.itemsize)
        return self.rates.flops if self.rates and not self.scratch else matmul_rate(self.dtype)

    @property
    def write_rate(self) -> float | None:
        if self.scratch:
            return self.scratch.rates.write
        return self.rates.drive / _SUSTAINED_SHARE if self.rates and self.rates.drive else None

    def favours_saving(self, length: int, flop: float, spare: Spare) -> bool:
        """Of so many bytes, where an element takes this `flop` to compute."""
        if not length or length <= spare.vram:
            return bool(length)
        moved = 2 * self.dtype.itemsize
        if (
            self.is_on_gpu
            and self.rates
            and self.rates.gpu
            and flop / self.flops < moved / self.rates.gpu.link
        ):
            return False
        if length <= spare.host:
            return True
        needed = _LEAST_ROOM * (length - min(0, spare.host))
        if self.scratch and (self.scratch.in_ram or self.scratch.free_bytes < needed):
            return False
        rate = self.write_rate
        return flop / self.flops > _LEAST_GAIN * moved / rate if rate else False


def choose_saving(needs: TrainingNeeds, batch: Batch, costs: Costs, spare: Spare) -> Saving:
    """Attention comes first, unless sequences are so short that it is a small part of a block."""
    flop = 2 * batch.length * _ATTENTION_SLOWDOWN
    length = needs.attention_bytes(batch) * (flop >= min(needs.footprint.hidden, _DEAR_FLOP))
    attention = costs.favours_saving(length, flop, spare)
    spare = Spare(*(each - length * attention for each in spare))
    products = costs.favours_saving(needs.matmul_bytes(batch), 2 * needs.footprint.hidden, spare)
    return Saving(True, products, attention, batch.tile)


def with_tile(needs: TrainingNeeds, batch: Batch, vram_room: int | None) -> Batch:
    """On a CPU the tile does not depend on the budget, so neither do the sums. A GPU outruns the
    link, over which each tile fetches the weights, so it takes the longest that has room."""
    tile = TILE_TOKENS
    while vram_room is not None and tile < batch.tokens:
        if _GPU_WORKING_SHARE * needs.activations(replace(batch, tile=2 * tile)) > vram_room:
            break
        tile *= 2
    return replace(batch, tile=tile if tile < batch.tokens else None)
