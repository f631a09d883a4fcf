"""Signals that ask a long run to save its work and end."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from offload.base.interrupts import Harmless
from offload.cli.output import silence


class _Listener(Harmless):
    def __init__(self) -> None:
        self.received: list[int] = []
        self._terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def __call__(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self.received:
            os._exit(128 + number)
        self.received.append(number)
        if number == signal.SIGHUP:  # The terminal is gone.
            for descriptor in self._terminals:
                silence(descriptor)


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Yields a list that collects the signals. A second Ctrl-C ends the process at once."""
    listener = _Listener()
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    heeded = [each for each in numbers if signal.getsignal(each) is not signal.SIG_IGN]  # nohup
    before = {number: signal.signal(number, listener) for number in heeded}
    try:
        yield listener.received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
