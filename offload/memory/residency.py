"""Which units of weight are in RAM, and moving them there. Policies decide; this carries out."""

import ctypes
import time
import weakref
from collections.abc import Iterable
from enum import Enum, auto

from offload.base.sizes import MIB
from offload.memory.allocator import FreeList
from offload.memory.arena import Arena
from offload.storage.files import Extent
from offload.storage.reader import Priority, Reader, Ticket, lead, room_for

STAGING_BYTES = MIB


class State(Enum):
    ABSENT = auto()
    LOADING = auto()
    READY = auto()


class Unit:
    """A range of a file that moves as one.

    A kept unit has a `home` and stays there. Any other passes through a `slot` of the ring.
    """

    __slots__ = ("address", "extent", "home", "is_leased", "size", "slot", "state", "ticket")

    def __init__(self, extent: Extent) -> None:
        self.extent = extent
        self.size = room_for(extent)
        self.state = State.ABSENT
        self.home: int | None = None
        self.slot: int | None = None
        self.address = 0
        self.ticket: Ticket | None = None
        self.is_leased = False


class Residency:
    """Not thread-safe. After any exception from a method, call `recover` before another."""

    def __init__(self, home_capacity: int, ring_capacity: int) -> None:
        self.reader = Reader()
        self.homes = Arena(home_capacity)
        self._ring = Arena(ring_capacity)
        self._staging = Arena(STAGING_BYTES, huge_pages=False)
        self._slots = FreeList(0)
        self.in_ring: set[Unit] = set()
        self.stall_seconds = 0.0
        # The arenas must outlive the reads into them, also when this object is collected.
        self.close = weakref.finalize(
            self, _shut_down, self.reader, [self.homes, self._ring, self._staging]
        )
        self.close.atexit = False
        # At exit the memory is left as it is, since another thread may still be computing from it.
        weakref.finalize(self, self.reader.cancel_all)

    @property
    def ring_bytes(self) -> int:
        return self._slots.capacity

    def resize_ring(self, length: int) -> None:
        assert length <= self._ring.capacity
        if length != self.ring_bytes:
            self.empty_ring()
            self._slots = FreeList(length)
            self._ring.release_from(length)
            # Before kept units use up the huge pages: reads into small pages are much slower.
            self._ring.commit(length)

    def empty_ring(self, sparing: Iterable[Unit] = ()) -> None:
        for unit in self.in_ring.difference(sparing):
            self._drop(unit)

    def keep(self, unit: Unit, home: int) -> None:
        assert home + unit.size <= self.homes.capacity
        self._drop(unit)
        unit.home = home

    def evict(self, unit: Unit) -> None:
        self._drop(unit)
        unit.home = None

    def prefetch(self, unit: Unit, priority: Priority = Priority.PREFETCH) -> bool:
        """Starts reading the unit. False if it has no home and the ring has no room."""
        if unit.state is not State.ABSENT:
            return True
        if unit.home is not None:
            start = self.homes.address + unit.home
        elif (slot := self._slots.allocate(unit.size)) is not None:
            unit.slot = slot
            self.in_ring.add(unit)
            start = self._ring.address + slot
        else:
            return False
        unit.address = start + lead(unit.extent)
        unit.ticket = self.reader.submit((unit.extent,), start, priority)
        unit.state = State.LOADING
        return True

    def acquire(self, unit: Unit) -> int:
        """The address of the unit's bytes, valid until `release`."""
        has_room = self.prefetch(unit, Priority.DEMAND)
        assert has_room, "the policy must leave room for the unit that it asks for"
        if unit.state is State.LOADING:
            assert unit.ticket is not None
            self._wait(unit.ticket)
            unit.state = State.READY
        unit.is_leased = True
        return unit.address

    def release(self, unit: Unit) -> None:
        unit.is_leased = False
        if unit.home is None:
            self._drop(unit)

    def copy_out(self, copies: Iterable[tuple[Extent, int]]) -> None:
        """Reads extents that are much smaller than a unit, each to its own address."""
        batch: list[tuple[Extent, int]] = []
        used = 0
        for extent, target in copies:
            if used + room_for(extent) > STAGING_BYTES:
                self._copy_batch(batch)
                batch, used = [], 0
            batch.append((extent, target))
            used += room_for(extent)
        if batch:
            self._copy_batch(batch)

    def recover(self, units: Iterable[Unit]) -> None:
        """Forgets everything but the kept units that were ready, wherever work was cut short."""
        self.reader.cancel_all()
        for unit in units:
            if unit.home is None or unit.state is not State.READY:
                unit.state = State.ABSENT
            unit.slot, unit.is_leased = None, False
        self.in_ring.clear()
        self._slots = FreeList(0)
        self._ring.release_from(0)

    def _copy_batch(self, batch: list[tuple[Extent, int]]) -> None:
        extents, address = [extent for extent, _ in batch], self._staging.address
        assert sum(map(room_for, extents)) <= STAGING_BYTES
        self._wait(self.reader.submit(extents, address, Priority.DEMAND))
        for extent, target in batch:
            ctypes.memmove(target, address + lead(extent), extent.length)
            address += room_for(extent)

    def _wait(self, ticket: Ticket) -> None:
        start = time.perf_counter()
        self.reader.wait(ticket)
        self.stall_seconds += time.perf_counter() - start

    def _drop(self, unit: Unit) -> None:
        assert not unit.is_leased, "a unit in use cannot be dropped"
        if unit.state is State.LOADING:
            assert unit.ticket is not None
            self.reader.cancel(unit.ticket)
        unit.state = State.ABSENT
        if unit.slot is not None:
            self._slots.free(unit.slot, unit.size)
            unit.slot = None
            self.in_ring.remove(unit)


def _shut_down(reader: Reader, arenas: list[Arena]) -> None:
    reader.close()
    for arena in arenas:
        arena.release_from(0)
