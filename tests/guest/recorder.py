"""Copies what discovery reads, in the form that `support.sysfs` unpacks."""

import contextlib
import os
import re
from pathlib import Path

from support.sysfs import LINK

FILES = {
    "proc": "iomem buddyinfo",
    "sys/devices/system/node/node[0-9]*": "cpulist distance meminfo",
    "sys/devices/system/node/node[1-9]": "memory[0-9]* memory[0-9]*/state",  # those without CPUs
    "sys/devices/system/memory": "block_size_bytes auto_online_blocks",
    "sys/devices/virtual/memory_tiering/memory_tier*": "nodelist",
    "sys/bus/dax/devices/*": "driver resource size target_node",
    "sys/bus/cxl/devices/mem*": "numa_node ram/size pmem/size",
    "sys/bus/cxl/devices/root*": "dport*",
    "sys/bus/cxl/devices/endpoint*": "uport",
    "sys/bus/cxl/devices/decoder*": "start size mode dpa_size cap_ram target_list",
    "sys/bus/cxl/devices/region*": "driver resource size mode commit dax_region*/driver",
}
_NOBODY = 65534


def record():
    entries = {"proc/self/status": _lines(Path("/proc/self/status").read_text(), "Mems_allowed_l")}
    for folders, names in FILES.items():
        for folder in sorted(Path("/").glob(folders)):
            _add(entries, folder)
            for path in sorted(path for name in names.split() for path in folder.glob(name)):
                _add(entries, path)
    return entries


@contextlib.contextmanager
def unprivileged():
    """The kernel hides most physical addresses from such a user."""
    os.seteuid(_NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


def _add(entries, path):
    name = str((path.parent.resolve() / path.name).relative_to("/"))
    if path.is_symlink():
        entries[name] = LINK + os.readlink(path)
    elif path.is_file():
        with contextlib.suppress(PermissionError):
            text = path.read_text().rstrip("\n")
            entries[name] = _lines(text, r"Mem|ctive") if path.name == "meminfo" else text


def _lines(text, pattern):
    return "\n".join(line for line in text.splitlines() if re.search(pattern, line))
