"""Puts offload's layers into a transformers cache, takes tokens back, and measures any cache."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import DynamicCache

from offload.kv_cache.indexed import INDEXED, IndexedLayer
from offload.kv_cache.layers import PAGED, GrowingLayer, SlidingLayer
from offload.kv_cache.tiered import TieredLayer


def layers_of(cache: Any) -> Iterator[Any]:
    for name in ("self_attention_cache", "cross_attention_cache"):
        yield from getattr(getattr(cache, name, None), "layers", ())
    yield from getattr(cache, "layers", ())


def grow_in_place(cache: Any) -> None:
    """Turns transformers' dynamic layers into ones that are appended to without copying."""
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        if paged := PAGED.get(type(layer)) or INDEXED.get(type(layer)):
            layer.__class__ = paged


def new_cache(config: Any, keeps_windows: bool = False) -> Any:
    """If it `keeps_windows`, its sliding layers hold on to the tokens that leave their window."""
    grow_in_place(cache := DynamicCache(config=config.get_text_config(decoder=True)))
    for layer in cache.layers:
        if keeps_windows and isinstance(layer, SlidingLayer):
            layer.record_past = True
    return cache


def make_room(cache: Any, tokens: int, after_each: Callable[[], object]) -> None:
    """Grows the layers one by one, so that what each frees is given back before the next grows."""
    for layer in layers_of(getattr(cache, "self_attention_cache", cache)):
        if isinstance(layer, GrowingLayer) and layer.make_room(tokens):
            after_each()


def keep_tokens(cache: Any, length: int, places: Sequence[int]) -> None:
    """Keeps the first `length` tokens, and then those at these rising places. No layer slides."""
    grow_in_place(cache)
    for layer in cache.layers:
        if layer.held or (layer.pages and layer.open(layer.forms, 0)):
            layer.take_back(layer.get_seq_length() - length, length)
            for index, place in enumerate(places):
                layer.accept_token(place - length - index)
        elif layer.is_initialized:
            kept = torch.tensor([*range(length), *places], dtype=torch.long).to(layer.keys.device)
            layer.keys, layer.values = layer.keys[..., kept, :], layer.values[..., kept, :]


def prepare_undo(cache: Any) -> Callable[[], bool]:
    """Returns a function that takes the next pass back, and says whether it could."""
    if cache is not None and not hasattr(cache, "layers"):
        return lambda: False
    layers = list(layers_of(cache))
    if any(type(e) not in (GrowingLayer, TieredLayer) and not _is_unused(e) for e in layers):
        return lambda: False
    before = [copy.deepcopy(each) if _is_unused(each) else each.get_seq_length() for each in layers]

    def undo() -> bool:
        if cache is not None:
            del cache.layers[len(layers) :]
        for layer, old in zip(layers, before, strict=True):
            if isinstance(old, int):
                layer.crop(old - layer.get_seq_length())
            else:
                layer.__class__, layer.__dict__ = type(old), vars(copy.deepcopy(old))
        return True

    return undo


def free_tokens(cache: Any) -> int:
    """Returns how many more tokens surely fit in the memory that the cache has."""
    layers = getattr(cache, "layers", None)
    if layers is None or not all(isinstance(e, GrowingLayer) or _is_fixed(e) for e in layers):
        return 0
    return min((each.free_tokens for each in layers if not _is_fixed(each)), default=0)


def undo_step(cache: Any, length: int) -> bool:
    """Takes back a step on a cache that had this many tokens, as `prepare_undo` would."""
    if any(type(each) is not GrowingLayer for each in cache.layers):
        return False
    for layer in cache.layers:
        layer.crop(length - layer.get_seq_length())
    return True


def _is_fixed(layer: Any) -> bool:
    """Whether it has no keys, and keeps no past of any recurrent states."""
    has_keys = getattr(layer, "is_initialized", hasattr(layer, "keys"))
    return not (has_keys or vars(layer).get("record_past"))


def _is_unused(layer: Any) -> bool:
    return getattr(layer, "is_initialized", True) is False and not hasattr(layer, "conv_states")


def unallocated_tokens(cache: Any) -> int:
    """Returns the tokens for which a static cache will allocate at its first update."""
    waiting = (layer for layer in layers_of(cache) if not getattr(layer, "is_initialized", True))
    return max((getattr(layer, "max_cache_len", 0) for layer in waiting), default=0)


def held_bytes(cache: Any) -> int:
    """Returns the cache's bytes, with any tensors that it keeps outside its layers."""
    return sum(map(layer_bytes, layers_of(cache))) + _tensor_bytes(cache)


def layer_bytes(layer: Any) -> int:
    """Returns the layer's bytes outside KV blocks."""
    if isinstance(layer, IndexedLayer):
        if layer.pages:
            return layer.index_bytes() + layer.written_bytes()
        return layer.index_bytes() + sum(
            e.nbytes for e in (layer.keys, layer.values) if e is not None
        )
    if isinstance(layer, TieredLayer) or (isinstance(layer, GrowingLayer) and layer.pages):
        return layer.written_bytes()
    return _tensor_bytes(layer)


def _tensor_bytes(holder: Any) -> int:
    """Sums the tensors among its attributes, and in those that are dictionaries or lists."""
    total = 0
    for value in getattr(holder, "__dict__", {}).values():
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, dict | list) else [value]:
            total += item.untyped_storage().nbytes() if isinstance(item, torch.Tensor) else 0
    return total
