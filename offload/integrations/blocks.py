"""Finds the layers that a model repeats."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from offload.integrations.private import require


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the outermost of the modules that transformers treats as one layer."""
    if isinstance(model, PreTrainedModel):
        require(model, "_no_split_modules")
    names = getattr(model, "_no_split_modules", None) or ()  # A wrapper passes on its model's.

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in names:
                yield child
            else:
                yield from search(child)

    return list(dict.fromkeys(search(model)))
