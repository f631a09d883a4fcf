"""Pausing Python's cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """Pauses the collector, which would walk a million new, lasting objects many times over."""
    if not gc.isenabled():  # another thread may turn it on again, and it must then stay on
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def making_lasting_objects() -> Iterator[None]:
    """Pauses the collector, and then counts what was made as old, without walking through it.

    The collector would otherwise walk it once for each generation that it rises through.
    """
    with without_collection():
        yield
        if not gc.get_freeze_count():  # What the program has frozen must stay so.
            gc.freeze()
            gc.unfreeze()
