"""Reads and checks a GGUF header. Long lists of text are decoded only when asked for."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from offload.base.errors import CheckpointError
from offload.base.sizes import MB, MIB, format_size, round_up
from offload.formats.encodings import QUANT_TYPES, Encoding, QuantType, row_bytes
from offload.storage.files import Extent, File, StoredTensor, truncated

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 256 * MB
MAX_KEYS = 2**16
MAX_TENSORS = 2**18
MAX_ITEMS = 2**23  # in all of a file's lists of text, or in one of numbers

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_TEXT, _LIST = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q").unpack_from

ENCODINGS: dict[int, Encoding] = {
    0: torch.float32,
    1: torch.float16,
    24: torch.int8,
    25: torch.int16,
    26: torch.int32,
    27: torch.int64,
    28: torch.float64,
    30: torch.bfloat16,
    43: torch.float8_e4m3fn,
    **{each.ggml_type: each for each in QUANT_TYPES.values() if each.ggml_type is not None},
}


@dataclass(frozen=True)
class Texts:
    """A list of strings, still in its file."""

    extent: Extent
    count: int

    def __len__(self) -> int:
        return self.count

    def read(self) -> list[str]:
        return [each.decode(errors="replace") for each in self.as_stored()]

    def as_stored(self) -> Iterator[bytes]:
        """Yields each string's bytes, which need not be UTF-8."""
        file, offset, length = self.extent
        data, start = file.read(offset, length), 0
        for _ in range(self.count):
            end = start + 8 + _LENGTH(data, start)[0]
            yield data[start + 8 : end]
            start = end


class Header(NamedTuple):
    """The keys and the tensors of one GGUF file."""

    metadata: dict[str, Any]  # numbers, strings, numpy arrays and Texts
    tensors: dict[str, StoredTensor]
    value_types: dict[str, int]  # each key's type, as the format numbers them


def read_header(file: File) -> Header:
    cursor = _Cursor(file)
    if file.size >= 4 and cursor.take(4) != MAGIC:
        raise _damaged(file, "it does not begin with GGUF")
    if (version := cursor.number("I")) not in _VERSIONS:
        is_swapped = int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS
        kind = "for big-endian machines" if is_swapped else f"GGUF version {version}"
        raise CheckpointError(
            f"{file.name} is {kind}, and offload reads little-endian versions 2 and 3."
        )
    tensor_count, key_count = cursor.count("tensors", MAX_TENSORS), cursor.count("keys", MAX_KEYS)
    metadata: dict[str, Any] = {}
    value_types: dict[str, int] = {}
    for _ in range(key_count):
        if (key := cursor.text()) in metadata:
            raise _damaged(file, f"the key {key[:80]!r} appears twice")
        value_types[key] = cursor.number("I")
        metadata[key] = cursor.value(value_types[key])
    entries = [cursor.entry() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or not 0 < alignment <= MIB or alignment & (alignment - 1):
        raise _damaged(file, "its alignment is not a power of two")
    tensors = _place(file, round_up(cursor.position, alignment), entries)
    return Header(metadata, tensors, value_types)


class _Entry(NamedTuple):
    offset: int
    name: str
    shape: tuple[int, ...]
    kind: int


def _place(file: File, start: int, entries: list[_Entry]) -> dict[str, StoredTensor]:
    tensors, end = {}, 0
    for offset, name, shape, kind in sorted(entries):
        if (encoding := ENCODINGS.get(kind)) is None:
            raise CheckpointError(
                f"{file.name} stores {name!r} in ggml type {kind}, which offload does not know. It "
                "may be from a newer llama.cpp, or from a fork. Use a GGUF of the model in another "
                "type, such as Q4_K_M or IQ4_XS, or its safetensors."
            )
        if name in tensors or offset < end:
            raise _damaged(file, f"{name!r} appears twice, or overlaps another tensor")
        is_ragged = isinstance(encoding, QuantType) and shape[-1] % encoding.block
        if is_ragged or math.prod(filter(None, shape)) >= 2**48:
            raise _damaged(file, f"{name!r} cannot have the shape {list(shape)}")
        nbytes = math.prod(shape[:-1]) * row_bytes(encoding, shape[-1])
        end = offset + nbytes
        extent = Extent(file, start + offset, nbytes)
        tensors[name] = StoredTensor.contiguous(extent, encoding, shape)
    if tensors and start + end > file.size:
        raise truncated(file, start + end)
    return tensors


class _Cursor:
    """Reads ahead in doublings, since the file may be on a server."""

    def __init__(self, file: File) -> None:
        self._file, self._data, self._texts = file, bytearray(), 0
        self.position = 0

    def take(self, length: int) -> bytearray:
        end = self.position + length
        self._reach(end)
        self.position = end
        return self._data[end - length : end]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, things: str, most: int) -> int:
        if (count := self.number("Q")) > most:
            raise _damaged(self._file, f"it claims {count} {things}, and the limit is {most}")
        return count

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != _LIST:
            return self.text() if kind == _TEXT else self.number(self._code(kind))
        kind, count = self.number("I"), self.count("items in lists", MAX_ITEMS - self._texts)
        if kind == _TEXT:
            return self._skip_texts(count)
        dtype = numpy.dtype("<" + self._code(kind))
        return numpy.frombuffer(self.take(count * dtype.itemsize), dtype)

    def entry(self) -> _Entry:
        name, dimensions = self.text()[:200], self.number("I")
        if dimensions > _MAX_DIMENSIONS:
            raise _damaged(self._file, f"{name!r} claims {dimensions} dimensions")
        *sizes, kind, offset = struct.unpack(f"<{dimensions}QIQ", self.take(8 * dimensions + 12))
        return _Entry(offset, name, tuple(sizes[::-1]) or (1,), kind)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise _damaged(self._file, f"a value in it has the type {kind}")
        return _NUMBERS[kind]

    def _skip_texts(self, count: int) -> Texts:
        start = position = self.position
        data = self._data
        self._texts += count
        for _ in range(count):
            if position + 8 > len(data):
                self._reach(position + 8)
            position += 8 + _LENGTH(data, position)[0]
        self._reach(position)
        self.position = position
        return Texts(Extent(self._file, start, position - start), count)

    def _reach(self, end: int) -> None:
        if end <= (held := len(self._data)):
            return
        if end > MAX_HEADER_BYTES:
            limit = format_size(MAX_HEADER_BYTES)
            raise _damaged(self._file, f"its header claims {end} bytes, and the limit is {limit}")
        if end <= self._file.size:
            ahead = min(MAX_HEADER_BYTES, max(end, 2 * held, MIB))
            self._data += self._file.read(held, ahead - held)
        if end > len(self._data):
            raise truncated(self._file, end)


def _damaged(file: File, reason: str) -> CheckpointError:
    return CheckpointError(f"{file.name} is not a valid GGUF file: {reason}. Download it again.")
