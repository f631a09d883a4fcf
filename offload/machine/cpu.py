"""The processor's name, and how many threads suit it."""

import os
import platform
from pathlib import Path

import psutil
import torch

from offload.machine.cgroups import cpu_quotas, read_number, read_text
from offload.machine.threads import DecodingThreads

# Work is handed out dynamically, so slower cores help. One under this share of the fastest costs
# more at each barrier than it adds.
_SLOWEST_USEFUL = 0.5


def cpu_name() -> str:
    fields = {}
    for line in read_text(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines():
        key, _, value = line.partition(":")
        fields[key.strip()] = value.strip()
    name = fields.get("model name") or platform.processor() or platform.machine()
    # Virtual machines often give only the brand.
    if "cpu family" in fields and not any(character.isdigit() for character in name):
        name += f" (family {fields['cpu family']}, model {fields.get('model')})"
    return name


def use_threads(asked: int | None) -> None:
    """Sets the size of the pool that torch and the kernels share. With None, the pool is only ever
    lowered, and decoding leaves out more threads while other programs have their cores."""
    DecodingThreads.is_fixed = asked is not None or bool(os.environ.get("OMP_NUM_THREADS"))
    if asked is None and DecodingThreads.is_fixed:
        return
    count = asked or min(torch.get_num_threads(), best_thread_count())
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


def best_thread_count(root: Path = Path("/"), allowed: set[int] | None = None) -> int:
    """Counts the useful physical cores that the process may run on, within its quota."""
    if allowed is None:
        if not hasattr(os, "sched_getaffinity"):
            return psutil.cpu_count(logical=False) or 1
        allowed = os.sched_getaffinity(0)
    cpus = [root / f"sys/devices/system/cpu/cpu{number}" for number in allowed]
    # Intel's low-power efficiency cores lie outside the shared cache.
    cpus = [cpu for cpu in cpus if (cpu / "cache/index3").exists()] or cpus
    speeds = {read_text(cpu / "topology/thread_siblings_list") or cpu: _speed(cpu) for cpu in cpus}
    cores = sum(speed >= _SLOWEST_USEFUL * max(speeds.values()) for speed in speeds.values())
    return max(1, int(min([cores, *cpu_quotas(root)])))


def _speed(cpu: Path) -> int:
    return read_number(cpu / "cpu_capacity") or read_number(cpu / "cpufreq/cpuinfo_max_freq") or 1
