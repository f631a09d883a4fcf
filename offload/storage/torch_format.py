"""The index of a zip-format `torch.save` file. No code that the file names is ever run."""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from typing import Any, NamedTuple

import torch

from offload.base.errors import CheckpointError, one_line
from offload.base.sizes import format_size
from offload.storage.files import Extent, File, LocalFile, StoredTensor, Stream, elements_spanned
from offload.storage.safetensors_format import MAX_HEADER_BYTES, are_sizes

_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _Storage(NamedTuple):
    extent: Extent
    dtype: torch.dtype


class _Tensor(NamedTuple):
    """A tensor in the pickle. It is a tuple, so that the pickle cannot change it once checked."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def stored(self) -> StoredTensor:
        (file, start, _), dtype = self.storage
        length = elements_spanned(self.shape, self.stride) * dtype.itemsize
        extent = Extent(file, start + self.offset * dtype.itemsize, length)
        return StoredTensor(extent, dtype, self.shape, self.stride)


def read_index(file: File) -> dict[str, StoredTensor]:
    if file.read(0, 1) == pickle.PROTO:
        raise CheckpointError(
            f"{file.name} is in the format of PyTorch before 1.6, which cannot be read in place. "
            "Load it once with transformers and call save_pretrained."
        )
    try:
        archive = zipfile.ZipFile(Stream(file))
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise CheckpointError(
            f"{file.name} is truncated or is not a PyTorch checkpoint. If it is still downloading, "
            "wait; otherwise delete it and download it again."
        ) from error
    try:
        state = _IndexUnpickler(file, archive).load()
        if not isinstance(state, dict):
            raise ValueError("it does not hold a state dict")
        return {
            name: value.stored()
            for name, value in state.items()
            if isinstance(name, str) and isinstance(value, _Tensor)
        }
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise CheckpointError(
            f"{file.name} is not a usable PyTorch checkpoint: {one_line(error)}."
        ) from error


class _IndexUnpickler(pickle.Unpickler):
    def __init__(self, file: File, archive: zipfile.ZipFile) -> None:
        self._file = file
        self._entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        order = self._entries.get("byteorder")
        if order and archive.open(order).read(8) != b"little":
            raise ValueError("it is big-endian")
        index = self._entry("data.pkl")
        if index.file_size > MAX_HEADER_BYTES:
            raise ValueError(f"its index passes the limit of {format_size(MAX_HEADER_BYTES)}")
        super().__init__(io.BytesIO(archive.read(index)))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor_v2":
                return lambda *arguments: _check_tensor(_Tensor(*arguments[:4]))
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
        raise ValueError(f"it refers to {module}.{name}, and only plain tensors are read")

    def persistent_load(self, reference: Any) -> _Storage:
        _, dtype, key, _, _ = reference
        entry = self._entry(f"data/{key}")
        start = entry.header_offset
        # A remote file is only planned from, so its offsets are not worth a request each.
        if isinstance(self._file, LocalFile):
            signature, *lengths = struct.unpack("<4s22xHH", self._file.read(start, 30))
            if signature != b"PK\3\4":
                raise ValueError(f"its record {key} is not where its directory says")
            start += 30 + sum(lengths)
        if not isinstance(dtype, torch.dtype) or start + entry.file_size > self._file.size:
            raise ValueError(f"its record {key} has no known type, or passes the end of the file")
        return _Storage(Extent(self._file, start, entry.file_size), dtype)

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if (entry := self._entries.get(name)) is None:
            raise ValueError(f"it has no {name}")
        if entry.compress_type != zipfile.ZIP_STORED or entry.compress_size != entry.file_size:
            raise ValueError("it is compressed, so it cannot be read in place")
        return entry


def _check_tensor(tensor: _Tensor) -> _Tensor:
    storage, offset, shape, stride = tensor
    if not (isinstance(storage, _Storage) and all(map(are_sizes, ([offset], shape, stride)))):
        raise ValueError("a tensor has no valid storage, shape or stride")
    spanned = elements_spanned(shape, stride)
    is_inside = not spanned or (offset + spanned) * storage.dtype.itemsize <= storage.extent.length
    if not is_inside or math.prod(filter(None, shape)) >= 2**48:
        raise ValueError("a tensor passes the end of its storage")
    return _Tensor(storage, offset, tuple(shape), tuple(stride))
