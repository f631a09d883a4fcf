"""The rows of a file of prompts, kept on the drive so that their number costs no memory.

The file is read once, before the model takes its share of the budget. Afterwards the size of each
row is known before it is read back, and a change to the file cannot reach a run that has begun.
"""

import os
import pickle
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from offload.base.errors import OffloadError
from offload.serving.prompt_rows import PromptFile, PromptRow, ValueSize

_ENTRY = struct.Struct("<8s5Q")
_ENTRIES_AT_ONCE = 1024
_COPIES = 3  # A row's value is held this many times while a request is made of it.
_QUOTED_VALUE_BYTES = 1200  # Python's parser takes this for each value printed into a cell.


class RowEntry(NamedTuple):
    """Where a row is in the spool, and its answer in the output. A size of 0 means absent."""

    digest: bytes
    offset: int
    nbytes: int
    reading_bytes: int  # the memory that making a request of the row takes
    answer_offset: int
    answer_bytes: int


class RowSpool:
    """Holds the pickled rows and their index in two unnamed files that only the owner can read."""

    def __init__(self, prompts: PromptFile, folder: Path) -> None:
        self._columns, self._count, self._end = prompts.columns, 0, 0
        try:
            self._rows = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self._index = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            try:
                for prompt in tqdm(prompts, "Reading", unit="row", disable=None, leave=False):
                    self._add(prompt)
                self._rows.flush()
                self._index.flush()
            except BaseException:
                self.close()
                raise
        except OSError as error:
            raise OffloadError(f"Cannot copy the prompts to {folder}: {error.strerror}.") from error

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[int, RowEntry]]:
        """Yields each row's number and entry, in order."""
        size = _ENTRY.size
        for first in range(0, self._end, _ENTRIES_AT_ONCE):
            data = os.pread(self._index.fileno(), _ENTRIES_AT_ONCE * size, first * size)
            entries = enumerate(map(RowEntry._make, _ENTRY.iter_unpack(data)), first)
            yield from ((number, entry) for number, entry in entries if entry.nbytes)

    def entry(self, number: int) -> RowEntry | None:
        if not 0 <= number < self._end:
            return None
        data = os.pread(self._index.fileno(), _ENTRY.size, number * _ENTRY.size)
        entry = RowEntry(*_ENTRY.unpack(data))
        return entry if entry.nbytes else None

    def read(self, entry: RowEntry) -> PromptRow:
        row = pickle.loads(os.pread(self._rows.fileno(), entry.nbytes, entry.offset))
        return PromptRow(row, self._columns)

    def note_answer(self, number: int, entry: RowEntry, offset: int, nbytes: int) -> None:
        data = _ENTRY.pack(*entry._replace(answer_offset=offset, answer_bytes=nbytes))
        os.pwrite(self._index.fileno(), data, number * _ENTRY.size)

    def close(self) -> None:
        with self._rows, self._index:
            pass

    def _add(self, prompt: PromptRow) -> None:
        row = prompt.row._replace(line=None)
        digest = bytes.fromhex(prompt.digest)
        try:
            data = pickle.dumps(row)
        except RecursionError:
            row = row._replace(value=None, error="it is nested too deeply")
            data = pickle.dumps(row)
        size = ValueSize.of(row.value)
        cost = len(data) + _COPIES * size.nbytes + _QUOTED_VALUE_BYTES * size.quoted_values
        if row.number != self._end:
            self._index.seek(row.number * _ENTRY.size)
        self._index.write(_ENTRY.pack(digest, self._rows.tell(), len(data), cost, 0, 0))
        self._rows.write(data)
        self._count, self._end = self._count + 1, row.number + 1
