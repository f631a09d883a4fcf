"""Results go to stdout, and everything else to stderr."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TextIO

from typer import Exit

from offload.base.sizes import format_size

if TYPE_CHECKING:
    from offload.engine.stats import Stats

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_is_quiet = ContextVar("is_quiet", default=False)


def peak_memory(resident: int, stats: "Stats") -> str:
    if not stats.cxl_peak_bytes:
        return f"Peak RAM: {format_size(resident)}."
    on_cxl = format_size(stats.cxl_peak_bytes)
    return f"Peak memory: {format_size(resident)}, up to {on_cxl} of it on CXL."


def printable(text: str, stream: TextIO) -> str:
    """Returns a model's or a file's text as it is for a pipe, and spelled out for a terminal."""
    return spelled_out(text) if stream.isatty() else text


def spelled_out(text: str) -> str:
    """Writes control characters as `\\x1b` and the like, since a terminal would obey them."""
    return _CONTROL.sub(lambda found: "" if found[0] == "\r" else f"\\x{ord(found[0]):02x}", text)


def dimmed(text: str) -> str:
    """Returns text for stderr that a terminal shows faintly, unless the user wants no styles."""
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return f"\033[2m{text}\033[0m" if sys.stderr.isatty() and not is_plain else text


def silence(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def note(text: object, end: str = "\n") -> None:
    """Writes to stderr. The work goes on if the reader has left, as `tee` does on Ctrl-C."""
    try:
        if not _is_quiet.get():
            print(text, end=end, file=sys.stderr, flush=True)
    except OSError:
        silence(sys.stderr.fileno())


@contextmanager
def without_notes() -> Iterator[None]:
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def emit(text: object, end: str = "\n") -> None:
    """Writes to stdout. A reader that has left, such as `head`, ends the command quietly."""
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        silence(sys.stdout.fileno())
        raise Exit from None


def emit_json(value: dict[str, Any]) -> None:
    emit(json.dumps(value))
