"""Finds the layers that a model repeats, and holds their switches steady."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from offload.integrations.private import require

_CHECKPOINTS = "gradient_checkpointing"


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


def with_present_modes(block: nn.Module, run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `run`, in whose calls the block's modules train or evaluate as they do now, and
    transformers' own checkpointing is off.

    A recomputation must repeat its forward pass, whatever the caller has switched in between.
    """
    modes = [(vars(each), "training", each.training) for each in block.modules()]
    checkpointed = (each for each in block.modules() if hasattr(type(each), _CHECKPOINTS))
    modes += [(vars(each), _CHECKPOINTS, False) for each in checkpointed]

    def run_in_modes(*args: Any, **kwargs: Any) -> Any:
        switched = [each for each in modes if each[0].get(each[1], False) != each[2]]
        try:
            for attributes, name, value in switched:
                attributes[name] = value
            return run(*args, **kwargs)
        finally:
            for attributes, name, value in switched:
                attributes[name] = not value

    return run_in_modes
