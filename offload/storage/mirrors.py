"""Copies of a file on other drives, which take turns at its reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Copy = TypeVar("Copy")


@dataclass
class Drive:
    rate: float
    busy_seconds: float = 0  # that the reads given to it so far should take


class Mirrors(Generic[Copy]):
    def __init__(self, copies: Sequence[tuple[Copy, Drive]]) -> None:
        """Files that share a drive share its object, so small ones are balanced too."""
        self.copies = copies

    def choose(self, length: int) -> Copy:
        copy, drive = min(
            self.copies, key=lambda each: each[1].busy_seconds + length / each[1].rate
        )
        drive.busy_seconds += length / drive.rate
        return copy
