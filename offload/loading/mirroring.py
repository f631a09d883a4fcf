"""Finds a checkpoint's files in the folders that mirror it, and checks that they are the same."""

import os
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub.utils import tqdm

from offload.base.errors import CheckpointError
from offload.base.sizes import MIB
from offload.machine.probes.cache import cached
from offload.machine.probes.host import read_rate
from offload.storage.files import LocalFile
from offload.storage.mirrors import Drive, Mirrors

_COMPARED_BYTES = 4 * MIB
_PROBE_BYTES = 32 * MIB
PROBE_SECONDS = 1.0  # the longest that a drive's rate is measured for


class Mirroring:
    """A checkpoint's files, their copies on other drives, and the rate of each drive."""

    def __init__(self, files: Sequence[LocalFile], places: Sequence[Path]) -> None:
        """Each place is a folder with copies of the files, or the copy of the only one."""
        self._sets = [[*files], *([_copy_of(file, place) for file in files] for place in places)]
        self._drives = {own[0].device: Drive(_rate_of(own)) for own in self._sets}

    @property
    def gain(self) -> float:
        """The read rate of all the drives, as a multiple of that of the checkpoint's own."""
        rates = [each.rate for each in self._drives.values()]
        return sum(rates) / rates[0]

    def start(self) -> list[LocalFile]:
        """Checks the copies, makes the files share their reads with them, and returns them."""
        # Copies on one drive take equal turns.
        drives = [Drive(self._drives[own[0].device].rate) for own in self._sets]
        for file, *copies in zip(*self._sets, strict=True):
            for copy in copies:
                _require_same(file, copy)
            file.mirrors = Mirrors([*zip((file, *copies), drives, strict=True)])
        return [file for own in self._sets[1:] for file in own]


def _copy_of(file: LocalFile, place: Path) -> LocalFile:
    path = place if place.is_file() else place / file.path.name
    if not path.is_file():
        raise CheckpointError(f"The mirror {place} has no {file.path.name}. Copy it there.")
    if (copy := LocalFile(path)).size != file.size:
        raise _differs(file, copy)
    return copy


def _rate_of(files: Sequence[LocalFile]) -> float:
    def measure(_: int) -> dict[str, float]:
        return {"read": read_rate(files, _PROBE_BYTES, PROBE_SECONDS)}

    return cached(f"reads from drive {files[0].device}", 0, measure, ("read",), False)["read"]


def _require_same(file: LocalFile, copy: LocalFile) -> None:
    """Compares every byte, since a stale copy would change the answer. The result is remembered
    until either file changes."""

    def compare(_: int) -> dict[str, float]:
        options = {"unit": "B", "unit_scale": True, "disable": None, "leave": False}
        with tqdm(desc="Checking the mirror", total=file.size, **options) as bar:
            for start in range(0, file.size, _COMPARED_BYTES):
                if file.read(start, _COMPARED_BYTES) != copy.read(start, _COMPARED_BYTES):
                    raise _differs(file, copy)
                for each in (file, copy):
                    each.forget_cached(start, _COMPARED_BYTES)
                bar.update(_COMPARED_BYTES)
        return {"same": 1}

    states = [os.fstat(each.descriptor) for each in (file, copy)]
    names = [(each.st_dev, each.st_ino, each.st_size, each.st_ctime_ns) for each in states]
    cached(f"copies {names}", 0, compare, ("same",), False)


def _differs(file: LocalFile, copy: LocalFile) -> CheckpointError:
    return CheckpointError(f"The mirror {copy.name} differs from {file.name}. Copy it again.")
