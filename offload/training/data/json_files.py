"""The rows of JSON and JSONL files. The contents say which it is, since names often do not."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import json_stream
from json_stream.base import StreamingJSONList, StreamingJSONObject

from offload.base.errors import UsageError, one_line
from offload.base.sizes import MB
from offload.base.text import read_pieces
from offload.training.data.columns import Columns
from offload.training.data.messages import is_chat
from offload.training.data.row import Row, RowLimit, row_hash

_LISTS_OF_ROWS = ("train", "data", "rows", "examples", "items", "records", "prompts")
_FIRST_LINES = 20
PIECE_CHARACTERS = MB  # A longer line is read in pieces of this many characters.
_STRING_OR_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([,\[{])', re.DOTALL)
_ESCAPE = re.compile(
    r"""\\(?:
        (?P<whole> \\ | ud[89ab]..\\ud[c-f].. )  # A backslash, or a surrogate pair.
      | (?P<cut> ud[89ab]..(?:\\(?:u.{0,3})?)?\Z | (?:u.{0,3})?\Z )  # The piece ends in it.
      | ud[89a-f]..  # Half of a pair.
    )""",
    re.IGNORECASE | re.VERBOSE,
)


def json_rows(path: Path, encoding: str | None, columns: Columns, limit: RowLimit) -> Iterator[Row]:
    if _has_a_row_on_each_line(path, encoding, columns):
        return _lines(path, encoding, limit)
    return _Document(path, encoding, columns, limit).rows()


def _parse(line: str) -> tuple[Any, str | None]:
    """Returns the line's value and None, or None and the reason why it is not JSON."""
    try:
        return json.loads(line, strict=False), None
    except (ValueError, RecursionError) as error:
        return None, getattr(error, "msg", "it is nested too deeply, or has a huge number")


def _has_a_row_on_each_line(path: Path, encoding: str | None, columns: Columns) -> bool:
    pieces = (each for each in read_pieces(path, encoding, PIECE_CHARACTERS) if each.strip())
    if not (top := [*itertools.islice(pieces, _FIRST_LINES)]):
        return True
    if len(top[0]) >= PIECE_CHARACTERS:  # The line is too long to try, so the name decides.
        return top[0].lstrip().startswith("{") and ".json" not in map(str.lower, path.suffixes)
    first, error = _parse(top[0])
    if error:
        # In one JSON value, a line that is a whole object neither follows another nor comes last.
        whole = [isinstance(_parse(line)[0], dict) for line in top]
        return any(map(all, itertools.pairwise(whole))) or (len(top) < _FIRST_LINES and whole[-1])
    if len(top) > 1:
        return True
    if isinstance(first, dict):
        holds_rows = any(_holds_rows(name, value) for name, value in first.items())
        return not holds_rows or columns.matches(first) > 0
    return not isinstance(first, list) or is_chat(first)


def _holds_rows(name: str, value: Any) -> bool:
    return name.lower() in _LISTS_OF_ROWS and isinstance(value, list | StreamingJSONList)


def _lines(path: Path, encoding: str | None, limit: RowLimit) -> Iterator[Row]:
    pieces = read_pieces(path, encoding, limit.characters + 2)
    for number, line in enumerate(pieces, 1):
        place = f"{path}, line {number}"
        if len(line) > limit.characters:
            yield Row(place, number, None, error=limit.too_long, skipped=_skip_line(line, pieces))
            continue
        line = line.strip()
        if _has_more_values(line, limit.values):
            digest = row_hash(line).hexdigest()
            yield Row(place, number, None, error=limit.too_many_values, skipped=digest)
        elif line:
            value, error = _parse(line)
            yield Row(place, number, value, line, error)


def _skip_line(first: str, pieces: Iterator[str]) -> str:
    """Reads to the end of a line, and returns the digest of its stripped text."""
    whole, stripped, has_begun = row_hash(), row_hash(), False
    for piece in itertools.chain([first], pieces):
        text = piece if has_begun else piece.lstrip()
        if content := text.rstrip():
            whole.update(content.encode())
            stripped, has_begun = whole.copy(), True
        whole.update(text[len(content) :].encode())
        if piece.endswith("\n"):
            break
    return stripped.hexdigest()


def _has_more_values(text: str, most: int) -> bool:
    """Whether JSON has over `most` values. Parsing it could take thirty times its size."""
    if len(text) <= most or sum(map(text.count, ",[{")) <= most:
        return False
    return sum(bool(found[1]) for found in _STRING_OR_VALUE.finditer(text)) > most


class _Document:
    """Streams a JSON file: a list of rows, an object that holds one, or rows one after another."""

    def __init__(self, path: Path, encoding: str | None, columns: Columns, limit: RowLimit) -> None:
        self._path, self._encoding, self._columns = path, encoding, columns
        self._line = self._count = self._last_rows_line = self._rows_characters = 0
        self._limit, self._rows_values = limit, 0
        self._failure: UsageError | None = None

    def rows(self) -> Iterator[Row]:
        try:
            for value in json_stream.load_many(self._feed()):
                if isinstance(value, StreamingJSONList):
                    yield from self._listed(value)
                elif isinstance(value, StreamingJSONObject):
                    yield from self._object(value)
                else:
                    yield self._row(self._line, value)
        except UsageError:
            raise
        except (ValueError, OSError, RuntimeError) as error:
            # The parser wraps an error of the feed in one of its own.
            reason = re.sub(r" at index \d+", "", one_line(error))
            reason = reason.replace("Unknown operator", "Expecting a value before")
            own = UsageError(f"{self._path}, line {self._line}, is not JSON: {reason}.")
            raise self._failure or own from None

    def _listed(self, values: StreamingJSONList) -> Iterator[Row]:
        for value in values:
            line = self._line
            yield self._row(line, self._whole(value))

    def _object(self, given: StreamingJSONObject) -> Iterator[Row]:
        line, fields, holder = self._line, dict[str, Any](), None
        for name, value in given.items():
            if not _holds_rows(name, value) or self._columns.matches(fields):
                if holder and isinstance(value, StreamingJSONList):
                    for _ in value:  # Another split, such as `test`, which may be large too.
                        self._rows_characters = 0
                else:
                    fields[name] = self._whole(value)
            elif holder:
                raise UsageError(f"{self._path} has rows under both {holder} and {name}. Keep one.")
            else:
                holder = name
                yield from self._listed(value)
        if not holder:
            yield self._row(line, fields)
        elif self._columns.matches(fields):
            raise UsageError(
                f"{self._path}, line {line}, is a row, and also holds rows under {holder}. Put "
                "the rows in one JSON list."
            )

    def _whole(self, value: Any) -> Any:
        """Reads all of a streamed value."""
        self._rows_values += 1
        if self._rows_values > self._limit.values:
            raise UsageError(f"{self._path}, line {self._line}: {self._limit.too_many_values}.")
        if isinstance(value, StreamingJSONList):
            return [self._whole(each) for each in value]
        if isinstance(value, StreamingJSONObject):
            return {name: self._whole(each) for name, each in value.items()}
        return value

    def _row(self, line: int, value: Any) -> Row:
        self._count += 1
        where = f"row {self._count}" if line == self._last_rows_line else f"line {line}"
        self._last_rows_line, self._rows_characters, self._rows_values = line, 0, 0
        return Row(f"{self._path}, {where}", self._count, value)

    def _feed(self) -> Iterator[str]:
        """Gives the parser no more than a line at a time, so that its line is always known."""
        starts_line, held = True, ""
        size = min(PIECE_CHARACTERS, self._limit.characters // 16)
        try:
            for piece in read_pieces(self._path, self._encoding, size):
                self._line += starts_line
                starts_line = piece.endswith("\n")
                self._rows_characters += len(piece)
                if self._rows_characters > self._limit.characters:
                    raise UsageError(f"{self._path}, line {self._line}: {self._limit.too_long}.")
                piece, held = _without_half_pairs(held + piece)
                if piece:  # The parser takes an empty piece for the end.
                    yield piece
        except UsageError as error:
            self._failure = error
            raise
        yield held


def _without_half_pairs(piece: str) -> tuple[str, str]:
    """Puts "?" for half of an emoji, which text cut by length has, and which the parser refuses.

    Also returns an escape at the end that only the next piece can complete.
    """
    held = ""

    def replace(found: re.Match[str]) -> str:
        nonlocal held
        if found["cut"] is None:
            return found[0] if found["whole"] else "?"
        held = found[0]
        return ""

    return _ESCAPE.sub(replace, piece), held
