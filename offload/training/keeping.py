"""Whether a pass on the CPU keeps its blocks' products for backward, or computes them again."""

import shutil
from pathlib import Path

import torch

from offload.base.folders import nearest_existing
from offload.memory.training_probe import product_rate, write_rate
from offload.storage.scratch import is_in_ram
from offload.training.needs import Batch, TrainingNeeds

_LEAST_GAIN = 2  # writes wear the drive, and slow down once its cache is full
_LEAST_ROOM = 2  # times what would be written


def keeps_products(
    needs: TrainingNeeds, batch: Batch, dtype: torch.dtype, spare: int, scratch: Path
) -> bool:
    """`spare` is the RAM that the weights and their state leave; less than zero if they spill."""
    length = needs.product_bytes(batch)
    if not length:
        return False
    if length <= spare:
        return True
    free = shutil.disk_usage(nearest_existing(scratch)).free
    if is_in_ram(scratch) or free < _LEAST_ROOM * (length - min(0, spare)):
        return False
    computing = 2 * needs.footprint.hidden / product_rate(dtype)
    return computing > _LEAST_GAIN * 2 * batch.itemsize / write_rate(scratch)
