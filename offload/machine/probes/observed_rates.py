"""The rates that a real run reached, as far as they say anything about the probe's."""

import statistics
from collections import deque
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from offload.base.sizes import MIB
from offload.formats.encodings import QuantType
from offload.kernels.isa import Isa
from offload.machine.cgroups import read_text
from offload.machine.load import allowed_cpus
from offload.machine.probes.cache import correct
from offload.machine.probes.disturbance import Conditions
from offload.machine.probes.host import (
    PROBED_QUANT_TYPE,
    drive_name,
    is_fair_sample,
    processor_name,
)
from offload.storage.files import LocalFile

_LEAST_TOKENS, _LATEST_TOKENS = 4, 256
_LEAST_READ_BYTES = 256 * MIB
_CACHE_MULTIPLE = 4  # Weights of this many times the CPU's cache come almost wholly from RAM.
_LEAST_CACHE_BYTES = 32 * MIB  # also for a system that does not give the size
_PROBED_ITEMSIZE = 2
_MOST_MIXED = 1.3  # Q4_K_M keeps some matrices in more bits, which raises its mean size by less.


class ObservedRates:
    """Collects a run's rates. It holds only numbers, so that it can outlive its model."""

    def __init__(
        self,
        isa: Isa,
        itemsize: float,
        quant_type: QuantType | None,
        files: Sequence[LocalFile],
        reads_in_bulk: bool,
    ) -> None:
        """`itemsize` is the mean bytes of a weight, and `quant_type` the main quantized format."""
        self._isa, self._itemsize, self._quant_type = isa, itemsize, quant_type
        self._processor, self._threads = processor_name(isa), torch.get_num_threads()
        self._drive, self._reads_in_bulk = _drive_of(files), reads_in_bulk
        self._conditions, self._had_all_threads = Conditions(), True
        self._matmuls: deque[float] = deque(maxlen=_LATEST_TOKENS)  # bytes a second, by token
        self._read_bytes, self._read_seconds = 0, 0.0

    def note_token(self, nbytes: int, seconds: float) -> None:
        """Takes the bytes and the time of the CPU's matmuls in one pass over a single token."""
        is_from_ram = nbytes >= _CACHE_MULTIPLE * cpu_cache_bytes()
        # Decoding gives up threads on a busy machine. All of them would be at least as fast.
        if is_from_ram and seconds > 0 and (threads := torch.get_num_threads()) <= self._threads:
            self._matmuls.append(nbytes / seconds)
            self._had_all_threads &= threads == self._threads

    def note_reads(self, nbytes: int, seconds: float) -> None:
        """Takes the totals so far. The seconds are those for which a read was in flight."""
        self._read_bytes, self._read_seconds = nbytes, seconds

    def report(self) -> None:
        """Corrects the cached rates."""
        if len(self._matmuls) >= _LEAST_TOKENS:
            self._report_matmuls(statistics.median(self._matmuls))
        if self._drive and self._read_bytes >= _LEAST_READ_BYTES and self._read_seconds > 0:
            reached = {"drive": self._read_bytes / self._read_seconds}
            is_at_best = self._reads_in_bulk and not self._conditions.busy_cores
            correct(self._drive, reached, reached if is_at_best else {})

    def _report_matmuls(self, rate: float) -> None:
        # Wider weights take less arithmetic for a byte than the probe's, so they count by number.
        reached = {"ram": rate, "kernel": rate * min(1, _PROBED_ITEMSIZE / self._itemsize)}
        is_like_probed = 1 <= round(self._itemsize / PROBED_QUANT_TYPE.itemsize, 2) <= _MOST_MIXED
        if self._quant_type == PROBED_QUANT_TYPE and is_like_probed:
            reached["rounded" if self._isa.rounds else "unrounded"] = rate / self._itemsize
        is_at_best = (
            self._had_all_threads and not self._quant_type and not self._conditions.busy_cores
        )
        correct(self._processor, reached, {"kernel": rate} if is_at_best else {})


def _drive_of(files: Sequence[LocalFile]) -> str | None:
    """Returns the drive's name in the cache, or None unless every read goes to that one drive."""
    devices = {file.device for file in files}
    is_plain = all(file.is_direct and not file.mirrors for file in files)
    if len(devices) == 1 and is_plain and is_fair_sample(files):
        return drive_name(devices.pop(), is_direct=True)
    return None


@cache
def cpu_cache_bytes(root: Path = Path("/")) -> int:
    """Returns the size of all caches that the process can use; the last level may be several."""
    sizes = {}
    for number in allowed_cpus():
        for folder in root.glob(f"sys/devices/system/cpu/cpu{number}/cache/index*"):
            if (size := read_text(folder / "size").removesuffix("K")).isdigit():
                sizes[folder.name, read_text(folder / "shared_cpu_list")] = 1024 * int(size)
    return max(_LEAST_CACHE_BYTES, sum(sizes.values()))
