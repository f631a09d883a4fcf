"""The policy for bytes that change: training state, saved activations, and keys and values.

Each role gets a share of VRAM, of RAM and of the far tier, spread evenly over its pages. The other
pages lie in scratch files, and pass through a ring that reads ahead and writes behind.
"""

import ctypes
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from offload.base.errors import OffloadError
from offload.base.interrupts import uninterrupted
from offload.base.native import tensor_at
from offload.base.sizes import MIB, round_up
from offload.devices.interface import Gpu
from offload.memory.client import Client
from offload.memory.governor import Governor
from offload.memory.paging.page import Access, Page, Role
from offload.memory.paging.page_link import PageLink
from offload.memory.paging.page_slots import SLACK, PageSlots, arena_bytes
from offload.memory.paging.stripes import Scratch, Stripes
from offload.memory.residency import Residency, State
from offload.memory.resident_sets import golden_draw
from offload.memory.use_order import UseOrder
from offload.storage.files import ALIGNMENT, Extent
from offload.storage.reader import Reader

PAGE_BYTES = 8 * MIB  # at most; fewer rows than this would slow the matmuls down
RING_PAGES = 12  # five leases at once leave room for a sixth, wherever they lie
_MOST_ARRIVING = 3  # full pages of the ring that the GPU has yet to fill


def ring_for(page_bytes: int) -> int:
    return RING_PAGES * round_up(page_bytes, ALIGNMENT)


class _Failing:
    """Notes the error with which a block that moves pages ends. Every lease enters it twice."""

    message: str | None = None  # not the error, whose traceback would keep the pages' owners alive

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OffloadError):
            self.message = str(error)


class Pager(Client):
    """Moves pages between the tiers. All but `forget` needs `working` or the governor's `run`."""

    def __init__(self, governor: Governor, scratch: Scratch, gpu: Gpu | None) -> None:
        budget = governor.budget
        self.scratch, self._governor, self.stripes = scratch, governor, Stripes(scratch)
        self.link = PageLink(gpu) if gpu else None
        self.order = UseOrder()  # of the accesses to all arrays
        capacity = arena_bytes(budget.ceiling, budget.far.limit)
        ring = max(budget.ceiling, ring_for(PAGE_BYTES))
        self.residency = Residency(capacity, ring, gpu, Reader(len(scratch.folders)), budget.far)
        self.resident_slots = PageSlots(self.residency, budget.ceiling)
        self.page_bytes = self.lingering = self._room_to_hold = 0
        self._held: set[Page] = set()  # idle, but the last to leave the ring, and not written yet
        self._is_holding = False
        self.usual_reach = self._reach = 0  # see `expect`
        self.kept: set[Page] = set()
        self._on_gpu: set[Page] = set()
        self._idle: dict[Page, None] = {}  # in the ring, the longest unused first
        self._ahead: dict[Page, None] = {}  # in the ring, in the order that they will be used
        self._arriving: dict[Page, None] = {}  # in the ring, and to be written once they have come
        self._upcoming: Iterator[Page] = iter(())
        self._following: Callable[[int], Iterable[Page]] = lambda _: ()  # see `follow`
        self._next: Page | None = None  # taken from those, and waiting for room
        self._forgotten: deque[Sequence[Page]] = deque()
        self._live, self.wanted = [0] * len(Role), [0] * len(Role)
        self._vram_room = self.vram_bytes = self._pages_made = 0
        self._worker: int | None = None
        self._failing = _Failing()

    @property
    def held_bytes(self) -> int:
        return self.resident_slots.held_bytes + self.residency.ring_bytes

    @property
    def far_bytes(self) -> int:
        return self.resident_slots.far_bytes

    @property
    def taken(self) -> tuple[int, int]:
        """The ring is not counted, since the governor has set its bytes aside."""
        return self.resident_slots.division.limits

    @property
    def has_failed(self) -> bool:
        return self._failing.message is not None

    @property
    def has_training_state(self) -> bool:
        return any(self.wanted[: Role.KEYS])

    @property
    def scratch_bytes(self) -> int:
        return self.stripes.file_bytes

    @contextmanager
    def working(self) -> Iterator[None]:
        """Holds the lock and puts Ctrl-C off, since half an update cannot be finished or undone."""
        if self._worker == threading.get_ident():
            yield
            return
        with self._governor.alone(), uninterrupted():
            if self._failing.message and not self._has_lost_nothing():
                lost = "training state" if self.has_training_state else "KV cache"
                raise OffloadError(f"{self._failing.message} The {lost} is lost.")
            self._failing.message = None
            while self._forgotten:
                for page in self._forgotten.popleft():
                    self._discard(page)
                    self._live[page.role] -= page.size
            self._worker = threading.get_ident()
            try:
                yield
            finally:
                self._worker = None

    def new_pages(self, lengths: Sequence[int], role: Role, like: Sequence[Page]) -> list[Page]:
        """Makes pages of these sizes in bytes, outside any lease. They are kept when those that
        they are `like` would be."""
        draws = [page.draw for page in like]
        if not like:
            draws = [golden_draw(self._pages_made + index) for index in range(len(lengths))]
            self._pages_made += len(lengths)
        file = self.stripes.first_file
        pages = [Page(file, role, *each) for each in zip(lengths, draws, strict=True)]
        self.widen_ring(pages[0].size)
        self._live[role] += sum(page.size for page in pages)
        if self._live[role] > self.wanted[role]:
            self.wanted[role] = self._live[role] + self._live[role] // SLACK
            try:
                self._governor.run(self._governor.rebalance)
            except OffloadError:
                self.forget(pages)
                raise
        return pages

    def forget(self, pages: Sequence[Page]) -> None:
        """Frees the pages at the next `working`. A finalizer may call it."""
        self._forgotten.append(pages)

    def reassign(self, pages: Iterable[Page], role: Role) -> None:
        """Gives pages another role, outside any lease. `review` must follow."""
        for page in pages:
            self._live[page.role] -= page.size
            self._live[role] += page.size
            page.role = role

    def live_bytes(self, role: Role) -> int:
        return self._live[role]

    def review(self, role: Role) -> None:
        """Makes the share of a role that has no plan follow what it holds."""
        size = self._live[role]
        if not size <= self.wanted[role] <= size + 2 * size // SLACK:
            self.wanted[role] = size + size // SLACK
            self._governor.run(self._governor.rebalance)

    def widen_ring(
        self,
        page_bytes: int,
        lingering: int = 0,
        purpose: str = "Changing the weights",
        room_to_hold: int = 0,
    ) -> None:
        """Makes room for pages of this size, for `lingering` bytes that await another use, and for
        those that it will `hold`."""
        room_to_hold = max(self._room_to_hold, round_up(room_to_hold, ALIGNMENT))
        page_bytes = max(self.page_bytes, round_up(page_bytes, ALIGNMENT))
        lingering = max(self.lingering, round_up(lingering, ALIGNMENT))
        if (ring := ring_for(page_bytes) + lingering + room_to_hold) > self.residency.ring_bytes:
            self._governor.set_aside(ring - self.residency.ring_bytes, purpose)
            self.page_bytes, self.lingering = page_bytes, lingering
            self._room_to_hold = room_to_hold
            self._read_next(())
            with self._failing:
                while self._idle:
                    self._leave_ram(next(iter(self._idle)))
            self.residency.resize_ring(ring)

    def plan(self, wanted: Sequence[int], vram_room: int) -> None:
        """Says how many bytes each role will have. The governor's next `rebalance` follows it."""
        self.wanted[: len(wanted)] = map(max, wanted, self._live)
        self._vram_room = vram_room

    def resize(self, near: int, far: int = 0, spare: int = 0) -> None:
        resident_slots = self.resident_slots
        division = resident_slots.plan(self.wanted, self._vram_room, near, far, spare)
        if division == resident_slots.division:
            return
        with uninterrupted(), self._failing:
            resident_slots.division = division
            leaving = [page for page in self.kept if not resident_slots.may_stay(page)]
            for page in leaving:
                self._write_back(page)
            for page in leaving:
                self._leave_ram(page)
            resident_slots.fit_limits()
            for page in sorted(self._on_gpu, key=lambda each: (-each.role, -each.draw)):
                if not resident_slots.is_for_vram(page) or self.vram_bytes > self._vram_room:
                    self._leave_vram(page)

    def is_for_gpu(self, page: Page) -> bool:
        has_room = self.vram_bytes + page.size <= self._vram_room
        return page.on_gpu is not None or (has_room and self.resident_slots.is_for_vram(page))

    def follow(self, onward: Callable[[int], Iterable[Page]]) -> None:
        """Reads ahead in the learned order of use. `onward` gives the pages of the current use and
        of later ones, and takes how many of those uses to leave out."""
        self._following = onward
        self._read_next(onward(0))

    def expect(self, pages: Iterable[Page], reach: int = 0) -> None:
        """Reads ahead pages that will be leased next. It uses half of the ring, and `reach` more
        bytes of what is there for lingering. Without a `reach` it takes the usual one, if there
        is any, and then goes on in the learned order."""
        if self.usual_reach and not reach:
            pages = itertools.chain(pages, self._following(1))
        self._read_next(pages, reach)

    def hold(self, is_holding: bool) -> None:
        """Writes the held pages. With `is_holding`, it then holds the master weights and the
        gradients that are leased, so that further passes over a block move none of them."""
        self._is_holding = is_holding and self._room_to_hold > 0
        with self._failing:
            while self._held:
                self._write_back(self._held.pop())

    def hold_no_more(self) -> None:
        """Lets each held page go at the end of its next lease."""
        self._is_holding = False

    def gather(self, uses: Sequence[tuple[Page, Access]]) -> None:
        """Finds places in RAM for all of these pages, so that they can be leased together."""
        own = {page for page, _ in uses}
        with self._failing:
            if not self._admit_all(uses, own):  # They lie so far apart that no gap is wide enough.
                for page in (*self._idle, *self._ahead):
                    self._leave_ram(page)
                has_room = self._admit_all(uses, own)
                assert has_room, "widen_ring comes first"

    @contextmanager
    def lease(self, page: Page, access: Access, on_gpu: bool = False) -> Iterator[torch.Tensor]:
        """Yields the page's bytes, where they lie or `on_gpu`. The host waits for no copy there."""
        if page.on_gpu is None and self.is_for_gpu(page):
            self._enter_vram(page, access)
        if page.on_gpu is not None:
            page.has_data |= access is not Access.READ
            yield page.on_gpu
            return
        link, is_blank = self.link if on_gpu else None, not page.has_data
        with self._in_ram(page, access, is_for_link=link is not None) as memory:
            if link is None:
                yield memory
                return
            is_pinned = self.residency.is_pinned(page.address)
            with link.access(page, memory, is_pinned, access, is_blank) as uploaded:
                yield uploaded

    def copy_to(self, page: Page, extent: Extent) -> None:
        """Starts writing a page that is leased in RAM to this extent too."""
        self.residency.write(page, extent)

    def finish_writes(self) -> None:
        with self._failing:
            for page in (*self.kept, *self._idle, *self._ahead):
                self.residency.finish_writes(page)

    def close(self) -> None:
        if self.link:
            self.link.close()
        for page in self._on_gpu:
            page.on_gpu = None
        self.residency.close()
        self.stripes.close()

    def _has_lost_nothing(self) -> bool:
        """Whether every page has been forgotten since the failure, so that it can start again."""
        forgotten = sum(page.size for pages in self._forgotten.copy() for page in pages)
        return not self.has_training_state and forgotten == sum(self._live)

    @contextmanager
    def _in_ram(
        self, page: Page, access: Access, is_for_link: bool = False
    ) -> Iterator[torch.Tensor]:
        """Yields the page's RAM. Only the link may use it while earlier copies are under way."""
        residency, reads = self.residency, page.has_data and access is not Access.OVERWRITE
        with self._failing:
            self._idle.pop(page, None)
            self._ahead.pop(page, None)
            self._arriving.pop(page, None)
            self._held.discard(page)
            while not self._admit(page, reads):
                self._leave_ram(next(self._in_order_of_leaving()))
            address = residency.acquire(page)
            if access is not Access.READ:
                residency.finish_writes(page)
        if self.link and not is_for_link:
            self.link.wait(page, will_write=access is not Access.READ or not page.has_data)
        if not (page.has_data or is_for_link or access is Access.OVERWRITE):
            ctypes.memset(address, 0, page.extent.length)
        if access is not Access.READ:
            page.has_data = page.is_dirty = True
        try:
            yield tensor_at(address, page.extent.length)
        finally:
            page.is_leased = False
            with self._failing:
                if page.resident_slot is None:
                    self._idle[page] = None
                    if self._is_holding and page.role in (Role.WEIGHTS, Role.GRADIENTS):
                        self._held.add(page)
                    elif is_for_link and page.is_dirty:
                        self._arriving[page] = None
                    else:
                        self._write_back(page)
                self._write_arrivals()
                self._read_ahead()

    def _admit(self, page: Page, reads: bool) -> bool:
        """Gives the page a place in RAM. Returns False if it needs the ring, which has no room."""
        if page.state is not State.ABSENT:
            return True
        if (resident_slot := self.resident_slots.allocate(page)) is not None:
            self.residency.keep(page, resident_slot)
            self.kept.add(page)
        if not self.residency.create(page):
            return False
        if reads:
            if self.link:  # The GPU may not have finished with the page that had this place.
                self.link.wait(page, will_write=True)
            self.residency.load(page)
        return True

    def _in_order_of_leaving(self) -> Iterator[Page]:
        pages = itertools.chain(self._idle, reversed(self._ahead))
        return itertools.chain((each for each in pages if each not in self._held), self._held)

    def _admit_all(self, uses: Sequence[tuple[Page, Access]], own: set[Page]) -> bool:
        for page, access in uses:
            while not self._admit(page, page.has_data and access is not Access.OVERWRITE):
                others = (each for each in self._in_order_of_leaving() if each not in own)
                if (other := next(others, None)) is None:
                    return False
                self._leave_ram(other)
            if page.resident_slot is None and page not in self._ahead:
                self._idle[page] = None
        return True

    def _read_next(self, pages: Iterable[Page], reach: int = 0) -> None:
        self._reach = min(reach or self.usual_reach, self.lingering)
        self._idle |= self._ahead
        self._ahead.clear()
        self._upcoming, self._next = iter(pages if self.stripes.used_bytes else ()), None
        with self._failing:
            self._read_ahead()

    def _read_ahead(self) -> None:
        self._next = self._next or next(self._upcoming, None)
        if self._next is None:
            return
        residency = self.residency
        room = RING_PAGES * self.page_bytes // 2 + self._reach
        room -= sum(page.size for page in self._ahead)
        while room > 0 and (page := self._next or next(self._upcoming, None)):
            self._next = page
            if page.is_placed and page.has_data and not page.is_leased:
                while not self._admit(page, reads=True):
                    oldest = next((each for each in self._idle if each not in self._held), None)
                    if oldest is None or oldest.is_dirty or not residency.is_written(oldest):
                        return
                    self._leave_ram(oldest)
                is_in_place = page in self._ahead or page in self._held
                if page.resident_slot is None and not is_in_place:
                    self._idle.pop(page, None)
                    self._ahead[page] = None
                    room -= page.size
            self._next = None

    def _write_arrivals(self) -> None:
        """Writes the pages that the GPU has filled. It waits only if they crowd the ring."""
        while self.link and (oldest := next(iter(self._arriving), None)):
            has_room = sum(page.size for page in self._arriving) <= _MOST_ARRIVING * self.page_bytes
            if has_room and not self.link.has_arrived(oldest):
                return
            del self._arriving[oldest]
            self._write_back(oldest)

    def _write_back(self, page: Page) -> None:
        if not page.is_dirty:
            return
        if self.link:
            self.link.wait(page, will_write=False)
        if not page.is_placed:
            room = sum(self.resident_slots.division.limits) + self._vram_room
            # In mid-pass it is no fault of the input, as a server would say of a UsageError.
            self.scratch.require_drives(sum(self._live) - room, "`scratch`", OffloadError)
            self.stripes.place(page)
        self.residency.write(page, page.extent)
        page.is_dirty = False

    def _leave_ram(self, page: Page) -> None:
        self._write_back(page)
        self.residency.finish_writes(page)
        self._arriving.pop(page, None)
        self._idle.pop(page, None)
        self._ahead.pop(page, None)
        self._held.discard(page)
        if page.resident_slot is not None:
            self.resident_slots.free(page)
            self.kept.remove(page)
        self.residency.evict(page)

    def _enter_vram(self, page: Page, access: Access) -> None:
        assert self.link
        memory, had_data = self.link.gpu.allocate(page.extent.length), page.has_data
        if had_data and access is not Access.OVERWRITE:
            with self._in_ram(page, Access.READ) as source:
                memory.copy_(source)
        else:
            memory.zero_()
        self._discard(page)
        page.on_gpu, page.has_data = memory, had_data
        self._on_gpu.add(page)
        self.vram_bytes += page.size

    def _leave_vram(self, page: Page) -> None:
        source, had_data = page.on_gpu, page.has_data
        self._discard(page)
        if had_data and source is not None:
            with self._in_ram(page, Access.OVERWRITE) as memory:
                memory.copy_(source)

    def _discard(self, page: Page) -> None:
        page.has_data = page.is_dirty = False
        while page.writes and page.role is Role.KEYS:  # no checkpoint waits for these
            with suppress(OffloadError):
                self.residency.finish_writes(page)
        with self._failing:
            self._leave_ram(page)
        if page.is_placed:
            self.stripes.free(page)
        if page.on_gpu is not None:
            self._on_gpu.remove(page)
            self.vram_bytes -= page.size
            page.on_gpu = None
