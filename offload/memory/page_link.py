"""Sends pages to the GPU in the copy lane, so that a copy overlaps the product before it."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from offload.base.device import Event, Gpu, Lane

SLOTS = 3


class PageLink:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.bytes_sent = 0
        self._slots: deque[tuple[torch.Tensor, Event]] = deque()  # and when each was consumed

    @contextmanager
    def send(self, source: torch.Tensor, is_pinned: bool) -> Iterator[tuple[torch.Tensor, Event]]:
        """Gives the bytes on the GPU, and the event after which `source` may change."""
        gpu, slot = self.gpu, None
        if len(self._slots) == SLOTS:
            slot, consumed = self._slots.popleft()
            consumed.hold(Lane.COPY)
        if slot is None or len(slot) < len(source):
            slot = None
            slot = gpu.allocate(len(source))
        gpu.upload([slot[: len(source)]], [source], is_pinned)
        filled = gpu.mark(Lane.COPY)
        filled.hold(Lane.COMPUTE)
        self.bytes_sent += len(source)
        try:
            yield slot[: len(source)], filled
        finally:
            self._slots.append((slot, gpu.mark(Lane.COMPUTE)))

    def close(self) -> None:
        self.gpu.drain()
        self._slots.clear()
