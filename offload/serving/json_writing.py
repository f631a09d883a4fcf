"""Writes JSON and server-sent events in short pieces, so that a long reply is never held twice."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

_TEXT_SLICE = 16_384

Json = dict[str, Any]


def event(value: Json, is_named: bool = False) -> Iterator[str]:
    """Yields a server-sent event. One that `is_named` has the value's `type` as its name."""
    yield f"event: {value['type']}\ndata: " if is_named else "data: "
    yield from json_pieces(value)
    yield "\n\n"


def json_pieces(value: Any) -> Iterator[str]:
    """Yields a value's JSON in short pieces, with iterators as arrays. It is in ASCII, since some
    clients of a stream take other characters for the end of a line."""
    if isinstance(value, str) and len(value) > _TEXT_SLICE:
        slices = (value[i : i + _TEXT_SLICE] for i in range(0, len(value), _TEXT_SLICE))
        yield from itertools.chain('"', (json.dumps(each)[1:-1] for each in slices), '"')
    elif not _is_lazy(value):
        yield json.dumps(value, separators=(",", ":"))
    elif isinstance(value, dict):
        for place, (key, each) in enumerate(value.items()):
            yield ("," if place else "{") + json.dumps(key) + ":"
            yield from json_pieces(each)
        yield "}"
    else:
        yield "["
        for place, each in enumerate(value):
            yield "," if place else ""
            yield from json_pieces(each)
        yield "]"


def _is_lazy(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_lazy, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Iterator) or (isinstance(value, str) and len(value) > _TEXT_SLICE)
