"""Ctrl-C at a chosen line."""

import linecache
import sys
from contextlib import contextmanager
from pathlib import Path

import offload

_PACKAGE = str(Path(offload.__file__).parent)


@contextmanager
def interrupt_at(line):
    """Raises KeyboardInterrupt at the given count of offload's own lines. Yields those passed."""
    passed = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        # Python never delivers a signal between a `with` block's last line and its exit.
        if event == "line" and not _is_leaving_with(frame):
            passed.append(frame.f_lineno)
            if len(passed) == line:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield passed
    finally:
        sys.settrace(None)


def _is_leaving_with(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
