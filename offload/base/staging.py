"""New files are written in a hidden folder beside their place, and moved there when all are whole.

The writer holds a lock in that folder. A folder whose lock is free was left by a killed process,
and the next writer removes it.
"""

import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from offload.base.errors import OffloadError

_PREFIX = ".saving-offload-"
_UNLOCKED_STAGING = re.compile(r"\.saving-\w{8}")  # as the first release named it
_PUBLISH_LOCK = f"{_PREFIX}turn"
_STAGING_OR_LOCK = re.compile(rf"{re.escape(_PREFIX)}\w{{8}}|{re.escape(_PUBLISH_LOCK)}")
_LOCK, _FILES, _JOURNAL = "lock", "files", "journal.json"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """Yields an empty folder for new files, which no other user can enter."""
    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder)
    lock = None
    while lock is None:  # Another writer may remove the new folder before it is locked.
        root = Path(tempfile.mkdtemp(dir=folder, prefix=_PREFIX))
        with suppress(FileNotFoundError):
            lock = _lock(root / _LOCK, waits=True)
    try:
        (root / _FILES).mkdir()
        yield root / _FILES
    finally:
        shutil.rmtree(root / _FILES, ignore_errors=True)
        os.close(lock)  # NFS cannot remove a folder that has an open file.
        shutil.rmtree(root, ignore_errors=True)


@contextmanager
def publishing_in(folder: Path) -> Iterator[None]:
    """Waits until no other writer is moving files into the folder."""
    while (lock := _lock(folder / _PUBLISH_LOCK, waits=True)) is None:
        continue
    try:
        yield
    finally:
        (folder / _PUBLISH_LOCK).unlink(missing_ok=True)
        os.close(lock)


def move_in(staging: Path, folder: Path, names: Sequence[str]) -> None:
    """Moves staged files, in this order. In a folder that was empty, an error undoes the moves,
    and after a kill `undo_killed_save` can."""
    journal = staging.parent / _JOURNAL
    if not contents_of(folder):
        journal.write_text(json.dumps({name: _stamp(staging / name) for name in names}))
    try:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(folder / name)
    except BaseException:
        _undo(journal, folder)
        raise


def undo_killed_save(folder: Path) -> None:
    """Empties a folder that holds nothing but what a killed save left of its files."""
    for root in _abandoned(folder):
        _undo(root / _JOURNAL, folder)
        shutil.rmtree(root, ignore_errors=True)


def remove_abandoned(folder: Path) -> None:
    for root in _abandoned(folder):
        shutil.rmtree(root, ignore_errors=True)


def contents_of(folder: Path) -> list[Path]:
    """Returns what the folder holds, apart from any writer's staging folder and lock."""
    found = sorted(folder.iterdir()) if folder.is_dir() else []
    return [each for each in found if not _STAGING_OR_LOCK.fullmatch(each.name)]


def lock_folder(folder: Path) -> int:
    """Keeps other runs out of an output folder, until the returned descriptor is closed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _flock(descriptor, waits=False)
    except BlockingIOError:
        os.close(descriptor)
        raise OffloadError(f"Another run is writing to {folder}.") from None
    return descriptor


def _abandoned(folder: Path) -> Iterator[Path]:
    """Yields the staging folders of killed writers, each locked while the caller deals with it."""
    for path in [*folder.glob(".saving-*")]:
        if path.is_symlink():
            continue
        if _UNLOCKED_STAGING.fullmatch(path.name) and _holds_a_save(path):
            yield path
        elif _STAGING_OR_LOCK.fullmatch(path.name):
            try:
                lock = _lock(path if path.name == _PUBLISH_LOCK else path / _LOCK, waits=False)
            except OSError:  # It is in use, gone, or another user's.
                continue
            if lock is None:
                continue
            try:
                if path.name == _PUBLISH_LOCK:
                    path.unlink()
                else:
                    yield path
            finally:
                os.close(lock)


def _holds_a_save(path: Path) -> bool:
    """Tells staging that has no lock from a user's folder with a similar name."""
    try:
        names = {each.name for each in path.iterdir()}
    except OSError:
        return False
    is_nested = any(map(_UNLOCKED_STAGING.fullmatch, names))
    return not names or is_nested or bool(names & {"config.json", "adapter_model.safetensors"})


def _lock(path: Path, waits: bool) -> int | None:
    """Returns a locked descriptor, or None if the file was removed first. Unless it `waits`, it
    also returns None on a drive without locks, where nothing tells whether the file is in use."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    is_held = False
    try:
        with suppress(FileNotFoundError):
            is_ours = _flock(descriptor, waits) or waits
            is_held = is_ours and os.path.samestat(os.fstat(descriptor), path.stat())
    finally:
        if not is_held:
            os.close(descriptor)
    return descriptor if is_held else None


def _flock(descriptor: int, waits: bool) -> bool:
    """Takes an exclusive lock. Returns False on a drive that has no locks."""
    import fcntl  # Windows has none, and `--help` must work there.

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _undo(journal: Path, folder: Path) -> None:
    """Removes the files that the journal lists, unless anyone has added or changed a file since."""
    with suppress(OSError, ValueError):
        stamps = json.loads(journal.read_bytes())
        found = [each for top in contents_of(folder) for each in (top, *top.rglob("*"))]
        files = {str(each.relative_to(folder)): each for each in found if not each.is_dir()}
        folders = {parent for name in stamps for parent in (folder / name).parents}
        is_untouched = all(stamps.get(name) == _stamp(path) for name, path in files.items())
        if is_untouched and all(each in folders for each in found if each.is_dir()):
            for path in sorted(found, reverse=True):
                (path.rmdir if path.is_dir() else path.unlink)()
