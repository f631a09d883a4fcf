"""What `offload calibrate` saves: for each block, how much its neurons add to its output.

It is a safetensors file, which docs/neurons.md describes.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from offload.base.errors import CheckpointError, OffloadError, ReadError, UsageError
from offload.base.folders import replacing
from offload.base.native import bytes_at
from offload.kernels.neurons import Limits
from offload.storage import safetensors_format
from offload.storage.files import LocalFile

FORMAT_VERSION = 2
QUANTILES = 201

_KIND = "offload neuron profile"
_TINY = 1e-30


class BlockProfile(NamedTuple):
    """What calibration has measured of one block. All are float32."""

    # A neuron is skipped if |activation| * reach, or |the gate's activation| * gate_reach, is at
    # most the threshold.
    reach: torch.Tensor
    gate_reach: torch.Tensor
    # These have a value for each of the QUANTILES sparsities from 0 to 1.
    thresholds: torch.Tensor
    up_shares: torch.Tensor  # of the up rows that are multiplied
    recalls: torch.Tensor  # of the neurons above the threshold, the share that the gate lets pass

    def limits(self, sparsity: float) -> Limits:
        threshold = at_sparsity(self.thresholds, sparsity) if sparsity else 0
        return Limits(*(threshold / e.clamp(min=_TINY) for e in (self.gate_reach, self.reach)))


def at_sparsity(values: torch.Tensor, sparsity: float) -> float:
    """Interpolates in a vector that has a value for each of the QUANTILES sparsities."""
    below, part = divmod(sparsity * (QUANTILES - 1), 1)
    low, high = values[int(below)], values[min(int(below) + 1, QUANTILES - 1)]
    return float(low + part * (high - low))


def write_profile(path: Path, model: str, fingerprint: str, blocks: Sequence[BlockProfile]) -> None:
    tensors = {
        f"{index}.{name}": vector.contiguous()
        for index, block in enumerate(blocks)
        for name, vector in block._asdict().items()
    }
    metadata = {"kind": _KIND, "version": str(FORMAT_VERSION)}
    metadata |= {"model": model, "fingerprint": fingerprint}
    try:
        with replacing(path, is_private=True) as output:
            output.write(safetensors_format.encode_header(tensors, metadata))
            output.writelines(bytes_at(each.data_ptr(), each.nbytes) for each in tensors.values())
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
        self._file = LocalFile(path)
        try:
            metadata, self._tensors = safetensors_format.read_header(self._file)
        except ReadError:  # the drive failed, and the file may be whole
            raise
        except CheckpointError as error:
            raise self._refusal("is not a neuron profile, or is cut short") from error
        if not isinstance(metadata, dict) or metadata.get("kind") != _KIND:
            raise self._refusal("is not a neuron profile")
        if (version := metadata.get("version")) not in ("1", str(FORMAT_VERSION)):
            raise self._refusal(
                f"has version {version!r}, and this offload reads 1 and {FORMAT_VERSION}"
            )
        self._metadata = metadata

    def read(self, fingerprint: str, widths: Sequence[int]) -> list[BlockProfile]:
        """Returns the profiles of blocks with so many neurons."""
        if self._metadata.get("fingerprint") != fingerprint:
            made_for = str(self._metadata.get("model"))[:200]
            raise self._refusal(f"was made for another model or revision ({made_for!r})")
        read = self._read_version_1 if self._metadata["version"] == "1" else self._read_block
        return [read(index, width) for index, width in enumerate(widths)]

    def _read_block(self, index: int, width: int) -> BlockProfile:
        lengths = {"reach": width, "gate_reach": width}
        names = BlockProfile._fields
        return BlockProfile(*(self._vector(index, e, lengths.get(e, QUANTILES)) for e in names))

    def _read_version_1(self, index: int, width: int) -> BlockProfile:
        """Version 1 lists the neurons by their use. It says nothing of the up rows' sizes, so its
        gates let every neuron pass."""
        numbers, places = self._vector(index, "order", width, torch.int32).sort()
        if numbers.tolist() != list(range(width)):
            raise self._refusal(f"is damaged: {index}.order has impossible values")
        reach, bars = self._vector(index, "reach", width), self._vector(index, "bars", QUANTILES)
        always = torch.ones_like(bars)
        return BlockProfile(reach[places], torch.full_like(reach, torch.inf), bars, always, always)

    def _vector(
        self, index: int, name: str, length: int, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        stored = self._tensors.get(f"{index}.{name}")
        if stored is None or (stored.encoding, stored.shape) != (dtype, (length,)):
            raise self._refusal(f"is damaged: {index}.{name} is missing or of another shape")
        vector = torch.empty(length, dtype=dtype, device="cpu")
        self._file.read_into(stored.extent.offset, bytes_at(vector.data_ptr(), vector.nbytes))
        if not (vector.isfinite() & (vector >= 0)).all():
            raise self._refusal(f"is damaged: {index}.{name} has impossible values")
        return vector

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self._file.name} {reason}. {self._hint}")
