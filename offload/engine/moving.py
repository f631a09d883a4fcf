"""Inputs go to the model's device, and results come back to theirs."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from offload.memory.governor import Governor
from offload.tensor.offloaded import PLAIN

# With these, `generate` runs the user's code on tensors, which should stay where the user put them.
CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")


def call_at(
    target: torch.device,
    governor: Governor,
    function: Callable[[Any, Any], Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Calls `function` with its tensors on `target`, and moves the result to the inputs' device."""
    devices = [tensor.device for tensor in _tensors((args, kwargs))]
    if all(device == target for device in devices):
        return function(args, kwargs)
    result = function(*_moved((args, kwargs), target))
    if target in devices:
        return result
    if devices[0].type == "cpu":
        nbytes, client = sum(tensor.nbytes for tensor in _tensors(result)), object()
        governor.claim(client, nbytes, "The result", ", or put the inputs on model.device")
        governor.disclaim(client)
    return _moved(result, devices[0])


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if type(value) in PLAIN:  # the others have no elements to move
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _moved(value: Any, device: torch.device) -> Any:
    """A KV cache is none of these containers, so it stays on the model's device."""
    if next(_tensors(value), None) is None:
        return value
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, Mapping):
        moved: Any = copy.copy(value)
        for key, item in value.items():
            moved[key] = _moved(item, device)
        return moved
    items = [_moved(item, device) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
