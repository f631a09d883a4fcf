"""A file of prompts, and the file of answers from which a run that was cut short goes on."""

import codecs
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from offload.base.errors import UsageError
from offload.base.folders import replacing

VERSION = 1
_START = b'{"line": '


class Line(NamedTuple):
    number: int  # from 1
    data: bytes

    @property
    def digest(self) -> str:
        return _digest(self.data)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def read_lines(path: Path) -> Iterator[Line]:
    """Those that are not blank."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file.")
    with path.open("rb") as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding, errors = ("utf-16", "replace") if is_wide else ("utf-8-sig", "surrogateescape")
    with path.open(encoding=encoding, errors=errors) as text:
        for number, line in enumerate(text, 1):
            if line.strip():
                yield Line(number, line.strip().encode(errors="surrogateescape"))


class Answers:
    """A row is added when its answer is whole. At the end, all are put in the prompts' order."""

    def __init__(self, path: Path, prompts: Path, model: str, settings: object) -> None:
        """The `settings` are all that changes an answer, as JSON can hold it."""
        self._path, self._model = path.resolve(), model
        self._settings = _digest(json.dumps(settings, sort_keys=True).encode())
        self._places: dict[int, tuple[int, int]] = {}  # each row's offset and length, by its line
        self.errors = 0
        digests = {each.number: each.digest for each in read_lines(prompts)}
        self.total = len(digests)
        _require_rows(prompts)
        if path.exists() and (not path.is_file() or path.samefile(prompts)):
            raise UsageError(f"--output must be a file of its own, which {path} is not.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another run is writing {path}.") from None
        except OSError as error:
            raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
        self._read(digests)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, line: Line) -> bool:
        return line.number in self._places

    def add(self, line: Line, fields: dict[str, Any]) -> None:
        own = {"model": self._model, "settings": self._settings, "digest": line.digest}
        fields = fields | own | {"version": VERSION}
        data = json.dumps({"line": line.number} | fields, ensure_ascii=False).encode() + b"\n"
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(data)
        self._file.flush()
        self._places[line.number] = offset, len(data)
        self.errors += "error" in fields

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            if len(self) < self.total or list(self._places) == sorted(self._places):
                return self.sync()
            with replacing(self._path) as output:
                os.fchmod(output.fileno(), self._path.stat().st_mode)
                for _, (offset, length) in sorted(self._places.items()):
                    output.write(os.pread(self._file.fileno(), length, offset))
        return None

    def _read(self, digests: dict[int, str]) -> None:
        offset = self._file.seek(0)
        for data in self._file:
            if data.strip() and not (row := _row_in(data)):
                start = data.rstrip(b"\0")[: len(_START)]
                if data.endswith(b"\n") or not _START.startswith(start):
                    raise UsageError(f"{self._path} holds something else. Choose another --output.")
                self._file.truncate(offset)  # a kill cut it short
            elif data.strip():
                self._check(row, digests)
                if not data.endswith(b"\n"):
                    self._file.write(b"\n")
                    self._file.flush()
                self._places[row["line"]] = offset, len(data) + (not data.endswith(b"\n"))
                self.errors += "error" in row
            offset += len(data)

    def _check(self, row: dict[str, Any], digests: dict[int, str]) -> None:
        if row["version"] != VERSION:
            why = "a newer offload wrote it"
        elif row["model"] != self._model:
            why = f"its answers are from {row['model']}"
        elif digests.get(row["line"]) != row["digest"]:
            why = f"line {row['line']} of the prompts has changed since"
        elif row.get("settings") != self._settings:
            why = "its answers are from other flags, or another copy of the model"
        elif row["line"] in self._places:
            why = f"it answers line {row['line']} twice"
        else:
            return
        raise UsageError(f"{self._path} cannot be resumed: {why}. Choose another --output.")


def _row_in(data: bytes) -> dict[str, Any]:
    """Empty if it is not one of ours."""
    try:
        row = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    is_ours = isinstance(row, dict) and row.keys() >= {"line", "model", "digest", "version"}
    return row if is_ours and isinstance(row["line"], int) else {}


def _require_rows(prompts: Path) -> None:
    if not any(
        each.data.startswith(b'{"') or each.data[:2] == b"{ " for each in read_lines(prompts)
    ):
        raise UsageError(
            f'{prompts} has no rows. Each line must be a JSON object, such as {{"prompt": "Hi"}}.'
        )
