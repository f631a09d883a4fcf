"""The memory and CPU limits that control groups, v1 or v2, put on this process."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class MemoryLimit(NamedTuple):
    """The total and the available memory, in bytes."""

    total: int
    available: int


def memory_limits(root: Path) -> Iterator[MemoryLimit]:
    for group in _groups(root, "memory"):
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [limit for name in names if (limit := read_number(group / name)) is not None]
        if not limits or min(limits) >= 2**62:
            continue
        used = read_number(group / "memory.current") or read_number(group / "memory.usage_in_bytes")
        words = read_text(group / "memory.stat").split()
        counts = dict(zip(words[::2], words[1::2], strict=False))
        # The page cache is charged to the group, but gives way.
        cache = sum(
            int(counts.get(f"total_{name}", counts.get(name, 0)))
            for name in ("active_file", "inactive_file")
        )
        yield MemoryLimit(min(limits), max(0, min(limits) - max(0, (used or 0) - cache)))


def cpu_quotas(root: Path) -> Iterator[float]:
    """Yields each quota that applies to this process, in cores."""
    for group in _groups(root, "cpu"):
        quota, period, *_ = read_text(group / "cpu.max").split() or [
            read_text(group / "cpu.cfs_quota_us"),
            read_text(group / "cpu.cfs_period_us"),
        ]
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's group and those above it. A container may have only the topmost."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def read_text(path: Path) -> str:
    """Returns the contents of a sysfs or procfs file, or "" if this kernel lacks it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.isdigit() else None
