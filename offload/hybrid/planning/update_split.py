"""Divides an optimizer's update between the CPU and the GPU, on three clocks: the host, and each
direction of the link. After Deep Optimizer States (Maurya et al., 2024)."""

from collections.abc import Sequence
from typing import NamedTuple

from offload.machine.rates import GpuRates, Rates

_MOVED_BYTES = 7  # in RAM, for each byte of master weights that AdamW updates
_LAUNCHES = 60  # for a page on the GPU: its kernels, copies and events, and the Python around them


class Crossing(NamedTuple):
    up: int
    down: int


class UpdateWork(NamedTuple):
    """A page's bytes, and those that cross the link if either side updates it."""

    weights: int
    for_cpu: Crossing
    for_gpu: Crossing
    for_forward: int  # that follows the update

    @classmethod
    def of(cls, arrays: Sequence[tuple[int, bool]], in_vram: Sequence[bool]) -> "UpdateWork":
        """Each array is its length and whether it changes. The weights come first."""
        near, far = (
            [a for a, on in zip(arrays, in_vram, strict=True) if on is side]
            for side in (True, False)
        )
        (near_read, near_written), (far_read, far_written) = (
            (sum(length for length, _ in each), sum(length * changes for length, changes in each))
            for each in (near, far)
        )
        crossings = Crossing(near_written, near_read), Crossing(far_read, far_written)
        return cls(arrays[0][0], *crossings, arrays[0][0] * (not in_vram[0]))


def assumed_cpu_rate(rates: Rates) -> float:
    """In bytes of master weights, until some have been timed."""
    return rates.ram / _MOVED_BYTES


class UpdateClocks:
    def __init__(self, cpu_rate: float, gpu: GpuRates) -> None:
        self._cpu_rate, self._gpu = cpu_rate, gpu
        self._clocks = (0.0, 0.0, 0.0)
        self._moved = 0

    @property
    def seconds(self) -> float:
        """Both sides draw on the same RAM, so neither gains once that is saturated."""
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
