"""Turns what goes wrong in reading a checkpoint into an error that names it."""

from collections.abc import Iterator
from contextlib import contextmanager

from offload.base.errors import CheckpointError, OffloadError, one_line

# What reading a JSON file raises if the file is not laid out as expected.
MALFORMED = (OSError, ValueError, AttributeError, KeyError, TypeError)


@contextmanager
def failing_as(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Raises a CheckpointError for errors of these kinds, other than offload's own. The default is
    any kind, since a key can hold anything, and each model and config fails in its own way."""
    caught = kinds or (Exception,)
    try:
        yield
    except OffloadError:
        raise
    except caught as error:
        raise CheckpointError(f"{problem}: {one_line(error)}") from error
