"""Lets a pass over draft tokens leave a cache's recurrent states as they are, until it is known
how many of the tokens were right."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass
class Deferred:
    """What has become of the states in one pass."""

    cache: Any
    before_update: Callable[[], object]  # It is called if the pass updates them after all.
    # Moves them on by so many of the pass's first tokens. It must precede the model's next pass.
    advance: Callable[[int], None] | None = None
    was_set_up: bool = False  # whether the pass also prepared its fused step, and so took longer


_current: ContextVar[tuple[Deferred, ...]] = ContextVar("deferred", default=())


@contextmanager
def deferring(cache: Any, before_update: Callable[[], object]) -> Iterator[Deferred]:
    """Surrounds a pass that verifies draft tokens. A chain of a few then runs fused if it can. A
    packed batch has one of these for each of its sequences that has draft tokens."""
    deferred = Deferred(cache, before_update)
    token = _current.set((deferred, *_current.get()))
    try:
        yield deferred
    finally:
        _current.reset(token)


def deferral_of(cache: Any) -> Deferred | None:
    for deferred in _current.get():
        if deferred.cache is cache:
            return deferred
    return None
