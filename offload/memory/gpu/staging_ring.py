"""A ring of slots in VRAM, through which weights pass on their way to one product."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from offload.devices.interface import Gpu, GpuStream


class RingShape(NamedTuple):
    slots: int
    slot_bytes: int

    @property
    def bytes(self) -> int:
        return self.slots * self.slot_bytes


class Chunk:
    """Consecutive rows that stay in RAM and fit a slot, so that they can be sent ahead."""

    __slots__ = ("first_row", "is_pinned", "length", "lengths", "rows", "sources")

    def __init__(
        self, sources: list[torch.Tensor], first_row: int, rows: int, is_pinned: bool
    ) -> None:
        self.sources, self.first_row, self.rows = sources, first_row, rows
        self.is_pinned = is_pinned
        self.lengths = tuple(source.shape[0] for source in sources)
        self.length = sum(self.lengths)


class Slot:
    def __init__(self, gpu: Gpu, memory: torch.Tensor) -> None:
        self.memory = memory
        self.filled, self.consumed = gpu.event(), gpu.event()
        self._parts: dict[tuple[int, ...], Sequence[torch.Tensor]] = {}
        self._matrices: dict[tuple[int, int, torch.dtype], torch.Tensor] = {}

    def parts(self, lengths: tuple[int, ...]) -> Sequence[torch.Tensor]:
        if (parts := self._parts.get(lengths)) is None:
            parts = self._parts[lengths] = self.memory[: sum(lengths)].split(list(lengths))
        return parts

    def matrix(self, rows: int, length: int, dtype: torch.dtype) -> torch.Tensor:
        """The first `length` bytes, as that many rows."""
        if (view := self._matrices.get(key := (rows, length, dtype))) is None:
            view = self._matrices[key] = self.memory[:length].view(dtype).view(rows, -1)
        return view

    def forget_views(self) -> None:
        self._parts.clear()
        self._matrices.clear()


class StagingRing:
    """Each slot goes round: `claim`, copies, `publish`, kernels, `release`. The host never waits:
    the copy lane waits for a slot's last kernel, and the compute lane for its last copy."""

    def __init__(self, gpu: Gpu, shape: RingShape) -> None:
        self.gpu = gpu
        self.shape = shape
        self._slots: list[Slot] = []
        self._free: deque[Slot] = deque()
        self._sent: deque[tuple[Chunk, Slot]] = deque()
        self._upcoming: Iterator[Chunk] = iter(())
        self._timer = (gpu.event(is_timed=True), gpu.event(is_timed=True))
        self._timed_bytes = 0
        self._let_go: Callable[[], object] = lambda: None
        self.bytes_sent = 0

    @property
    def held_bytes(self) -> int:
        return self.shape.bytes if self._slots else 0

    def expects(self, chunk: Chunk) -> bool:
        return bool(self._sent) and self._sent[0][0] is chunk

    def follow(self, upcoming: Iterator[Chunk]) -> None:
        """Drops what was sent ahead, and sends these instead, as slots come free."""
        self._reset()
        self._upcoming = upcoming
        self._send_ahead()

    def receive(self) -> Slot:
        """The slot of the parcel that is expected, ready for kernels."""
        slot = self._sent.popleft()[1]
        slot.filled.hold(GpuStream.COMPUTE)
        return slot

    def claim(self) -> Slot:
        """A slot for the caller to `copy` into and then `publish`."""
        if self._sent or not self._slots:
            self._reset()
        self._upcoming = iter(())
        return self._claim()

    def copy(self, slot: Slot, offset: int, source: torch.Tensor, is_pinned: bool) -> None:
        length = source.shape[0]
        self.gpu.upload([slot.memory[offset : offset + length]], [source], is_pinned)
        self.bytes_sent += length

    def publish(self, slot: Slot) -> None:
        slot.filled.record(GpuStream.COPY)
        slot.filled.hold(GpuStream.COMPUTE)

    def release(self, slot: Slot) -> None:
        slot.consumed.record(GpuStream.COMPUTE)
        self._free.append(slot)
        self._send_ahead()

    def take_rate(self) -> float | None:
        """The rate at which one recent parcel crossed the link."""
        start, end = self._timer
        if not self._timed_bytes or not end.is_done():
            return None
        length, self._timed_bytes = self._timed_bytes, 0
        return length / max(start.seconds_until(end), 1e-9)

    def forget(self) -> None:
        """Drops what was sent ahead. Also mends the ring, wherever work was cut short."""
        for slot in self._slots:
            slot.consumed.record(GpuStream.COMPUTE)
            slot.forget_views()
        self._sent.clear()
        self._free, self._upcoming, self._timed_bytes = deque(self._slots), iter(()), 0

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
        self._free = deque(self._slots)

    def _claim(self) -> Slot:
        slot = self._free.popleft()
        slot.consumed.hold(GpuStream.COPY)
        return slot

    def _send_ahead(self) -> None:
        while self._free and (chunk := next(self._upcoming, None)) is not None:
            slot = self._claim()
            is_timed = not self._timed_bytes and 2 * chunk.length >= self.shape.slot_bytes
            if is_timed:
                self._timer[0].record(GpuStream.COPY)
            self.gpu.upload(slot.parts(chunk.lengths), chunk.sources, chunk.is_pinned)
            if is_timed:
                self._timer[1].record(GpuStream.COPY)
                self._timed_bytes = chunk.length
            slot.filled.record(GpuStream.COPY)
            self._sent.append((chunk, slot))
            self.bytes_sent += chunk.length


def _drain(gpu: Gpu, _memory: torch.Tensor) -> None:
    gpu.drain()
