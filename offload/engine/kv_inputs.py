"""Keeps each attention's input instead of its keys and values, and computes those again for every
pass (XQuant). Without shared heads, an input is about half their size."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from offload.activations.footprint import Footprint
from offload.base.errors import UsageError
from offload.base.notices import say_once
from offload.integrations.keywords import cache_name_in
from offload.integrations.patching import with_forwards
from offload.kv_cache.mode import KvCacheMode
from offload.kv_cache.tiered import gathered

_ARGUMENTS = {"hidden_states", "position_embeddings", "attention_mask"}
SLICE_TOKENS = 512  # how many tokens are projected at once


def with_kv_cache_mode(
    footprint: Footprint, kv_cache_mode: KvCacheMode, model: Any, name: str
) -> Footprint:
    """Returns the footprint under this mode, or raises if the model `name` cannot use it."""
    if any(kv_cache_mode) and not footprint.is_pageable:
        raise UsageError(
            "kv_cache is for layers that keep every token and have no indexer, "
            f"and {name} has none."
        )
    footprint = replace(footprint, starts_in_kv_blocks=kv_cache_mode.is_rounded)
    if not kv_cache_mode.keeps_inputs:
        return footprint
    size = footprint.hidden + 2 * footprint.head_size  # with the position's rotation
    if size >= (usual := footprint.cached_elements):
        say_once(
            f"{name} keeps its keys and values: they are {usual} numbers for a token in a layer, "
            f"and its inputs would be {size}."
        )
        return footprint
    if not find_attentions(model):
        raise UsageError(
            f"kv_cache='inputs' needs attention with rotary positions and a k_proj in every layer, "
            f"which {name} does not have."
        )
    return replace(footprint, input_size=size)


def find_attentions(model: Any) -> list[str]:
    """Returns the attention modules' paths in the decoder, or none unless each layer has one."""
    found = {
        path: getattr(each, "layer_idx", None)
        for path, each in model.get_decoder().named_modules()
        if hasattr(each, "k_proj")
        and inspect.signature(each.forward).parameters.keys() >= _ARGUMENTS
    }
    layers = model.config.get_text_config(decoder=True).num_hidden_layers
    return [*found] if [*found.values()] == [*range(layers)] else []


def keeping_inputs(model: Any, paths: list[str]) -> AbstractContextManager[None]:
    """Returns a context in which these attention modules cache their inputs."""
    attentions = map(model.get_decoder().get_submodule, paths)
    return with_forwards({e: partial(_forward, e.forward, e.layer_idx) for e in attentions})


class _ProjectedError(Exception):
    """Ends a module's forward once it has made its keys and values."""


class _Cache:
    """Stands in for the cache: it catches the keys and values, or hands out those it was given."""

    def __init__(self, states: tuple[torch.Tensor, ...] | None = None) -> None:
        self.states = states

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        if self.states is None:
            self.states = keys, values
            raise _ProjectedError
        return self.states


def _forward(
    forward: Callable[..., Any], index: int, hidden_states: torch.Tensor, **kwargs: Any
) -> Any:
    if name := cache_name_in(kwargs):
        cache = kwargs[name]
        rotary = torch.cat(kwargs["position_embeddings"], -1).expand(len(hidden_states), -1, -1)
        inputs, rotary = map(gathered, cache.update(hidden_states[:, None], rotary[:, None], index))
        kwargs[name] = _Cache(_project(forward, name, inputs[:, 0], rotary[:, 0]))
    return forward(hidden_states=hidden_states, **kwargs)


def _project(
    forward: Callable[..., Any], name: str, inputs: torch.Tensor, rotary: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Computes keys and values. Each token is a sequence of its own, so no scores are claimed."""
    batch, tokens, _ = inputs.shape
    step = max(1, SLICE_TOKENS // batch)
    whole: list[torch.Tensor] = []
    for start in range(0, tokens, step):
        cache = _Cache()
        own, angles = (e[:, start : start + step].flatten(0, 1)[:, None] for e in (inputs, rotary))
        with suppress(_ProjectedError):
            forward(
                hidden_states=own,
                position_embeddings=angles.chunk(2, -1),
                attention_mask=None,
                **{name: cache},
            )
        parts = [each[:, :, 0].unflatten(0, (batch, -1)) for each in cache.states or ()]
        whole = whole or [each.new_empty((batch, tokens, *each.shape[2:])) for each in parts]
        for target, part in zip(whole, parts, strict=True):
            target[:, start : start + step] = part
    return tuple(each.transpose(1, 2) for each in whole)
