"""Whether a pass on the CPU keeps its blocks' products for backward, or computes them again."""

import torch

from offload.memory.stripes import Scratch
from offload.memory.training_probe import product_rate
from offload.training.needs import Batch, TrainingNeeds

_LEAST_GAIN = 2  # writes wear the drive, and slow down once its cache is full
_LEAST_ROOM = 2  # times what would be written


def keeps_products(
    needs: TrainingNeeds, batch: Batch, dtype: torch.dtype, spare: int, scratch: Scratch
) -> bool:
    """`spare` is the RAM that the weights and their state leave; less than zero if they spill."""
    length = needs.product_bytes(batch)
    if not length:
        return False
    if length <= spare:
        return True
    if scratch.in_ram or scratch.free_bytes < _LEAST_ROOM * (length - min(0, spare)):
        return False
    computing = 2 * needs.footprint.hidden / product_rate(dtype)
    return computing > _LEAST_GAIN * 2 * batch.itemsize / scratch.rates.write
