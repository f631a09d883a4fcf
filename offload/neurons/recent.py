"""Cold neurons, read one run at a time into a ring in which the latest ones stay."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

import numpy
from numpy.typing import NDArray

from offload.base import tracing
from offload.base.sizes import MIB, round_up
from offload.machine.arena import Arena
from offload.memory.client import Client
from offload.memory.resident_sets import Demand
from offload.storage.files import ALIGNMENT, Extent, LocalFile
from offload.storage.reader import Reader, Ticket

Numbers = NDArray[numpy.int64]
Consume = Callable[[Numbers, Numbers], object]  # takes neurons, and their addresses

_MOST_BYTES = 256 * MIB
_SHARE = 24  # of the weights' allowance
_BATCHES = 8  # in the ring
_MOST_BATCH_BYTES = 4 * MIB
_OPEN_BATCHES, _EARLY_BATCHES = 3, 2


def least_bytes(row_bytes: int, offset: int = 0) -> int:
    return _BATCHES * _room_for_one(row_bytes, offset)


def _room_for_one(row_bytes: int, offset: int) -> int:
    """Returns the most bytes that an aligned read of one row takes, if rows start at `offset`."""
    is_aligned = row_bytes % ALIGNMENT == 0 and offset % ALIGNMENT == 0
    return round_up(row_bytes, ALIGNMENT) + (0 if is_aligned else ALIGNMENT)


class ColdLayer:
    """Where one block's neurons lie in their file, and where each was last put in the ring."""

    def __init__(self, extent: Extent, width: int) -> None:
        self.extent, self.row_bytes = extent, extent.length // width
        # Where each neuron was last put, in bytes since the first lap of the ring.
        self.places = numpy.full(width, -(2**62), numpy.int64)


class RecentNeurons(Client):
    """The ring of cold neurons. Its least size is paid for in the model's overhead."""

    def __init__(self, layers: Sequence[ColdLayer], reader: Reader) -> None:
        self._reader = reader
        self._least = max(least_bytes(each.row_bytes, each.extent.offset) for each in layers)
        self._capacity = self._least
        self._arena = Arena(self._least + _MOST_BYTES)
        self._wanted = self._head = self._oldest = 0
        self._early: list[Ticket] = []
        self.stall_seconds = 0.0
        self.fetched = self.found = 0  # neurons
        weakref.finalize(self, lambda _: reader.cancel_all(), self._arena)

    @property
    def held_bytes(self) -> int:
        return self._capacity - self._least

    def ready_bytes(self) -> int:
        return min(self.held_bytes, self._head - self._oldest)

    def dense_share(self, allowance: int, dense: Demand) -> int:
        """Returns what the ring leaves. Its size only doubles or halves, as a change empties it."""
        most = min(_MOST_BYTES, allowance // _SHARE, allowance - dense.least)
        self._wanted = 1 << most.bit_length() - 1 if most >= MIB and allowance < dense.total else 0
        return allowance - self._wanted

    def resize(self, near: int, far: int = 0, spare: int = 0) -> None:
        capacity = self._least + (self._wanted if self._wanted <= near else 0)
        if capacity != self._capacity:
            while self._early:
                self._reader.cancel(self._early.pop())
            self._capacity = capacity
            self._arena.release(capacity)
            self.recover()

    def recover(self) -> None:
        """Empties the ring. No read may be in flight."""
        self._early = []
        self._oldest = self._head = round_up(self._head + 1, self._capacity)

    def close(self) -> None:
        self._reader.cancel_all()
        self._arena.release()

    def absent(self, layer: ColdLayer, neurons: Numbers) -> NDArray[numpy.bool_]:
        """Returns a mask of the neurons that the ring lacks, or that its next reads overwrite."""
        margin = (_OPEN_BATCHES + 2) * self._batch_bytes
        return layer.places[neurons] < max(self._oldest, self._head + margin - self._capacity)

    def most_early(self, layer: ColdLayer) -> int:
        return _EARLY_BATCHES * self._batch_size(layer)

    def prefetch(self, layer: ColdLayer, likeliest: Numbers) -> None:
        """Starts reading the first of these, for the next `deliver`."""
        if not self._early:
            wanted = likeliest[self.absent(layer, likeliest)][: self.most_early(layer)]
            batches = self._in_batches(layer, numpy.sort(wanted))
            self._early = [self._read(layer, each) for each in batches]

    def deliver(
        self, layer: ColdLayer, neurons: Numbers, consume: Consume, meanwhile: Callable[[], object]
    ) -> None:
        """Gives the neurons, which are in rising order, as they arrive. An address is valid only in
        that call. `meanwhile` runs once the first reads have started."""
        is_absent = self.absent(layer, neurons)
        absent, present = neurons[is_absent], neurons[~is_absent]
        waiting = deque(self._in_batches(layer, absent))
        self.fetched, self.found = self.fetched + len(absent), self.found + len(present)
        open_batches = deque[tuple[Numbers, Ticket]]()

        def read_more() -> None:
            while waiting and len(open_batches) < _OPEN_BATCHES:
                batch = waiting.popleft()
                open_batches.append((batch, self._read(layer, batch)))

        read_more()
        meanwhile()
        while self._early:
            self._wait(self._early.pop())
        consume(present, self._addresses(layer, present))
        while open_batches:
            batch, ticket = open_batches.popleft()
            self._wait(ticket)
            read_more()
            consume(batch, self._addresses(layer, batch))

    @property
    def _batch_bytes(self) -> int:
        return max(self._least // _BATCHES, min(self._capacity // _BATCHES, _MOST_BATCH_BYTES))

    def _batch_size(self, layer: ColdLayer) -> int:
        return self._batch_bytes // _room_for_one(layer.row_bytes, layer.extent.offset)

    def _in_batches(self, layer: ColdLayer, neurons: Numbers) -> list[Numbers]:
        size = self._batch_size(layer)
        return [neurons[start : start + size] for start in range(0, len(neurons), size)]

    def _addresses(self, layer: ColdLayer, neurons: Numbers) -> Numbers:
        return self._arena.address + layer.places[neurons] % self._capacity

    def _read(self, layer: ColdLayer, neurons: Numbers) -> Ticket:
        """Starts reading the neurons, with one request for each run of neighbours."""
        breaks = numpy.ones(len(neurons) + 1, bool)
        breaks[1:-1] = neurons[1:] != neurons[:-1] + 1
        starts_run, ends_run = breaks[:-1], breaks[1:]
        offsets = layer.extent.offset + neurons * layer.row_bytes
        firsts = offsets[starts_run] // ALIGNMENT * ALIGNMENT
        needed = offsets[ends_run] + layer.row_bytes - firsts
        rooms = -(-needed // ALIGNMENT) * ALIGNMENT
        total = int(rooms.sum())
        if self._head % self._capacity + total > self._capacity:
            self._head = round_up(self._head, self._capacity)
        places = self._head + rooms.cumsum() - rooms
        self._head += total
        layer.places[neurons] = (places - firsts)[starts_run.cumsum() - 1] + offsets
        targets = self._arena.address + places % self._capacity
        runs = zip(*(each.tolist() for each in (firsts, rooms, needed, targets)), strict=True)
        file = cast(LocalFile, layer.extent.file)
        reads = [(file.descriptor, *run) for run in runs]
        return self._reader.submit_scattered(layer.extent, reads)

    def _wait(self, ticket: Ticket) -> None:
        start = time.perf_counter()
        self._reader.wait(ticket)
        self.stall_seconds += tracing.since(start, "waiting for the drive")
