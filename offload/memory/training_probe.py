"""The two rates that only training needs. They are cached with the others."""

import ctypes
import os
import statistics
import time
from pathlib import Path

import torch

from offload.base.folders import nearest_existing
from offload.base.sizes import MIB
from offload.memory.arena import Arena
from offload.memory.cpu import cpu_name
from offload.memory.probe_cache import cached
from offload.storage.files import Extent
from offload.storage.reader import Reader
from offload.storage.scratch import WritableFile

_SIDE = 1024
_WRITE_BYTES = 8 * MIB
_WRITES = 32


def product_rate(dtype: torch.dtype) -> float:
    """FLOP/s of torch's product of two large matrices on the CPU."""
    key = f"products in {dtype}, {cpu_name()}, {torch.get_num_threads()} threads"
    return cached(key, 0, lambda _: {"flops": measure_products(dtype)}, ("flops",), False)["flops"]


def measure_products(dtype: torch.dtype, side: int = _SIDE, repeats: int = 9) -> float:
    left, right, out = (torch.full((side, side), 0.01, dtype=dtype, device="cpu") for _ in range(3))
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        torch.mm(left, right.t(), out=out)
        times.append(time.perf_counter() - start)
    return 2 * side**3 / statistics.median(times)


def write_rate(folder: Path) -> float:
    """In a burst. Most SSDs are several times slower once their cache is full."""
    key = f"writes to drive {nearest_existing(folder).stat().st_dev}"
    return cached(key, 0, lambda _: {"write": _measure_writes(folder)}, ("write",), False)["write"]


def _measure_writes(folder: Path) -> float:
    file, arena, reader = WritableFile.scratch(folder), Arena(_WRITE_BYTES), Reader()
    try:
        ctypes.memmove(arena.address, os.urandom(_WRITE_BYTES), _WRITE_BYTES)
        file.reserve(_WRITES * _WRITE_BYTES, ahead=0)
        start = time.perf_counter()
        extents = (Extent(file, index * _WRITE_BYTES, _WRITE_BYTES) for index in range(_WRITES))
        for ticket in [reader.write(extent, arena.address) for extent in extents]:
            reader.wait(ticket)
        return reader.bytes_written / (time.perf_counter() - start)
    finally:
        reader.close()
        file.close()
