"""Writes a GGUF file again, with the tensors that tuning has changed."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from gguf import GGUFValueType

from offload.formats.encodings import QUANT_TYPES, Encoding, QuantType
from offload.kernels.isa import choose_isa
from offload.kernels.unpacking import unpack
from offload.loading.gguf.matching import Part
from offload.loading.gguf.ollama import usual_name
from offload.loading.gguf.placing import Piece, Placement
from offload.loading.gguf.tensors import read_rows
from offload.storage.assembly import part_of, read_extent
from offload.storage.checkpoint import Checkpoint
from offload.storage.files import Extent, StoredTensor
from offload.storage.gguf_format import read_header
from offload.storage.gguf_scales import read_scales
from offload.training.export.factors import PlacedLora
from offload.training.export.keys import copied_keys
from offload.training.export.tuned import TunedWeights
from offload.training.export.types import FILE_TYPES
from offload.training.export.writing import (
    SLICE_BYTES,
    SLICE_ELEMENTS,
    Entry,
    Key,
    encoded,
    write_gguf,
)

Slices = Iterator[tuple[torch.Tensor, torch.Tensor]]  # rows of the file, and what they become

_COPIED_BYTES = 4 * SLICE_ELEMENTS
_HEADER_COPIES = 16  # Each of a vocabulary's short strings becomes an object.
_Q8_0 = QUANT_TYPES["Q8_0"]


@dataclass
class Rounding:
    """How the written values compare with the tuned ones. Both are taken less the file's own."""

    exact: float = 0  # the sum of the squares of the tuned differences
    written: float = 0  # that of the written ones
    shared: float = 0  # the sum of their products

    def add(self, exact: torch.Tensor, written: torch.Tensor) -> None:
        exact, written = exact.flatten(), written.flatten()
        self.exact += float(exact @ exact)
        self.written += float(written @ written)
        self.shared += float(exact @ written)

    @property
    def kept(self) -> float:
        """The share of the change that the written values have."""
        return self.shared / self.exact if self.exact else 1.0

    @property
    def noise(self) -> float:
        """The size of what else they have, as a multiple of the change's."""
        return math.sqrt(max(0, self.written / self.exact - self.kept**2)) if self.exact else 0.0


@dataclass(frozen=True)
class ModelExport:
    """A GGUF file, and what becomes of its values: `tuned` replaces them, and `lora` adds to that.

    Attributes:
        checkpoint: The file, as it has been opened for a load.
        keys: Those that replace the file's. None removes one.
    """

    checkpoint: Checkpoint
    placement: Placement
    keys: Mapping[str, Key | None]
    tuned: TunedWeights | None = None
    lora: PlacedLora | None = None

    @property
    def needed_bytes(self) -> int:
        first = self.checkpoint.files[0]
        extents = (each.extent for each in self.checkpoint.tensors.values())
        header = min((each.offset for each in extents if each.file is first), default=2**24)
        held = sum(each.held_bytes for each in (self.tuned, self.lora) if each)
        return _HEADER_COPIES * min(header, 2**24) + held + SLICE_BYTES

    def write(
        self, path: Path, encoding: Encoding | None, is_private: bool
    ) -> tuple[list[Entry], Rounding]:
        """Returns the tensors that were changed. Without an `encoding`, each gets a finer one than
        it had."""
        headers = [read_header(file) for file in self.checkpoint.files]
        stored = {name: each for header in headers for name, each in header.tensors.items()}
        changed, rounding = {}, Rounding()
        for name, tensor in stored.items():
            pieces = self.placement.pieces.get(usual_name(name), [])
            if any(map(self._is_changed, pieces)):
                chosen = _encoding_for(tensor, encoding)
                slices = partial(self._encoded, pieces, chosen, rounding)
                changed[name] = Entry(name, tensor.shape, chosen, slices)
        dropped = {scale for name in changed for scale in self._scales_of(name)}
        entries = [
            changed.get(name) or Entry(name, e.shape, e.encoding, partial(_copied, e.extent))
            for name, e in stored.items()
            if name not in dropped
        ]
        keys = copied_keys(headers[0]) | _type_keys(entries, changed) | dict(self.keys)
        kept = {name: key for name, key in keys.items() if key}
        write_gguf(path, self.placement.architecture, kept, entries, is_private)
        return list(changed.values()), rounding

    def _is_changed(self, piece: Piece) -> bool:
        if self.lora and piece.name in self.lora.targets:
            return True
        return bool(self.tuned) and not all(torch.equal(*each) for each in self._slices(piece))

    def _scales_of(self, name: str) -> list[str]:
        """Returns the tensors whose scales a changed one has in its values, or no longer needs."""
        names = (name.removesuffix("weight") + each for each in ("scale", "input_scale"))
        return [each for each in names if usual_name(each) not in self.placement.pieces]

    def _encoded(
        self, pieces: list[Piece], encoding: Encoding, rounding: Rounding
    ) -> Iterator[numpy.ndarray[Any, Any]]:
        for piece in pieces:
            for before, after in self._slices(piece):
                data = encoded(piece.name, after, encoding)
                written = unpack(choose_isa(), data, encoding, after.shape[1]).float()
                rounding.add(after - before, written - before)
                yield data.numpy()

    def _slices(self, piece: Piece) -> Slices:
        part = piece.wanted.parts[piece.number]
        if piece.wanted.is_matrix:
            yield from self._slices_of_matrices(piece, part)
            return
        before = after = _read(part, range(math.prod(part.stored.shape[:-1])))
        if self.tuned:
            after = _as_stored(part, self.tuned.whole(piece).reshape(before.shape))
        yield before, after

    def _slices_of_matrices(self, piece: Piece, part: Part) -> Slices:
        lora = self.lora if self.lora and piece.name in self.lora.targets else None
        updates, done = lora.updates(piece) if lora else None, 0
        step = max(1, SLICE_ELEMENTS // part.stored.shape[-1])
        for _, matrix in piece.matrices():
            update = next(updates) if updates else None
            a = _as_stored(part, update.a) if update else None
            for start in range(0, len(matrix), step):
                rows = slice(start, min(start + step, len(matrix)))
                before = after = _read(part, range(done + rows.start, done + rows.stop))
                if self.tuned:
                    after = _as_stored(part, self.tuned.rows(piece, matrix, rows))
                if update and a is not None:
                    after = after.addmm(update.b[rows], a, alpha=update.scale)
                yield before, after
            done += len(matrix)


def _read(part: Part, rows: range) -> torch.Tensor:
    values = read_rows(part.stored, rows)
    return values * float(read_scales(part.scale)[0]) if part.scale else values


def _as_stored(part: Part, rows: torch.Tensor) -> torch.Tensor:
    return part.rotation.apply(rows) if part.rotation else rows


def _copied(extent: Extent) -> Iterator[numpy.ndarray[Any, Any]]:
    for start in range(0, extent.length, _COPIED_BYTES):
        yield read_extent(part_of(extent, range(start, extent.length)[:_COPIED_BYTES], 1))


def _encoding_for(tensor: StoredTensor, asked: Encoding | None) -> Encoding:
    """Values that are rounded to the type that they came from mostly return to what they were.
    What the file has in float32 stays so, since llama.cpp needs that of norms and filters."""
    own = tensor.encoding
    if isinstance(own, torch.dtype) and (own.itemsize > 2 or not own.is_floating_point):
        return own
    for choice in (asked or (_Q8_0 if own.itemsize < 1 else torch.float16), _Q8_0):
        if not isinstance(choice, QuantType) or tensor.shape[-1] % choice.block == 0:
            return choice
    return torch.float16


def _type_keys(entries: list[Entry], changed: Mapping[str, Entry]) -> dict[str, Key | None]:
    """Returns the file's type, if most of its weights now have a new one."""
    counts = Counter[Encoding | None]()
    for each in entries:
        counts[each.encoding if each.name in changed else None] += math.prod(each.shape)
    number = FILE_TYPES.get(counts.most_common(1)[0][0])
    return {} if number is None else {"general.file_type": Key(number, GGUFValueType.UINT32)}
