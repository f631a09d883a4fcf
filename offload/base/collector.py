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
