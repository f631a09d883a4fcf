"""What a forked child must not use.

A fork copies a lock, but not the thread that would release it. It also copies pinned pages at once,
where it shares all others, so those are withheld from the child.
"""

import ctypes
import mmap
import os
import sys
import threading
import weakref
from typing import Any, NoReturn

from offload.base.errors import OffloadError
from offload.base.sizes import round_up

# Not MADV_DONTFORK: the child could map something else in the hole, and its copy of the arena
# would later unmap that. With these the range stays, and is empty.
_WIPE_ON_FORK, _KEEP_ON_FORK = 18, 19

_advise = ctypes.CDLL(None).madvise
_advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_withheld: dict[int, int] = {}  # the end address of each withheld range, by its start


class Locked:
    """The base of an object that threads use in turn, under `_lock`."""

    def __init__(self) -> None:
        # Not wrapped in a class of ours: Ctrl-C could strike inside that one's `__exit__`.
        self._lock: Any = threading.RLock()
        _owners.add(self)


class _Abandoned:
    def __init__(self, cause: str) -> None:
        self._cause = cause

    def __enter__(self) -> NoReturn:
        raise OffloadError(
            f"This process was forked while {self._cause}. Load the model after the fork, or use "
            "the 'spawn' start method."
        )

    def __exit__(self, *_: object) -> None: ...


_owners: weakref.WeakSet[Locked] = weakref.WeakSet()


def withhold(start: int, end: int) -> None:
    """Keeps these addresses from forked children, which then refuse to use an inherited model."""
    _withheld[start] = end
    _advise_whole_pages(start, end, _WIPE_ON_FORK)


def stop_withholding(start: int) -> None:
    """Undoes `withhold`, so that forked children inherit the range again."""
    if start in _withheld:
        _advise_whole_pages(start, _withheld[start], _KEEP_ON_FORK)
        del _withheld[start]


def _advise_whole_pages(start: int, end: int, advice: int) -> None:
    """Ignores a refusal, which only makes a fork copy more."""
    start, end = round_up(start, mmap.PAGESIZE), end - end % mmap.PAGESIZE
    if sys.platform == "linux" and start < end:
        _advise(start, end - start, advice)


def _abandon_in_child() -> None:
    for owner in list(_owners):
        if not _withheld and owner._lock.acquire(blocking=False):
            owner._lock.release()
        else:
            cause = "a model was open on a GPU" if _withheld else "another thread used the model"
            owner._lock = _Abandoned(cause)
            _owners.discard(owner)
    _withheld.clear()


os.register_at_fork(after_in_child=_abandon_in_child)
