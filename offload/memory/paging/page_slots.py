"""Which pages are kept in VRAM, in RAM and on CXL, and their places in the last two."""

from collections.abc import Sequence
from typing import NamedTuple

from offload.base.sizes import round_up
from offload.machine.arena import SLAB_BYTES
from offload.memory.allocator import FreeList
from offload.memory.paging.page import Page, Role, divide, divide_host
from offload.memory.residency import Residency

SLACK = 16  # a tier is divided anew only for a gain of this part


class Division(NamedTuple):
    """A page is on the first tier whose edge, for its role, is above its draw."""

    limits: tuple[int, int]  # of RAM and of CXL
    vram_edges: list[float]
    ram_edges: list[float]
    cxl_edges: list[float]


class _Zone:
    def __init__(self, start: int, end: int, is_pinned: bool) -> None:
        self.start, self.end, self.is_pinned = start, end, is_pinned
        self.places, self.touched = FreeList(0), 0

    def steady(self, room: int, wanted: int, holes: int) -> int:
        """Its next limit. A change unpins all of it, so a small one is not made."""
        limit, capacity = min(room, wanted), self.places.capacity
        return capacity if capacity <= limit <= capacity + holes < room else limit


def arena_bytes(ram: int, cxl: int) -> int:
    return round_up(ram, SLAB_BYTES) + cxl


class PageSlots:
    """RAM's pages lie at the start of the residency's arena, and CXL's at its end."""

    def __init__(self, residency: Residency, ram_ceiling: int) -> None:
        self._residency, cxl = residency, residency.cxl
        border, end = round_up(ram_ceiling, SLAB_BYTES), residency.resident_slots.capacity
        self._ram = _Zone(0, border, bool(residency.pins))
        self._cxl = _Zone(border, end, bool(residency.pins and cxl and cxl.budget.can_pin))
        if cxl:
            cxl.become([(border, round_up(end, SLAB_BYTES))])
        self.division = Division((0, 0), *([0.0] * len(Role) for _ in range(3)))

    @property
    def held_bytes(self) -> int:
        return self._ram.touched + self._cxl.touched

    @property
    def cxl_bytes(self) -> int:
        return self._cxl.touched

    def plan(
        self, wanted: Sequence[int], vram_room: int, room: int, cxl_room: int, spare: int
    ) -> Division:
        """`spare` is the part of the two rooms that no weight wants."""
        in_vram = [*divide(vram_room, wanted[: Role.PREFIXES]), 0]
        rest = [length - part for length, part in zip(wanted, in_vram, strict=True)]
        busy = sum(rest[: Role.PREFIXES])
        spare = (spare - self._residency.ring_bytes // 2) * SLACK // (SLACK + 2) - busy
        rest[Role.PREFIXES] = max(0, min(rest[Role.PREFIXES], spare))
        holes = sum(rest) // SLACK + self._residency.ring_bytes // 4 * any(rest)
        ram, cxl = self._ram.steady(room, sum(rest) + 2 * holes, holes), 0
        if ram < sum(rest):
            slabs = round_up(sum(rest) + 2 * holes - ram, SLAB_BYTES)
            cxl = self._cxl.steady(cxl_room // SLAB_BYTES * SLAB_BYTES, slabs, holes)
        parts = [*zip(in_vram, *divide_host(ram, cxl, rest), wanted, strict=True)]
        edges = ([sum(each[:tiers]) / max(1, each[-1]) for each in parts] for tiers in (1, 2, 3))
        return Division((ram, cxl), *edges)

    def is_for_vram(self, page: Page) -> bool:
        return page.draw < self.division.vram_edges[page.role]

    def is_kept(self, page: Page) -> bool:
        """On any tier but the drive."""
        return page.draw < self.division.cxl_edges[page.role]

    def is_on_cxl(self, page: Page) -> bool:
        return page.resident_slot is not None and page.resident_slot >= self._cxl.start

    def may_stay(self, page: Page) -> bool:
        """In its home, under the latest division."""
        zone, limit = self._zone_of(page), self.division.limits[self.is_on_cxl(page)]
        is_within = (page.resident_slot or 0) + page.size <= zone.start + limit
        return is_within and self.is_kept(page)

    def allocate(self, page: Page) -> int | None:
        """A home, if it is to have one. Either tier is better than the drive."""
        if not self.is_kept(page):
            return None
        is_near = page.draw < self.division.ram_edges[page.role]
        for zone in (self._ram, self._cxl) if is_near else (self._cxl, self._ram):
            if (place := zone.places.allocate(page.size)) is not None:
                zone.touched = max(zone.touched, place + page.size)
                return zone.start + place
        return None

    def free(self, page: Page) -> None:
        zone = self._zone_of(page)
        zone.places.free((page.resident_slot or 0) - zone.start, page.size)

    def fit_limits(self) -> None:
        """Once the pages that may not stay have left."""
        for zone, limit in zip((self._ram, self._cxl), self.division.limits, strict=True):
            if limit != zone.places.capacity:
                self._residency.release_slots(zone.start + limit, zone.end, unpins_from=zone.start)
                if zone.is_pinned:
                    self._residency.pin_slots([zone.start, zone.start + limit])
                zone.places.resize(limit)
                zone.touched = limit if zone.is_pinned else min(zone.touched, limit)

    def _zone_of(self, page: Page) -> _Zone:
        return self._cxl if self.is_on_cxl(page) else self._ram
