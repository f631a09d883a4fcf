"""This process's memory on each node, as the kernel counts it. offload's counters play no part."""

import gc
import re
import threading
from collections import Counter
from pathlib import Path

from offload.machine.system import trim_heap

_SAMPLE_SECONDS = 0.2


def anonymous_bytes():
    """Mapped files are left out, since the kernel can drop their pages."""
    found = Counter()
    for line in Path("/proc/self/numa_maps").read_text().splitlines():
        if " file=" not in line and (page := re.search(r"kernelpagesize_kB=(\d+)", line)):
            for node, pages in re.findall(r" N(\d+)=(\d+)", line):
                found[int(node)] += int(pages) * int(page[1]) << 10
    return found


class Growth:
    """What the process gains within a `with` block: on the tier's node, and on all the others."""

    def __init__(self, node):
        self._node, self._done = node, threading.Event()
        self.peak_ram = self.peak_tier = 0

    def __enter__(self):
        gc.collect()
        trim_heap()
        self._mapped, self._counted = anonymous_bytes(), _counted_by_nodes()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def now(self):
        return self._note(anonymous_bytes(), self._mapped)

    def _watch(self):
        while not self._done.wait(_SAMPLE_SECONDS):
            self._note(_counted_by_nodes(), self._counted)

    def _note(self, after, before):
        tier = after[self._node] - before[self._node]
        ram = after.total() - before.total() - tier
        self.peak_ram, self.peak_tier = max(self.peak_ram, ram), max(self.peak_tier, tier)
        return ram, tier


def _counted_by_nodes():
    """Far quicker to read than numa_maps, and the guest has no other process at work."""
    text = "".join(map(Path.read_text, Path("/sys/devices/system/node").glob("node*/meminfo")))
    sizes = re.findall(r"Node (\d+) AnonPages: +(\d+)", text)
    return Counter({int(node): int(size) << 10 for node, size in sizes})
