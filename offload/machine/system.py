"""How much memory the machine has free, and how much this process holds."""

import ctypes
import mmap
import os
import platform
import resource
import sys
from pathlib import Path

import psutil

from offload.base.folders import file_system_of
from offload.machine.cgroups import MemoryLimit, memory_limits, read_text
from offload.machine.locality import other_nodes
from offload.machine.topology import node_memory

_libc = ctypes.CDLL(None)
_malloc_trim = getattr(_libc, "malloc_trim", None)
_PAGE_OUT = 21  # Linux's MADV_PAGEOUT


def system_memory(root: Path = Path("/")) -> MemoryLimit:
    """Returns the machine's total and available RAM, or the container's where that is less."""
    machine = psutil.virtual_memory()
    others = [node_memory(node) for node in other_nodes()]
    total = machine.total - sum(each.total for each in others)
    available = max(0, machine.available - sum(each.available for each in others))
    limits = [MemoryLimit(total, available), *memory_limits(root)]
    return MemoryLimit(*map(min, zip(*limits, strict=True)))


def container_memory() -> MemoryLimit | None:
    """Returns the tightest limit of a control group, which counts the pages of every node."""
    return min(memory_limits(Path("/")), key=lambda each: each.available, default=None)


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def is_on_windows_drive(path: Path) -> bool:
    """Whether WSL2 reads the file over a network protocol, at a fraction of the drive's rate."""
    return is_wsl() and file_system_of(path) in ("9p", "drvfs", "virtiofs")


def process_bytes() -> int:
    try:  # several times faster than psutil, and a pass asks before each matmul
        sizes = os.open("/proc/self/statm", os.O_RDONLY)
        try:
            return int(os.read(sizes, 128).split()[1]) * mmap.PAGESIZE
        finally:
            os.close(sizes)
    except OSError:
        return psutil.Process().memory_info().rss


def peak_process_bytes() -> int:
    # getrusage starts from the parent's size, so Linux's own count is preferred.
    for line in read_text(Path("/proc/self/status")).splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def page_out(address: int, nbytes: int) -> None:
    """Drops the range from RAM if it maps a file, from which it is read again when needed."""
    if sys.platform == "linux" and _maps_a_file(address):
        skipped = address % mmap.PAGESIZE
        _libc.madvise(*map(ctypes.c_size_t, (address - skipped, nbytes + skipped)), _PAGE_OUT)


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
