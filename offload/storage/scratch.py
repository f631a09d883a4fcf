"""Files that offload writes. A scratch file has no name, so no crash can leave it behind."""

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from offload.base.errors import OffloadError, explaining_os_errors
from offload.base.folders import file_system_of, nearest_existing
from offload.base.privacy import PRIVATE_FOLDER
from offload.base.sizes import MIB
from offload.storage.files import ALIGNMENT, LocalFile, move_fully

_GROWTH_BYTES = 64 * MIB


class WritableFile(LocalFile):
    """A file that is both read and written, such as one for spilled tensors."""

    mode = os.O_RDWR

    @classmethod
    def scratch(cls, folder: Path) -> "WritableFile":
        with _nameless(folder) as (output, path, name):
            output.truncate(ALIGNMENT)  # for the trial of direct reads
            return cls(path, name)

    def reserve(self, size: int, ahead: int = _GROWTH_BYTES) -> None:
        """Takes the space now, so that a full disk shows here. Writes that extend a file would
        also wait for each other."""
        if size > self.size:
            size += min(size, ahead)
            try:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(self.descriptor, 0, size)
                else:  # on macOS a full disk shows only at the write
                    os.ftruncate(self.descriptor, size)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    self.check(error.errno or errno.EIO)
            self.size = size

    def write(self, offset: int, data: memoryview) -> None:
        """Writes through the page cache, so nothing need be aligned."""
        self.check(move_fully(self._buffered, offset, data, len(data), writes=True))

    def check(self, status: int) -> None:
        if status:
            reason = os.strerror(status) if status > 0 else "it was cut short"
            raise OffloadError(f"Cannot use {self.name}: {reason}.")


def write_scratch(folder: Path, chunks: Iterable[bytes | memoryview]) -> LocalFile:
    with _nameless(folder) as (output, path, name):
        output.writelines(chunks)
        output.flush()
        os.fsync(output.fileno())
        file = LocalFile(path, name)
    file.forget_cached(0, file.size)
    return file


@contextmanager
def _nameless(folder: Path) -> Iterator[tuple[BinaryIO, Path, str]]:
    """Yields an unlinked file, a path that opens it again meanwhile, and its name for messages."""
    name = f"a scratch file in {folder}"
    with explaining_os_errors(f"Cannot write {name}"):
        folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as output:
            yield output, Path(f"/dev/fd/{output.fileno()}"), name


def is_in_ram(folder: Path) -> bool:
    return file_system_of(nearest_existing(folder)) in ("tmpfs", "ramfs")
