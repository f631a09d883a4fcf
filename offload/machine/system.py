"""How much memory the machine has free, and how much this process holds."""

import ctypes
import mmap
import os
import platform
import resource
import sys
from pathlib import Path

import psutil

from offload.machine.cgroups import MemoryLimit, memory_limits, read_text
from offload.machine.locality import other_nodes
from offload.machine.topology import node_memory

_libc = ctypes.CDLL(None)
_malloc_trim = getattr(_libc, "malloc_trim", None)
_PAGE_OUT = 21  # Linux's MADV_PAGEOUT


def system_memory(root: Path = Path("/")) -> MemoryLimit:
    """The machine's RAM, or the container's if that is less."""
    machine, others = psutil.virtual_memory(), [*map(node_memory, other_nodes())]
    total = machine.total - sum(each.total for each in others)
    available = max(0, machine.available - sum(each.available for each in others))
    limits = [MemoryLimit(total, available), *memory_limits(root)]
    return MemoryLimit(*map(min, zip(*limits, strict=True)))


def container_memory() -> MemoryLimit | None:
    """It counts the pages of every node."""
    return min(memory_limits(Path("/")), key=lambda each: each.available, default=None)


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def is_on_windows_drive(path: Path) -> bool:
    """Under WSL2 such a file is read over a network protocol, at a fraction of the drive's rate."""
    if not is_wsl():
        return False
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    mount = next((folder for folder in path.resolve().parents if folder in kinds), None)
    return mount is not None and kinds[mount] in ("9p", "drvfs", "virtiofs")


def process_bytes() -> int:
    try:  # several times faster than psutil, and a pass asks before each product
        with open("/proc/self/statm", "rb", buffering=0) as sizes:
            return int(sizes.read(128).split()[1]) * mmap.PAGESIZE
    except OSError:
        return psutil.Process().memory_info().rss


def peak_process_bytes() -> int:
    # getrusage starts from the parent's size, so Linux's own count is preferred.
    for line in read_text(Path("/proc/self/status")).splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def page_out(address: int, length: int) -> None:
    """Lets go of this range if it maps a file. Its contents stay."""
    if sys.platform == "linux" and _maps_a_file(address):
        skipped = address % mmap.PAGESIZE
        _libc.madvise(*map(ctypes.c_size_t, (address - skipped, length + skipped)), _PAGE_OUT)


def _maps_a_file(address: int) -> bool:
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as entries:
            entry = os.pread(entries.fileno(), 8, address // mmap.PAGESIZE * 8)
    except OSError:
        return False
    return bool(int.from_bytes(entry, sys.byteorder) >> 61 & 1)


def trim_heap() -> None:
    """Gives freed tensors' pages back to the system; glibc otherwise keeps them."""
    if _malloc_trim:
        _malloc_trim(0)
