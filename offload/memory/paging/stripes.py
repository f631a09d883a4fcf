"""Scratch space on one drive or several, which share the pages in proportion to their rates."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from offload.base.errors import OffloadError, UsageError
from offload.base.folders import cache_folder, nearest_existing, parse_paths
from offload.base.sizes import format_size
from offload.machine.probes.training import DriveRates, drive_rates
from offload.memory.allocator import FreeList
from offload.memory.paging.page import Page
from offload.storage.files import Extent, File
from offload.storage.scratch import WritableFile, is_in_ram

Folders = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Scratch:
    """The folders in which pages that fit in no memory are stored."""

    folders: tuple[Path, ...]

    @classmethod
    def of(cls, folders: "Folders | Scratch | None") -> "Scratch":
        if isinstance(folders, Scratch):
            return folders
        return cls(parse_paths("scratch", folders) or (cache_folder(),))

    @cached_property
    def in_ram(self) -> Path | None:
        return next(filter(is_in_ram, self.folders), None)

    @cached_property
    def shares(self) -> list[float]:
        """Each folder's share of the pages, by how fast its drive reads and then writes one."""
        if len(self.folders) == 1:
            return [1.0]
        speeds = [1 / (1 / each.read + 1 / each.write) for each in self._own_rates]
        return [speed / sum(speeds) for speed in speeds]

    @property
    def rates(self) -> DriveRates:
        """The rates of all the drives together, set by the one that finishes its share last."""
        pairs = [*zip(self._own_rates, self.shares, strict=True)]
        return DriveRates(*(min(own[kind] / share for own, share in pairs) for kind in range(2)))

    @property
    def free_bytes(self) -> int:
        """The bytes that can be stored before the first drive is full."""
        rooms = (shutil.disk_usage(nearest_existing(each)).free for each in self.folders)
        parts = zip(rooms, self._neighbours, self.shares, strict=True)
        return int(min(room / count / share for room, count, share in parts))

    def uses(self, nbytes: int) -> list[tuple[Path, int, str]]:
        """Returns each folder's part of these bytes, as `require_spaces` takes them."""
        shares = self.shares if nbytes > 0 else [0.0] * len(self.folders)
        return [(f, int(s * nbytes), "scratch") for f, s in zip(self.folders, shares, strict=True)]

    def require_drives(
        self, spilled: int, option: str, kind: type[OffloadError] = UsageError
    ) -> None:
        if spilled > 0 and self.in_ram:
            raise kind(
                f"The scratch folder {self.in_ram} is in RAM, so it counts against the budget, "
                f"which is {format_size(spilled)} short. Choose a {option} on a drive."
            )

    @cached_property
    def _neighbours(self) -> list[int]:
        """For each folder, how many are on its drive."""
        devices = [nearest_existing(each).stat().st_dev for each in self.folders]
        return [devices.count(device) for device in devices]

    @cached_property
    def _own_rates(self) -> list[DriveRates]:
        pairs = zip(map(drive_rates, self.folders), self._neighbours, strict=True)
        return [DriveRates(rates.read / count, rates.write / count) for rates, count in pairs]


class Stripe:
    def __init__(self, folder: Path, share: float) -> None:
        self.file, self.places = WritableFile.scratch(folder), FreeList(2**62)
        self.share, self.used = share, 0


class Stripes:
    """Pages get their places in the order of their use, so the drives take turns."""

    def __init__(self, scratch: Scratch) -> None:
        stripes = map(Stripe, scratch.folders, scratch.shares)
        self.by_file: dict[File, Stripe] = {each.file: each for each in stripes}
        self.first_file = next(iter(self.by_file))

    @property
    def used_bytes(self) -> int:
        return sum(each.used for each in self.by_file.values())

    @property
    def file_bytes(self) -> int:
        return sum(each.file.size for each in self.by_file.values())

    def place(self, page: Page) -> None:
        stripe = min(self.by_file.values(), key=lambda each: (each.used + page.size) / each.share)
        offset = stripe.places.allocate(page.size)
        assert offset is not None
        stripe.file.reserve(offset + page.size)
        stripe.used += page.size
        page.is_placed, page.extent = True, Extent(stripe.file, offset, page.extent.length)

    def free(self, page: Page) -> None:
        stripe = self.by_file[page.extent.file]
        stripe.places.free(page.extent.offset, page.size)
        stripe.used -= page.size
        page.is_placed = False

    def close(self) -> None:
        for each in self.by_file.values():
            each.file.close()
