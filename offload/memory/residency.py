"""Which units are in RAM, and moving them there. Policies decide; this carries out."""

import ctypes
import time
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from offload.base import tracing
from offload.base.sizes import MIB
from offload.devices.interface import Event, Gpu
from offload.machine.arena import Arena
from offload.machine.topology import pci_node
from offload.memory.allocator import FreeList
from offload.memory.far_tier import FarTier
from offload.memory.pins import Pins
from offload.storage.files import Extent
from offload.storage.reader import WAITING, Priority, Reader, Ticket, lead, room_for

STAGING_BYTES = MIB
REQUEST_BYTES = 8 * MIB  # a request that has started is read whole, even if it is not wanted
_COLLAPSED_BYTES_PER_SECOND = 8e9  # It limits what collapsing may add to the time of loading.


class State(Enum):
    """Whether a unit's bytes are in RAM."""

    ABSENT = auto()
    LOADING = auto()
    READY = auto()


@dataclass(eq=False, slots=True)
class Unit:
    """A range of a file that moves as one.

    A kept unit has a `resident_slot` and stays there. One that is `in_vram` needs no RAM. Any
    other passes through a `slot` of the ring.
    """

    extent: Extent
    size: int = field(init=False)  # its bytes in RAM, with padding
    state: State = State.ABSENT
    resident_slot: int | None = None
    slot: int | None = None
    address: int = 0
    ticket: Ticket | None = None
    is_leased: bool = False
    in_vram: bool = False
    writes: tuple[Ticket, ...] = ()  # writes that still read its RAM

    def __post_init__(self) -> None:
        self.size = room_for(self.extent)


def in_requests(units: Iterable[Unit]) -> list[list[Unit]]:
    """Groups units, in their order, into those that are asked for and withdrawn together."""
    requests: list[list[Unit]] = []
    room = 0
    for unit in units:
        if unit.size > room:
            requests.append([])
            room = REQUEST_BYTES
        requests[-1].append(unit)
        room -= unit.size
    return requests


class Residency:
    """An arena of resident slots, a ring for the other units, and the reads that fill them. It is
    not thread-safe, and after any exception `recover` must be called first."""

    def __init__(
        self, slot_capacity: int, ring_capacity: int, gpu: Gpu | None, reader: Reader, far: FarTier
    ) -> None:
        """Residencies that share a `reader` share its priorities, and recover and close
        together."""
        self.reader = reader
        self.pins = Pins(gpu) if gpu else None
        self.resident_slots = Arena(slot_capacity)
        self.far = far.zone_in(self.resident_slots, self.pins)
        gpu_node = pci_node(gpu.address) if gpu and gpu.address else None
        self._ring = Arena(ring_capacity, near=gpu_node)
        self._staging = Arena(STAGING_BYTES, huge_pages=False)
        self._slots = FreeList(0)
        self.in_ring: set[Unit] = set()
        self._draining: deque[tuple[Event, int, int]] = deque()  # slots that a copy still reads
        self.stall_seconds = 0.0
        # The arenas must outlive the reads into them, also when this object is collected.
        arenas = [self.resident_slots, self._ring, self._staging]
        self.close = weakref.finalize(self, _shut_down, reader, self.pins, arenas)
        self.close.atexit = False
        # At exit the memory is left as it is, since another thread may still be computing from it.
        weakref.finalize(self, self.reader.cancel_all)

    @property
    def ring_bytes(self) -> int:
        return self._slots.capacity

    @property
    def ring_address(self) -> int:
        return self._ring.address

    @property
    def can_pin(self) -> bool:
        return self.pins is not None and not self.pins.is_refused

    def finish_loading(self) -> None:
        """Follows the first reads, whose waits are not counted as stalls."""
        self.stall_seconds = 0
        self.far.verify()

    def collapse_slots(self, nbytes: int) -> None:
        """Tries to put the first `nbytes` of the slots in huge pages, which are read into much
        faster. Pages that are pinned for a GPU, or placed on the far tier, must not move."""
        if not self.pins and not self.far.nbytes:
            self.resident_slots.collapse(nbytes, nbytes / _COLLAPSED_BYTES_PER_SECOND)

    def resize_ring(self, nbytes: int) -> None:
        assert nbytes <= self._ring.capacity
        if nbytes != self.ring_bytes:
            self.empty_ring()
            while self.wait_for_slot():
                pass
            self._slots = FreeList(nbytes)
            self._unpin(self._ring, 0, self._ring.capacity)
            self._ring.release(nbytes)
            # Before kept units use up the huge pages: reads into small pages are much slower.
            self._ring.commit(nbytes)
            if self.pins:
                self.pins.pin([self._ring.address, self._ring.address + nbytes])

    def empty_ring(self, sparing: Iterable[Unit] = ()) -> None:
        for unit in self.in_ring.difference(sparing):
            self._drop(unit)

    def wait_for_slot(self) -> bool:
        """Waits until the oldest copy from the ring has finished. False if there is none."""
        if not self._draining:
            return False
        self._draining[0][0].wait()
        self._reclaim()
        return True

    def pin_slots(self, edges: Sequence[int]) -> None:
        if self.pins:
            self.pins.pin([self.resident_slots.address + edge for edge in edges])

    def release_slots(self, start: int, end: int, unpins_from: int | None = None) -> None:
        self._unpin(self.resident_slots, start if unpins_from is None else unpins_from, end)
        self.resident_slots.release(start, end)

    def is_pinned(self, address: int) -> bool:
        return self.pins is not None and self.pins.covers(address)

    def keep(self, unit: Unit, resident_slot: int) -> None:
        assert resident_slot + unit.size <= self.resident_slots.capacity
        self._drop(unit)
        unit.resident_slot = resident_slot

    def evict(self, unit: Unit) -> None:
        self._drop(unit)
        unit.resident_slot = None

    def prefetch(self, unit: Unit, priority: Priority = Priority.PREFETCH) -> bool:
        """Starts reading the unit. Returns False if it needs the ring, which has no room."""
        if unit.state is not State.ABSENT:
            return True
        if not self._place(unit, State.ABSENT):
            return False
        self.load(unit, priority)
        return True

    def load(self, unit: Unit, priority: Priority = Priority.PREFETCH) -> None:
        """Starts reading a unit into the place that it has just been given."""
        unit.ticket = self.reader.submit((unit.extent,), unit.address - lead(unit.extent), priority)
        unit.state = State.LOADING

    def write(self, unit: Unit, extent: Extent) -> None:
        """Starts writing the unit there. Its bytes must not change until `finish_writes`."""
        unit.writes += (self.reader.write(extent, unit.address),)

    def is_written(self, unit: Unit) -> bool:
        return all(map(self.reader.is_over, unit.writes))

    def finish_writes(self, unit: Unit) -> None:
        while unit.writes:
            ticket, unit.writes = unit.writes[0], unit.writes[1:]
            self.wait(ticket)

    def create(self, unit: Unit) -> bool:
        """Gives an absent unit its place, for the caller to fill. False if there is no room."""
        return self._place(unit, State.READY)

    def _place(self, unit: Unit, state: State) -> bool:
        self._reclaim()
        if unit.resident_slot is not None:
            start = self.resident_slots.address + unit.resident_slot
        elif (slot := self._slots.allocate(unit.size)) is not None:
            unit.slot = slot
            self.in_ring.add(unit)
            start = self._ring.address + slot
        else:
            return False
        unit.address = start + lead(unit.extent)
        unit.state = state
        return True

    def acquire(self, unit: Unit) -> int:
        """Waits for the unit, and returns the address of its bytes, valid until `release`."""
        has_room = self.prefetch(unit, Priority.DEMAND)
        assert has_room, "the policy must leave room for the unit that it asks for"
        if unit.state is State.LOADING:
            assert unit.ticket is not None
            self.wait(unit.ticket)
            unit.state = State.READY
        unit.is_leased = True
        return unit.address

    def release(self, unit: Unit, copied: Event | None = None) -> None:
        """Ends the lease. A slot of the ring is not filled again until it has been `copied`."""
        unit.is_leased = False
        if unit.resident_slot is None:
            self._drop(unit, copied)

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
            if unit.resident_slot is None or unit.state is not State.READY:
                unit.state = State.ABSENT
            unit.slot, unit.is_leased = None, False
        self.in_ring.clear()
        self._unpin(self._ring, 0, self._ring.capacity)
        self._draining.clear()
        self._slots = FreeList(0)
        self._ring.release()

    def _unpin(self, arena: Arena, start: int, end: int) -> None:
        if self.pins:
            self.pins.unpin(arena.address + start, arena.address + end)

    def _reclaim(self) -> None:
        while self._draining and self._draining[0][0].is_done():
            self._slots.free(*self._draining.popleft()[1:])

    def _copy_batch(self, batch: list[tuple[Extent, int]]) -> None:
        extents, address = [extent for extent, _ in batch], self._staging.address
        assert sum(map(room_for, extents)) <= STAGING_BYTES
        self.wait(self.reader.submit(extents, address, Priority.DEMAND))
        for extent, target in batch:
            ctypes.memmove(target, address + lead(extent), extent.length)
            address += room_for(extent)

    def wait(self, ticket: Ticket) -> None:
        """Waits for a transfer, and counts that time as stalled."""
        start = time.perf_counter()
        self.reader.wait(ticket)
        self.stall_seconds += tracing.since(start, WAITING)

    def _drop(self, unit: Unit, copied: Event | None = None) -> None:
        assert not unit.is_leased, "a unit in use cannot be dropped"
        self.finish_writes(unit)
        if unit.state is State.LOADING:
            assert unit.ticket is not None
            self.reader.cancel(unit.ticket)
        unit.state = State.ABSENT
        if unit.slot is not None:
            if copied is None:
                self._slots.free(unit.slot, unit.size)
            else:
                self._draining.append((copied, unit.slot, unit.size))
            unit.slot = None
            self.in_ring.remove(unit)


def _shut_down(reader: Reader, pins: Pins | None, arenas: list[Arena]) -> None:
    reader.close()
    if pins:
        pins.close()
    for arena in arenas:
        arena.release()
