"""A ring of slots in VRAM, through which dense weights pass on their way to one matmul."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from offload.devices.interface import Gpu, GpuStream
from offload.memory.gpu.slots import Slot, SlotPool


class RingShape(NamedTuple):
    """How many slots the staging ring has, and how large they are."""

    slots: int
    slot_bytes: int

    @property
    def bytes(self) -> int:
        return self.slots * self.slot_bytes


class Chunk:
    """Consecutive rows that stay in RAM and fit a slot, so that they can be sent ahead."""

    __slots__ = ("first_row", "is_pinned", "nbytes", "rows", "sizes", "sources")

    def __init__(
        self, sources: list[torch.Tensor], first_row: int, rows: int, is_pinned: bool
    ) -> None:
        self.sources, self.first_row, self.rows = sources, first_row, rows
        self.is_pinned = is_pinned
        self.sizes = tuple(source.shape[0] for source in sources)
        self.nbytes = sum(self.sizes)


class StagingRing:
    """Sends chunks ahead in the order of their use, or lends slots for rows that come on demand."""

    def __init__(self, gpu: Gpu, shape: RingShape) -> None:
        self.gpu = gpu
        self.shape = shape
        self._slots: list[Slot] = []  # allocated at the first use
        self._pool = SlotPool()
        self._sent: deque[tuple[Chunk, Slot]] = deque()
        self._upcoming: Iterator[Chunk] = iter(())
        self._parts: dict[tuple[Slot, tuple[int, ...]], Sequence[torch.Tensor]] = {}
        self._matrices: dict[tuple[Slot, int, int, torch.dtype], torch.Tensor] = {}
        self._timer = (gpu.event(is_timed=True), gpu.event(is_timed=True))
        self._timed_bytes = 0
        self._let_go: Callable[[], object] = lambda: None
        self.bytes_sent = 0

    @property
    def held_bytes(self) -> int:
        return self.shape.bytes if self._slots else 0

    def matrix(self, slot: Slot, rows: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns the slot's first `nbytes` as that many rows. Views are dear, so they are kept."""
        key = slot, rows, nbytes, dtype
        if (view := self._matrices.get(key)) is None:
            view = self._matrices[key] = slot.memory[:nbytes].view(dtype).view(rows, -1)
        return view

    def expects(self, chunk: Chunk) -> bool:
        return bool(self._sent) and self._sent[0][0] is chunk

    def follow(self, upcoming: Iterator[Chunk]) -> None:
        """Drops what was sent ahead, and sends these instead, as slots come free."""
        self._reset()
        self._upcoming = upcoming
        self._send_ahead()

    def receive(self) -> Slot:
        """Returns the slot of the chunk that it `expects`, ready for kernels."""
        slot = self._sent.popleft()[1]
        slot.receive()
        return slot

    def claim(self) -> Slot:
        """Returns a slot to `copy` into. The caller then publishes and receives it."""
        if self._sent or not self._slots:
            self._reset()
        self._upcoming = iter(())
        return self._pool.claim()

    def copy(self, slot: Slot, offset: int, source: torch.Tensor, is_pinned: bool) -> None:
        nbytes = source.shape[0]
        self.gpu.upload([slot.memory[offset : offset + nbytes]], [source], is_pinned)
        self.bytes_sent += nbytes

    def release(self, slot: Slot) -> None:
        self._pool.release(slot)
        self._send_ahead()

    def take_rate(self) -> float | None:
        """Returns the bytes per second at which one recent chunk crossed the link."""
        start, end = self._timer
        if not self._timed_bytes or not end.is_done():
            return None
        nbytes, self._timed_bytes = self._timed_bytes, 0
        return nbytes / max(start.seconds_until(end), 1e-9)

    def forget(self) -> None:
        """Drops what was sent ahead. It also repairs the ring, wherever work was cut short."""
        for slot in self._slots:
            slot.release()
        self._parts.clear()
        self._matrices.clear()
        self._sent.clear()
        self._pool = SlotPool(self._slots)
        self._upcoming = iter(())
        self._timed_bytes = 0

    def close(self) -> None:
        self._let_go()
        self._slots = []
        self.forget()

    def _reset(self) -> None:
        if not self._slots:
            memory = self.gpu.allocate(self.shape.bytes)
            # A copy may still be in flight when the model is dropped, or the process exits.
            self._let_go = weakref.finalize(self, _drain, self.gpu, memory)
            self._slots = [Slot(self.gpu, part) for part in memory.split(self.shape.slot_bytes)]
        self._sent.clear()
        self._pool = SlotPool(self._slots)

    def _send_ahead(self) -> None:
        while self._pool.free and (chunk := next(self._upcoming, None)) is not None:
            slot = self._pool.claim()
            if (parts := self._parts.get((slot, chunk.sizes))) is None:
                parts = slot.memory[: chunk.nbytes].split(list(chunk.sizes))
                self._parts[slot, chunk.sizes] = parts
            is_timed = not self._timed_bytes and 2 * chunk.nbytes >= self.shape.slot_bytes
            if is_timed:
                self._timer[0].record(GpuStream.COPY)
            self.gpu.upload(parts, chunk.sources, chunk.is_pinned)
            if is_timed:
                self._timer[1].record(GpuStream.COPY)
                self._timed_bytes = chunk.nbytes
            slot.publish()
            self._sent.append((chunk, slot))
            self.bytes_sent += chunk.nbytes


def _drain(gpu: Gpu, _memory: torch.Tensor) -> None:
    gpu.drain()
