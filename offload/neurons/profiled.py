"""Joins a model's blocks with their profile, and copies their last matrices into the cache with a
row for each neuron, so that a skipped neuron's column need not be read."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub.utils import tqdm

from offload.base.errors import UsageError
from offload.base.native import bytes_at
from offload.base.notices import say_once
from offload.base.sizes import MIB
from offload.devices.interface import CPU
from offload.formats.encodings import Encoding, QuantType, row_bytes
from offload.formats.quantizing import pack
from offload.kernels.neurons import COLUMN_QUANT_TYPE, can_add_rows
from offload.neurons.blocks import SparseBlock
from offload.neurons.feed_forward import (
    FeedForward,
    by_output,
    find_feed_forwards,
    fingerprint_of,
    read_rows,
)
from offload.neurons.profile import Profile
from offload.storage import weight_cache
from offload.storage.checkpoint import Checkpoint
from offload.storage.files import LocalFile, StoredTensor
from offload.tensor.offloaded import OffloadedTensor

_LEAST_BAND_BYTES, _MOST_BAND_BYTES = 4 * MIB, 256 * MIB


class Applied(NamedTuple):
    """The blocks that skip neurons, and the file of their copies if there is one."""

    blocks: list[SparseBlock]
    files: list[LocalFile]


class ProfiledModel:
    """A profile that has been checked against a model."""

    def __init__(
        self, path: Path, sparsity: float, name: str, sketch: Any, checkpoint: Checkpoint
    ) -> None:
        """`sketch` is the model in float32, without data."""
        self._name, self._sparsity, self._checkpoint = name, sparsity, checkpoint
        profile, blocks = Profile(path, name), find_feed_forwards(sketch, name)
        stored = profile.read(fingerprint_of(checkpoint, blocks), [e.size.width for e in blocks])
        pairs = zip(blocks, stored, strict=True)
        self._blocks = [pair for pair in pairs if sparsity or pair[0].size.gate.relu_power]

    def apply(self, model: Any, makes_copies: bool, room: int | None) -> Applied:
        """The copies are written within `room` bytes of RAM. With None they are only described, as
        for a plan."""
        downs, copied = self._downs(model), self._to_copy(model)
        by_neuron = {path for path, each in downs.items() if each.stride(0) == 1}
        file, tensors = self._open(copied, room) if copied and makes_copies else (None, {})
        blocks = []
        for block, profile in self._blocks:
            path, context = block.path, downs[block.path].offloaded_storage.context
            columns = OffloadedTensor.of(context, tensors[path]) if path in tensors else None
            skips_outputs = path in by_neuron or path in copied
            if skips_outputs or block.size.gate.has_up:
                blocks.append(SparseBlock(block, profile, self._sparsity, skips_outputs, columns))
        if not blocks:
            why = "Its weights have under 8 bits." if self._sparsity else "Give it a sparsity."
            say_once(f"The profile lets {self._name} skip no neuron, so it is not used. {why}")
        return Applied(blocks, [file] if file else [])

    def copy_bytes(self, model: Any) -> int:
        downs = self._to_copy(model).values()
        return sum(e.shape[1] * row_bytes(_copy_encoding(e), len(e)) for e in downs)

    def encodings(self, model: Any) -> set[Encoding]:
        """Returns those of the blocks' matrices and of their copies."""
        paths = (f"{block.path}.{child}" for block, _ in self._blocks for child in block.children)
        own = {_encoding_of(model.get_submodule(path).weight) for path in paths}
        return own | set(map(_copy_encoding, self._to_copy(model).values()))

    def _downs(self, model: Any) -> dict[str, Any]:
        return {e.path: by_output(model.get_submodule(e.down_path)) for e, _ in self._blocks}

    def _to_copy(self, model: Any) -> dict[str, Any]:
        return {p: e for p, e in self._downs(model).items() if e.stride(0) != 1 and self._copies(e)}

    def _copies(self, down: Any) -> bool:
        """A quantized copy is rounded once more, which only a sparsity allows."""
        encoding = _encoding_of(down)
        is_exact = not isinstance(encoding, QuantType)
        return can_add_rows(encoding, len(down)) and (is_exact or bool(self._sparsity))

    def _open(
        self, downs: Mapping[str, Any], room: int | None
    ) -> tuple[LocalFile | None, dict[str, StoredTensor]]:
        shapes = {path: (_copy_encoding(e), tuple(e.shape[::-1])) for path, e in downs.items()}
        files = self._checkpoint.local_files
        sources = [(path, str(_encoding_of(each))) for path, each in downs.items()]
        identity = repr(([file.path.resolve() for file in files], sources))
        state = repr(([file.version for file in files], shapes))
        entry = weight_cache.Entry(self._name, "columns", identity, state)
        if (opened := entry.open()) is None and room is not None:
            opened = entry.write_and_open(shapes, _transposed(downs, room))
        return opened or (None, weight_cache.planned_tensors(shapes))


def require_skippable(model: Any, blocks: Sequence[FeedForward], name: str) -> None:
    """Refuses a model of which no profile could skip a neuron. It needs no data."""
    for block in blocks:
        down = by_output(model.get_submodule(block.down_path))
        has_rows = down.stride(0) == 1 or can_add_rows(_encoding_of(down), len(down))
        if has_rows or block.size.gate.has_up:
            return
    raise UsageError(
        f"{name} can skip no neuron, since its feed-forward blocks have no gate and their weights "
        "have under 8 bits. Use a form of it with 8 bits or more."
    )


def _transposed(downs: Mapping[str, Any], room: int) -> Iterator[memoryview]:
    """Yields the copies' bytes. Each band of neurons takes one pass over its matrix."""
    band_bytes = min(max(_LEAST_BAND_BYTES, room // 2), _MOST_BAND_BYTES)
    for down in tqdm(downs.values(), "Copying by neuron", disable=None, leave=False):
        encoding, (hidden, width) = _copy_encoding(down), down.shape
        dtype = encoding if isinstance(encoding, torch.dtype) else torch.float32
        count = min(width, max(1, band_bytes // (hidden * dtype.itemsize)))
        memory = torch.empty((count, hidden), dtype=dtype, device=CPU)
        for first in range(0, width, count):
            band, row = memory[: width - first], 0
            for rows in read_rows(down.lazy_copy(dtype)):
                band[:, row : row + len(rows)] = rows[:, first : first + count].t()
                row += len(rows)
            for part in band.split(64):
                part = pack(encoding, part) if isinstance(encoding, QuantType) else part
                yield bytes_at(part.data_ptr(), part.nbytes)


def _encoding_of(matrix: Any) -> Encoding:
    return matrix.offloaded_storage.weight.encoding


def _copy_encoding(matrix: Any) -> Encoding:
    encoding = _encoding_of(matrix)
    return COLUMN_QUANT_TYPE if isinstance(encoding, QuantType) else encoding
