"""Runs the recurrent mixers of a packed batch whose sequences lie end to end in one row.

A mixer carries a state along the tokens, so it is called once for all the sequences that bring one
token, each as a row, and once more for each chain of draft tokens and each part of a prompt. All
else sees the tokens together.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map, tree_map_only

from offload.integrations.keywords import CACHE_NAMES
from offload.integrations.patching import Forward, with_forwards
from offload.layers.adapters import narrowing_adapters
from offload.layers.time_steps import limited_mixers, unlimited_time_steps

# Each mixer has those of its modules that limit their time step.
Mixers = Mapping[nn.Module, Sequence[nn.Module]]


class Stretch(NamedTuple):
    """The tokens of one call of a mixer, which are folded into `rows` sequences."""

    cache: Any
    start: int
    tokens: int
    rows: int
    is_chain: bool = False  # whether its tokens stand for as many decoding steps


def find_mixers(model: nn.Module) -> Mixers:
    """Returns the innermost modules that take a cache and have a convolution over the tokens."""
    holders = [
        module
        for module in model.modules()
        if any(isinstance(each, nn.Conv1d) for each in module.modules())
        and not inspect.signature(type(module).forward).parameters.keys().isdisjoint(CACHE_NAMES)
    ]
    innermost = (each for each in holders if len(set(each.modules()).intersection(holders)) == 1)
    return {each: limited_mixers(each) for each in innermost}


def running_apart(
    mixers: Mixers, packed: Any, stretches: Sequence[Stretch]
) -> AbstractContextManager[None]:
    """Returns a context in which the mixers get each stretch's cache in the place of `packed`."""
    return with_forwards(
        {e: partial(_run_apart, e, own, e.forward, packed, stretches) for e, own in mixers.items()}
    )


def _run_apart(
    mixer: nn.Module,
    limited: Sequence[nn.Module],
    forward: Forward,
    packed: Any,
    stretches: Sequence[Stretch],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    total = stretches[-1].start + stretches[-1].tokens

    def narrowed(stretch: Stretch, value: Any) -> Any:
        if value is packed:
            return stretch.cache
        if torch.is_tensor(value) and value.shape[:2] == (1, total):
            return (
                value[0].narrow(0, stretch.start, stretch.tokens).unflatten(0, (stretch.rows, -1))
            )
        return value

    outputs = []
    for stretch in stretches:
        own_args, own_kwargs = tree_map(partial(narrowed, stretch), (args, kwargs))
        with (
            unlimited_time_steps(limited if stretch.is_chain else ()),
            narrowing_adapters(mixer, stretch.start, stretch.tokens),
        ):
            output = forward(*own_args, **own_kwargs)
        outputs.append(tree_map_only(torch.Tensor, lambda each: each.flatten(0, 1), output))
    return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts)[None], *outputs)
