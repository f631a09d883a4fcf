"""Reads and checks a safetensors header, and writes one."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch

from offload.base.errors import CheckpointError
from offload.base.sizes import MB, format_size
from offload.storage.files import Extent, File, StoredTensor, truncated

MAX_HEADER_BYTES = 100 * MB  # the format's own limit
MAX_DIMENSIONS = 16

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def read_index(file: File) -> dict[str, StoredTensor]:
    return read_header(file)[1]


def read_header(file: File) -> tuple[Any, dict[str, StoredTensor]]:
    """Returns the metadata, unchecked, and the tensors."""
    start = 8 + int.from_bytes(file.read(0, 8), "little")
    if file.size < 8 or (file.size < start <= MAX_HEADER_BYTES):
        raise truncated(file, start)
    if start - 8 > MAX_HEADER_BYTES:
        limit = format_size(MAX_HEADER_BYTES)
        raise _damaged(file, f"its header claims {start - 8} bytes, and the limit is {limit}")
    try:
        header = json.loads(file.read(8, start - 8).decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its header is not valid JSON ({error})") from error
    if not isinstance(header, dict):
        raise _damaged(file, "its header is not a JSON object")
    metadata = header.pop("__metadata__", None)
    tensors = {name: _describe(file, start, name, entry) for name, entry in header.items()}

    end = start
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].extent[1:]):
        if tensor.extent.offset != end:
            raise _damaged(file, f"{name!r} does not start where the tensor before it ends")
        end += tensor.extent.length
    if end > file.size:
        raise truncated(file, end)
    if end < file.size:
        raise _damaged(file, f"{file.size - end} bytes follow its last tensor")
    return metadata, tensors


def encode_header(
    tensors: Mapping[str, torch.Tensor],
    metadata: Mapping[str, str] | None = None,
    alignment: int = 64,
) -> bytes:
    """Returns the start of a file whose data follows in the order of `tensors`."""
    header: dict[str, Any] = {"__metadata__": metadata or {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        begin, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": _NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [begin, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % alignment)
    return len(text).to_bytes(8, "little") + text


def are_sizes(values: Any) -> bool:
    """Whether a shape, a stride or a list of offsets from a file is one that torch can hold."""
    return (
        isinstance(values, list | tuple)
        and len(values) <= MAX_DIMENSIONS
        and all(type(value) is int and 0 <= value < 2**48 for value in values)
    )


def _describe(file: File, start: int, name: str, entry: Any) -> StoredTensor:
    if not (
        isinstance(entry, dict)
        and isinstance(entry.get("dtype"), str)
        and are_sizes(entry.get("shape"))
        and math.prod(filter(None, entry["shape"])) < 2**48
        and are_sizes(entry.get("data_offsets"))
        and len(entry["data_offsets"]) == 2
    ):
        raise _damaged(file, f"{name!r} lacks a valid dtype, shape or pair of offsets")
    if (dtype := DTYPES.get(entry["dtype"])) is None:
        raise CheckpointError(
            f"{file.name} stores {name!r} as {entry['dtype']!r}, which offload cannot read."
        )
    shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
    if end - begin != math.prod(shape) * dtype.itemsize:
        raise _damaged(file, f"the {end - begin} bytes of {name!r} do not match its shape {shape}")
    extent = Extent(file, start + begin, end - begin)
    return StoredTensor.contiguous(extent, dtype, shape)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        raise ValueError("a name appears twice")
    return result


def _damaged(file: File, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{file.name} is not a valid safetensors file: {reason}. Download or save it again."
    )
