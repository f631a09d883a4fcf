"""Runs the target over a tree in one pass, whose results then serve the steps that follow."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from offload.base.errors import OffloadError
from offload.decoding.speculation.tree import Node, as_mask, is_chain, key_range_of
from offload.devices.registry import is_out_of_memory
from offload.kv_cache import caches

Run = Callable[[dict[str, Any]], Any]

_POSITIONS = ("position_ids", "cache_position")
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 2e-2


class TreeRefusedError(Exception):
    """The model does not go by a tree's mask and positions."""


class CheckedTree:
    """A tree with the target's logits. Its keys and values wait past the end of the cache."""

    def __init__(self, nodes: Sequence[Node], output: Any, cache: Any) -> None:
        self._places = {node: place for place, node in enumerate(nodes)}
        self.output, self._cache = output, cache

    def __contains__(self, node: Node | None) -> bool:
        return node in self._places

    def step_to(self, node: Node) -> Any:
        """Accepts a child of the latest token, and returns the model's output for it."""
        place = self._places[node]
        caches.accept_token(self._cache, place - node.depth)
        logits = self.output.logits[:, place : place + 1]
        return type(self.output)(**{**self.output, "logits": logits})


class Step(NamedTuple):
    """The target's forward call for the latest token, which is the root of a tree."""

    run: Run
    given: dict[str, Any]  # its arguments
    cache: Any
    dtype: torch.dtype


def check(nodes: Sequence[Node], step: Step) -> CheckedTree:
    """Runs the tree in place of the step. The cache stays as it was."""
    past = step.cache.get_seq_length()
    with caches.tentative(step.cache):
        return CheckedTree(nodes, step.run(_arguments(nodes, step, past)), step.cache)


def check_with_proof(nodes: Sequence[Node], step: Step, is_exact: bool) -> CheckedTree:
    """Like `check`, but repeats the root at the end, where it must get the same logits."""
    try:
        checked = check([*nodes, Node(nodes[0].token)], step)
    except Exception as error:
        if isinstance(error, OffloadError) or is_out_of_memory(error):
            raise
        raise TreeRefusedError from error
    logits = checked.output.logits[0]
    first, again = logits[0].float(), logits[-1].float()
    allowed = _EXACT_TOLERANCE if is_exact else _ROUNDED_TOLERANCE
    if not (again - first).norm() <= allowed * (first - first.mean()).norm():
        raise TreeRefusedError
    return checked


def _arguments(nodes: Sequence[Node], step: Step, past: int) -> dict[str, Any]:
    given = step.given
    ids, length = given["input_ids"], past + len(nodes)
    depths = ids.new_tensor([node.depth for node in nodes])
    wide = given | {"input_ids": ids.new_tensor([[node.token for node in nodes]])}
    if "logits_to_keep" in given:
        wide["logits_to_keep"] = len(nodes)
    for name, steps in zip(_POSITIONS, (depths, torch.arange(len(nodes))), strict=True):
        if (position := given.get(name)) is not None:
            wide[name] = position + steps.to(position.device)
    mask = given.get("attention_mask")
    if mask is not None:
        wide["attention_mask"] = mask = torch.cat([mask, mask.new_ones(1, len(nodes) - 1)], dim=1)
    if not is_chain(nodes):
        sees = key_range_of(nodes, {node: past + place for place, node in enumerate(nodes)}, length)
        sees = sees if mask is None else sees & mask.bool().cpu()
        wide["attention_mask"] = as_mask(sees, step.dtype, ids.device)
    return wide
