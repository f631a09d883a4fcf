"""The bytes of a file in the prompt cache: a header, and then streams of rows.

Both come in pieces, and each piece is followed by the CRC-32 of all pieces so far. docs/contexts.md
specifies the format.
"""

import json
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import torch

from offload.base.sizes import MIB
from offload.kv_cache import blocks
from offload.kv_cache.blocks import Run, States
from offload.kv_cache.layers import Form

VERSION = 1
PIECE_BYTES = 2 * MIB

_MAGIC = b"OFFLDKV\n"
_START = struct.Struct("<8sII")  # the magic, the version and the length of the header's JSON
_CHECKSUM = struct.Struct("<I")
_MOST_HEADER_BYTES = MIB

Key = tuple[str, int, str]  # a stream's kind, its layer, and its name in that layer
Piece = Sequence[memoryview]


class BadFileError(Exception):
    """A file is damaged, or is not what its name says."""


class Stream(NamedTuple):
    """Some rows of KV blocks that are to be written."""

    key: Key
    runs: Sequence[Run]
    rows: range

    @property
    def forms(self) -> tuple[Form, ...]:
        return self.runs[0].kv_block.forms

    @property
    def nbytes(self) -> int:
        return len(self.rows) * sum(each.token_bytes for each in self.forms)


def pieces_of(name: str, facts: dict[str, Any], streams: Sequence[Stream]) -> Iterator[Piece]:
    """Yields a file's pieces, each of which is copied out of the KV blocks when it is asked for."""
    listed = [
        [each.key, len(each.rows), [[form.shape, dtype_name(form.dtype)] for form in each.forms]]
        for each in streams
    ]
    header = json.dumps({"name": name, "streams": listed} | facts, separators=(",", ":")).encode()
    yield [memoryview(_START.pack(_MAGIC, VERSION, len(header)) + header)]
    for stream in streams:
        forms = [(each.shape, each.dtype) for each in stream.forms]
        for first, states in _blank_pieces(len(stream.rows), forms):
            blocks.copy_out(stream.runs, stream.rows.start + first, states)
            yield [*map(_bytes_of, states)]


def write_piece(output: BinaryIO, piece: Piece, checksum: int) -> int:
    """Takes the checksum of the pieces before it, and returns that for the next."""
    for part in piece:
        checksum = zlib.crc32(part, checksum)
        output.write(part)
    output.write(_CHECKSUM.pack(checksum))
    return checksum


class FileReader:
    """Reads a file. It gives out no byte that has not passed its check."""

    def __init__(self, source: BinaryIO, name: str) -> None:
        self._source, self._checksum = source, 0
        self._read(memoryview(start := bytearray(_START.size)))
        magic, version, length = _START.unpack(start)
        if magic != _MAGIC or version != VERSION or length > _MOST_HEADER_BYTES:
            raise BadFileError(f"it is not in version {VERSION} of the format")
        self._read(memoryview(text := bytearray(length)))
        self._verify()
        self.header: dict[str, Any] = json.loads(text)
        if self.header["name"] != name:
            raise BadFileError("it was written under another name")

    def pieces(self) -> Iterator[tuple[Key, States]]:
        for key, rows, listed in self.header["streams"]:
            for _, states in _blank_pieces(rows, [(s, named_dtype(d)) for s, d in listed]):
                for each in states:
                    self._read(_bytes_of(each))
                self._verify()
                yield tuple(key), states

    def _read(self, target: memoryview) -> None:
        if self._source.readinto(target) != len(target):  # type: ignore[attr-defined]
            raise BadFileError("it is cut short")
        self._checksum = zlib.crc32(target, self._checksum)

    def _verify(self) -> None:
        if self._source.read(_CHECKSUM.size) != _CHECKSUM.pack(self._checksum):
            raise BadFileError("its checksum is wrong")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise BadFileError(f"{name} is no dtype")
    return dtype


def _blank_pieces(
    rows: int, forms: Sequence[tuple[Sequence[int], torch.dtype]]
) -> Iterator[tuple[int, States]]:
    """Yields the first row of each of a stream's pieces, and empty tensors for that piece."""
    row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms)
    step = max(1, PIECE_BYTES // max(1, row_bytes))
    for first in range(0, rows, step):
        count = min(step, rows - first)
        yield first, tuple(torch.empty((count, *s), dtype=d, device="cpu") for s, d in forms)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data
