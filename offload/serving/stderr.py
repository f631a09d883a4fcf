"""Keeps what a server writes to stderr from stalling it, and from quoting a request."""

import io
import logging
import os
import select
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any

_LOGGERS = ("offload", "uvicorn.error", "asyncio")


@contextmanager
def guarding_stderr(shows_messages: bool) -> Iterator[None]:
    """Within it, no write to `sys.stderr` waits for a reader. A logged traceback has its errors'
    messages only if it `shows_messages`."""
    sys.stderr.flush()
    raw = io.BufferedWriter(_LossyWriter(sys.stderr.fileno()))
    stream = io.TextIOWrapper(raw, sys.stderr.encoding, "backslashreplace", line_buffering=True)
    loggers = [] if shows_messages else [*map(logging.getLogger, _LOGGERS)]
    for logger in loggers:
        logger.addFilter(_without_messages)
    try:
        with redirect_stderr(stream):
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(_without_messages)


class _LossyWriter(io.RawIOBase):
    """Drops the lines for which a pipe, socket or terminal has no room, and later says how many."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._dropped = descriptor, 0
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLOUT)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        notice = b"%d lines were dropped, since stderr was not being read.\n" % self._dropped
        if self._dropped and not self._write_what_fits(notice):
            self._dropped = 0
        self._dropped += self._write_what_fits(bytes(data)).count(b"\n")
        return len(data)

    def _write_what_fits(self, data: bytes) -> bytes:
        """Returns the rest. A pipe that polls as ready takes PIPE_BUF bytes without waiting."""
        with suppress(OSError):  # The reader has left, or the drive is full.
            while data and self._poll.poll(0):
                data = data[os.write(self._descriptor, data[: select.PIPE_BUF]) :]
        return data


def _without_messages(record: logging.LogRecord) -> bool:
    """Leaves a traceback its frames and the types of its errors. A message may hold any value."""
    error = record.exc_info[1] if record.exc_info else None
    chain = list[BaseException]()
    while error and error not in chain:
        chain.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if chain:
        record.exc_info, record.exc_text = None, "\n".join(map(_describe, reversed(chain)))
    return True


def _describe(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    ending = f"{type(error).__name__} (--verbose shows its message)"
    return f"Traceback (most recent call last):\n{frames}{ending}"
