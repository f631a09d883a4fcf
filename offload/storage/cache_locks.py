"""The locks that keep `offload cache --remove` away from files that another process needs.

A process that opens a repository shares a lock on it, and one on each GGUF model that it opens. A
removal takes the lock of what it removes for itself. The system releases a killed process's locks.
"""

import fcntl
import hashlib
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

WHOLE = ""  # the part that is the whole repository


def lock_path(folder: Path, part: str) -> Path:
    """Returns the lock of a part of the repository in `folder`. It outlasts that folder."""
    digest = hashlib.sha256(os.fsencode(part)).hexdigest()[:16]
    return folder.parent / ".locks" / folder.name / f"offload-{digest}.lock"


class Claims:
    """The shared locks of one open repository. They are held for as long as this object lives."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._guard = folder, threading.Lock()
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close, self._descriptors)

    def add(self, part: str) -> None:
        """Waits for a removal that is under way. A cache that takes no locks is used without."""
        with self._guard, suppress(OSError):
            if part not in self._descriptors:
                self._descriptors[part] = descriptor = _open(lock_path(self._folder, part))
                fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextmanager
def excluding_others(locks: Iterable[Path]) -> Iterator[None]:
    """Holds these locks alone. Raises BlockingIOError at once if one of them is taken."""
    with ExitStack() as held:
        for path in locks:
            held.callback(os.close, descriptor := _open(path))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _open(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except PermissionError:  # Another user made it. Only NFS needs it open for writing.
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)


def _close(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
