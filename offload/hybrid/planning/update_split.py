"""Divides an optimizer's update between the CPU and the GPU, on three clocks: the host, and each
direction of the link. After Deep Optimizer States (Maurya et al., 2024)."""

from collections.abc import Sequence
from typing import NamedTuple

from offload.machine.rates import GpuRates, Rates

_MOVED_BYTES = 7  # the bytes that AdamW moves in RAM for each byte of master weights
_LAUNCHES = 60  # for a page on the GPU: its kernels, copies and events, and the Python around them


class Crossing(NamedTuple):
    up: int
    down: int


class UpdateWork(NamedTuple):
    """A page's bytes, and those that cross the link if either side updates it."""

    weights: int
    for_cpu: Crossing
    for_gpu: Crossing
    for_forward: int  # the bytes that the next forward pass sends to the GPU

    @classmethod
    def of(cls, arrays: Sequence[tuple[int, bool]], in_vram: Sequence[bool]) -> "UpdateWork":
        """Takes each array's bytes and whether it changes. The weights come first."""
        read, written = {True: 0, False: 0}, {True: 0, False: 0}  # by whether they are in VRAM
        for (nbytes, changes), is_in_vram in zip(arrays, in_vram, strict=True):
            read[is_in_vram] += nbytes
            written[is_in_vram] += nbytes if changes else 0
        for_cpu = Crossing(up=written[True], down=read[True])
        for_gpu = Crossing(up=read[False], down=written[False])
        return cls(arrays[0][0], for_cpu, for_gpu, 0 if in_vram[0] else arrays[0][0])


def assumed_cpu_rate(rates: Rates) -> float:
    """Returns the bytes of master weights that the CPU updates in a second, until it is timed."""
    return rates.ram / _MOVED_BYTES


class UpdateClocks:
    """Adds up the time of an update, page by page, on the host and on the link."""

    def __init__(self, cpu_rate: float, gpu: GpuRates) -> None:
        self._cpu_rate, self._gpu = cpu_rate, gpu
        self._clocks = (0.0, 0.0, 0.0)
        self._moved = 0

    @property
    def seconds(self) -> float:
        """The time so far. Both sides draw on the same RAM, so neither gains once it saturates."""
        return max(*self._clocks, self._moved / self._gpu.shared)

    def takes_gpu(self, work: UpdateWork) -> bool:
        """Gives the page to the side with which the clocks end sooner."""
        is_for_gpu = max(self._after(work, True)) < max(self._after(work, False))
        self.add(work, is_for_gpu)
        return is_for_gpu

    def add(self, work: UpdateWork, is_for_gpu: bool) -> None:
        self._clocks = self._after(work, is_for_gpu)
        self._moved += sum(work.for_gpu) + work.for_forward

    def _after(self, work: UpdateWork, is_for_gpu: bool) -> tuple[float, float, float]:
        (host, up, down), link = self._clocks, self._gpu.link
        crossing = work.for_gpu if is_for_gpu else work.for_cpu
        if is_for_gpu:
            host += _LAUNCHES * self._gpu.launch_seconds
        else:  # it waits for what it takes from VRAM
            host += work.weights / self._cpu_rate + sum(crossing) / link
        return host, up + (crossing.up + work.for_forward) / link, down + crossing.down / link
