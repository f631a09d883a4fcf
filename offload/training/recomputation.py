"""What a pass keeps for backward, and what it computes again: whichever takes less time."""

import math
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
_LEAST_ROOM = 2  # The drive must have this many times the bytes to write free.
_ATTENTION_SLOWDOWN = 2  # how much slower attention's arithmetic is than a large matmul's
_COSTLY_FLOP = 4096  # Attention is worth saving from this many operations for an element.
_SUSTAINED_SHARE = 2  # a described drive is taken to write at this part of its read rate
_GPU_WORKING_SHARE = 2  # A tile doubles only if this many times its activations fit in VRAM.


class Spare(NamedTuple):
    """The bytes of each tier that the weights and their state leave. Below 0, they overflow."""

    vram: int
    host: int  # RAM and the far tier, with that VRAM

    @classmethod
    def beside(cls, held: int, vram_room: int, host_room: int) -> "Spare":
        """Returns what is left when `held` bytes are placed, in VRAM first."""
        return cls(vram_room - held, vram_room + host_room - held)


@dataclass(frozen=True)
class Costs:
    """The rates of arithmetic and of writing on the machine that trains."""

    dtype: torch.dtype
    scratch: Scratch | None  # None on a described machine
    rates: Rates | None = None  # required for a GPU and for a described machine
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

    def favours_saving(self, nbytes: int, flop: float, spare: Spare) -> bool:
        """Whether saving `nbytes` of activations beats recomputing each with `flop` operations."""
        if not nbytes or nbytes <= spare.vram:
            return bool(nbytes)
        moved = 2 * self.dtype.itemsize
        gpu = self.rates.gpu if self.rates and self.is_on_gpu else None
        if gpu and flop / self.flops < moved / gpu.link:
            return False
        if nbytes <= spare.host:
            return True
        needed = _LEAST_ROOM * (nbytes - min(0, spare.host))
        if self.scratch and (self.scratch.in_ram or self.scratch.free_bytes < needed):
            return False
        rate = self.write_rate
        return flop / self.flops > _LEAST_GAIN * moved / rate if rate else False


def choose_saving(needs: TrainingNeeds, batch: Batch, costs: Costs, spare: Spare) -> Saving:
    """Returns what blocks should keep. Experts come first, since their weights would be read again.
    Attention is next, unless sequences are short."""
    nbytes = needs.expert_bytes(batch)
    if experts := costs.favours_saving(nbytes, math.inf, spare):
        spare = Spare(spare.vram - nbytes, spare.host - nbytes)
    flop = 2 * batch.length * _ATTENTION_SLOWDOWN
    is_costly = flop >= min(needs.footprint.hidden, _COSTLY_FLOP)
    nbytes = needs.attention_bytes(batch) if is_costly else 0
    attention = costs.favours_saving(nbytes, flop, spare)
    if attention:
        spare = Spare(spare.vram - nbytes, spare.host - nbytes)
    matmuls = costs.favours_saving(needs.matmul_bytes(batch), 2 * needs.footprint.hidden, spare)
    return Saving(True, matmuls, attention, batch.tile, experts)


def with_tile(needs: TrainingNeeds, batch: Batch, vram_room: int | None) -> Batch:
    """Returns the batch with a tile. On a CPU that ignores the budget, so the sums do too. A GPU
    outruns the link, over which each tile fetches the weights, so it takes the most that fits."""
    tile = TILE_TOKENS
    while vram_room is not None and tile < batch.tokens:
        if _GPU_WORKING_SHARE * needs.activations(replace(batch, tile=2 * tile)) > vram_room:
            break
        tile *= 2
    return replace(batch, tile=tile if tile < batch.tokens else None)
