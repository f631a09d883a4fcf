"""A fork copies a lock, but not the thread that would release it."""

import os
import threading
import weakref
from typing import Any, NoReturn

from offload.base.errors import OffloadError


class Locked:
    """The base of an object that threads use in turn, under `_lock`."""

    def __init__(self) -> None:
        # Not wrapped in a class of ours: Ctrl-C could strike inside that one's `__exit__`.
        self._lock: Any = threading.RLock()
        _owners.add(self)


class _Abandoned:
    def __enter__(self) -> NoReturn:
        raise OffloadError(
            "This process was forked while another thread used the model. Load the model after "
            "the fork, or use the 'spawn' start method."
        )

    def __exit__(self, *_: object) -> None: ...


_owners: weakref.WeakSet[Locked] = weakref.WeakSet()


def _abandon_held_locks() -> None:
    for owner in list(_owners):
        if owner._lock.acquire(blocking=False):
            owner._lock.release()
        else:
            owner._lock = _Abandoned()
            _owners.discard(owner)


os.register_at_fork(after_in_child=_abandon_held_locks)
