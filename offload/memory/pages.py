"""The policy for bytes that change: master weights, gradients, moments and saved activations.

Each role gets a share of VRAM and of RAM, spread evenly over its pages. The other pages lie in a
scratch file, and pass through a ring that reads ahead and writes behind.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, IntEnum, auto
from pathlib import Path

import torch

from offload.base.device import Event, Gpu
from offload.base.errors import OffloadError
from offload.base.interrupts import uninterrupted
from offload.base.native import tensor_at
from offload.base.sizes import MIB, format_size, round_up
from offload.memory.allocator import FreeList
from offload.memory.governor import Governor
from offload.memory.page_link import PageLink
from offload.memory.residency import Residency, State, Unit
from offload.storage.files import ALIGNMENT, Extent
from offload.storage.scratch import WritableFile, is_in_ram

PAGE_BYTES = 8 * MIB  # at most; fewer rows than this would slow the products down
RING_PAGES = 12  # five leases at once leave room for a sixth, wherever they lie
_GOLDEN_RATIO = 0.6180339887498949
_SLACK = 16  # RAM is divided anew only for a gain of this part


class Role(IntEnum):
    """From most to least traffic for a byte, which is the order of keeping them."""

    WEIGHTS = 0
    ACTIVATIONS = 1
    GRADIENTS = 2
    MOMENTS = 3


class Access(Enum):
    READ = auto()
    UPDATE = auto()
    OVERWRITE = auto()


class Page(Unit):
    __slots__ = ("copied", "draw", "has_data", "is_dirty", "on_gpu", "place", "role")

    def __init__(self, file: WritableFile, role: Role, length: int, draw: float) -> None:
        super().__init__(Extent(file, 0, length))
        self.role = role
        self.draw = draw  # it is kept if this is within its role's share
        self.has_data = False  # or else it is all zeros
        self.is_dirty = False
        self.place: int | None = None  # in the file
        self.on_gpu: torch.Tensor | None = None
        self.copied: Event | None = None  # after the latest copy from its place in RAM


def divide(room: int, wanted: Sequence[int]) -> list[int]:
    """What each role gets of a tier."""
    return [max(0, min(length, room - sum(wanted[:role]))) for role, length in enumerate(wanted)]


class Pager:
    """Everything but `forget` happens within `working`, or within the governor's `run`."""

    def __init__(self, governor: Governor, folder: Path, gpu: Gpu | None) -> None:
        self.folder, self.link = folder, gpu and PageLink(gpu)
        self._governor, self._can_spill = governor, not is_in_ram(folder)
        self._file, self._places = WritableFile.scratch(folder), FreeList(2**62)
        ring = RING_PAGES * round_up(PAGE_BYTES, ALIGNMENT)
        self.residency = Residency(governor.budget.ceiling, ring, gpu)
        self._homes, self._touched = FreeList(0), 0
        self._kept: set[Page] = set()
        self._on_gpu: set[Page] = set()
        self._idle: dict[Page, None] = {}  # in the ring, the longest unused first
        self._ahead: dict[Page, None] = {}  # in the ring, in the order that they will be used
        self._upcoming: Iterator[Page] = iter(())
        self._next: Page | None = None  # taken from those, and waiting for room
        self._forgotten: deque[Sequence[Page]] = deque()
        self._live, self.wanted = [0] * len(Role), [0] * len(Role)
        self._vram_shares, self._ram_shares = [0.0] * len(Role), [0.0] * len(Role)
        self._vram_room = self.vram_bytes = self.spilled_bytes = self._pages_made = 0
        self._worker: int | None = None
        self._failure: OffloadError | None = None
        governor.pager = self

    @property
    def held_bytes(self) -> int:
        return self._touched + self.residency.ring_bytes

    @property
    def scratch_bytes(self) -> int:
        return self._file.size

    @contextmanager
    def working(self) -> Iterator[None]:
        """An update that was cut short could be neither finished nor undone."""
        if self._worker == threading.get_ident():
            yield
            return
        with self._governor.alone(), uninterrupted():
            if self._failure:
                raise OffloadError(f"{self._failure} The training state is lost.")
            while self._forgotten:
                self._discard_all(self._forgotten.popleft())
            self._worker = threading.get_ident()
            try:
                yield
            finally:
                self._worker = None

    def new_pages(self, lengths: Sequence[int], role: Role, like: Sequence[Page]) -> list[Page]:
        """Not during a lease. They are kept when those that they are `like` would be."""
        numbers = range(self._pages_made, self._pages_made + len(lengths) * (not like))
        draws = [page.draw for page in like] or [each * _GOLDEN_RATIO % 1 for each in numbers]
        pages = [Page(self._file, role, *each) for each in zip(lengths, draws, strict=True)]
        self._pages_made = numbers.stop
        self.widen_ring(pages[0].size)
        self._live[role] += sum(page.size for page in pages)
        if self._live[role] > self.wanted[role]:
            self.wanted[role] = self._live[role] + self._live[role] // _SLACK
            self._governor.run(self._governor.rebalance)
        return pages

    def forget(self, pages: Sequence[Page]) -> None:
        """Safe to call from a finalizer."""
        self._forgotten.append(pages)

    def widen_ring(self, page_bytes: int) -> None:
        if (ring := RING_PAGES * round_up(page_bytes, ALIGNMENT)) > self.residency.ring_bytes:
            self._governor.raise_least(ring - self.residency.ring_bytes, "Changing the weights")
            self.expect(())
            while self._idle:
                self._leave_ram(next(iter(self._idle)))
            self.residency.resize_ring(ring)

    def plan(self, wanted: Sequence[int], vram_room: int) -> None:
        """Says how many bytes each role will have. The governor's next `rebalance` follows it."""
        self.wanted = [max(pair) for pair in zip(wanted, self._live, strict=True)]
        self._vram_room = vram_room

    def resize(self, room: int) -> int:
        """Gives how much of that room it takes, besides the ring."""
        in_vram = divide(self._vram_room, self.wanted)
        rest = [length - part for length, part in zip(self.wanted, in_vram, strict=True)]
        holes = sum(rest) // _SLACK + self.residency.ring_bytes // 4
        limit, capacity = min(room, sum(rest) + 2 * holes), self._homes.capacity
        if capacity <= limit <= capacity + holes < room:
            limit = capacity
        shares = [
            [part / length if length else 0 for part, length in zip(each, self.wanted, strict=True)]
            for each in (in_vram, divide(limit, rest))
        ]
        if (limit, shares) == (self._homes.capacity, [self._vram_shares, self._ram_shares]):
            return limit
        self._vram_shares, self._ram_shares = shares
        with uninterrupted():
            self._resize_homes(limit)
            for page in sorted(self._on_gpu, key=lambda each: (-each.role, -each.draw)):
                if not self._belongs_in_vram(page) or self.vram_bytes > self._vram_room:
                    self._leave_vram(page)
        return limit

    def is_for_gpu(self, page: Page) -> bool:
        has_room = self.vram_bytes + page.size <= self._vram_room
        return page.on_gpu is not None or (has_room and self._belongs_in_vram(page))

    def expect(self, pages: Iterable[Page]) -> None:
        """These will probably be leased next, in this order."""
        self._idle |= self._ahead
        self._ahead.clear()
        self._upcoming, self._next = iter(pages if self.spilled_bytes else ()), None
        with self._failing():
            self._read_ahead()

    @contextmanager
    def lease(self, page: Page, access: Access) -> Iterator[torch.Tensor]:
        """The page's bytes, in VRAM or in RAM."""
        if page.on_gpu is None and self.is_for_gpu(page):
            self._enter_vram(page, access)
        if page.on_gpu is not None:
            page.has_data |= access is not Access.READ
            yield page.on_gpu
            return
        with self._in_ram(page, access) as memory:
            yield memory

    def copy_to(self, page: Page, extent: Extent) -> None:
        """During a lease in RAM: starts writing the page there too."""
        self.residency.write(page, extent)

    def finish_writes(self) -> None:
        with self._failing():
            for page in (*self._kept, *self._idle, *self._ahead):
                self.residency.finish_writes(page)

    def close(self) -> None:
        if self.link:
            self.link.close()
        for page in self._on_gpu:
            page.on_gpu = None
        self.residency.close()
        self._file.close()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OffloadError as error:
            self._failure = error
            raise

    @contextmanager
    def _in_ram(self, page: Page, access: Access) -> Iterator[torch.Tensor]:
        residency, reads = self.residency, page.has_data and access is not Access.OVERWRITE
        with self._failing():
            self._idle.pop(page, None)
            self._ahead.pop(page, None)
            while not self._admit(page, reads):
                self._leave_ram(next(iter(self._idle) if self._idle else reversed(self._ahead)))
            address = residency.acquire(page)
            if access is not Access.READ:
                self._quieten(page)
        if not page.has_data and access is not Access.OVERWRITE:
            ctypes.memset(address, 0, page.extent.length)
        if access is not Access.READ:
            page.has_data = page.is_dirty = True
        try:
            yield tensor_at(address, page.extent.length)
        finally:
            page.is_leased = False
            with self._failing():
                if page.home is None:
                    self._idle[page] = None
                    self._write_back(page)
                self._read_ahead()

    def _admit(self, page: Page, reads: bool) -> bool:
        """False if the page needs the ring, which has no room."""
        if page.state is not State.ABSENT:
            return True
        if self._belongs_in_ram(page) and (home := self._homes.allocate(page.size)) is not None:
            self.residency.keep(page, home)
            self._kept.add(page)
            self._touched = max(self._touched, home + page.size)
        return self.residency.prefetch(page) if reads else self.residency.create(page)

    def _read_ahead(self) -> None:
        residency = self.residency
        room = residency.ring_bytes // 2 - sum(page.size for page in self._ahead)
        while room > 0 and (page := self._next or next(self._upcoming, None)):
            self._next = page
            if page.place is not None and page.has_data and not page.is_leased:
                while not self._admit(page, reads=True):
                    oldest = next(iter(self._idle), None)
                    if oldest is None or not residency.is_written(oldest):
                        return
                    self._leave_ram(oldest)
                if page.home is None and page not in self._ahead:
                    self._idle.pop(page, None)
                    self._ahead[page] = None
                    room -= page.size
            self._next = None

    def _write_back(self, page: Page) -> None:
        if not page.is_dirty:
            return
        if page.place is None:
            if not self._can_spill and self._live_bytes_exceed_budget():
                raise OffloadError(
                    f"The scratch folder {self.folder} is in RAM, so it counts against the budget, "
                    f"which cannot hold {format_size(sum(self._live))} of training state. Choose "
                    "a `scratch` on a drive."
                )
            place = self._places.allocate(page.size)
            assert place is not None
            self._file.reserve(place + page.size)
            page.place, page.extent = place, Extent(self._file, place, page.extent.length)
            self.spilled_bytes += page.size
        self.residency.write(page, page.extent)
        page.is_dirty = False

    def _live_bytes_exceed_budget(self) -> bool:
        return sum(self._live) > self._homes.capacity + self._vram_room

    def _quieten(self, page: Page) -> None:
        """Waits for whatever still reads the page's RAM."""
        self.residency.finish_writes(page)
        if page.copied:
            page.copied.wait()
            page.copied = None

    def _leave_ram(self, page: Page) -> None:
        self._quieten(page)
        self._idle.pop(page, None)
        self._ahead.pop(page, None)
        if page.home is not None:
            self._homes.free(page.home, page.size)
            self._kept.remove(page)
        self.residency.evict(page)

    def _resize_homes(self, limit: int) -> None:
        leaving = [
            page
            for page in self._kept
            if (page.home or 0) + page.size > limit or not self._belongs_in_ram(page)
        ]
        with self._failing():
            for page in leaving:
                self._write_back(page)
            for page in leaving:
                self._leave_ram(page)
        if limit != self._homes.capacity:
            self.residency.release_homes(limit, self.residency.homes.capacity, unpins_all=True)
            self.residency.pin_homes([0, limit])
            self._homes.resize(limit)
            self._touched = limit if self.link else min(self._touched, limit)

    def _belongs_in_vram(self, page: Page) -> bool:
        return page.draw < self._vram_shares[page.role]

    def _belongs_in_ram(self, page: Page) -> bool:
        return page.draw < self._vram_shares[page.role] + self._ram_shares[page.role]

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

    def _discard_all(self, pages: Sequence[Page]) -> None:
        for page in pages:
            self._discard(page)
            self._live[page.role] -= page.size

    def _discard(self, page: Page) -> None:
        with self._failing():
            self._leave_ram(page)
        if page.place is not None:
            self._places.free(page.place, page.size)
            self.spilled_bytes -= page.size
        if page.on_gpu is not None:
            self._on_gpu.remove(page)
            self.vram_bytes -= page.size
        page.place = page.on_gpu = None
        page.has_data = page.is_dirty = False
