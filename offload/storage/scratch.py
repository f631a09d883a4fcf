"""Files that hold bytes for the life of the process, and that no crash can leave behind."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import psutil

from offload.base.errors import OffloadError
from offload.base.folders import nearest_existing
from offload.storage.files import LocalFile


def write_scratch(folder: Path, chunks: Iterable[bytes | memoryview]) -> LocalFile:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as output:
            output.writelines(chunks)
            output.flush()
            os.fsync(output.fileno())
            file = LocalFile(Path(f"/dev/fd/{output.fileno()}"), f"a scratch file in {folder}")
    except OSError as error:
        raise OffloadError(f"Cannot write a scratch file in {folder}: {error.strerror}.") from error
    file.forget_cached(0, file.size)
    return file


def is_in_ram(folder: Path) -> bool:
    folder = nearest_existing(folder).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return bool(mounts) and mounts[-1].fstype in ("tmpfs", "ramfs")
