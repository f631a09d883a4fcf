"""Signals that ask a long run to save its work and end."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Gives those that have come. A second Ctrl-C ends the process at once."""
    received: list[int] = []
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and received:
            os._exit(128 + number)
        received.append(number)
        for descriptor in terminals if number == signal.SIGHUP else ():  # it is gone
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    heeded = [each for each in numbers if signal.getsignal(each) is not signal.SIG_IGN]  # nohup
    before = {number: signal.signal(number, note) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
