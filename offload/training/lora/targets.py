"""Chooses the matrices that get a LoRA adapter, by their names or by their groups."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from offload.base.errors import UsageError
from offload.integrations.blocks import find_blocks
from offload.integrations.model_facts import output_head
from offload.tensor.offloaded import OffloadedTensor

_EVERY_PART = ("attention", "mlp", "experts", "other")
_GROUPS = {
    "all": _EVERY_PART,
    "all-linear": _EVERY_PART,  # PEFT's name
    "attention": ("attention",),
    "mlp": ("mlp",),
    "experts": ("experts",),
    "no-experts": ("attention", "mlp", "other"),
}
# The classes of transformers that mix tokens, by attention or by a recurrence.
_MIXER = re.compile("Attention|Attn|DeltaNet|Mamba|Mixer|ShortConv|RecurrentBlock")
_FUSED, _HALVES = "gate_up_proj", ("gate_proj", "up_proj")


class Matrix(NamedTuple):
    """A linear module, or a parameter that stacks one matrix of each expert."""

    path: str
    part: str  # one of `_EVERY_PART`; "other" lies outside the blocks
    is_stack: bool = False

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


def adaptable_matrices(model: Any) -> list[Matrix]:
    """Returns every matrix but the routers, the embeddings and the head."""
    parts: dict[nn.Module, str] = {}
    for block in find_blocks(model):
        parts |= dict.fromkeys(block.modules(), "mlp")
        for module in block.modules():
            if module is not block and _MIXER.search(type(module).__name__):
                parts |= dict.fromkeys(module.modules(), "attention")
    head = output_head(model)
    modules = [
        Matrix(path, "experts" if ".experts." in path else parts.get(module, "other"))
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
        if isinstance(module.weight, OffloadedTensor) and not path.endswith((".gate", ".router"))
    ]
    stacks = [
        Matrix(path, "experts", is_stack=True)
        for path, each in model.named_parameters()
        if isinstance(each, OffloadedTensor) and each.ndim == 3 and "expert" in path
    ]
    return modules + stacks


def choose_matrices(matrices: Sequence[Matrix], targets: Sequence[str]) -> list[Matrix]:
    """Returns those that any target matches. A target that matches none is refused."""
    chosen = set[Matrix]()
    for target in targets:
        if not (found := {each for each in matrices if _matches(each, target, targets)}):
            raise UsageError(_no_match(matrices, target))
        chosen |= found
    return [each for each in matrices if each in chosen]


def _matches(matrix: Matrix, target: str, targets: Sequence[str]) -> bool:
    if target in _GROUPS:
        return matrix.part in _GROUPS[target]
    # A stack that holds both the gate rows and the up rows answers to the two names together.
    if matrix.is_stack and matrix.name == _FUSED and target in _HALVES:
        return all(each in targets for each in _HALVES)
    return fnmatchcase(f".{matrix.path}", f"*.{target}")


def _no_match(matrices: Sequence[Matrix], target: str) -> str:
    parts = {each.part for each in matrices}
    groups = [name for name in _EVERY_PART if name in parts and name in _GROUPS]
    names = dict.fromkeys(each.name for each in matrices)
    return (
        f"--lora-targets {target} matches no matrix that can take an adapter. This model has the "
        f"groups {', '.join(groups)}, and the names {', '.join(names)}."
    )
