"""Which pages are kept in VRAM, in RAM and on the far tier, and their places in the last two."""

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

    limits: tuple[int, int]  # the bytes of RAM and of the far tier
    vram_edges: list[float]
    ram_edges: list[float]
    far_edges: list[float]


class _Region:
    def __init__(self, start: int, end: int, is_pinned: bool) -> None:
        self.start, self.end, self.is_pinned = start, end, is_pinned
        self.places, self.touched = FreeList(0), 0

    def steady(self, room: int, wanted: int, holes: int) -> int:
        """Returns its next limit. A change unpins all of it, so a small one is not made."""
        limit, capacity = min(room, wanted), self.places.capacity
        return capacity if capacity <= limit <= capacity + holes < room else limit


def arena_bytes(ram: int, far: int) -> int:
    return round_up(ram, SLAB_BYTES) + far


class PageSlots:
    """RAM's pages lie at the start of the residency's arena, and the far tier's at its end."""

    def __init__(self, residency: Residency, ram_ceiling: int) -> None:
        self._residency = residency
        border, end = round_up(ram_ceiling, SLAB_BYTES), residency.resident_slots.capacity
        has_gpu = residency.pins is not None
        self._ram = _Region(0, border, has_gpu)
        self._far = _Region(border, end, has_gpu and residency.far.can_pin)
        residency.far.hold([(border, end)], round_up(end, SLAB_BYTES) - border)
        self.division = Division((0, 0), *([0.0] * len(Role) for _ in range(3)))

    @property
    def held_bytes(self) -> int:
        return self._ram.touched + self._far.touched

    @property
    def far_bytes(self) -> int:
        return self._far.touched

    def plan(
        self, wanted: Sequence[int], vram_room: int, room: int, far_room: int, spare: int
    ) -> Division:
        """Divides the rooms among the bytes that each role has `wanted`. No weight wants `spare`
        bytes of RAM and the far tier."""
        in_vram = [*divide(vram_room, wanted[: Role.PREFIXES]), 0]
        rest = [nbytes - part for nbytes, part in zip(wanted, in_vram, strict=True)]
        busy = sum(rest[: Role.PREFIXES])
        spare = (spare - self._residency.ring_bytes // 2) * SLACK // (SLACK + 2) - busy
        rest[Role.PREFIXES] = max(0, min(rest[Role.PREFIXES], spare))
        holes = sum(rest) // SLACK + (self._residency.ring_bytes // 4 if any(rest) else 0)
        ram, far = self._ram.steady(room, sum(rest) + 2 * holes, holes), 0
        if ram < sum(rest):
            slabs = round_up(sum(rest) + 2 * holes - ram, SLAB_BYTES)
            far = self._far.steady(far_room // SLAB_BYTES * SLAB_BYTES, slabs, holes)
        parts = [*zip(in_vram, *divide_host(ram, far, rest), wanted, strict=True)]
        edges = ([sum(each[:tiers]) / max(1, each[-1]) for each in parts] for tiers in (1, 2, 3))
        return Division((ram, far), *edges)

    def is_for_vram(self, page: Page) -> bool:
        return page.draw < self.division.vram_edges[page.role]

    def is_kept(self, page: Page) -> bool:
        """Whether the page belongs on any tier but the drive."""
        return page.draw < self.division.far_edges[page.role]

    def _is_far(self, page: Page) -> bool:
        return page.resident_slot is not None and page.resident_slot >= self._far.start

    def may_stay(self, page: Page) -> bool:
        """Whether the page may keep its resident slot under the latest division."""
        region, limit = self._region_of(page), self.division.limits[self._is_far(page)]
        is_within = (page.resident_slot or 0) + page.size <= region.start + limit
        return is_within and self.is_kept(page)

    def allocate(self, page: Page) -> int | None:
        """Returns a resident slot, if the page is to have one. Either tier beats the drive."""
        if not self.is_kept(page):
            return None
        is_near = page.draw < self.division.ram_edges[page.role]
        for region in (self._ram, self._far) if is_near else (self._far, self._ram):
            if (place := region.places.allocate(page.size)) is not None:
                region.touched = max(region.touched, place + page.size)
                return region.start + place
        return None

    def free(self, page: Page) -> None:
        region = self._region_of(page)
        region.places.free((page.resident_slot or 0) - region.start, page.size)

    def fit_limits(self) -> None:
        """Resizes both regions, once the pages that may not stay have left."""
        for region, limit in zip((self._ram, self._far), self.division.limits, strict=True):
            if limit != region.places.capacity:
                end = region.start + limit
                self._residency.release_slots(end, region.end, unpins_from=region.start)
                if region.is_pinned:
                    self._residency.pin_slots([region.start, end])
                region.places.resize(limit)
                region.touched = limit if region.is_pinned else min(region.touched, limit)

    def _region_of(self, page: Page) -> _Region:
        return self._far if self._is_far(page) else self._ram
