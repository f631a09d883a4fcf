"""Brings pages to the GPU and back in the copy streams, so that copies overlap the matmuls."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from offload.devices.interface import Gpu, GpuStream
from offload.memory.gpu.slots import Slot, SlotPool
from offload.memory.paging.page import Access, Page

_IDLE_SLOTS = 3  # A slot is used again only when this many are free, so that copies run ahead.


class PageLink:
    """Lends a slot to each page that is used on the GPU, and makes slots as they are needed."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._pool = SlotPool()

    @contextmanager
    def access(
        self, page: Page, host: torch.Tensor, is_pinned: bool, access: Access
    ) -> Iterator[torch.Tensor]:
        """Yields the page's bytes on the GPU. The host waits for no copy, which the page notes."""
        gpu, slot = self.gpu, self._claim(len(host), access)
        memory = slot.memory[: len(host)]
        if access is not Access.OVERWRITE:
            gpu.upload([memory], [host], is_pinned)
            page.copied = gpu.mark(GpuStream.COPY)
            slot.publish(page.copied)
            slot.receive()
        try:
            yield memory
        finally:
            done = gpu.mark(GpuStream.COMPUTE)
            if access is not Access.READ:
                done.hold(GpuStream.RETURN)
                gpu.download(host, memory, is_pinned)
                page.arrived = done = gpu.mark(GpuStream.RETURN)
            self._pool.release(slot, done)

    def close(self) -> None:
        self.gpu.drain()
        self._pool = SlotPool()

    def _claim(self, nbytes: int, access: Access) -> Slot:
        if len(self._pool.free) >= _IDLE_SLOTS:
            if len(self._pool.free[0].memory) >= nbytes:
                is_uploaded = access is not Access.OVERWRITE
                return self._pool.claim(GpuStream.COPY if is_uploaded else GpuStream.COMPUTE)
            # It is too small, and goes back to the allocator, which works in the compute stream.
            self._pool.claim(GpuStream.COMPUTE)
        return Slot(self.gpu, self.gpu.allocate(nbytes))
