"""Runs some of the updates of state in RAM on the GPU, while the CPU does the others."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from offload.devices.interface import CPU
from offload.hybrid.planning.update_split import UpdateClocks, UpdateWork, assumed_cpu_rate
from offload.machine.rates import Rates
from offload.memory.paging.page import Access
from offload.memory.paging.paged_array import PagedArray

_Place = tuple[PagedArray, int]


class UpdateSplit:
    """Chooses the device of each page's update in one step. Pages come in their order of use."""

    def __init__(self, rates: Rates, device: torch.device, last: "UpdateSplit | None") -> None:
        assert rates.gpu
        self._cpu_rate: float = last.observed_rate() if last else assumed_cpu_rate(rates)
        self._clocks, self._device = UpdateClocks(self._cpu_rate, rates.gpu), device
        self._devices: dict[_Place, torch.device] = {}
        self._followers: dict[_Place, list[_Place]] = {}  # GPU pages by the CPU page before
        self._latest: list[_Place] = []
        self._cpu_bytes = self.gpu_bytes = self.divided_bytes = 0
        self._cpu_seconds = 0.0

    def divide(self, uses: Sequence[tuple[PagedArray, Access]]) -> None:
        """Assigns the pages of `uses`, whose first is the weights, unless they are on the drive."""
        weights = uses[0][0]
        resident_slots = weights.pager.resident_slots
        for index in weights.indices:
            pages = [(array.pages[index], access) for array, access in uses]
            in_vram = [array.device_of(index) != CPU for array, _ in uses]
            if all(in_vram) or not all(resident_slots.is_kept(page) for page, _ in pages):
                continue
            sizes = [(page.extent.length, access is Access.UPDATE) for page, access in pages]
            work = UpdateWork.of(sizes, in_vram)
            self.divided_bytes += work.weights
            if self._clocks.takes_gpu(work):
                self._devices[weights, index] = self._device
                self._latest.append((weights, index))
                self.gpu_bytes += work.weights
            else:
                self._devices[weights, index] = CPU
                self._latest = self._followers[weights, index] = []

    def begin(self, weights: PagedArray, index: int) -> torch.device | None:
        """Returns the page's device, after starting the GPU on what it can do meanwhile."""
        for array, later in self._followers.pop((weights, index), ()):
            array.apply_updates(later)
        return self._devices.pop((weights, index), None)

    @contextmanager
    def timing(self, weights: torch.Tensor) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if weights.is_cpu:
            self._cpu_bytes += weights.nbytes
            self._cpu_seconds += time.perf_counter() - start

    def observed_rate(self) -> float:
        """Returns the bytes of weights that the CPU has updated in a second."""
        return self._cpu_bytes / self._cpu_seconds if self._cpu_seconds else self._cpu_rate
