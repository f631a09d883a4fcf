"""Reads the rows of a source of data, with the reader for its kind."""

import re
from collections.abc import Iterator
from pathlib import Path

from offload.base.errors import UsageError, one_line
from offload.base.text import read_lines
from offload.training.data.columns import Columns
from offload.training.data.json_files import json_rows
from offload.training.data.parquet import parquet_rows
from offload.training.data.row import Row, RowLimit
from offload.training.data.tables import table_rows
from offload.training.data.values import without_padding

_TEXT_PIECE = 100_000  # Characters that are tokenized at once.
_TEXT_SUFFIXES = (".txt", ".md", ".text", ".rst", "")
_TABLE_SUFFIXES = (".csv", ".tsv")
_ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", *_TABLE_SUFFIXES)


def read_rows(source: str, columns: Columns, encoding: str | None = None) -> Iterator[Row]:
    """Reads a file, a folder of `datasets`, or a Hub id with an optional `:config`."""
    path = Path(source).expanduser()
    suffix = _suffix(path)
    if not path.exists():
        is_file_name = suffix and suffix in (*_ROW_SUFFIXES, *_TEXT_SUFFIXES)
        if is_file_name or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source):
            raise UsageError(f"{source} does not exist.")
    if not path.is_file():
        return _dataset_rows(source, path, encoding)
    if suffix in _TEXT_SUFFIXES:
        return _text_pieces(path, encoding)
    if suffix not in _ROW_SUFFIXES:
        raise UsageError(f"{source} is not JSONL, JSON, CSV, Parquet or text, by its name.")
    return file_rows(path, columns, encoding, RowLimit())


def file_rows(path: Path, columns: Columns, encoding: str | None, limit: RowLimit) -> Iterator[Row]:
    """Returns the rows of a file, which is JSON or JSONL unless its name says otherwise."""
    if _suffix(path) == ".parquet":
        return parquet_rows(path, limit)
    reader = table_rows if _suffix(path) in _TABLE_SUFFIXES else json_rows
    return reader(path, encoding, columns, limit)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _text_pieces(path: Path, encoding: str | None) -> Iterator[Row]:
    def row(line: int, text: str) -> Row:
        return Row(f"{path}, line {line}", line, text, continues=True)

    piece, first = "", 1
    for number, line in enumerate(read_lines(path, encoding), 1):
        if len(piece) > _TEXT_PIECE and line.strip():
            yield row(first, piece)
            piece, first = "", number
        piece += line
        while len(piece) > 4 * _TEXT_PIECE:
            cut = piece.rfind(" ", 1, _TEXT_PIECE) % _TEXT_PIECE
            yield row(number, piece[:cut])
            piece = piece[cut:]
    if piece.strip():
        yield row(first, piece)


def _dataset_rows(source: str, path: Path, encoding: str | None) -> Iterator[Row]:
    try:
        import datasets
    except ImportError:
        raise UsageError(f"Reading {source} needs datasets: pip install datasets.") from None
    try:
        if any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(str(path))
            found = found["train"] if isinstance(found, dict) else found
        else:
            name, _, config = (str(path), "", "") if path.exists() else source.partition(":")
            options = {"encoding": encoding} if encoding else {}
            found = datasets.load_dataset(
                name, config or None, split="train", streaming=True, **options
            )
        features = found.features or {}
        for number, row in enumerate(found, 1):
            value = {key: without_padding(each, features.get(key)) for key, each in row.items()}
            yield Row(f"{source}, row {number}", number, value)
    except Exception as error:  # datasets, pyarrow and the Hub each have their own.
        is_undecodable = isinstance(error, UnicodeError) or "UTF8" in str(error)
        advice = ". Name its encoding with --encoding." if is_undecodable else ""
        raise UsageError(f"Cannot read {source}: {one_line(error)}{advice}") from error
