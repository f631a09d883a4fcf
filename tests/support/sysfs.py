"""Trees of sysfs and procfs files, as `tests/guest/run.py --record` took them from a QEMU guest.

A recording maps each path to its text, or to "-> target" for a symbolic link.
"""

import json
import os
from pathlib import Path

RECORDINGS = Path(__file__).parents[1] / "machine/sysfs"
LINK = "-> "


def unpack(name, folder):
    """Returns a root for sysfs. Node 0 is DRAM, 1 has no CPUs, 2 is an NVDIMM, 3 is CXL."""
    return write_tree(json.loads((RECORDINGS / f"{name}.json").read_text()), folder)


def write_tree(entries, folder):
    """Adds to what the folder holds. Links must come before the paths that lead through them."""
    for name, text in entries.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if text.startswith(LINK):
            path.unlink(missing_ok=True)
            path.symlink_to(text.removeprefix(LINK))
            os.makedirs(os.path.realpath(path), exist_ok=True)
        else:
            path.write_text(text + "\n")
    return Path(folder)
