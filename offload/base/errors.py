"""Every error that offload raises on purpose. A message names the cause and the remedy."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager

_MOST_CHARACTERS, _MOST_CAUSES = 800, 5
# These lines say nothing of the cause: torch's C++ stack and advice on debugging CUDA, pydantic's
# links, and the marks under a line of source.
_BOILERPLATE = re.compile(
    r"frame #\d|Exception raised from |CUDA kernel errors might |For debugging consider "
    r"|Compile with `TORCH_USE_CUDA_DSA|Search for `cuda|For further information visit |[~^]+$"
)


class OffloadError(Exception):
    """The base of all of offload's errors."""


class BudgetError(OffloadError):
    """The memory budget cannot hold the work. `least_bytes` is a budget that can."""

    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


class CheckpointError(OffloadError):
    """A checkpoint cannot be found, fetched, understood or read."""


class ReadError(CheckpointError):
    """The drive failed. The file may well be whole."""


class NoGpuError(OffloadError):
    """No GPU can be used. `is_expected` is true on a machine that has none, or hides it."""

    def __init__(self, message: str, is_expected: bool = False) -> None:
        super().__init__(message)
        self.is_expected = is_expected


class UsageError(OffloadError, ValueError):
    """An argument or an input is wrong, or asks for something that offload does not do."""


@contextmanager
def explaining_os_errors(
    failure: str, hint: str = "", kind: type[OffloadError] = OffloadError
) -> Iterator[None]:
    """Turns an OSError into an error of ours, with the system's reason and then the hint."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror}. {hint}".rstrip()) from error


def one_line(error: BaseException) -> str:
    """Returns another library's error and its causes as one line, with no final period.

    A long line loses its middle, since the cause comes first or last.
    """
    messages: list[str] = []
    for each in itertools.islice(_with_causes(error), _MOST_CAUSES):
        message = _message(each) or type(each).__name__
        if not any(message in earlier for earlier in messages):
            messages.append(message)
    line = ": ".join(messages)
    if len(line) > _MOST_CHARACTERS:
        half = _MOST_CHARACTERS // 2
        return f"{line[:half]} [...] {line[-half:]}"
    return line


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if isinstance(error, OffloadError):  # ours already name their cause
        return
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from _with_causes(each)
    elif error.__cause__:
        yield from _with_causes(error.__cause__)
    elif error.__context__ and not error.__suppress_context__:
        # An error that was being handled is often unrelated, unless this one says too little.
        text = str(error).strip()
        if not text or text.endswith(":") or "above" in text:
            yield from _with_causes(error.__context__)


def _message(error: BaseException) -> str:
    text = str(error)
    if isinstance(error, KeyError) and len(error.args) == 1:
        (key,) = error.args
        is_sentence = isinstance(key, str) and len(key.split()) > 3
        text = key if is_sentence else f"the key {key!r} is missing"
    lines = [line for line in text.splitlines() if not _BOILERPLATE.match(line.strip())]
    return " ".join(" ".join(lines).split()).rstrip(".: ")
