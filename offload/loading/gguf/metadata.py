"""A GGUF file's keys, with errors that name what is missing."""

import copy
import os
import reprlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import numpy
import torch

from offload.base.errors import CheckpointError
from offload.storage.assembly import read_extent
from offload.storage.checkpoint import Checkpoint
from offload.storage.gguf_format import Texts

_MOST_FACTORS = 4096
_IGNORED = "OFFLOAD_IGNORE_GGUF_KEYS"
_UNPREFIXED = ("general.", "tokenizer.", "prism.", "xielu.")
_NO_MODELS = {
    **dict.fromkeys(("clip", "mmproj"), "a vision or audio projector"),
    "adapter": "an adapter",
    "imatrix": "an importance matrix",
    **dict.fromkeys(
        ("dflash", "dflash2", "dspark", "eagle3", "gemma4-assistant"),
        "a draft head, which works only on another model's hidden states",
    ),
}


class Metadata:
    """A GGUF file's keys. One that has its architecture's prefix is given without it.

    It records which keys have been read, so that those which nothing follows can be refused.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name, self.tensors = checkpoint.files[0].name, checkpoint.tensors
        ignored = os.environ.get(_IGNORED, "").replace(",", " ").split()
        self._values = {
            key: value
            for key, value in checkpoint.metadata.items()
            if not any(fnmatchcase(key, pattern) for pattern in ignored)
        }
        self._read: set[str] = set()
        for key in ("general.type", "general.architecture"):
            if kind := _NO_MODELS.get(str(self.get(key))):
                raise CheckpointError(f"{self.name} is {kind}. Name the model's own GGUF instead.")
        self.architecture = str(self["general.architecture"])[:40]
        has_first_layer = any(name.startswith("blk.0.") for name in self.tensors)
        if self.get("nextn_predict_layers") and not has_first_layer:
            raise CheckpointError(
                f"{self.name} has only the layers that predict a model's further tokens. Name the "
                "model's own GGUF instead."
            )

    def get(self, key: str, default: Any = None) -> Any:
        key = self._full(key)
        self._read.add(key)
        return plain_value(self._values.get(key, default))

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise CheckpointError(f"{self.name} lacks the key {self._full(key)}.")
        return value

    def uniform(self, key: str, layers: Iterable[int] | None = None) -> Any:
        """Returns the one value that these layers have, if the key lists one for each layer.

        A layer that lacks what the key counts has 0, and is passed over.
        """
        if not isinstance(value := self.get(key), list):
            return value
        if len(value) < self.layers:
            raise self.refusal(self._full(key))
        found = {value[layer] for layer in layers or range(self.layers)} - {0}
        if len(found) > 1:
            raise self.refusal(self._full(key))
        return found.pop() if found else 0

    def afresh(self) -> "Metadata":
        """Returns a copy in which no key has been read."""
        other = copy.copy(self)
        other._read = set()
        return other

    def read_keys(self) -> set[str]:
        return self._read & self._values.keys()

    def unread_keys(self) -> list[str]:
        return [key for key in self._values if key not in self._read]

    def keys_under(self, prefix: str) -> list[str]:
        return [key for key in self._values if key.startswith(prefix)]

    def shown(self, key: str) -> str:
        """Returns the value of a key, named in full, shortened for a message."""
        return reprlib.repr(plain_value(self._values[key]))

    def refusal(self, key: str) -> CheckpointError:
        """Returns the error for a key, named in full, that offload cannot follow."""
        value = self.shown(key)
        key = repr(key[:100])[1:-1]
        name = key.removeprefix(f"{self.architecture}.")
        return CheckpointError(
            f"{self.name} is refused: offload cannot follow its {name} of {value}, which may "
            f"change the answers. To run as if the key were absent, set {_IGNORED}={key}."
        )

    def under(self, prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): self.get(k) for k in self.keys_under(prefix)}

    @property
    def layers(self) -> int:
        """The number of layers, without those that only predict further tokens."""
        count = self["block_count"] - self.get("nextn_predict_layers", 0)
        # DeepSeek-V4's files may state such a layer that they neither hold nor count.
        has_more = f"blk.{count}.attn_norm.weight" in self.tensors
        is_ordinary = has_more and f"blk.{count}.nextn.eh_proj.weight" not in self.tensors
        if is_ordinary and self.architecture == "deepseek4":
            count = self["block_count"]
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
        return key if key.startswith(_UNPREFIXED) else f"{self.architecture}.{key}"


def plain_value(value: Any) -> Any:
    if isinstance(value, Texts):
        return value.read()
    if isinstance(value, numpy.ndarray):
        return value.tolist()
    if type(value) is float and abs(value) < 1e38:
        # The shortest decimal of a float32 is the number that its config had.
        return float(str(numpy.float32(value)))
    return value
