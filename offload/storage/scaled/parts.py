"""What the methods share: taking a weight's tensors out of a checkpoint, and filling blocks."""

import math
from collections.abc import Collection
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from offload.base.errors import CheckpointError
from offload.formats.encodings import Encoding, QuantType, row_bytes
from offload.storage.assembly import Assembly, Build, Bytes, Sources
from offload.storage.files import StoredTensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


class Parts:
    """A checkpoint's tensors, in which each weight's parts are replaced by the weight."""

    def __init__(self, name: str, tensors: dict[str, StoredTensor]) -> None:
        self.name, self.tensors = name, dict(tensors)

    def prefixes(self, suffix: str) -> list[str]:
        return [key.removesuffix(suffix) for key in self.tensors if key.endswith(suffix)]

    def take(
        self, key: str, dtypes: Collection[Encoding] = (), shape: tuple[int, ...] | None = None
    ) -> StoredTensor:
        """Removes a tensor, checks it and returns it. A size of -1 in `shape` is any but 0."""
        if (tensor := self.tensors.pop(key, None)) is None:
            raise CheckpointError(f"{self.name} is quantized, and lacks {key}.")
        wanted = tensor.shape if shape is None else shape
        fits = len(wanted) == len(tensor.shape) and tensor.is_contiguous
        fits = fits and all(n and w in (n, -1) for n, w in zip(tensor.shape, wanted, strict=True))
        if not fits or (dtypes and tensor.encoding not in dtypes):
            raise self.misfit(key, f"{tensor.encoding} of the shape {list(tensor.shape)}")
        return tensor

    def drop(self, key: str) -> None:
        self.tensors.pop(key, None)

    def misfit(self, key: str, found: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} has {found} in {key}, which does not fit its quantization_config."
        )

    def unsupported(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} is quantized with {what}, which offload does not read. Use a GGUF of the "
            "model, or its unquantized checkpoint."
        )


def assembled(
    encoding: Encoding, shape: tuple[int, ...], step: int, sources: Sources, build: Build
) -> StoredTensor:
    rows = math.prod(shape[:-1])
    file = Assembly(rows, row_bytes(encoding, shape[-1]), step, sources, build)
    return StoredTensor.contiguous(file.whole, encoding, shape)


def floats_of(data: Bytes, tensor: StoredTensor) -> NDArray[numpy.float32]:
    assert isinstance(tensor.encoding, torch.dtype)
    return torch.tensor(data, device="cpu").view(tensor.encoding).float().numpy()


def fill(quant_type: QuantType, out: Bytes, start: int, values: NDArray[Any]) -> None:
    """Puts a value at this place in each block. They are [rows, blocks], or broadcast to that."""
    shape = len(out), out.shape[1] // quant_type.block_bytes
    strides = out.shape[1], quant_type.block_bytes
    numpy.ndarray(shape, values.dtype, out.data, start, strides)[...] = values


def fill_codes(
    quant_type: QuantType, out: Bytes, start: int, codes: Bytes, size: int | None = None
) -> None:
    """Puts `size` bytes of codes in each block, or as many as follow `start`. Pads short rows."""
    size, codes = size or quant_type.block_bytes - start, codes.reshape(len(out), -1)
    if lacking := -codes.shape[1] % size:
        codes = numpy.pad(codes, ((0, 0), (0, lacking)))
    fill(quant_type, out, start, codes.view(f"V{size}"))
