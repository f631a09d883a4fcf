"""Runs a long input through a feed-forward module a tile at a time, and backward as well. After
Arctic Long Sequence Training (Bekman et al., 2025)."""

import operator
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from offload.hybrid.paged_matmul import is_in_backward
from offload.integrations.patching import Forward, evaluating

TILE_TOKENS = 2048  # enough that reading the weights for each tile is hidden behind its matmuls
_NAMES = re.compile(r"(MLP|FeedForward|FFN|Experts|ActDense)$", re.IGNORECASE)
_TRIED_TOKENS = 4


def find_tiled(block: nn.Module, excluded: Collection[type] = ()) -> Iterator[nn.Module]:
    """Yields the innermost feed-forward modules, which leaves a mixture's router out."""
    for child in block.children():
        own = _unwrapped(child)
        if any(_NAMES.search(type(each).__name__) for each in [*own.modules()][1:]):
            yield from find_tiled(child, excluded)
        elif _NAMES.search(type(own).__name__) and type(own) not in excluded:
            yield child


def kind_of(module: nn.Module) -> type:
    """Returns the class of the module, or of the one under PEFT's wrapper."""
    return type(_unwrapped(module))


def holds_experts(module: nn.Module) -> bool:
    return kind_of(module).__name__.endswith("Experts")


def _unwrapped(module: Any) -> nn.Module:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def as_tokens(args: tuple[Any, ...]) -> list[torch.Tensor] | None:
    """Returns the arguments with all tokens along the last axis but one, if they allow that."""
    if not args or not all(type(each) is torch.Tensor and each.ndim > 1 for each in args):
        return None
    if any(each.shape[:-1] != args[0].shape[:-1] for each in args):
        return None
    return [each.reshape(*[1] * (each.ndim - 2), -1, each.shape[-1]) for each in args]


def treats_tokens_alone(module: nn.Module, run: Forward, tokens: list[torch.Tensor]) -> bool:
    """Whether tiles give the same output. It tries noise, since real rows may be all alike."""
    few = [each[..., :_TRIED_TOKENS, :] for each in tokens]
    noise = torch.randn(few[0].shape, generator=torch.Generator().manual_seed(0), device="cpu")
    few[0] = noise.to(few[0]) if few[0].is_floating_point() else few[0]
    try:
        with evaluating(module), torch.no_grad():
            whole = run(*(each.clone() for each in few))
            parts = (part for count in (2, _TRIED_TOKENS) for part in _tiles(few, count))
            twice = torch.cat([run(*(each.clone() for each in part)) for part in parts], -2)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    if whole.shape[:-1] != few[0].shape[:-1] or not whole.any():
        return False
    whole = torch.cat([whole, whole], -2)
    if whole.shape != twice.shape:
        return False
    tolerance = 1e-3 if whole.itemsize >= 4 else 0.05
    return bool((whole - twice).abs().max() <= tolerance * whole.abs().max())


def run_in_tiles(
    make_run: Callable[[], Forward],
    run: Forward,
    tokens: list[torch.Tensor],
    tile: int,
    keep: Callable[[Callable[[], list[torch.Tensor]]], Sequence[torch.Tensor]] = operator.call,
) -> torch.Tensor:
    """Runs a module in tiles, within a block that is recomputed. Each tile keeps only its input.
    `make_run` returns what computes a tile, now and again just before the tile's backward.
    `keep` may save the output, and give it back when the block is recomputed."""
    tiles = _tiles(tokens, -(-tokens[0].shape[-2] // tile))
    if not torch.is_grad_enabled():
        return torch.cat([run(*each) for each in tiles], -2)
    if not is_in_backward():
        out = torch.cat([checkpoint(make_run(), *each, use_reentrant=False) for each in tiles], -2)
        keep(lambda: [out.detach()])
        # What follows must save the same tensors now as when it is recomputed, below.
        return out if out.requires_grad else out.requires_grad_().clone()
    # The block is being recomputed, which ends once it has saved all that it saved before. So the
    # inputs are handed over first, and usually nothing needs the output.
    for each in tiles:
        checkpoint(lambda *_: None, *each, use_reentrant=False)
    with torch.no_grad():
        (out,) = keep(lambda: [torch.cat([run(*each) for each in tiles], -2)])
    return out.requires_grad_().clone()


def _tiles(tokens: list[torch.Tensor], count: int) -> list[tuple[torch.Tensor, ...]]:
    return [*zip(*(each.chunk(count, -2) for each in tokens), strict=True)]
