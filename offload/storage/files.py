"""Open checkpoint files, and the byte ranges in them."""

import errno
import fcntl
import io
import math
import mmap
import os
import stat
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from offload.base.errors import CheckpointError, ReadError, explaining_os_errors
from offload.formats.encodings import Encoding
from offload.storage.mirrors import Mirrors

ALIGNMENT = 4096  # bytes, for a direct read's offset, length and address
END_OF_FILE = -1  # a read's status, beside 0 and the errno values
_MOST_AT_ONCE = 2**30  # macOS refuses a transfer of 2 GiB, where Linux shortens it


class File(ABC):
    """A local or remote file, with enough of an interface to parse its header."""

    name: str
    size: int
    claims: object = None  # the locks that keep it in a cache, for as long as it is open
    step_bytes = 1  # A shorter read costs as much as one of this size.

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """Returns these bytes, or as many of them as the file has."""


class Unwritten(File):
    """Stands in for a file in a plan."""

    def __init__(self, name: str) -> None:
        self.name, self.size = name, 0

    def read(self, offset: int, length: int) -> bytes:
        return b""


class ReadableFile(File):
    """A file that can be read straight into memory, which a remote one cannot."""

    @abstractmethod
    def read_into(self, offset: int, target: memoryview) -> None: ...

    def read(self, offset: int, length: int) -> bytes:
        data = bytearray(max(0, min(length, self.size - offset)))
        self.read_into(offset, memoryview(data))
        return bytes(data)


class Extent(NamedTuple):
    """A range of bytes in a file."""

    file: File
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor in a file. `extent` runs from its first element to its last."""

    extent: Extent
    encoding: Encoding
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    columns: Callable[[], torch.Tensor] | None = None  # gives each stored column's true index

    @classmethod
    def contiguous(
        cls, extent: Extent, encoding: Encoding, shape: tuple[int, ...]
    ) -> "StoredTensor":
        return cls(extent, encoding, shape, contiguous_stride(shape))

    @property
    def is_contiguous(self) -> bool:
        return self.stride == contiguous_stride(self.shape)


def truncated(file: File, expected: int) -> CheckpointError:
    return CheckpointError(
        f"{file.name} is truncated: it has {file.size} bytes, and its header describes {expected}. "
        "If it is still downloading, wait; otherwise delete it and download it again."
    )


@lru_cache(maxsize=1024)
def contiguous_stride(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


@lru_cache(maxsize=1024)
def lies_in_order(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    """Whether torch calls this contiguous: the stride of a dimension of one does not count."""
    steps = zip(shape, stride, contiguous_stride(shape), strict=True)
    return all(size == 1 or step == expected for size, step, expected in steps)


def elements_spanned(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


class LocalFile(ReadableFile):
    """A file that is held open, so that deleting or replacing it does not affect a model."""

    mode = os.O_RDONLY
    mirrors: "Mirrors[LocalFile] | None" = None  # its copies on all drives, itself included

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = path
        self.name = name or str(path)
        self._descriptors: list[int] = []
        self.close = weakref.finalize(self, _close_all, self._descriptors)
        self.close.atexit = False  # reads may still be in flight
        with explaining_os_errors(f"Cannot open {self.name}", kind=CheckpointError):
            self._buffered = os.open(path, self.mode | os.O_NONBLOCK)  # a FIFO must not hang
        self._descriptors.append(self._buffered)
        status = os.fstat(self._buffered)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{self.name} is not a regular file.")
        self.size = status.st_size
        self.device = status.st_dev
        self.version = (status.st_size, status.st_mtime_ns)
        direct = self._open_direct()
        self.is_direct = direct is not None
        self.descriptor = self._buffered if direct is None else direct

    def _open_direct(self) -> int | None:
        flag = getattr(os, "O_DIRECT", 0)
        if not (flag or sys.platform == "darwin") or os.environ.get("OFFLOAD_DIRECT_IO") == "0":
            return None
        try:
            direct = os.open(self.path, self.mode | flag)
            self._descriptors.append(direct)
            if sys.platform == "darwin":
                fcntl.fcntl(direct, fcntl.F_NOCACHE, 1)
            # Some file systems accept the flag and then refuse the read.
            with mmap.mmap(-1, ALIGNMENT) as page:
                os.preadv(direct, [page], 0)
        except OSError:
            return None
        return direct if os.path.sameopenfile(direct, self._buffered) else None

    def read_into(self, offset: int, target: memoryview) -> None:
        """Reads through the page cache, which suits what is small or read once."""
        if not self.close.alive:
            self.check(errno.EBADF)
        self.check(move_fully(self._buffered, offset, target, len(target)))

    def check(self, status: int) -> None:
        """Raises unless a finished read succeeded, and gave the bytes that the header described."""
        if status > 0:
            raise ReadError(f"Reading {self.name} failed: {os.strerror(status)}.")
        try:
            now = os.fstat(self._buffered)
        except OSError as error:
            raise ReadError(f"Reading {self.name} failed: {error.strerror}.") from error
        if status == END_OF_FILE or (now.st_size, now.st_mtime_ns) != self.version:
            raise CheckpointError(
                f"{self.name} changed while it was in use. Load the model again once nothing is "
                "writing to it."
            )

    def forget_cached(self, offset: int, length: int) -> None:
        """Drops pages that a buffered read left in the page cache, where they would only churn."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._buffered, offset, length, os.POSIX_FADV_DONTNEED)


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def move_fully(
    descriptor: int, offset: int, memory: memoryview, required: int, writes: bool = False
) -> int:
    """Reads or writes at least `required` bytes. Returns 0, an errno or END_OF_FILE."""
    move = os.pwritev if writes else os.preadv
    done = 0
    while done < required:
        try:
            count = move(descriptor, [memory[done : done + _MOST_AT_ONCE]], offset + done)
        except OSError as error:
            return error.errno or errno.EIO
        if count == 0:
            return END_OF_FILE
        done += count
    return 0


class Stream(io.RawIOBase):
    """A `File` as the seekable stream that the standard library's parsers want."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "seek before the start")
        self._position = position
        return position

    def readinto(self, target: Any) -> int:
        data = self._file.read(self._position, len(target))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)
