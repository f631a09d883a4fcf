"""Copies of a file on other drives, which take turns at its reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Copy = TypeVar("Copy")


@dataclass
class Drive:
    """A drive's share of the reads. Its files share one of these, so small files are balanced."""

    rate: float  # bytes a second
    busy_seconds: float = 0  # the time that the reads given to it so far should take


class Mirrors(Generic[Copy]):
    """The copies of one file. Each read goes to the drive that would finish it first."""

    def __init__(self, copies: Sequence[tuple[Copy, Drive]]) -> None:
        self.copies = copies

    def choose(self, nbytes: int) -> Copy:
        copy, drive = min(
            self.copies, key=lambda each: each[1].busy_seconds + nbytes / each[1].rate
        )
        drive.busy_seconds += nbytes / drive.rate
        return copy
