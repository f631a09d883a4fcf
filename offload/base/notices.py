"""Warnings that a process gives only once."""

import logging
from functools import cache


@cache
def say_once(message: str, level: int = logging.WARNING) -> None:
    logging.getLogger("offload").log(level, message)
