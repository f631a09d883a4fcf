"""Patches a class whose instances offload never sees, such as the user's Trainer, for a while."""

import functools
import inspect
import weakref
from collections import defaultdict
from typing import Any

from offload.integrations.patching import Around
from offload.integrations.private import require

_holders: defaultdict[tuple[type, str], set[int]] = defaultdict(set)  # the ids of live holders


def surround_while_alive(holder: object, kind: type, name: str, around: Around) -> None:
    """Puts `around` around a method of a class until every holder has been garbage collected.

    `around` must leave calls that involve no offloaded model as they are. Asking again is cheap.
    """
    if id(holder) not in _holders[kind, name]:
        _holders[kind, name].add(id(holder))
        weakref.finalize(holder, _release, kind, name, id(holder))
    current = require(kind, name)
    if hasattr(current, "offload_patch"):  # `wraps` copies this to later wrappers too
        return

    @functools.wraps(current)
    def method(first: Any, *args: Any, **kwargs: Any) -> Any:
        return around(first, functools.partial(current, first), args, kwargs)

    vars(method).update(offload_patch=method, offload_original=inspect.getattr_static(kind, name))
    setattr(kind, name, method)


def _release(kind: type, name: str, holder_id: int) -> None:
    _holders[kind, name].discard(holder_id)
    current = getattr(kind, name, None)
    # If someone has wrapped our patch in turn, removing it would remove theirs.
    if not _holders[kind, name] and getattr(current, "offload_patch", False) is current:
        setattr(kind, name, vars(current)["offload_original"])
