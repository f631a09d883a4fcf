"""Keeps transformers from writing to the terminal for a while."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils import logging as transformers_logging

from offload.integrations.private import require


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its progress bar would count unread tensors, and its report would precede our error."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity(max(verbosity, logging.ERROR))
    earlier_hook = transformers_logging.set_tqdm_hook(_hidden_bar)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(earlier_hook)
        transformers_logging.set_verbosity(verbosity)


def _hidden_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return transformers_logging.EmptyTqdm(*args, **kwargs)


@contextmanager
def without_one_time_warnings() -> Iterator[None]:
    """Drops this thread's calls of `warning_once`, so that a later call still gives its warning."""
    require(transformers_logging, "warning_once")  # transformers adds it to every logger.
    logger_class: Any = logging.Logger
    warn, thread = logger_class.warning_once, threading.get_ident()

    def warn_elsewhere(*args: Any, **kwargs: Any) -> None:
        if threading.get_ident() != thread:
            warn(*args, **kwargs)

    try:
        logger_class.warning_once = warn_elsewhere
        yield
    finally:
        logger_class.warning_once = warn
