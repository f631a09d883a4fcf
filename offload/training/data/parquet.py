"""The rows of Parquet files, one at a time. pyarrow then holds one page of each column."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from offload.base.errors import UsageError, one_line
from offload.base.sizes import MB, format_size
from offload.training.data.row import Row, RowLimit
from offload.training.data.values import without_padding

_LEVEL_BYTES = 16  # pyarrow takes this for each element of a list.
_DICTIONARY_PAGE = 2


def parquet_rows(path: Path, limit: RowLimit) -> Iterator[Row]:
    try:
        import pyarrow  # type: ignore[import-untyped]
        import pyarrow.parquet  # type: ignore[import-untyped]
    except ImportError:
        raise UsageError(f"Reading {path} needs datasets: pip install datasets.") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=MB, pre_buffer=False) as file:
            _check_pages(path, file, limit)
            features = _features(file.schema_arrow)
            for number, batch in enumerate(file.iter_batches(1, use_threads=False), 1):
                place = f"{path}, row {number}"
                if batch.get_total_buffer_size() > limit.characters:
                    raise UsageError(f"{place}: {limit.too_long}.")
                (row,) = batch.to_pylist()
                row = features.decode_example(row) if features else row
                value = {key: without_padding(e, features.get(key)) for key, e in row.items()}
                yield Row(place, number, value)
    except UsageError:
        raise
    except Exception as error:  # pyarrow and datasets each have their own.
        raise UsageError(f"Cannot read {path}: {one_line(error)}") from error
    finally:
        pyarrow.default_memory_pool().release_unused()


def _features(schema: Any) -> Any:
    """Returns the features of `datasets` if an extension type, such as JSON, needs them."""
    if "extension<" not in schema.to_string(truncate_metadata=True):
        return {}
    import datasets

    return datasets.Features.from_arrow_schema(schema)


def _check_pages(path: Path, file: Any, limit: RowLimit) -> None:
    """Refuses a file with huge pages. A page is decompressed whole, however small the file is."""
    if limit.page_bytes is None:
        return
    with path.open("rb") as stream:
        for group in map(file.metadata.row_group, range(file.metadata.num_row_groups)):
            needed = sum(
                _held_bytes(stream, group.column(n), file.schema.column(n).max_repetition_level > 0)
                for n in range(group.num_columns)
            )
            if needed > limit.page_bytes:
                raise UsageError(
                    f"{path} has pages that take {format_size(needed)} to read, which passes the "
                    f"limit of {format_size(limit.page_bytes)}{limit.advice}. Drop its largest "
                    "rows or columns, or write it with smaller row groups."
                )


def _held_bytes(stream: BinaryIO, column: Any, is_list: bool) -> int:
    """Returns the bytes of a column chunk's dictionary and its largest page. pyarrow does not give
    the sizes of pages, so their headers are read here."""
    starts = (column.dictionary_page_offset, column.data_page_offset)
    start = min(filter(None, starts), default=0)
    end = start + column.total_compressed_size
    dictionary = largest = 0
    while column.num_values and start < end:
        stream.seek(start)
        header = _read_struct(stream)
        kind, plain, compressed = header[1], header[2], header[3]
        if compressed < 0:
            raise ValueError("a page has a negative size")
        if kind == _DICTIONARY_PAGE:
            dictionary += plain + compressed
        else:
            values = (header.get(5) or header.get(8) or {}).get(1, 0) if is_list else 0
            largest = max(largest, plain + compressed + _LEVEL_BYTES * values)
        start = stream.tell() + compressed
    return dictionary + largest


def _read_struct(stream: BinaryIO) -> dict[int, Any]:
    """Returns the integers and structs in a struct of Thrift's compact protocol, by field number. A
    page header has only those, booleans and strings."""
    fields, number = dict[int, Any](), 0
    while byte := stream.read(1)[0]:
        step, kind = divmod(byte, 16)
        number = number + step if step else _read_integer(stream)
        if kind in (4, 5, 6):
            fields[number] = _read_integer(stream)
        elif kind == 8:
            stream.seek(_read_varint(stream), 1)
        elif kind == 12:
            fields[number] = _read_struct(stream)
        elif kind not in (1, 2):
            raise ValueError(f"a page's header has a field of type {kind}")
    return fields


def _read_integer(stream: BinaryIO) -> int:
    zigzag = _read_varint(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _read_varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("a page's header has a number that does not end")
