"""Stacks experts that a quantizer saved as linear layers, where transformers would not.

Quantizers split a stack of experts into gate_proj, up_proj and down_proj for each expert. For some
architectures transformers expects the stack itself, or other names, and so cannot load their files.
"""

import re
from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from offload.integrations.quiet import quiet_transformers

# Saving DeepSeek-V4 renames every gate_proj to wgate.
_LINEAR = re.compile(r"(.*\.experts)\.(\d{1,9})\.(gate_proj|wgate|up_proj|down_proj)\.weight")
_ROLES = ("gate_proj", "up_proj", "down_proj")


class LinearExperts:
    """Makes one model's stacks. It builds the model, without data, only if it finds experts."""

    def __init__(self, model_class: Any, config: Any) -> None:
        self._model_class, self._config = model_class, config

    def stacked(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the tensors with gate_up_proj and down_proj in the place of linear experts. A
        layer that lacks one is left as it is, for loading to report."""
        layers = defaultdict[str, dict[tuple[str, int], str]](dict)
        for key in tensors:
            if found := _LINEAR.fullmatch(key):
                layers[found[1]][found[3].replace("wgate", "gate_proj"), int(found[2])] = key
        if not layers or self._is_transposed is None:
            return tensors
        tensors = dict(tensors)
        for layer, keys in layers.items():
            experts = range(len(keys) // len(_ROLES))
            if keys.keys() != {(role, expert) for role in _ROLES for expert in experts}:
                continue
            gate, up, down = (
                torch.stack([tensors.pop(keys[role, expert]) for expert in experts])
                for role in _ROLES
            )
            for name, stack in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
                tensors[f"{layer}.{name}"] = stack.transpose(1, 2) if self._is_transposed else stack
        return tensors

    @cached_property
    def _is_transposed(self) -> bool | None:
        """Whether the model's stacks have inputs before outputs. None if transformers stacks linear
        experts itself, or if the model's stacks are not just gates followed by up projections."""
        with torch.device("meta"), quiet_transformers():
            model = self._model_class(self._config)
        for conversion in get_model_conversion_mapping(model):
            if any("*" in each and "down_proj" in each for each in conversion.source_patterns):
                return None
        for module in model.modules():
            own = dict(module.named_parameters(recurse=False))
            is_concatenated = getattr(module, "is_concatenated", True)
            if is_concatenated and own.keys() == {"gate_up_proj", "down_proj"}:
                return bool(own["gate_up_proj"].shape[1] == own["down_proj"].shape[2])
        return None
