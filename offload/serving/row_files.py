"""Writes the file of answers, from which an interrupted run resumes."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from offload.base.errors import UsageError
from offload.base.folders import replacing
from offload.base.privacy import PRIVATE_FILE, is_any_private
from offload.base.sizes import MB
from offload.base.staging import remove_abandoned
from offload.serving.prompt_rows import PromptFile
from offload.serving.row_spool import RowEntry, RowSpool

VERSION = 2
_START = b'{"line": '
_OF_BUDGET = ("memory_budget_exceeded", "memory_busy")
PIECE_BYTES = MB  # The file is read and copied in pieces of this size.
TAIL_BYTES = 2**16  # This much of a long row's end holds its error and the fields for resuming.


class Origin(NamedTuple):
    """All that the answers of a run depend on, besides their rows."""

    model: str  # the model's name, for people to read
    sources: dict[str, str]  # digests of the model, tokenizer, adapter and profile
    settings: str  # a digest of the flags that change answers
    first_settings: str  # what version 1 stored in place of both: a digest of flags and paths


class Answers:
    """The output file. Rows are added as they finish, and put in the prompts' order at the end.

    A row that failed for a cause outside itself, the model or the budget, has an error until the
    next run, which tries it again.
    """

    def __init__(self, path: Path, prompts: PromptFile) -> None:
        """Reads all the prompts, and keeps other runs from the file. `resume` comes next."""
        self._path = path.resolve()
        self._count = self._last_line = 0
        self._is_tidy = True  # The file has each row once, in order.
        self._own_fields: dict[str, Any] = {}
        self.has_version_1 = False  # Some of the answers that were resumed are of that version.
        self.errors = 0
        self.first_error = ""
        self.failures = 0  # the number of errors that the model caused
        self.first_failure = ""
        if path.exists() and (not path.is_file() or path.samefile(prompts.path)):
            raise UsageError(f"--output must be a file of its own, which {path} is not.")
        with ExitStack() as stack:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self.prompts = RowSpool(prompts, self._path.parent)
                stack.callback(self.prompts.close)
                if not path.exists() and is_any_private([prompts.path]):
                    self._path.touch(PRIVATE_FILE)
                self._file = stack.enter_context(path.open("a+b"))
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(self._file.fileno()), path.stat()):
                    raise BlockingIOError  # The other run has just put its rows in order.
            except BlockingIOError:
                raise UsageError(f"Another run is writing {path}.") from None
            except OSError as error:
                raise UsageError(f"{path} cannot be written: {error.strerror or error}.") from None
            self._open_files = stack.pop_all()
        self.total = len(self.prompts)
        remove_abandoned(self._path.parent)

    def __len__(self) -> int:
        return self._count

    def unanswered(self) -> Iterator[tuple[int, RowEntry]]:
        return ((number, entry) for number, entry in self.prompts if not entry.answer_bytes)

    def resume(self, origin: Origin) -> None:
        """Takes over the rows that the file has. One from another origin is refused."""
        own = {"model": origin.model, "sources": origin.sources, "settings": origin.settings}
        offset = self._file.seek(0)
        unconfirmed = dict[str, str]()
        confirmed = None
        for data, nbytes in _lines_in(self._file):
            if row := _row_in(data):
                is_first = row["version"] == 1
                why = _other_origin(row, origin)
                if is_first and "error" not in row:
                    # Version 1 knew a model by its path. A later row can vouch for a moved one.
                    own["first_settings"] = settings = str(row.get("settings"))
                    if why and len(unconfirmed) < 2:
                        unconfirmed.setdefault(settings, why)
                    why, self.has_version_1 = None, True
                elif not (is_first or why):
                    confirmed = row.get("first_settings", confirmed)
                self._take(row, why, offset, nbytes + (not data.endswith(b"\n")))
            elif data.strip():
                start = data.rstrip(b"\0")[: len(_START)]
                if data.endswith(b"\n") or not _START.startswith(start):
                    raise UsageError(f"{self._path} holds something else. Choose another --output.")
                break  # A kill cut it short.
            offset += nbytes
        unconfirmed.pop(str(confirmed), None)
        if unconfirmed:
            raise self._refusal(next(iter(unconfirmed.values())))
        self._own_fields = own
        self._file.truncate(offset)
        if offset and os.pread(self._file.fileno(), 1, offset - 1) != b"\n":
            self._file.write(b"\n")
            self._file.flush()
        if self.errors == len(self):  # There is no answer to keep, so every row is tried again.
            self._start_afresh()

    def add(self, number: int, place: str, fields: dict[str, Any]) -> None:
        """Appends the answer to a row. A field that is an iterator gives its JSON in pieces."""
        entry = self.prompts.entry(number)
        assert entry
        fields = fields | self._own_fields | {"digest": entry.digest.hex(), "version": VERSION}
        offset = self._file.seek(0, os.SEEK_END)
        pieces = _pieces_of({"line": number} | fields)
        self._file.writelines(each.encode(errors="backslashreplace") for each in pieces)
        self._file.flush()
        self._note(number, entry, offset, self._file.tell() - offset, "error" in fields)
        if "error" in fields:
            message = f"{place}: {fields['error']['message']}"
            self.first_error = self.first_error or message
            if _is_failure(fields["error"]):
                self.failures += 1
                self.first_failure = self.first_failure or message

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._open_files:
            if not self._own_fields or len(self) < self.total or self._is_tidy:
                self.sync()
                return
            with replacing(self._path) as output:
                for _, entry in self.prompts:
                    end = entry.answer_offset + entry.answer_bytes
                    for start in range(entry.answer_offset, end, PIECE_BYTES):
                        nbytes = min(PIECE_BYTES, end - start)
                        output.write(os.pread(self._file.fileno(), nbytes, start))

    def _take(self, row: dict[str, Any], why: str | None, offset: int, nbytes: int) -> None:
        """Keeps a stored row, drops an error that may not recur, or refuses a stale answer. `why`
        says how the row's origin differs from this run's."""
        number, entry = row["line"], self.prompts.entry(row["line"])
        if row["version"] not in (1, VERSION):
            raise self._refusal("a newer offload wrote it")
        if not why and not (entry and entry.digest.hex() == row["digest"]):
            why = f"line {number} of the prompts has changed since"
        if not why and entry and entry.answer_bytes:
            why = f"it answers line {number} twice"
        if "error" in row and (why or _may_not_recur(row["error"])):
            self._is_tidy = False
        elif why:
            raise self._refusal(why)
        elif entry:
            self._note(number, entry, offset, nbytes, "error" in row)

    def _note(self, number: int, entry: RowEntry, offset: int, nbytes: int, is_error: bool) -> None:
        self.prompts.note_answer(number, entry, offset, nbytes)
        self._is_tidy = self._is_tidy and number > self._last_line
        self._count, self._last_line = self._count + 1, number
        self.errors += is_error

    def _start_afresh(self) -> None:
        self._file.truncate(0)
        for number, entry in self.prompts if len(self) else ():
            self.prompts.note_answer(number, entry, 0, 0)
        self._count = self._last_line = self.errors = 0
        self._is_tidy = True

    def _refusal(self, why: str) -> UsageError:
        return UsageError(f"{self._path} cannot be resumed: {why}. Choose another --output.")


def _pieces_of(row: dict[str, Any]) -> Iterator[str]:
    for index, (name, value) in enumerate(row.items()):
        yield f'{", " if index else "{"}"{name}": '
        if isinstance(value, Iterator):
            yield from value
        else:
            yield json.dumps(value, ensure_ascii=False, default=str)
    yield "}\n"


def _other_origin(row: dict[str, Any], origin: Origin) -> str | None:
    """Returns how the run that wrote a row differs from this one, or None if it does not."""
    if row["version"] == 1:
        if row["model"] != origin.model:
            return f"its answers are from {row['model']}"
        if row.get("settings") != origin.first_settings:
            return "its answers are from other flags, or another copy of the model"
        return None
    stored = row["sources"] if isinstance(row.get("sources"), dict) else {}
    for name in ("model", "adapter", "profile", "tokenizer"):
        if stored.get(name) == origin.sources.get(name):
            continue
        if name in ("model", "tokenizer"):
            return f"its answers are from another model, or from {row['model']} before it changed"
        return f"its answers are from a run with {'another' if name in stored else 'no'} {name}"
    return "its answers are from other flags" if row.get("settings") != origin.settings else None


def _is_failure(error: Any) -> bool:
    return isinstance(error, dict) and error.get("type") == "server_error"


def _may_not_recur(error: Any) -> bool:
    return _is_failure(error) or (isinstance(error, dict) and error.get("code") in _OF_BUDGET)


def _lines_in(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yields each line and its size in bytes. A long row comes without its answer's text."""
    while head := file.readline(PIECE_BYTES):
        tail, nbytes = head, len(head)
        while not tail.endswith(b"\n") and (piece := file.readline(PIECE_BYTES)):
            tail = (tail + piece)[-TAIL_BYTES:]
            nbytes += len(piece)
        yield head if nbytes == len(head) else _shortened(head, tail), nbytes


def _shortened(head: bytes, tail: bytes) -> bytes:
    if number := re.match(re.escape(_START) + rb"\d+", head):
        # Within a string a quotation mark is escaped, so these can only be keys.
        for key in (b', "error": {"message": ', b', "model": "'):
            if (at := tail.rfind(key)) >= 0 and _row_in(short := number[0] + tail[at:]):
                return short
    return head[: len(_START)] + b"..." + tail[-1:]


def _row_in(data: bytes) -> dict[str, Any]:
    """Returns the row of answers on a line, or {} if the line is something else."""
    try:
        row = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    is_ours = isinstance(row, dict) and row.keys() >= {"line", "model", "digest", "version"}
    return row if is_ours and isinstance(row["line"], int) else {}
