"""Reading the arguments that a model's forward, or an operator, is given."""

from collections.abc import Iterator
from typing import Any

import torch

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by transformers' version
OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def cache_name_in(given: dict[str, Any]) -> str | None:
    return next((name for name in CACHE_NAMES if given.get(name) is not None), None)


def cache_in(given: dict[str, Any]) -> Any:
    return (name := cache_name_in(given)) and given[name]


def used_names(given: dict[str, Any]) -> set[str]:
    return {name for name, value in given.items() if value is not None and value is not False}


def asks(model: Any, given: dict[str, Any], option: str) -> bool:
    value = given.get(option)
    return bool(getattr(model.config, option, False) if value is None else value)


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
