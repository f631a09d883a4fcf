"""Takes a prefix apart into the streams of files, and puts it together again."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from offload.kv_cache import blocks
from offload.kv_cache.blocks import Run
from offload.kv_cache.prefix import Mark, Prefix
from offload.kv_cache.saved_index import SavedRows, SavedTails
from offload.kv_cache.saved_states import SavedStates
from offload.kv_cache.stored.file_format import Key, Stream, dtype_name, named_dtype

_KEYS, _ROWS, _STATES, _TAILS = "keys", "rows", "states", "tails"

Loaded = Mapping[Key, list[Run]]  # the streams of a file that has been read


class Contents(NamedTuple):
    """What a file is to hold."""

    facts: dict[str, Any]  # for its header
    streams: list[Stream]


def of_segment(prefix: Prefix, segment: range, tokens: list[int]) -> Contents:
    streams = [Stream((_KEYS, index, ""), runs, segment) for index, runs in prefix.runs.items()]
    for key, (size, runs) in prefix.rows.items():
        rows = range(segment.start // size, segment.stop // size)
        streams += [Stream((_ROWS, *key), runs, rows)] if rows else []
    groups = [[*key, each.group_size] for key, each in prefix.rows.items()]
    facts = {"tokens": tokens, "needs_states": bool(prefix.marks), "windows": prefix.windows}
    return Contents(facts | {"group_sizes": groups}, streams)


def add_segment(prefix: Prefix, facts: Mapping[str, Any], streams: Loaded) -> None:
    """Appends a segment to a prefix that ends where the segment starts."""
    prefix.windows = tuple(facts["windows"])
    for (kind, index, _), runs in streams.items():
        if kind == _KEYS:
            prefix.runs.setdefault(index, []).extend(runs)
    for index, name, size in facts["group_sizes"]:
        before = prefix.rows.get((index, name), SavedRows(size)).runs
        prefix.rows[index, name] = SavedRows(
            size, [*before, *streams.get((_ROWS, index, name), ())]
        )


def of_mark(mark: Mark) -> Contents:
    streams, layers = [], []
    for index, saved in mark.items():
        kind = _STATES if isinstance(saved, SavedStates) else _TAILS
        for name, runs in saved.runs.items():
            streams.append(Stream((kind, index, name), runs, range(blocks.tokens_of(runs))))
        if isinstance(saved, SavedStates):
            layers.append([index, type(saved.layer).__name__, _encoded(vars(saved.layer))])
    return Contents({"layers": layers}, streams)


def read_mark(
    facts: Mapping[str, Any], streams: Loaded, kinds: Sequence[type], device: torch.device
) -> Mark:
    """`kinds` are the classes of the model's cache layers. A file can name no other."""
    mark: Mark = {}
    for index, kind, fields in facts["layers"]:
        layer: Any = object.__new__({each.__name__: each for each in kinds}[kind])
        vars(layer).update(_decoded(fields, device))
        mark[index] = SavedStates(layer, {})
    for (kind, index, name), runs in streams.items():
        saved = mark[index] if kind == _STATES else mark.setdefault(index, SavedTails({}))
        saved.runs[name] = runs
    return mark


def _encoded(value: Any) -> Any:
    """Returns a layer's attribute as JSON, in which an array starts with the name of its type."""
    match value:
        case None | int() | float() | str():
            return value
        case dict():
            return ["dict", *([_encoded(key), _encoded(each)] for key, each in value.items())]
        case list():
            return ["list", *map(_encoded, value)]
        case torch.dtype():
            return ["dtype", dtype_name(value)]
        case torch.device():
            return ["device"]
        case torch.Tensor() if value.is_meta:
            return ["blank", dtype_name(value.dtype), [*value.shape]]
        case torch.Tensor() if value.ndim == 0:
            return ["scalar", dtype_name(value.dtype), value.item()]
    raise TypeError(f"A {type(value).__name__} in a recurrent layer's cache cannot be stored")


def _decoded(value: Any, device: torch.device) -> Any:
    match value:
        case ["dict", *pairs]:
            return {_decoded(key, device): _decoded(each, device) for key, each in pairs}
        case ["list", *items]:
            return [_decoded(each, device) for each in items]
        case ["dtype", name]:
            return named_dtype(name)
        case ["device"]:
            return device
        case ["blank", name, shape]:
            return torch.empty(shape, dtype=named_dtype(name), device="meta")
        case ["scalar", name, number]:
            return torch.tensor(number, dtype=named_dtype(name), device=device)
    return value
