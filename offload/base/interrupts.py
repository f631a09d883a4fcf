"""Holding Ctrl-C back during work that cannot be undone or done again."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Harmless:
    """The base of a signal handler that raises nothing, and so need not wait."""


@contextmanager
def uninterrupted() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and callable(handler)) or isinstance(handler, Harmless):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in held:
            handler(*arguments)
