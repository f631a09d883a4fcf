"""What `offload calibrate` saves: for each block, its neurons by use, thresholds and a predictor.

It is a safetensors file. Every vector lists the neurons hottest first, as `order` does.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from offload.base.errors import CheckpointError, OffloadError, ReadError, UsageError
from offload.base.folders import replacing
from offload.base.native import bytes_at
from offload.base.sizes import round_up
from offload.formats.encodings import QUANT_TYPES, row_bytes
from offload.kernels.gate import Gate
from offload.storage import safetensors_format
from offload.storage.files import LocalFile, StoredTensor

FORMAT_VERSION = 1
QUANT_TYPE = QUANT_TYPES["Q2_K"]
QUANTILES = 201

_KIND = "offload neuron profile"


class BlockSize(NamedTuple):
    """A block's inputs (`hidden`), its neurons (`width`) and its activation."""

    hidden: int
    width: int
    gate: Gate

    @property
    def predicted_parts(self) -> int:
        """How many of gate and up are predicted. Whether a ReLU fires depends on its gate alone."""
        return 1 if self.gate.relu_power else 1 + self.gate.has_up

    @property
    def padded(self) -> int:
        return round_up(self.hidden, QUANT_TYPE.block)


class BlockProfile(NamedTuple):
    """What calibration has measured of one block."""

    order: torch.Tensor  # each neuron's number in the model
    uses: torch.Tensor  # the share of tokens for which it mattered
    reach: torch.Tensor  # the length of its down column
    # The predictor gives ((x - mean) * scale) @ rows.T * gain + shift, and is off by about `error`.
    mean: torch.Tensor
    scale: torch.Tensor
    gain: torch.Tensor
    shift: torch.Tensor
    error: torch.Tensor
    # This block's input is near slope * (the previous block's) + intercept.
    slope: torch.Tensor
    intercept: torch.Tensor
    thresholds: torch.Tensor  # quantiles of the predicted scores
    bars: torch.Tensor  # quantiles of the true |activation| * reach


def write_profile(
    path: Path,
    model: str,
    fingerprint: str,
    sizes: Sequence[BlockSize],
    blocks: Iterable[tuple[BlockProfile, torch.Tensor]],
) -> None:
    """Writes the file. Each block comes with its predictor's packed rows."""
    shells = {
        f"{index}.{name}": torch.empty(shape, dtype=dtype, device="meta")
        for index, size in enumerate(sizes)
        for name, (dtype, shape) in _layout(size).items()
    }
    metadata = {"kind": _KIND, "version": str(FORMAT_VERSION)}
    metadata |= {"model": model, "fingerprint": fingerprint}
    try:
        with replacing(path, is_private=True) as output:
            output.write(safetensors_format.encode_header(shells, metadata))
            for vectors, rows in blocks:
                for tensor in map(torch.Tensor.contiguous, (*vectors, rows)):
                    output.write(bytes_at(tensor.data_ptr(), tensor.nbytes))
    except OSError as error:
        raise OffloadError(f"Cannot write the profile {path}: {error.strerror}.") from error


def is_profile(path: Path) -> bool:
    try:
        return safetensors_format.read_header(LocalFile(path))[0]["kind"] == _KIND
    except (CheckpointError, TypeError, LookupError):
        return False


class Profile:
    """A profile's file, which is checked as it is read."""

    def __init__(self, path: Path, model: str) -> None:
        """Only the header is read. `model` is the one that it is to serve."""
        self._hint = f"Make one with: offload calibrate {model} --output PATH"
        if not path.is_file():
            raise UsageError(f"There is no profile at {path}. {self._hint}")
        self.file = LocalFile(path)
        try:
            metadata, self._tensors = safetensors_format.read_header(self.file)
        except ReadError:  # the drive failed, and the file may be whole
            raise
        except CheckpointError as error:
            raise self._refusal("is not a neuron profile, or is cut short") from error
        if not isinstance(metadata, dict) or metadata.get("kind") != _KIND:
            raise self._refusal("is not a neuron profile")
        if (version := metadata.get("version")) != str(FORMAT_VERSION):
            raise self._refusal(f"has version {version!r}, and this offload reads {FORMAT_VERSION}")
        self._metadata = metadata

    def read(
        self, fingerprint: str, sizes: Sequence[BlockSize]
    ) -> list[tuple[BlockProfile, StoredTensor]]:
        """Returns each block's profile, with its predictor's rows."""
        if self._metadata.get("fingerprint") != fingerprint:
            made_for = str(self._metadata.get("model"))[:200]
            raise self._refusal(f"was made for another model or revision ({made_for!r})")
        return [self._read_block(index, size) for index, size in enumerate(sizes)]

    def _read_block(self, index: int, size: BlockSize) -> tuple[BlockProfile, StoredTensor]:
        found = {}
        for name, (dtype, shape) in _layout(size).items():
            stored = self._tensors.get(f"{index}.{name}")
            if stored is None or (stored.encoding, stored.shape) != (dtype, shape):
                raise self._refusal(f"is damaged: {index}.{name} is missing or of another shape")
            if name != "rows":
                found[name] = tensor = torch.empty(shape, dtype=dtype, device="cpu")
                target = bytes_at(tensor.data_ptr(), tensor.nbytes)
                self.file.read_into(stored.extent.offset, target)
        block = BlockProfile(**found)
        is_order = block.order.sort()[0].tolist() == list(range(size.width))
        if not (is_order and all(each.isfinite().all() for each in block)):
            raise self._refusal(f"is damaged: block {index} has impossible values")
        rows = self._tensors[f"{index}.rows"]
        return block, StoredTensor.contiguous(rows.extent, QUANT_TYPE, (rows.shape[0], size.padded))

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self.file.name} {reason}. {self._hint}")


def _layout(size: BlockSize) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    rows = size.predicted_parts * size.width
    lengths = dict.fromkeys(("order", "uses", "reach"), size.width)
    lengths |= dict.fromkeys(("mean", "scale", "slope", "intercept"), size.hidden)
    lengths |= dict.fromkeys(("gain", "shift", "error"), rows)
    layout: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
        name: (torch.int32 if name == "order" else torch.float32, (lengths.get(name, QUANTILES),))
        for name in BlockProfile._fields
    }
    return layout | {"rows": (torch.uint8, (rows, row_bytes(QUANT_TYPE, size.padded)))}
