"""A row of a data file, before its meaning is known."""

import hashlib
from typing import Any, NamedTuple

from offload.base.sizes import format_size
from offload.base.text import MOST_CHARACTERS


class Row(NamedTuple):
    """One record of a data file, as it was parsed."""

    place: str  # The file and the line or row, for error messages.
    number: int  # From 1: the line in JSONL, CSV and text, and otherwise the count of rows.
    value: Any  # Usually a dict, with the file's own names.
    line: str | None = None  # In JSONL, the text that was parsed.
    error: str | None = None  # In JSONL, why the line could not be parsed. Later rows are read.
    has_cells: bool = False  # It is from a table, where every value is a string.
    continues: bool = False  # It is a piece of one long text.
    skipped: str | None = None  # In JSONL, the digest of a line that passes the limit.


class RowLimit(NamedTuple):
    """The largest row that a reader takes into memory."""

    characters: int = MOST_CHARACTERS
    values: int = MOST_CHARACTERS  # the most numbers, strings, lists and objects in a JSON row
    page_bytes: int | None = None  # in Parquet, the most for one page and dictionary of each column
    advice: str = ""  # text that follows the limit in an error message

    @property
    def too_long(self) -> str:
        return f"a row passes the limit of {format_size(self.characters)}{self.advice}"

    @property
    def too_many_values(self) -> str:
        return f"a row passes the limit of {self.values:,} JSON values{self.advice}"


def row_hash(text: str = "") -> hashlib.blake2b:
    """Returns the hash of a row's text. Files of answers store it, so it must not change."""
    return hashlib.blake2b(text.encode(), digest_size=8)
