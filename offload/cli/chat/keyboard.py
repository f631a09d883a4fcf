"""Where a chat's entries come from: a pipe, or a terminal that can only read lines."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from offload.cli.output import note

PROMPT = ">>> "
_SLOW_TOKEN_SECONDS = 1.0


class Keyboard:
    """Takes each line of standard input as an entry."""

    keys: Sequence[tuple[str, str]] = ()  # what `/help` says of the keys

    def __init__(self, is_typed: bool) -> None:
        self.is_typed = is_typed  # Whether a person is there, who goes on after an error.

    def read(self) -> str:
        """Returns the next entry, or raises EOFError."""
        if self.is_typed:
            note(PROMPT, end="")
        if not (line := sys.stdin.readline()):
            raise EOFError
        return line

    def remember(self, entries: Sequence[str]) -> None:
        """Offers these entries as if they had been typed, if earlier entries can be recalled."""

    @contextmanager
    def stopping_with(self, stop: Callable[[], float | None]) -> Iterator[None]:
        """Has a typed Ctrl-C call `stop`, which returns the seconds that stopping will take. If it
        returns None, Ctrl-C interrupts as usual."""
        if not self.is_typed or signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            yield
            return

        def on_interrupt(*_: object) -> None:
            if (seconds := stop()) is None:
                raise KeyboardInterrupt
            if not seconds or seconds > _SLOW_TOKEN_SECONDS:
                with suppress(OSError):  # `print` cannot be entered from a signal handler.
                    os.write(2, b" [Stopping after this token. Ctrl-C again stops now.] ")

        before = signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)
