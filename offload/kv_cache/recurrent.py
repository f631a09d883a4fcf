"""The states that recurrent layers keep in a transformers cache, instead of keys and values."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_STATES = ("conv_states", "recurrent_states")


def is_recurrent(cache: Any) -> bool:
    return any(map(has_states, cache.layers))


def holds_states(cache: Any) -> bool:
    """Whether a pass has left recurrent states in the cache."""
    layers = getattr(cache, "layers", ())
    return any(has_states(each) and any(states_of(each)) for each in layers)


def has_states(layer: Any) -> bool:
    return _STATES[0] in vars(layer)


def states_of(layer: Any) -> Iterator[tuple[str, int, torch.Tensor]]:
    """Yields each state of a layer, with the attribute and the key under which it lies."""
    for name in _STATES:
        yield from ((name, key, e) for key, e in getattr(layer, name).items() if e is not None)


def stack_states(layers: Sequence[Any]) -> Any:
    """Returns one layer that holds the states of all of these, a row for each."""
    stacked = copy.copy(first := layers[0])
    for name, value in vars(first).items():
        if name not in ("keys", "values") and (isinstance(value, dict) or torch.is_tensor(value)):
            setattr(stacked, name, value.copy() if isinstance(value, dict) else value.clone())
    for name, key, _ in states_of(first):
        getattr(stacked, name)[key] = torch.cat([getattr(each, name)[key] for each in layers])
    return stacked


def copy_row(stacked: Any, row: int, layer: Any) -> None:
    """Gives one sequence's layer its states back, after a pass over one token."""
    for name, key, states in states_of(stacked):
        getattr(layer, name)[key].copy_(states[row : row + 1])
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear += 1
