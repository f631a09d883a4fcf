"""This process's memory on each node, as the kernel counts it."""

import re
from collections import Counter
from pathlib import Path


def anonymous_bytes():
    """Mapped files are left out, since the kernel can drop their pages."""
    found = Counter()
    for line in Path("/proc/self/numa_maps").read_text().splitlines():
        if " file=" not in line and (page := re.search(r"kernelpagesize_kB=(\d+)", line)):
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                found[int(node)] += int(pages) * int(page[1]) << 10
    return found
