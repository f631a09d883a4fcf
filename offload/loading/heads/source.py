"""What the sources of all draft heads share."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from offload.loading.gguf.families.family import Target
from offload.loading.gguf.hadamard import Rotations
from offload.loading.gguf.matching import Part, Wanted
from offload.loading.gguf.metadata import Metadata
from offload.loading.gguf.tensors import make_tensors
from offload.loading.skeleton import Skeleton
from offload.loading.source import GgufSource, Source, TensorFactory
from offload.storage.checkpoint import Checkpoint
from offload.tensor.context import TensorContext

JOINING = "joining."  # starts the names of the tensors that an ordinary model has no place for


class HeadSource(Source):
    """Has transformers build an ordinary model of one layer, and then makes a head of that."""

    is_head = True

    def generation_config(self) -> Any:
        return None

    @abstractmethod
    def _make_head(self, model: Any, joining: dict[str, torch.Tensor]) -> None: ...

    def _build_from(
        self, make_tensors: TensorFactory, context: TensorContext, keywords: dict[str, Any]
    ) -> Skeleton:
        joining: dict[str, torch.Tensor] = {}

        def make_ordinary(context: TensorContext) -> dict[str, torch.Tensor]:
            made = make_tensors(context)
            for name in [name for name in made if name.startswith(JOINING)]:
                joining[name.removeprefix(JOINING)] = made.pop(name)
            return made

        built = super()._build_from(make_ordinary, context, keywords)
        with context.recording():
            self._make_head(built.model, joining)
        return built


class GgufHeadSource(HeadSource, GgufSource):
    """A head whose tensors have been given the names of a GGUF model of one layer."""

    def _use(self, checkpoint: Checkpoint, rotations: Rotations) -> None:
        plain = {k: each for k, each in checkpoint.tensors.items() if not k.startswith(JOINING)}
        self.checkpoint, self.metadata = checkpoint, Metadata(replace(checkpoint, tensors=plain))
        self._rotations, self._wanted = rotations, None

    def _offloaded_tensors(self, context: TensorContext) -> dict[str, torch.Tensor]:
        joining = [
            Wanted(
                Target(name, stored.shape, 0, self.config, self.metadata),
                [Part(stored, self._rotations.by_name.get(name))],
                role=name,
            )
            for name, stored in self.checkpoint.tensors.items()
            if name.startswith(JOINING)
        ]
        return super()._offloaded_tensors(context) | make_tensors(joining, self.family, context)


def renamed(names: Iterable[str], prefix: str, table: Mapping[str, str | None]) -> dict[str, str]:
    """Returns the new name of each that starts with this regular expression. The table's first key
    that starts the rest is replaced by its value, and a value of None drops the name."""
    found = {}
    for name in names:
        if start := re.match(prefix, name):
            rest = name[start.end() :]
            old = next(filter(rest.startswith, table), "")
            if (new := table[old]) is not None:
                found[name] = new + rest.removeprefix(old)
    return found
