"""Holding Ctrl-C and other signals back during work that cannot be undone or done again."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

# The signals whose handlers often raise: to stop, to time out, or when a job is pre-empted.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Harmless:
    """The base of a signal handler that raises nothing, and so need not wait."""


class _Holder(Harmless, dict[int, FrameType | None]):
    def __call__(self, number: int, frame: FrameType | None) -> None:
        self[number] = frame


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds signals back during the block, and calls their handlers after it."""
    # The signal module's own wrappers try to make an enum of each handler, which takes ten times as
    # long. A training step comes here thousands of times.
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: handler
        for number in (_SIGNALS if is_main else ())
        if callable(handler := _signal.getsignal(number)) and not isinstance(handler, Harmless)
    }
    held = _Holder()
    try:
        for number in handlers:
            _signal.signal(number, held)
        yield
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        if held:
            with ExitStack() as each_in_turn:  # also after one has raised
                for number in reversed(held):
                    each_in_turn.callback(handlers[number], number, held[number])
