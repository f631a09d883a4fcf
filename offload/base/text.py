"""The one place where the bytes of a user's file become text.

The standard library tells UTF-8, UTF-16 and UTF-32 apart by their first four bytes. Nothing tells
legacy code pages apart for certain, so the user names those with `--encoding`.
"""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from offload.base.errors import UsageError, one_line
from offload.base.sizes import MB, format_size

MOST_CHARACTERS = 64 * MB  # of a line, and of a text that is read whole

# No decoder gives a lone surrogate, so one marks undecodable bytes until their line is known.
_UNDECODABLE = "\udcff"
_MARKING = "offload.mark_undecodable"


def _mark_undecodable(error: Any) -> tuple[str, int]:
    return _UNDECODABLE, error.end


codecs.register_error(_MARKING, _mark_undecodable)


def read_file(path: Path, encoding: str | None = None) -> str:
    """Returns the whole text of a file, which may be gzipped or a pipe, with line feeds."""
    with _opened(path) as stream:
        return read_stream(stream, str(path), encoding)


def read_stream(stream: IO[bytes], name: str, encoding: str | None = None) -> str:
    """Returns the whole text of a stream, with line feeds. Errors call the stream `name`."""
    data = stream.read(MOST_CHARACTERS + 1)
    if len(data) > MOST_CHARACTERS:
        raise UsageError(f"{name} passes the limit of {format_size(MOST_CHARACTERS)}.")
    return "".join(_decode(io.BytesIO(data), name, encoding, MOST_CHARACTERS))


def read_pieces(path: Path, encoding: str | None, size: int) -> Iterator[str]:
    """Streams a file's lines. A line of more than `size` characters comes in several pieces."""
    with _opened(path) as stream:
        yield from _decode(stream, str(path), encoding, size)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Streams a file's lines. Each but the last ends in a line feed, whatever the file has."""
    for number, line in enumerate(read_pieces(path, encoding, MOST_CHARACTERS + 2), 1):
        if len(line) > MOST_CHARACTERS:
            limit = format_size(MOST_CHARACTERS)
            raise UsageError(f"{path}, line {number}, passes the limit of {limit}.")
        yield line


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) if path.name.lower().endswith(".gz") else path.open("rb") as stream:
            yield stream
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or one_line(error)
        raise UsageError(f"Cannot read {path}: {reason}.") from error


def _decode(stream: IO[bytes], name: str, encoding: str | None, size: int) -> Iterator[str]:
    codec = encoding or json.detect_encoding(stream.read(4))
    stream.seek(0)
    number = 1
    try:
        with io.TextIOWrapper(stream, codec, _MARKING) as text:
            while piece := text.readline(size):
                if _UNDECODABLE in piece:
                    raise _not_text(name, number, codec)
                if "\0" in piece:
                    raise UsageError(
                        f"{name}, line {number}, has a NUL character, which is not text. Delete "
                        "it, or name the file's --encoding."
                    )
                yield piece.lstrip("\ufeff")  # Files that were joined have a mark each.
                number += piece.endswith("\n")
    except LookupError:
        raise UsageError(
            f"--encoding takes the name of an encoding, such as cp1252, not {codec!r}."
        ) from None
    except UnicodeError:
        raise _not_text(name, number, codec) from None


def _not_text(name: str, line: int, codec: str) -> UsageError:
    return UsageError(
        f"{name}, line {line}, is not {codec.upper().removesuffix('-SIG')} text. Save it as UTF-8, "
        "or name its encoding with --encoding, such as cp1252, cp1251, gbk or shift_jis."
    )
