"""Happens-before between the host and the streams.

Everything really runs at once, in program order. What is checked is whether it would have had to.
"""

import ctypes
from contextlib import contextmanager
from dataclasses import dataclass

from offload.devices.interface import GpuStream

POISON = 0xFF  # not a number, in every float format


class UnorderedError(AssertionError):
    """On a real GPU this would be a race."""


class Clock(dict):
    """For each stream, the last of its operations that is known to have finished."""

    def __init__(self, other=None):
        super().__init__(other or dict.fromkeys(GpuStream, 0))

    def learn(self, other):
        for stream, tick in other.items():
            self[stream] = max(self[stream], tick)


@dataclass
class HostAccess:
    """A stream's use of RAM, which may happen at any time until the host has waited for it."""

    start: int
    end: int
    stream: GpuStream
    tick: int
    is_write: bool
    data: bytes  # what it read, or what it will write

    def overlaps(self, start, end):
        return self.start < end and start < self.end

    def require_unchanged(self):
        if ctypes.string_at(self.start, len(self.data)) != self.data:
            raise UnorderedError("pinned memory was rewritten before the GPU had read it")


class Order:
    def __init__(self):
        self.host = Clock()
        self.streams = {stream: Clock() for stream in GpuStream}
        self._pending = []

    def step(self, stream):
        """Starts an operation in the stream."""
        clock = self.streams[stream]
        clock.learn(self.host)
        clock[stream] += 1

    def host_learns(self, clock):
        self.host.learn(clock)
        done = [each for each in self._pending if each.tick <= self.host[each.stream]]
        self._pending = [each for each in self._pending if each.tick > self.host[each.stream]]
        for access in done:
            if access.is_write:
                ctypes.memmove(access.start, access.data, len(access.data))
            else:
                access.require_unchanged()
        if any(each.is_write for each in done):
            self._withhold_writes()

    @contextmanager
    def seen_by(self, stream, start, end):
        """Meanwhile this RAM holds what earlier copies will write, which the stream must follow."""
        writes = self._writes_to(start, end)
        for access in writes:
            if access.tick > self.streams[stream][access.stream]:
                raise UnorderedError("a copy reads RAM that another lane may still be writing")
            first, last = max(start, access.start), min(end, access.end)
            ctypes.memmove(first, access.data[first - access.start :], last - first)
        yield
        if writes:
            self._withhold_writes()

    def _writes_to(self, start, end):
        return [each for each in self._pending if each.is_write and each.overlaps(start, end)]

    def _withhold_writes(self):
        for access in self._pending:
            if access.is_write and access.stream is GpuStream.RETURN:
                ctypes.memset(access.start, POISON, access.end - access.start)

    def finish_reads_before(self, stream, start, end):
        """Those that the stream has waited for. It is about to write this range."""
        clock, pending, self._pending = self.streams[stream], self._pending, []
        for access in pending:
            if access.is_write:
                self._pending.append(access)
            elif access.tick <= clock[access.stream]:
                if not self._writes_to(access.start, access.end):
                    access.require_unchanged()
            elif access.overlaps(start, end):
                raise UnorderedError("a copy writes RAM that another lane may still be reading")
            else:
                self._pending.append(access)

    def touch_vram(self, accesses, start, end, stream, is_write):
        """`accesses` maps one allocation's (start, end, stream, is_write) to their last tick."""
        clock = self.streams[stream]
        for key, tick in list(accesses.items()):
            old_start, old_end, old_stream, wrote = key
            if old_stream is stream:
                continue
            if tick <= clock[old_stream]:
                if tick <= self.host[old_stream]:
                    del accesses[key]
            elif (wrote or is_write) and old_start < end and start < old_end:
                raise UnorderedError(
                    f"the {stream.name} lane {'writes' if is_write else 'reads'} VRAM that the "
                    f"{old_stream.name} lane may still be {'writing' if wrote else 'reading'}"
                )
        accesses[start, end, stream, is_write] = clock[stream]

    def touch_ram(self, start, end, stream, is_write):
        """After the access. What it wrote is withheld until the host has waited for it."""
        data = ctypes.string_at(start, end - start)
        self._pending.append(
            HostAccess(start, end, stream, self.streams[stream][stream], is_write, data)
        )
        if is_write:
            ctypes.memset(start, POISON, end - start)

    def require_idle(self, start, end, action):
        if any(each.overlaps(start, end) for each in self._pending):
            raise UnorderedError(f"pinned memory is {action} while the GPU may still be using it")
