"""The processor's name, how many threads suit it, and the cores to bind them to."""

import os
import platform
from collections.abc import Collection
from pathlib import Path

import psutil
import torch

from offload.machine.cgroups import cpu_quotas, read_number, read_text
from offload.machine.load import allowed_cpus
from offload.machine.threads import Core, DecodingThreads

# Work is handed out dynamically, so slower cores help. One under this share of the fastest costs
# more at each barrier than it adds.
_SLOWEST_USEFUL = 0.5
_LEAST_BOUND_CORES = 16  # On fewer, of one socket, a thread that moves stays near its cache.
# With any of these, even `OMP_PROC_BIND=false`, the user has said where threads go.
_PLACEMENT_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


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
    DecodingThreads.cores = cores_to_bind()
    if asked is None and DecodingThreads.is_fixed:
        return
    count = asked or min(torch.get_num_threads(), best_thread_count())
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


def best_thread_count(root: Path = Path("/"), allowed: set[int] | None = None) -> int:
    """Counts the useful physical cores that the process may run on, within its quota."""
    if allowed is None and not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cores = _useful_cores(root, allowed or allowed_cpus())
    return max(1, int(min([len(cores), *cpu_quotas(root)])))


def cores_to_bind(root: Path = Path("/"), allowed: set[int] | None = None) -> tuple[Core, ...]:
    """Returns the useful physical cores, socket by socket, or none where threads should not be
    bound. Only a team that takes them all is bound, since two processes that each took some would
    choose the same ones."""
    has_other_ranks = os.environ.get("LOCAL_WORLD_SIZE", "1") != "1"
    if has_other_ranks or any(map(os.environ.get, _PLACEMENT_VARIABLES)):
        return ()
    cores = _useful_cores(root, allowed or allowed_cpus())
    sockets = {
        core: read_text(_folder(root, core[0]) / "topology/physical_package_id") for core in cores
    }
    is_small = len(cores) < _LEAST_BOUND_CORES and len(set(sockets.values())) == 1
    if is_small or any(quota < len(cores) for quota in cpu_quotas(root)):
        return ()
    return tuple(sorted(cores, key=sockets.__getitem__))


def _useful_cores(root: Path, allowed: Collection[int]) -> list[Core]:
    # Intel's low-power efficiency cores lie outside the shared cache.
    cpus = [cpu for cpu in allowed if (_folder(root, cpu) / "cache/index3").exists()] or allowed
    siblings: dict[str | int, list[int]] = {}
    for cpu in sorted(cpus):
        name = read_text(_folder(root, cpu) / "topology/thread_siblings_list") or cpu
        siblings.setdefault(name, []).append(cpu)
    speeds = {tuple(core): _speed(_folder(root, core[0])) for core in siblings.values()}
    least = _SLOWEST_USEFUL * max(speeds.values())
    return [core for core, speed in speeds.items() if speed >= least]


def _folder(root: Path, cpu: int) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


def _speed(cpu: Path) -> int:
    return read_number(cpu / "cpu_capacity") or read_number(cpu / "cpufreq/cpuinfo_max_freq") or 1
