"""A little pinned memory, through which activations cross between the CPU and the GPU.

Kernels read and write it in place. A copy would queue behind the weights on the link.
"""

import math
import time
import weakref

import numpy
import torch
from numpy.typing import NDArray

from offload.base import tracing
from offload.base.sizes import round_up
from offload.devices import self_test
from offload.devices.interface import Gpu, GpuStream
from offload.memory.self_tests import MAPPED_MEMORY

_MOST_VIEWS = 256


class Exchange:
    """One half goes down to the CPU, and the other up. Without pinning, every crossing blocks."""

    def __init__(self, gpu: Gpu, half_bytes: int) -> None:
        self.gpu, self.half_bytes = gpu, half_bytes
        self._sides: list[torch.Tensor] = []  # the host's, and the device's
        if not self_test.failure_of(gpu, MAPPED_MEMORY):
            with torch.inference_mode(False):
                self._sides += gpu.map(2 * half_bytes) or ()
        self._capacity = half_bytes if self._sides else 0
        self.close = weakref.finalize(self, _release, gpu, self._sides)
        self.close.atexit = False
        self._arrived = gpu.event()
        self._views: dict[tuple[int, torch.Size, torch.dtype], tuple[torch.Tensor, ...]] = {}
        self.syncs = 0
        self.wait_seconds = 0.0
        self.recover()

    def recover(self) -> None:
        self._is_waiting = False
        self._sent = self._covered = self.half_bytes  # as if full: the next send waits first
        self._last: tuple[weakref.ref[torch.Tensor], int, torch.Tensor] | None = None

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a copy in RAM, valid from `wait` until the next fetch. Matmuls often share an
        input, which is fetched once if its version counter shows that nothing has written to it."""
        version = -1 if tensor.is_inference() else tensor._version
        if (last := self._last) and last[0]() is tensor and last[1] == version >= 0:
            return last[2]
        self._last = None
        if tensor.nbytes > self._capacity:
            self.syncs += 1
            return tensor.cpu()
        host, mapped = self._view(0, tensor.shape, tensor.dtype)
        torch.mul(tensor, 1, out=mapped)
        self._arrived.record(GpuStream.COMPUTE)
        self._is_waiting, self._covered = True, self._sent
        self._last = weakref.ref(tensor), version, host
        return host

    def forget_input(self) -> None:
        """Must follow a graph's replay, whose writes no version counter shows."""
        self._last = None

    def wait(self) -> None:
        if self._is_waiting:
            start = time.perf_counter()
            self._arrived.wait()
            self.wait_seconds += tracing.since(start, "waiting for the GPU")
            self.syncs += 1
            self._is_waiting = False
            if self._covered == self._sent:  # the kernels that read what was sent are done too
                self._sent = 0

    def send(self, values: torch.Tensor, target: torch.Tensor) -> None:
        nbytes = values.nbytes
        if nbytes > self._capacity:
            self.syncs += 1
            target.copy_(values)
            return
        if self._sent + nbytes > self._capacity:
            self._arrived.record(GpuStream.COMPUTE)
            self._is_waiting, self._covered = True, self._sent
            self.wait()
        host, mapped = self._view(self.half_bytes + self._sent, values.shape, values.dtype)
        self._sent += round_up(nbytes, 256)
        host.copy_(values)
        torch.mul(mapped, 1, out=target)

    def upload(self, array: NDArray[numpy.generic]) -> torch.Tensor:
        """Returns a copy in VRAM."""
        values = torch.from_numpy(array)
        self.send(values, target := torch.empty_like(values, device=self.gpu.device))
        return target

    def _view(self, offset: int, shape: torch.Size, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        key = offset, shape, dtype
        if (views := self._views.get(key)) is None:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            taken = slice(offset, offset + math.prod(shape) * dtype.itemsize)
            with torch.inference_mode(False):
                views = tuple(side[taken].view(dtype).view(shape) for side in self._sides)
            self._views[key] = views
        return views


def _release(gpu: Gpu, sides: list[torch.Tensor]) -> None:
    if sides:
        gpu.unmap(sides[0])
        sides.clear()
