"""Brings pages to the GPU and back in the copy streams, so that copies overlap the matmuls.

The streams order a page's copies among themselves. The host waits for a copy only when it, or the
drive, is about to use the same bytes of RAM.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from offload.devices.interface import Event, Gpu, GpuStream
from offload.memory.gpu.slots import Slot, SlotPool
from offload.memory.paging.page import Access, Page

_IDLE_SLOTS = 3  # A slot is used again only when this many are free, so that copies run ahead.


class _Copy(NamedTuple):
    start: int  # its address in RAM
    end: int
    done: Event


class _Copies:
    """One stream's copies that may not be done, the oldest first.

    They are known by their addresses, since a page may give its RAM to another meanwhile.
    """

    def __init__(self) -> None:
        self._queued: deque[_Copy] = deque()

    def add(self, page: Page, done: Event) -> None:
        self._forget_done()
        self._queued.append(_Copy(page.address, page.address + page.extent.length, done))

    def hold(self, page: Page, stream: GpuStream) -> None:
        """Makes another stream wait for those that use the page's RAM."""
        if count := self._count_through(page):
            self._queued[count - 1].done.hold(stream)

    def are_done_with(self, page: Page) -> bool:
        self._forget_done()
        return not self._count_through(page)

    def wait(self, page: Page) -> None:
        self._forget_done()
        if count := self._count_through(page):
            self._queued[count - 1].done.wait()
            for _ in range(count):
                self._queued.popleft()

    def _count_through(self, page: Page) -> int:
        """Returns how many there are up to the last that uses the page's RAM."""
        start, end = page.address, page.address + page.size
        for later, copy in enumerate(reversed(self._queued)):
            if copy.start < end and start < copy.end:
                return len(self._queued) - later
        return 0

    def _forget_done(self) -> None:
        while self._queued and self._queued[0].done.is_done():
            self._queued.popleft()


class PageLink:
    """Lends a slot to each page that is used on the GPU, and makes slots as they are needed."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._pool = SlotPool()
        self._uploads, self._downloads = _Copies(), _Copies()

    @contextmanager
    def access(
        self, page: Page, host: torch.Tensor, is_pinned: bool, access: Access, is_blank: bool
    ) -> Iterator[torch.Tensor]:
        """Yields the page's bytes on the GPU, and the host waits for no copy. A blank page is all
        zeros, whatever its RAM holds."""
        is_uploaded = access is not Access.OVERWRITE and not is_blank
        gpu, slot = self.gpu, self._claim(len(host), is_uploaded)
        memory = slot.memory[: len(host)]
        if is_uploaded:
            self._downloads.hold(page, GpuStream.COPY)
            gpu.upload([memory], [host], is_pinned)
            self._uploads.add(page, copied := gpu.mark(GpuStream.COPY))
            slot.publish(copied)
            slot.receive()
        elif access is not Access.OVERWRITE:
            memory.zero_()
        try:
            yield memory
        finally:
            done = gpu.mark(GpuStream.COMPUTE)
            if access is not Access.READ:
                done.hold(GpuStream.RETURN)
                self._uploads.hold(page, GpuStream.RETURN)
                gpu.download(host, memory, is_pinned)
                self._downloads.add(page, done := gpu.mark(GpuStream.RETURN))
            self._pool.release(slot, done)

    def has_arrived(self, page: Page) -> bool:
        """Whether the GPU has finished writing to the page's RAM."""
        return self._downloads.are_done_with(page)

    def wait(self, page: Page, will_write: bool) -> None:
        """Blocks until the CPU or the drive may read the page's RAM, or also write it."""
        self._downloads.wait(page)
        if will_write:
            self._uploads.wait(page)

    def close(self) -> None:
        self.gpu.drain()
        self._pool = SlotPool()
        self._uploads, self._downloads = _Copies(), _Copies()

    def _claim(self, nbytes: int, is_uploaded: bool) -> Slot:
        if len(self._pool.free) >= _IDLE_SLOTS:
            if len(self._pool.free[0].memory) >= nbytes:
                return self._pool.claim(GpuStream.COPY if is_uploaded else GpuStream.COMPUTE)
            # It is too small, and goes back to the allocator, which works in the compute stream.
            self._pool.claim(GpuStream.COMPUTE)
        return Slot(self.gpu, self.gpu.allocate(nbytes))
