"""A GGUF file's keys, with errors that name what is missing."""

from typing import Any

import numpy
import torch

from offload.base.errors import CheckpointError
from offload.storage.assembly import read_extent
from offload.storage.checkpoint import Checkpoint
from offload.storage.gguf_format import Texts

_MOST_FACTORS = 4096
_NO_MODELS = {
    "clip": "a vision or audio projector",
    "mmproj": "a vision or audio projector",
    "adapter": "an adapter",
    "imatrix": "an importance matrix",
}


class Metadata:
    """A key that starts with neither `general` nor `tokenizer` is the architecture's own."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name, self.tensors = checkpoint.files[0].name, checkpoint.tensors
        self._values = checkpoint.metadata
        for key in ("general.type", "general.architecture"):
            if kind := _NO_MODELS.get(str(self.get(key))):
                raise CheckpointError(f"{self.name} is {kind}. Name the model's own GGUF instead.")
        self.architecture = str(self["general.architecture"])[:40]

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(self._full(key), default)
        if isinstance(value, Texts):
            return value.read()
        if isinstance(value, numpy.ndarray):
            return value.tolist()
        # The shortest decimal of a float32 is the number that its config had.
        return (
            float(str(numpy.float32(value)))
            if type(value) is float and abs(value) < 1e38
            else value
        )

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise CheckpointError(f"{self.name} lacks the key {self._full(key)}.")
        return value

    def under(self, prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): self.get(k) for k in self._values if k.startswith(prefix)}

    @property
    def layers(self) -> int:
        """Without those that only predict further tokens."""
        count = self["block_count"] - self.get("nextn_predict_layers", 0)
        if not 0 < count <= len(self.tensors):
            raise CheckpointError(
                f"{self.name} claims {count} layers, and has {len(self.tensors)} tensors."
            )
        return count

    def has_tensor(self, leaf: str) -> bool:
        return any(f"blk.{layer}.{leaf}" in self.tensors for layer in range(self.layers))

    def shape_of(self, leaf: str) -> tuple[int, ...]:
        for name in (leaf, *(f"blk.{layer}.{leaf}" for layer in range(self.layers))):
            if name in self.tensors:
                return self.tensors[name].shape
        raise CheckpointError(f"{self.name} has no tensor {leaf}.")

    def factors(self, name: str) -> list[float] | None:
        if (tensor := self.tensors.get(name)) is None:
            return None
        if tensor.encoding is not torch.float32 or tensor.extent.length > 4 * _MOST_FACTORS:
            raise CheckpointError(f"{name} of {self.name} is not a short list of floats.")
        return list(read_extent(tensor.extent).view("f4").tolist())

    def _full(self, key: str) -> str:
        return key if key.startswith(("general.", "tokenizer.")) else f"{self.architecture}.{key}"
