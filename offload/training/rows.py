"""The rows of a data file, each with its place for error messages.

Text formats are parsed here, since `datasets` cannot say on which line a row is wrong.
"""

import codecs
import csv
import glob
import gzip
import io
import itertools
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import IO, Any, NamedTuple

from offload.base.errors import UsageError, first_line
from offload.base.sizes import MB, format_size
from offload.training.json_stream import JsonStream

MOST_ROW_CHARACTERS = 64 * MB
_TITLE_LINES = 20
_TEXT_PIECE = 100_000  # characters that are tokenized at once
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TEXT_SUFFIXES = (".txt", ".md", ".text", ".rst", "")

Rank = Callable[[Set[str]], int]  # how surely these are the fields of an example; zero if not


class Row(NamedTuple):
    place: str
    fields: dict[str, Any]  # with names in lower case
    continues: bool = False  # it is a piece of one long text


def read_rows(source: str, rank: Rank) -> Iterator[Row]:
    """`source` is a file, a folder of `datasets`, or a Hub id with an optional `:config`."""
    path = Path(source).expanduser()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    readers = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json}
    readers |= {".csv": _table, ".tsv": _table}
    try:
        if not path.exists():
            is_file_name = suffix and suffix in (*readers, *_TEXT_SUFFIXES, ".parquet")
            if is_file_name or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source):
                raise UsageError(f"{source} does not exist.")
        if not path.is_file() or suffix == ".parquet":
            yield from _dataset(source, path)
        elif suffix in _TEXT_SUFFIXES:
            yield from _text(path)
        elif suffix in readers:
            yield from readers[suffix](path, rank)
        else:
            raise UsageError(f"{source} is not JSONL, JSON, CSV, Parquet or text, by its name.")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UsageError(f"Cannot read {source}: {reason}.") from error


def _row(place: str, value: Any) -> Row:
    if isinstance(value, str | list):
        value = {"text" if isinstance(value, str) else "messages": value}
    if not isinstance(value, dict):
        raise UsageError(f"{place}: a row must be an object, not {str(value)[:40]}.")
    return Row(place, {_name(key): each for key, each in value.items()})


def _name(column: str) -> str:
    return column.strip().lstrip("\ufeff").lower()


def _open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.name.lower().endswith(".gz") else path.open("rb")


def _encoding(path: Path) -> str:
    with _open_bytes(path) as source:
        start = source.read(4096)
        if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
            return marked
        odd, even = start[1::2].count(0), start[::2].count(0)
        if max(odd, even) > len(start) // 8 and min(odd, even) <= len(start) // 64:
            return "utf-16-le" if odd > even else "utf-16-be"
        # The first character outside ASCII decides.
        while start.isascii() and start:
            start = source.read(MB)
        first = re.search(rb"[\x80-\xff]", start)
        sample = (start + source.read(4))[first.start() :][:4] if first else b"a"
    if sample.decode("utf-8", "surrogateescape")[0] in map(chr, range(0xDC80, 0xDD00)):
        logging.getLogger("offload").warning(f"{path} is not UTF-8, so it is read as Windows-1252.")
        return "cp1252"
    return "utf-8-sig"


def _lines(
    path: Path, encoding: str, most: int = MOST_ROW_CHARACTERS, may_split: bool = False
) -> Iterator[str]:
    """Each ends in a line feed, whatever the file has, but the last and those that are split."""
    errors = "surrogateescape" if encoding in ("utf-8-sig", "cp1252") else "surrogatepass"
    stream: IO[str] = io.TextIOWrapper(_open_bytes(path), encoding, errors)
    with stream:
        number = 1
        while True:
            try:
                line = stream.readline(most + 1)
            except UnicodeError:
                line = "\0"
            if not line:
                return
            if len(line) > most and not may_split:
                raise UsageError(f"{path}, line {number}, passes the limit of {format_size(most)}.")
            if re.search("[\0\ud800-\udfff]", line):
                raise UsageError(f"{path}, line {number}, is not text. Save the file as UTF-8.")
            yield line.lstrip("\ufeff")  # files that were joined have a mark each
            number += line.endswith("\n")


def _json_lines(path: Path, rank: Rank) -> Iterator[Row]:
    for number, line in enumerate(_lines(path, _encoding(path)), 1):
        if number == 1 and line.strip() == "[":  # a JSON file by another name
            yield from _json(path, rank)
            return
        if line.strip():
            place = f"{path}, line {number}"
            try:
                value = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is nested too deeply")
                raise UsageError(f"{place}, is not JSON: {reason}.") from None
            yield _row(place, value)


def _json(path: Path, rank: Rank) -> Iterator[Row]:
    """A list of rows, an object that holds one, or rows one after another."""
    stream = JsonStream(str(path), _lines(path, _encoding(path), _TEXT_PIECE, may_split=True))
    is_list = stream.skip("[")
    while stream.peek() not in ("", "]" * is_list):
        row = _row(f"{path}, line {stream.line}", stream.take())
        held = (row.fields.get(key) for key in ("train", "data", "rows", "examples"))
        rows = next((each for each in held if isinstance(each, list)), None)
        if rows and not (is_list or rank(row.fields.keys())):
            yield from (_row(f"{path}, row {n}", each) for n, each in enumerate(rows, 1))
        else:
            yield row
    if is_list and (not stream.skip("]") or stream.peek()):
        raise UsageError(
            f"{path} is not one whole JSON list. If it has a list on each line, name it .jsonl."
        )


def _table(path: Path, rank: Rank) -> Iterator[Row]:
    csv.field_size_limit(MOST_ROW_CHARACTERS)
    lines = _lines(path, _encoding(path))
    top = [*itertools.islice(lines, _TITLE_LINES)]
    readings = [
        (
            number,
            delimiter,
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []),
        )
        for number, line in enumerate(top, 1)
        for delimiter in ",;\t|"
    ]

    def merit(reading: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
        names = {*map(_name, reading[2])} - {""}
        return rank(names), len(names) > 1, -reading[0], len(reading[2])

    if not readings or not merit(best := max(readings, key=merit))[0]:
        raise UsageError(
            f"{path} has no header that offload knows. Name its columns text, or prompt and "
            "completion, or instruction, input and output, or messages."
        )
    skipped, delimiter, names = best
    lines = itertools.chain(top[skipped:], lines)
    named = [name for name in map(_name, names) if name]
    if twice := next((name for name in named if named.count(name) > 1), None):
        raise UsageError(f"{path} has two columns named {twice}.")
    is_spaced = f"{delimiter} " in top[skipped - 1]
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(f"{place}, has a quotation mark out of place: {error}.") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UsageError(
                f"{place}, has {len(cells)} cells under {len(names)} names. Put a cell that "
                f"contains {delimiter!r} in quotation marks."
            )
        if any(cell.strip() for cell in cells):
            yield _row(place, dict(zip(names, cells, strict=False)))


def _text(path: Path) -> Iterator[Row]:
    piece, first = "", 1
    for number, line in enumerate(_lines(path, _encoding(path)), 1):
        if len(piece) > _TEXT_PIECE and line.strip():
            yield Row(f"{path}, line {first}", {"text": piece}, continues=True)
            piece, first = "", number
        piece += line
        while len(piece) > 4 * _TEXT_PIECE:
            cut = piece.rfind(" ", 1, _TEXT_PIECE) % _TEXT_PIECE
            yield Row(f"{path}, line {number}", {"text": piece[:cut]}, continues=True)
            piece = piece[cut:]
    if piece.strip():
        yield Row(f"{path}, line {first}", {"text": piece}, continues=True)


def _dataset(source: str, path: Path) -> Iterator[Row]:
    try:
        import datasets
    except ImportError:
        raise UsageError(f"Reading {source} needs datasets: pip install datasets.") from None
    try:
        if path.is_file():
            found = datasets.IterableDataset.from_parquet(glob.escape(str(path)))
        elif any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(str(path))
            found = found["train"] if isinstance(found, dict) else found
        else:
            name, _, config = (str(path), "", "") if path.exists() else source.partition(":")
            found = datasets.load_dataset(name, config or None, split="train", streaming=True)
        for number, value in enumerate(found, 1):
            yield _row(f"{source}, row {number}", value)
    except Exception as error:  # datasets, pyarrow and the Hub each have their own
        raise UsageError(f"Cannot read {source}: {first_line(error)}") from error
