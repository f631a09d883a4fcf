"""The strict stand-in for a GPU. It proves logic, never speed."""

import itertools
import random
import time
import weakref
from collections import Counter

import torch
from support.standin import backend, emulator
from support.standin.allocator import SCALE, Allocator
from support.standin.attention import fused_kernel
from support.standin.order import Clock, Order, UnorderedError

from offload.base.native import tensor_at
from offload.base.sizes import MIB
from offload.devices import cuda
from offload.devices.interface import Event, Gpu, GpuStream
from offload.storage.files import elements_spanned

_allocations = weakref.WeakValueDictionary()  # by their numbers in the emulator
_numbers = itertools.count()


class Allocation:
    def __init__(self, card, length, block=None, is_mapped=False):
        self.number, self.start, self._emulator = next(_numbers), None, emulator.runtime()
        self.card, self.length, self.block, self.is_mapped = card, length, block, is_mapped
        # Its last owner's kernels may still be queued.
        self.accesses = {
            (0, length, GpuStream.COMPUTE, True): card.order.streams[GpuStream.COMPUTE][
                GpuStream.COMPUTE
            ]
        }
        card.allocated += length

    def place(self, start, length):
        """Lets offload's own kernels use these bytes."""
        if length:
            self.start, _allocations[self.number] = start, self
            self._emulator.emulated_add(start, length, self.number)

    def __del__(self):
        if self.start:
            self._emulator.emulated_remove(self.start, self.number)
        self.card.allocated -= self.length
        if self.block:
            self.card.allocator.free(self.block)
        order = self.card.order
        for (_, _, stream, _), tick in self.accesses.items():
            if tick > max(order.streams[GpuStream.COMPUTE][stream], order.host[stream]):
                self.card.faults.append("VRAM was freed while a copy may still be using it")
                break


class StandInEvent(Event):
    def __init__(self, card):
        self._card, self._clock, self._time = card, Clock(), 0.0

    def record(self, stream):
        self._card.require_context()
        self._clock, self._time = Clock(self._card.order.streams[stream]), time.perf_counter()

    def hold(self, stream):
        self._card.order.streams[stream].learn(self._clock)

    def wait(self):
        self._card.require_context()
        self._card.host_waits += 1
        queued = self._card.order.streams[GpuStream.COMPUTE][GpuStream.COMPUTE]
        self._card.draining_waits += self._clock[GpuStream.COMPUTE] == queued
        self._card.order.host_learns(self._clock)

    def is_done(self):
        """Sometimes, by the card's seed."""
        if self._is_known() or self._card.chance.random() < self._card.haste:
            self._card.order.host_learns(self._clock)
        return self._is_known()

    def seconds_until(self, later):
        if not (self._is_known() and later._is_known()):
            raise UnorderedError("an event was timed before it was known to be done")
        return later._time - self._time

    def _is_known(self):
        return all(tick <= self._card.order.host[stream] for stream, tick in self._clock.items())


class StandInKind(cuda.CudaKind):
    """Takes CUDA's place in the registry, so that `device="cuda"` gives the stand-in."""

    def __init__(self, card):
        self.card = card
        self.opened = []  # the indices that were asked for

    def choose_index(self, asked):
        return asked or 0

    def open(self, index):
        self.opened.append(index)
        return self.card


class Card(Gpu):
    """The latest one that was made is the one that torch's `standin` device runs on."""

    name, link, identity = "the stand-in GPU", "no real link", "the stand-in GPU"
    runtime_bytes = 64 * MIB // SCALE  # what a real card allows for its allocator's rounding

    def __init__(self, capacity=8 * 10**9, seed=0, kind=None):
        super().__init__(kind or StandInKind(self), backend.register()[0])
        self.capability = (9, 0)  # Hopper, where torch prefers cuDNN's attention
        self.has_bf16, self.multiprocessors = True, 2
        backend.card = self
        self.order, self.chance = Order(), random.Random(seed)
        self.haste = 0.3  # the chance that work is done when the host looks, without waiting
        self.capacity = capacity
        self.taken = 0  # by other programs
        self.taken_unseen = 0  # the same, between a look at free memory and its use
        self.pin_limit = float("inf")
        self.pinned = {}  # from start to end
        self.allocator = Allocator(self._unreserved)
        self.allocated = self.largest_allocation = 0  # as they were asked for
        self.peak = 0  # of what the allocator has reserved
        self.attention_kernels = Counter()  # the calls of each
        self.kernels = Counter()  # the runs of each of offload's own, in graphs or not
        self.graphs_made = 0
        self.launches = self.host_waits = self.device_waits = 0
        self.draining_waits = 0  # those of the host's waits that leave the GPU without work
        self.faults = []  # those that cannot be raised where they happen
        self.sticky_error = None  # as on CUDA, every later call raises it

    def opener(self):
        """A child would not see what a test has patched."""
        return None

    def memory(self):
        return self.capacity, max(0, self.capacity - self.taken - self.allocator.used)

    def cached_bytes(self):
        return self.allocator.reserved - self.allocator.used

    def release_cached(self):
        self.require_context()
        self.device_waits += 1
        self.allocator.release()

    def running_a_model(self):
        return cuda.without_cudnn_attention()

    def fuses_attention(self, query, keys, values, mask, is_causal):
        return fused_kernel(self.capability, query, keys, values, mask, is_causal) is not None

    def pin(self, address, length):
        assert not self._overlapping(address, address + length), "this range is pinned already"
        if sum(end - start for start, end in self.pinned.items()) + length > self.pin_limit:
            return False
        self.pinned[address] = address + length
        return True

    def unpin(self, address):
        self.order.require_idle(address, self.pinned.pop(address, address), "unpinned")

    def event(self, is_timed=False):
        return StandInEvent(self)

    def copy(self, stream, targets, sources, is_pinned):
        for target, source in zip(targets, sources, strict=True):
            {GpuStream.COPY: self._upload, GpuStream.RETURN: self._download}[stream](
                target, source, is_pinned
            )

    def _upload(self, target, source, is_pinned):
        assert source.is_cpu
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        self.order.step(GpuStream.COPY)
        self._touch(target, GpuStream.COPY, is_write=True)
        with self.order.seen_by(GpuStream.COPY, *_range_of(source)):
            backend.as_host_tensor(target).copy_(source)
            self._finish_crossing(source, GpuStream.COPY, False, is_pinned)

    def _download(self, target, source, is_pinned):
        assert target.is_cpu
        self.order.step(GpuStream.RETURN)
        self._touch(source, GpuStream.RETURN, is_write=False)
        self.order.finish_reads_before(GpuStream.RETURN, *_range_of(target))
        target.copy_(backend.as_host_tensor(source))
        self._finish_crossing(target, GpuStream.RETURN, True, is_pinned)

    def map(self, length):
        host = torch.empty(length, dtype=torch.uint8)
        if not self.pin(host.data_ptr(), length):
            return None
        same = tensor_at(host.data_ptr(), length)
        return host, backend.as_device_tensor(same, Allocation(self, 0, is_mapped=True))

    def unmap(self, host):
        super().unmap(host)
        self.unpin(start := host.data_ptr())
        # The device's view may await the collector, while these addresses are given out again.
        emulator.runtime().emulated_remove(start, emulator.runtime().emulated_owner(start))

    def prepare(self, launches):
        return self._queue_of(launches, len(launches))

    def make_graph(self, launches):
        self.graphs_made += 1
        return self._queue_of(launches, 1)

    def is_idle(self):
        self.require_context()
        return not emulator.running.locked()

    def _queue_of(self, launches, count):
        """An address may be given out again, so it remembers whose each was."""
        for each in launches:
            emulator.load(each.kernel)
        words = {word for each in launches for word in memoryview(each.arguments).cast("q")}
        owners = set(map(emulator.runtime().emulated_owner, words)) - {-1}

        def queue():
            self.require_context()
            if not all(number in _allocations for number in owners):
                raise UnorderedError("a kernel was launched on memory that has been freed")
            self.launches += count
            self.order.step(GpuStream.COMPUTE)
            with emulator.running:
                fault = next(filter(None, map(emulator.run, launches)), None)
                uses = emulator.take_uses()
            self.kernels.update(each.kernel.name for each in launches)
            if fault:
                self.fault(fault)
            for number, start, end, is_write in uses:
                self._note_use(_allocations.get(number), start, end, bool(is_write))

        return queue

    def _note_use(self, allocation, start, end, is_write):
        """In mapped memory, flags order our kernels against the host, which clocks cannot show."""
        if allocation and allocation.is_mapped:
            self._require_pinned(allocation.start + start, allocation.start + end)
        elif allocation and allocation.card is self:
            self.order.touch_vram(allocation.accesses, start, end, GpuStream.COMPUTE, is_write)

    def fault(self, cause):
        self.sticky_error = f"CUDA error: {cause}"
        self.require_context()

    # What follows is called by the backend, and by the hooks of `watch`.

    def allocate_bytes(self, length):
        self.require_context()
        allocation = Allocation(self, length, self.allocator.allocate(length) if length else None)
        self.peak = max(self.peak, self.allocator.reserved)
        self.largest_allocation = max(self.largest_allocation, length)
        return allocation

    def run_op(self, read, written, run):
        self.require_context()
        self.launches += 1
        self.order.step(GpuStream.COMPUTE)
        result = run()
        for tensors, is_write in ((read, False), (written, True)):
            for tensor in tensors:
                self._touch(tensor, GpuStream.COMPUTE, is_write)
        return result

    def cross(self, target, source, is_asynchronous, run):
        self.require_context()
        self.order.step(GpuStream.COMPUTE)
        self._touch(source if target.is_cpu else target, GpuStream.COMPUTE, is_write=source.is_cpu)
        run()
        host = target if target.is_cpu else source
        self._finish_crossing(host, GpuStream.COMPUTE, target.is_cpu, is_asynchronous)

    def wait_for_compute(self):
        self.mark(GpuStream.COMPUTE).wait()

    def require_unpinned(self, start, end):
        if self._overlapping(start, end):
            raise UnorderedError("pages were released while they were pinned")

    def _unreserved(self):
        return self.capacity - self.taken - self.taken_unseen - self.allocator.reserved

    def require_context(self):
        if self.sticky_error:
            raise RuntimeError(self.sticky_error)

    def _finish_crossing(self, host, stream, is_write, is_asynchronous):
        start, end = _range_of(host)
        if is_asynchronous:
            self._require_pinned(start, end)
            self.order.touch_ram(start, end, stream, is_write)
            return
        if self._overlapping(start, end):  # CUDA refuses a copy that is only partly pinned
            self._require_pinned(start, end)
        self.mark(stream).wait()

    def _touch(self, tensor, stream, is_write):
        self._touch_range(tensor.untyped_storage().allocation, *_place_of(tensor), stream, is_write)

    def _touch_range(self, allocation, base, start, end, stream, is_write):
        if allocation.is_mapped:
            self._require_pinned(start, end)
            self.order.touch_ram(start, end, stream, is_write)
        elif allocation.card is self:
            self.order.touch_vram(allocation.accesses, start - base, end - base, stream, is_write)

    def _overlapping(self, start, end):
        return [each for each in self.pinned.items() if each[0] < end and start < each[1]]

    def _require_pinned(self, start, end):
        if not any(first <= start and end <= last for first, last in self.pinned.items()):
            raise UnorderedError("an asynchronous copy uses memory that is not in one pinned range")


def watch(card, patch):
    """Has the drive's reads and the arenas' releases checked too. `patch` is a MonkeyPatch."""
    from offload.machine.arena import SLAB_BYTES, Arena
    from offload.storage.reader import Reader, room_for

    submit, release, clone = Reader.submit, Arena.release, torch.UntypedStorage.clone

    def checked_submit(reader, extents, address, priority):
        card.order.require_idle(address, address + sum(map(room_for, extents)), "read into")
        return submit(reader, extents, address, priority)

    def checked_release(arena, start=0, end=None):
        first = arena.address + start + -start % SLAB_BYTES
        card.require_unpinned(first, max(first, arena.address + (end or arena.capacity)))
        return release(arena, start, end)

    def clone_storage(storage):  # torch would ask the device for an allocator, which it lacks
        if storage.device != card.device:
            return clone(storage)
        whole = torch.empty(0, dtype=torch.uint8, device=card.device).set_(storage)
        return whole.clone().untyped_storage()

    patch.setattr(torch.UntypedStorage, "clone", clone_storage)
    patch.setattr(Reader, "submit", checked_submit)
    patch.setattr(Arena, "release", checked_release)


def _place_of(tensor):
    return tensor.untyped_storage().data_ptr(), *_range_of(tensor)


def _range_of(tensor):
    start = tensor.data_ptr()
    return start, start + elements_spanned(tensor.shape, tensor.stride()) * tensor.itemsize
