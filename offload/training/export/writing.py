"""Writes a GGUF file whose tensors arrive a slice at a time."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter
from tqdm import tqdm

from offload.base.errors import CheckpointError, UsageError, explaining_os_errors
from offload.base.folders import replacing, require_space
from offload.base.sizes import round_up
from offload.formats.encodings import Encoding, QuantType, row_bytes
from offload.formats.quantizing import pack
from offload.storage.gguf_format import ENCODINGS

SLICE_ELEMENTS = 2**18
SLICE_BYTES = 64 * SLICE_ELEMENTS  # the memory that reading, changing and encoding a slice takes

_GGML_TYPES = {encoding: number for number, encoding in ENCODINGS.items()}
_ALIGNMENT = 32


class Key(NamedTuple):
    """The value of a key, with its type and that of a list's items."""

    value: Any
    kind: GGUFValueType
    item_kind: GGUFValueType | None = None


class Entry(NamedTuple):
    """A tensor to be written. `slices` yields its bytes, in order."""

    name: str
    shape: tuple[int, ...]
    encoding: Encoding
    slices: Callable[[], Iterable[numpy.ndarray[Any, Any]]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.encoding, self.shape[-1])


def encoded(name: str, values: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """Returns the bytes of each of these float32 rows."""
    is_packed = isinstance(encoding, QuantType)
    stored = values if isinstance(encoding, QuantType) else values.to(encoding)
    if not all(map(torch.isfinite, stored.aminmax())):
        hint = "" if is_packed or encoding is torch.float32 else " Try --type f32."
        raise CheckpointError(f"{name} has values that are not finite in {encoding}.{hint}")
    if isinstance(encoding, QuantType):
        return pack(encoding, values)
    return stored.contiguous().view(-1).view(torch.uint8).view(len(values), -1)


def write_gguf(
    path: Path,
    architecture: str,
    keys: Mapping[str, Key],
    entries: Sequence[Entry],
    is_private: bool,
) -> None:
    """The file gets its name only once it is whole, and replaces no other."""
    total = sum(round_up(each.nbytes, _ALIGNMENT) for each in entries)
    require_space(path.parent, total, "The GGUF file", "choose another --output")
    with explaining_os_errors(f"Cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(path, is_private) as file,
            tqdm(total=total, unit="B", unit_scale=True, disable=None, leave=False) as bar,
        ):
            _write_header(file.name, architecture, keys, entries)
            end = file.seek(0, 2)
            for entry in entries:
                end += file.write(bytes(-end % _ALIGNMENT)) + entry.nbytes
                for data in entry.slices():
                    bar.update(file.write(data.data))
                assert file.tell() == end, entry.name
            file.write(bytes(-end % _ALIGNMENT))
            file.flush()
            os.fsync(file.fileno())  # That can take minutes, so it comes before the check.
            if os.path.lexists(path):
                raise UsageError(f"Something else made {path} meanwhile. Choose another --output.")


def _write_header(
    path: str, architecture: str, keys: Mapping[str, Key], entries: Sequence[Entry]
) -> None:
    """The library would take each tensor whole, so it writes only what precedes their data."""
    writer = GGUFWriter(path, architecture)
    for name, key in keys.items():
        writer.add_key_value(name, *key)
    for each in entries:
        # It takes a type that is newer than itself as a number, and leaves the shape alone.
        kind: GGMLQuantizationType | Any = _GGML_TYPES[each.encoding]
        writer.add_tensor_info(each.name, each.shape, numpy.dtype("f4"), each.nbytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
