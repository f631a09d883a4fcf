"""Brings pages to the GPU and back in the copy lanes, so that the copies overlap the products."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from offload.devices.interface import Event, Gpu, GpuStream
from offload.memory.paging.page import Access, Page

SLOTS = 3  # that wait for their next use, before another is made


class PageLink:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._slots: deque[tuple[torch.Tensor, Event]] = deque()  # and when each comes free

    @contextmanager
    def access(
        self, page: Page, host: torch.Tensor, is_pinned: bool, access: Access
    ) -> Iterator[torch.Tensor]:
        """Gives the bytes on the GPU. The host waits for no copy, and the page notes each."""
        gpu, whole = self.gpu, self._take_slot(len(host), access)
        slot = whole[: len(host)]
        if access is not Access.OVERWRITE:
            gpu.upload([slot], [host], is_pinned)
            page.copied = gpu.mark(GpuStream.COPY)
            page.copied.hold(GpuStream.COMPUTE)
        try:
            yield slot
        finally:
            done = gpu.mark(GpuStream.COMPUTE)
            if access is not Access.READ:
                done.hold(GpuStream.RETURN)
                gpu.download(host, slot, is_pinned)
                page.arrived = done = gpu.mark(GpuStream.RETURN)
            self._slots.append((whole, done))

    def close(self) -> None:
        self.gpu.drain()
        self._slots.clear()

    def _take_slot(self, length: int, access: Access) -> torch.Tensor:
        if len(self._slots) >= SLOTS:
            slot, free = self._slots.popleft()
            if len(slot) >= length:
                free.hold(GpuStream.COMPUTE if access is Access.OVERWRITE else GpuStream.COPY)
                return slot
            free.hold(GpuStream.COMPUTE)  # in which the allocator hands it out again
            del slot
        return self.gpu.allocate(length)
