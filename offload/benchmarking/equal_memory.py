"""Leaves only so much memory free, page cache included.

A limit on RSS does not bind an engine that maps its weights, since the page cache keeps them. So
this process occupies all the other memory instead.
"""

import ctypes
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

from offload.base.errors import UsageError
from offload.base.sizes import MB, MIB, format_size
from offload.machine.arena import Arena
from offload.machine.system import system_memory
from offload.storage.files import LocalFile

_LEAST_FREE = 1000 * MB
_STEP = 32 * MIB
_DRIFT = 500 * MB  # how much the free memory may change from run to run


def check_possible(free: int) -> None:
    if free < _LEAST_FREE:
        raise UsageError(f"--free must leave at least {format_size(_LEAST_FREE)}.")
    if free > (available := system_memory().available):
        raise UsageError(f"--free asks for more than the {format_size(available)} that is free.")
    if psutil.swap_memory().total:
        raise UsageError("--free needs a machine without swap, or the memory would not stay taken.")


def drop_from_cache(paths: Iterable[Path]) -> None:
    for path in paths:
        file = LocalFile(path)
        os.fsync(file.descriptor)
        file.forget_cached(0, file.size)


@contextmanager
def leaving_free(free: int, cold: Iterable[Path]) -> Iterator[None]:
    """Occupies all but `free` bytes. The `cold` files are dropped from the page cache first."""
    drop_from_cache(cold)
    with suppress(OSError):  # if memory runs out, the benchmark dies and not the user's programs
        Path("/proc/self/oom_score_adj").write_text("1000")
    arena, used = Arena(system_memory().total), 0
    try:
        while system_memory().available - _STEP // 2 > free and used + _STEP <= arena.capacity:
            ctypes.memset(arena.address + used, 1, _STEP)
            used += _STEP
        yield
    finally:
        arena.release(0)


def holding_most(frees: Sequence[int | None]) -> AbstractContextManager[None]:
    """Occupies memory around several runs, so that each has little of that slow work left."""
    known = [each for each in frees if each]
    is_always = known and len(known) == len(frees)
    return leaving_free(max(known) + _DRIFT, ()) if is_always else nullcontext()
