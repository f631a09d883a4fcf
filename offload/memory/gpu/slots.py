"""Slots of VRAM that are filled and used in turn, with the events that keep the two apart."""

from collections import deque
from collections.abc import Iterable

import torch

from offload.devices.interface import Event, Gpu, GpuStream


class Slot:
    """A buffer that goes round: `claim`, copies, `publish`, `receive`, kernels, `release`.

    The host never waits. The copies wait for the last kernel, and the kernels for the last copy.
    """

    __slots__ = ("_filled", "_free", "_gpu", "_own_filled", "_own_free", "memory")

    def __init__(self, gpu: Gpu, memory: torch.Tensor) -> None:
        self._gpu, self.memory = gpu, memory
        self._own_filled: Event | None = None  # Each is made once, and recorded at every use.
        self._own_free: Event | None = None
        self._filled: Event | None = None  # Each is None once a stream has waited for it.
        self._free: Event | None = None

    def claim(self, writer: GpuStream = GpuStream.COPY) -> None:
        """Makes the stream that will write the slot wait for its last use."""
        if self._free:
            self._free.hold(writer)
            self._free = None

    def publish(self, copied: Event | None = None) -> None:
        """Follows the copies into the slot. A caller that has marked them passes its event."""
        if copied is None:
            copied = self._own_filled = self._own_filled or self._gpu.event()
            copied.record(GpuStream.COPY)
        self._filled = copied

    def receive(self) -> None:
        """Makes the kernels that are queued from now on wait for those copies."""
        if self._filled:
            self._filled.hold(GpuStream.COMPUTE)
            self._filled = None

    def release(self, done: Event | None = None) -> None:
        """Follows the kernels that use the slot. A caller that has marked them passes its event."""
        if done is None:
            done = self._own_free = self._own_free or self._gpu.event()
            done.record(GpuStream.COMPUTE)
        self._free = done


class SlotPool:
    """The slots that nothing is using. The one that was released first is claimed first."""

    def __init__(self, slots: Iterable[Slot] = ()) -> None:
        self.free = deque(slots)

    def claim(self, writer: GpuStream = GpuStream.COPY) -> Slot:
        slot = self.free.popleft()
        slot.claim(writer)
        return slot

    def release(self, slot: Slot, done: Event | None = None) -> None:
        slot.release(done)
        self.free.append(slot)
