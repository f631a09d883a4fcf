"""The prompt cache's folder: private, bounded in size, and safe to share between processes.

A file appears whole or not at all, and never changes. Any process may remove any file at any time.
"""

import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from offload.base.errors import UsageError
from offload.base.privacy import PRIVATE_FILE, PRIVATE_FOLDER, make_private
from offload.base.sizes import MB, MIB
from offload.base.staging import remove_abandoned, staging_in

DEFAULT_BYTES = 20 * 10**9
SUBFOLDER = "offload-prompts"
_DISK_SHARE = 4  # By default, it takes at most this part of the space that it could have.
_SPARE_BYTES = 256 * MB  # It leaves these free for others, such as the scratch files.
_MOST_FILES = 16384  # Every request lists them.
_OURS = re.compile(r"[0-9a-f]{32}-[1-9][0-9]{0,2}-[0-9a-f]{32}\.(kv|state)")


class PromptFolder:
    """Holds files up to a limit, and removes those that have gone unused for longest."""

    def __init__(self, parent: Path, limit_bytes: int | None = None) -> None:
        """Raises UsageError unless it can have a folder of its own in `parent`."""
        self.path, self._limit = parent.expanduser().absolute() / SUBFOLDER, limit_bytes
        self._drafts = self.path / "drafts"
        try:
            self._make()
            remove_abandoned(self._drafts)
        except OSError as error:
            raise UsageError(f"{parent} cannot hold a prompt cache: {error.strerror}.") from None

    def files(self) -> set[str]:
        with suppress(OSError):
            return set(filter(_OURS.fullmatch, os.listdir(self.path)))
        return set()

    @contextmanager
    def reading(self, name: str) -> Iterator[BinaryIO]:
        descriptor = os.open(self.path / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
                raise PermissionError(f"{name} is not a plain file of this user's")
            with open(descriptor, "rb", closefd=False) as source:
                yield source
        finally:
            os.close(descriptor)

    def read_ahead(self, name: str) -> None:
        """Has the system start to read a file, without waiting for it."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError), self.reading(name) as source:
                # Linux cuts each such request short at the drive's window for reading ahead.
                for start in range(0, os.fstat(source.fileno()).st_size, MIB):
                    os.posix_fadvise(source.fileno(), start, MIB, os.POSIX_FADV_WILLNEED)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.path / name).unlink()

    def drafting(self) -> AbstractContextManager[Path]:
        """Returns a place for unfinished files, which the next writer clears after a kill."""
        self._make()  # The user may have deleted it meanwhile.
        return staging_in(self._drafts)

    @contextmanager
    def creating(self, drafts: Path, name: str) -> Iterator[BinaryIO]:
        descriptor = os.open(drafts / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE_FILE)
        with open(descriptor, "wb") as output:
            yield output
            output.flush()
            if hasattr(os, "posix_fadvise"):  # The weights have more use for the page cache.
                os.fdatasync(descriptor)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        (drafts / name).replace(self.path / name)

    def make_room(self, sizes: Mapping[str, int]) -> list[str]:
        """Takes a sequence's files in order, with their sizes. It makes room for as many of the
        first as can fit, and returns those of them that are missing."""
        found = self._statuses()
        held = sum(each.st_size for each in found.values())
        available = held + shutil.disk_usage(self.path).free - _SPARE_BYTES
        limit = self._limit or min(DEFAULT_BYTES, available // _DISK_SHARE)
        room, kept = min(limit, available), list[str]()
        for name, nbytes in [*sizes.items()][:_MOST_FILES]:
            nbytes = found[name].st_size if name in found else nbytes
            if nbytes > room:
                break
            kept.append(name)
            room -= nbytes
        # A file is of no use without those before it, so it counts as a little older.
        now = time.time_ns()
        for index, name in enumerate(kept):
            with suppress(OSError):
                os.utime(self.path / name, ns=(now, now - 1000 * index), follow_symlinks=False)
        others = sorted(found.keys() - set(kept), key=lambda each: -found[each].st_mtime_ns)
        for count, name in enumerate(others, len(kept) + 1):
            room -= found[name].st_size
            if room < 0 or count > _MOST_FILES:
                self.remove(name)
        return [each for each in kept if each not in found]

    def _statuses(self) -> dict[str, os.stat_result]:
        found = {}
        for name in self.files():
            with suppress(FileNotFoundError):
                found[name] = (self.path / name).lstat()
        return found

    def _make(self) -> None:
        for each in (self.path.parent, self.path):
            each.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        if self.path.is_symlink() or self.path.stat().st_uid != os.geteuid():
            raise UsageError(f"{self.path} is a link or another user's. Choose another folder.")
        make_private(self.path)
        self._drafts.mkdir(PRIVATE_FOLDER, exist_ok=True)
