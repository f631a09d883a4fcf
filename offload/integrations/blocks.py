"""Finds the layers that a model repeats, and holds their switches steady."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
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
    transformers' own checkpointing is off. Later calls find a learned prefix as the first did.

    A recomputation must repeat its forward pass, whatever the caller has switched in between.
    """
    modes = [(vars(each), "training", each.training) for each in block.modules()]
    checkpointed = (each for each in block.modules() if hasattr(type(each), _CHECKPOINTS))
    modes += [(vars(each), _CHECKPOINTS, False) for each in checkpointed]
    prefixes: dict[int, Any] = {}  # what each cache held before the first call, by its id

    def as_at_first(value: Any) -> Any:
        if id(value) in prefixes:
            return _copy_of(prefixes[id(value)])
        if is_learned_prefix(value):
            prefixes[id(value)] = _copy_of(value)
        return value

    def run_in_modes(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = (*map(as_at_first, args),), {k: as_at_first(v) for k, v in kwargs.items()}
        switched = [each for each in modes if each[0].get(each[1], False) != each[2]]
        try:
            for attributes, name, value in switched:
                attributes[name] = value
            return run(*args, **kwargs)
        finally:
            for attributes, name, value in switched:
                attributes[name] = not value

    return run_in_modes


def is_learned_prefix(cache: Any) -> bool:
    """Whether it is a cache of keys that are being trained, as in prefix tuning, whose layers add
    tokens without changing a tensor in place."""
    if type(cache) is not DynamicCache:
        return False
    are_plain = all(type(e) in (DynamicLayer, DynamicSlidingWindowLayer) for e in cache.layers)
    return are_plain and any(e.is_initialized and e.keys.requires_grad for e in cache.layers)


def _copy_of(cache: Any) -> Any:
    other = copy.copy(cache)
    other.layers = [*map(copy.copy, cache.layers)]
    return other
