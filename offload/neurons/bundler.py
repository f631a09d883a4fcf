"""Lays each neuron's rows and column together, hottest first, in a file of the cache."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import tqdm

from offload.base.errors import OffloadError
from offload.base.native import bytes_at
from offload.base.sizes import MIB
from offload.devices.interface import CPU
from offload.neurons.bundled import Bundled
from offload.neurons.feed_forward import find_feed_forwards, fingerprint_of
from offload.neurons.profile import Profile
from offload.storage import weight_cache
from offload.storage.checkpoint import Checkpoint
from offload.storage.files import LocalFile, StoredTensor
from offload.tensor.weight import Weight

_SLICE_ELEMENTS = 2**19
_LEAST_BAND_BYTES, _MOST_BAND_BYTES = 4 * MIB, 512 * MIB


class Bundler:
    """Checks a profile against a model, and finds or makes the file of its bundles."""

    def __init__(
        self, path: Path, sparsity: float, name: str, sketch: Any, checkpoint: Checkpoint
    ) -> None:
        """`sketch` is the model in float32, without data."""
        self._name, self._sparsity, self._profile = name, sparsity, Profile(path, name)
        self._blocks = find_feed_forwards(sketch, name)
        sizes = [each.size for each in self._blocks]
        self._stored = self._profile.read(fingerprint_of(checkpoint, self._blocks), sizes)
        self._file: LocalFile | None = None

    @property
    def files(self) -> list[LocalFile]:
        return [self._file, self._profile.file] if self._file else []

    def apply(self, model: Any, checkpoint: Checkpoint, room: int | None) -> list[Bundled]:
        """Returns the bundled blocks. Their file is made in `room` bytes of RAM, or with None is
        only described, as for a plan."""
        matrices = [each.matrices(model.get_submodule(each.path)) for each in self._blocks]
        storage = {
            block.path: (_dtype_of(own), (block.size.width, len(own) * block.size.hidden))
            for block, own in zip(self._blocks, matrices, strict=True)
        }
        files = checkpoint.local_files
        identity = repr(([file.path.resolve() for file in files], self._orders))
        state = repr(([file.version for file in files], storage))
        entry = weight_cache.Entry(self._name, "neurons", identity, state)
        if (opened := entry.open()) is None and room is not None:
            entry.write(storage, self._bytes_of(matrices, room))
            if (opened := entry.open()) is None:
                raise OffloadError(f"{entry.path} was removed while it was being made.")
        self._file, tensors = opened or (None, weight_cache.planned_tensors(storage))
        found = []
        for block, (profile, rows) in zip(self._blocks, self._stored, strict=True):
            bundles = _weight_of(tensors[block.path])
            predictor = _weight_of(rows) if self._sparsity else None
            found.append(Bundled(block, profile, bundles, predictor, self._sparsity))
        return found

    @cached_property
    def _orders(self) -> str:
        orders = torch.cat([profile.order for profile, _ in self._stored])
        return hashlib.sha256(orders.numpy().tobytes()).hexdigest()

    def _bytes_of(self, matrices: list[list[Any]], room: int) -> Iterator[memoryview]:
        band_bytes = min(max(_LEAST_BAND_BYTES, room // 2), _MOST_BAND_BYTES)
        pairs = list(zip(matrices, self._stored, strict=True))
        for own, (profile, _) in tqdm(pairs, "Bundling neurons", disable=None, leave=False):
            dtype, hidden = _dtype_of(own), own[0].shape[1]
            count = min(len(own[0]), max(1, band_bytes // (len(own) * hidden * dtype.itemsize)))
            memory = torch.empty((count, len(own), hidden), dtype=dtype, device=CPU)
            for neurons in profile.order.long().split(count):
                band = memory[: len(neurons)]
                for part, matrix in enumerate(own):
                    copy_rows(matrix.lazy_copy(dtype), neurons, band[:, part])
                yield bytes_at(band.data_ptr(), band.nbytes)


def copy_rows(matrix: Any, rows: torch.Tensor, out: torch.Tensor) -> None:
    """Copies these rows in one pass over an offloaded tensor, in the order of its storage."""
    if matrix.stride(1) == 1:
        step = max(1, _SLICE_ELEMENTS // matrix.shape[1])
        for index in (rows // step).unique().tolist():
            places = (rows // step == index).nonzero()[:, 0]
            out[places] = matrix[index * step :][:step].read(CPU)[rows[places] % step]
        return
    step = max(1, _SLICE_ELEMENTS // matrix.shape[0])
    for first in range(0, matrix.shape[1], step):
        out[:, first : first + step] = matrix.t()[first : first + step].read(CPU)[:, rows].t()


def _dtype_of(matrices: Sequence[Any]) -> torch.dtype:
    return reduce(torch.promote_types, (each.offloaded_storage.weight.dtype for each in matrices))


def _weight_of(stored: StoredTensor) -> Weight:
    return Weight([stored.extent], stored.encoding, stored.shape[1])
