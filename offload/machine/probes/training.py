"""The rates that only training needs. They are cached with the others."""

import ctypes
import os
import time
from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from offload.base.folders import cache_folder, nearest_existing
from offload.base.sizes import MIB
from offload.machine.arena import Arena
from offload.machine.cpu import cpu_name
from offload.machine.probes.cache import cached
from offload.machine.probes.disturbance import Conditions
from offload.storage.files import Extent
from offload.storage.reader import Priority, Reader, Ticket
from offload.storage.scratch import WritableFile

_SIDE = 1024
_WRITE_BYTES = 8 * MIB
TIMED_WRITES = 32  # how many blocks of that size are written and read back


class DriveRates(NamedTuple):
    """A drive's rates, in bytes a second."""

    read: float
    write: float


def matmul_rate(dtype: torch.dtype) -> float:
    """Returns the FLOP/s of torch's matmul of two large matrices on the CPU."""
    return _matmul_rate(dtype, torch.get_num_threads(), cache_folder())


@cache
def _matmul_rate(dtype: torch.dtype, threads: int, folder: Path) -> float:
    """The first answer from a cache folder stands, so that no probe runs amid training."""
    key = f"products in {dtype}, {cpu_name()}, {threads} threads"
    return cached(key, 0, lambda _: {"flops": measure_matmuls(dtype)}, ("flops",), False)["flops"]


def measure_matmuls(dtype: torch.dtype, side: int = _SIDE, repeats: int = 9) -> float:
    left, right, out = (torch.full((side, side), 0.01, dtype=dtype, device="cpu") for _ in range(3))

    def rate() -> float:
        start = time.perf_counter()
        torch.mm(left, right.t(), out=out)
        return 2 * side**3 / (time.perf_counter() - start)

    conditions = Conditions()
    return conditions.parallel_rate([rate() for _ in range(repeats)], rate, is_bound_by_cores=True)


def drive_rates(folder: Path) -> DriveRates:
    """Returns the rates of a burst. Most SSDs write far more slowly once their cache is full."""
    key = f"writes to drive {nearest_existing(folder).stat().st_dev}"
    return DriveRates(**cached(key, 0, lambda _: _measure_drive(folder), DriveRates._fields, False))


def _measure_drive(folder: Path) -> dict[str, float]:
    arena, total = Arena(_WRITE_BYTES), TIMED_WRITES * _WRITE_BYTES
    with closing(WritableFile.scratch(folder)) as file, closing(Reader()) as reader:
        ctypes.memmove(arena.address, os.urandom(_WRITE_BYTES), _WRITE_BYTES)
        file.reserve(total, ahead=0)
        extents = [Extent(file, offset, _WRITE_BYTES) for offset in range(0, total, _WRITE_BYTES)]

        def rate(move: Callable[[Extent], Ticket]) -> float:
            start = time.perf_counter()
            for ticket in [*map(move, extents)]:
                reader.wait(ticket)
            return total / (time.perf_counter() - start)

        return {
            "write": rate(lambda extent: reader.write(extent, arena.address)),
            "read": rate(lambda extent: reader.submit([extent], arena.address, Priority.PREFETCH)),
        }
