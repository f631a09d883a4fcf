"""The rows of CSV and TSV files. The csv module reads them, since it can name a row's line."""

import contextlib
import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from offload.base.errors import UsageError
from offload.base.text import read_pieces
from offload.training.data.columns import Columns, normalize
from offload.training.data.row import Row, RowLimit

_FIRST_LINES = 20  # The header is among them.
_REMARKS = ("#", "sep=")  # These start a comment, and the line that tells Excel the delimiter.
_NAN = ("nan", "NaN")  # Python and pandas print an empty cell as these.

Parsed = TypeVar("Parsed")


class _Record(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        """The number of cells, less the empty ones with which a spreadsheet pads a title."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


class _Lines:
    """A file's lines after the first `skipped`. A row may take several, up to the limit."""

    def __init__(self, path: Path, encoding: str | None, limit: RowLimit, skipped: int = 0) -> None:
        self._path, self._encoding, self._limit, self._skipped = path, encoding, limit, skipped
        self._characters = 0

    def __iter__(self) -> Iterator[str]:
        most = self._limit.characters
        for number, line in enumerate(read_pieces(self._path, self._encoding, most + 2), 1):
            self._characters += len(line)
            if self._characters > most:
                raise UsageError(f"{self._path}, line {number}: {self._limit.too_long}.")
            if number > self._skipped:
                yield line
            else:
                self._characters = 0

    def rows(self, parsed: Iterable[Parsed]) -> Iterator[Parsed]:
        """Passes on the rows that are parsed from these lines, and so learns where each ends."""
        for row in parsed:
            self._characters = 0
            yield row


def table_rows(
    path: Path, encoding: str | None, columns: Columns, limit: RowLimit
) -> Iterator[Row]:
    csv.field_size_limit(limit.characters)
    lines = _Lines(path, encoding, limit)
    longest = limit.characters // _FIRST_LINES
    top = [line[:longest] for line in itertools.islice(lines.rows(lines), _FIRST_LINES)]
    header = _find_header(path, top, columns)
    names, delimiter = header.cells, header.delimiter
    named = [name for name in map(normalize, names) if name]
    if twice := next((name for name in named if named.count(name) > 1), None):
        raise UsageError(f"{path} has two columns named {twice}.")

    def body() -> _Lines:
        return _Lines(path, encoding, limit, header.line)

    is_plain = delimiter == "\t" and _quotes_are_text(path, header, body)
    lines = body()
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{delimiter} " in top[header.line - 1],
        strict=True,
    )
    records = lines.rows(reader)
    while True:
        number = header.line + reader.line_num + 1
        place = f"{path}, line {number}"
        try:
            cells = next(records, None)
        except csv.Error as error:
            raise UsageError(f"{place}, has a quotation mark out of place: {error}.") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UsageError(
                f"{place}, has {len(cells)} cells under {len(names)} names. Put a cell that "
                f"contains {delimiter!r} in quotation marks."
            )
        # Files that were joined repeat their header.
        if any(cell.strip() for cell in cells) and (cells != names or len(names) == 1):
            cells = ["" if cell in _NAN else cell for cell in cells]
            yield Row(place, number, dict(zip(names, cells, strict=False)), has_cells=True)


def _quotes_are_text(path: Path, header: _Record, body: Callable[[], _Lines]) -> bool:
    """Whether a TSV file is of the kind that never quotes a cell, unlike a spreadsheet's.

    Every line of such a file is a whole row, and its quotation marks may stand anywhere.
    """
    tabs = len(header.cells) - 1
    lines = body()
    if any(line.count("\t") != tabs for line in lines.rows(lines) if line.strip()):
        return False
    lines, joined_until = body(), 0
    reader = csv.reader(lines, delimiter="\t", strict=True)
    try:
        for cells in lines.rows(reader):
            if not joined_until and any("\n" in cell for cell in cells):
                joined_until = header.line + reader.line_num
    except (csv.Error, UsageError):  # A quotation mark that is never closed makes a huge row.
        return True
    if joined_until and tabs:
        raise UsageError(
            f"{path}, line {joined_until}, is either a row or the end of a quoted cell. Save the "
            "file as CSV or JSONL."
        )
    return False


def _find_header(path: Path, top: list[str], columns: Columns) -> _Record:
    delimiters = "\t,;|" if ".tsv" in map(str.lower, path.suffixes) else ",;\t|"
    records = [record for each in delimiters for record in _records(top, each)]
    headers = [
        record
        for record in records
        if columns.matches(record.cells)
        and not columns.absent(record.cells)
        and not _is_data(record, records, columns)
    ]
    if headers:
        return max(
            headers, key=lambda e: (columns.matches(e.cells), e.filled > 1, -e.line, e.width)
        )
    if not any(record.filled for record in records):
        raise UsageError(f"{path} has no header in its first {_FIRST_LINES} lines.")
    likeliest = _likeliest_header(records)
    raise UsageError(
        f"{path}, line {likeliest.line}, is no header that offload knows: "
        f"{columns.complaint(likeliest.cells)}."
    )


def _records(lines: list[str], delimiter: str) -> list[_Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records, line = [], 1
    with contextlib.suppress(csv.Error):
        for cells in reader:
            records.append(_Record(line, delimiter, cells))
            line = reader.line_num + 1
    return records


def _is_data(record: _Record, records: list[_Record], columns: Columns) -> bool:
    """Whether a record with known names is a row under another header, rather than under a title.

    A cell of data may well be "text". That it is the user's own name for a column is unlikely.
    """
    if any(columns.mapping.values()):
        return False
    above = [each for each in records if each.line < record.line]
    before = [each for each in above if each.delimiter == record.delimiter]
    is_set_apart = not before or not before[-1].filled
    is_sure = columns.matches(record.cells) == record.filled or columns.matches(record.cells) > 1
    if is_set_apart and is_sure:
        return False
    if record.width == 1:
        return any(e.filled and not e.cells[0].startswith(_REMARKS) for e in before)
    widths = {each.delimiter: each.width for each in records if each.line == record.line}
    for each in above:
        width = widths.get(each.delimiter, 0)
        is_as_wide = each.width == width if is_sure else each.width >= width
        if width > 1 and each.filled > 1 and is_as_wide:
            return True
    return False


def _likeliest_header(records: list[_Record]) -> _Record:
    """Returns the first record of the commonest shape with several cells, for an error message."""
    filled = [each for each in records if each.filled]
    wide = [each for each in filled if each.filled > 1] or filled
    shapes = [(each.delimiter, len(each.cells)) for each in wide]
    return max(wide, key=lambda e: (shapes.count((e.delimiter, len(e.cells))), -e.line))
