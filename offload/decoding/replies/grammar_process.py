"""Starts the process that runs llguidance, and calls it."""

import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from offload.base.errors import UsageError
from offload.base.sizes import MB, format_size

EMPTY_BYTES = 13 * MB  # An interpreter takes this beside its code, which processes share.
CODE_BYTES = 5 * MB  # This much of llguidance's code is used.
MOST_SECONDS = 3  # Compiling a schema, or one token's mask, may take this much CPU time.
_PROGRAM = Path(__file__).with_name("grammar_worker.py")


class SchemaError(UsageError):
    """A JSON Schema is invalid, or takes too much to follow."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The schema cannot be followed: {reason.rstrip('.')}.")


class SchemaMemoryError(SchemaError):
    """A schema passed its limit of memory, and might be followed with more."""


class GrammarProcess:
    """A running `grammar_worker.py`. One thread at a time may use it."""

    def __init__(self, tokenize: Callable[[str], list[int]] = lambda _: []) -> None:
        self._tokenize, self.resident_bytes = tokenize, EMPTY_BYTES
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _stop, self._process)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: object, most_bytes: int = 0) -> Any:
        """Calls a method of the worker. `most_bytes` limits its growth, and its time with it."""
        seconds = MOST_SECONDS if most_bytes else 0
        try:
            kind, value, resident = self._exchange((method, most_bytes, seconds, arguments))
            while kind == "tokenize":
                kind, value, resident = self._exchange(self._tokenize(value))
        except (EOFError, OSError, pickle.UnpicklingError):
            self._process.wait()
            self.close()
            raise self._cause_of_death(most_bytes) from None
        except BaseException:  # The next answer would be taken for that of another call.
            self.close()
            raise
        self.resident_bytes = resident
        if kind == "error":
            raise SchemaError(value)
        return value

    def _exchange(self, message: object) -> Any:
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def _cause_of_death(self, most_bytes: int) -> Exception:
        status = self._process.returncode
        if not most_bytes or status == -signal.SIGKILL:
            return ChildProcessError(f"The process that follows schemas ended with status {status}")
        if status == -signal.SIGPROF:
            return SchemaError(f"it takes more than {MOST_SECONDS} seconds")
        if status in (-signal.SIGSEGV, -signal.SIGBUS):
            return SchemaError("it is nested too deeply")
        return SchemaMemoryError(f"it takes more than {format_size(most_bytes)}")


def _stop(process: Any) -> None:
    process.kill()
    process.wait()
    process.stdout.close()
    with suppress(OSError):
        process.stdin.close()
