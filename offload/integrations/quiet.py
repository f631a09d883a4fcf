"""Keeps transformers from writing to the terminal for a while."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging as transformers_logging


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its progress bar would count handles, and its report would precede our error."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity(max(verbosity, logging.ERROR))
    shows_bars, transformers_logging._tqdm_active = transformers_logging._tqdm_active, False
    try:
        yield
    finally:
        transformers_logging._tqdm_active = shows_bars
        transformers_logging.set_verbosity(verbosity)
