"""The keys and values of earlier sequences, for later ones that begin alike.

They are kept as KV blocks, which get the memory that no weight wants, or else lie on the drive.
"""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from offload.kv_cache import blocks, caches
from offload.kv_cache.blocks import Run
from offload.kv_cache.indexed import IndexedLayer
from offload.kv_cache.layers import GrowingLayer, SlidingLayer
from offload.kv_cache.recurrent import has_states, states_of
from offload.kv_cache.saved_index import SavedRows, SavedTails, has_tails, restore_rows
from offload.kv_cache.tiered import KvBlockOwner, TieredLayer, fill
from offload.memory.paging.page import Role

LEAST_TOKENS = 32  # Fewer are computed again as quickly as they are restored.
_MOST_ENTRIES = 256
_MOST_MARKS = 4
_ROW_BYTES = 2048  # A KV block takes this much of a recurrent state as if it were a token.


class PrefixOwner(KvBlockOwner, Protocol):
    """Gives the prefix cache its pager, and keeps it within the budget."""

    def open_ring(self, itemsize: int) -> None: ...

    def sequence_bytes(self, tokens: int, itemsize: int) -> int: ...

    def claim_prefix(self, cache: Any, tokens: int, itemsize: int, restored_bytes: int) -> None: ...


class _SavedStates:
    """A snapshot of one recurrent layer, in KV blocks. Keys and values that grow are left out."""

    def __init__(self, layer: Any, owner: PrefixOwner) -> None:
        held = (*(table[key] for table, key in _places(layer)), *_growing_states(layer))
        self._layer = copy.deepcopy(layer, {id(each): each.to("meta") for each in held})
        self.runs: list[list[Run]] = []
        for table, key in _places(layer):
            states = table[key]
            flat = states.flatten().view(torch.uint8)
            rows = torch.nn.functional.pad(flat, (0, -len(flat) % _ROW_BYTES))
            parts = (rows.view(-1, _ROW_BYTES),)
            self.runs.append(blocks.seal(owner.pager, parts, Role.PREFIXES, is_rounded=False))

    @property
    def nbytes(self) -> int:
        growing = sum(each.nbytes for each in _growing_states(self._layer))
        return growing + sum(table[key].nbytes for table, key in _places(self._layer))

    def restored(self, past: Sequence[Run]) -> Any:
        """`past` has the keys and values of a layer that attends too."""
        layer = copy.deepcopy(self._layer)
        if blanks := _growing_states(layer):
            device = past[0].kv_block.forms[0].device
            layer.keys, layer.values = (torch.empty_like(each, device=device) for each in blanks)
            blocks.copy_out(past, 0, tuple(e.movedim(-2, 0) for e in _growing_states(layer)))
        for (table, key), runs in zip(_places(layer), self.runs, strict=True):
            blank = table[key]
            shape, device = (blocks.tokens_of(runs), _ROW_BYTES), runs[0].kv_block.forms[0].device
            rows = torch.empty(shape, dtype=torch.uint8, device=device)
            blocks.copy_out(runs, 0, (rows,))
            states = rows.flatten()[: blank.nbytes].view(blank.dtype)
            table[key] = states.view(blank.shape)
        return layer


def _places(layer: Any) -> list[tuple[dict[Any, Any], Any]]:
    """Returns the dictionary and the key of each tensor of bounded size in a recurrent layer."""
    places: list[tuple[dict[Any, Any], Any]] = [
        (getattr(layer, name), key) for name, key, _ in states_of(layer)
    ]
    if getattr(layer, "is_sliding", False) and layer.keys is not None:
        places += [(vars(layer), "keys"), (vars(layer), "values")]
    return places


def _growing_states(layer: Any) -> tuple[torch.Tensor, ...]:
    """Returns the keys and values of a recurrent layer that also attends to all of its past."""
    is_growing = getattr(layer, "keys", None) is not None and not layer.is_sliding
    return (layer.keys, layer.values) if is_growing else ()


@dataclass
class Prefix:
    """What has been kept of one sequence."""

    runs: dict[int, list[Run]] = field(default_factory=dict)  # by layer, from its first token
    # A recurrent state cannot be cut back, so it is of use only at the length where it was saved.
    marks: dict[int, dict[int, _SavedStates | SavedTails]] = field(default_factory=dict)
    rows: dict[tuple[int, str], SavedRows] = field(default_factory=dict)  # of indexers, by layer
    windows: tuple[int | None, ...] = ()  # of each layer that the cache had

    def cut(self, length: int) -> "Prefix":
        runs = {index: blocks.first_tokens(each, length) for index, each in self.runs.items()}
        marks = {place: each for place, each in self.marks.items() if place <= length}
        rows = {key: each.cut(length) for key, each in self.rows.items()}
        return Prefix(runs, marks, rows, self.windows)


class _Entry(NamedTuple):
    ids: np.ndarray
    scope: Hashable
    prefix: Prefix


class PrefixCache:
    """Keeps finished sequences. A sequence finds only those of its own scope."""

    def __init__(self, owner: PrefixOwner, itemsize: int, limit_bytes: int) -> None:
        self._owner, self._itemsize, self._limit = owner, itemsize, limit_bytes
        self._entries: list[_Entry] = []  # the least recently used first

    @property
    def held_bytes(self) -> int:
        return self._owner.pager.live_bytes(Role.PREFIXES) if self._entries else 0

    def clear(self) -> None:
        self._entries.clear()

    def find(self, ids: Sequence[int], scope: Hashable) -> tuple[int, int, Prefix]:
        """Returns the longest start of `ids` that some sequence had, how many tokens of that can be
        restored, and the prefix that restores them."""
        wanted, most, best = np.asarray(ids), 0, (0, -1)
        for index, (own, own_scope, prefix) in enumerate(self._entries):
            if own_scope != scope:
                continue
            usable = shared = shared_length(own, wanted)
            if prefix.marks:
                usable = max((each for each in prefix.marks if each <= shared), default=0)
            most, best = max(most, shared), max(best, (usable, index))
        if best[0] < LEAST_TOKENS:
            return most, 0, Prefix()
        entry = self._entries.pop(best[1])
        self._entries.append(entry)
        return most, best[0], entry.prefix.cut(best[0])

    def restore(self, cache: Any, prefix: Prefix, length: int) -> None:
        """Fills an empty cache. The next pass makes its KV blocks contiguous, if they fit."""
        # A model that loops over some layers adds copies of theirs to the cache in its first pass.
        blanks = dict(zip(_windows_of(cache), cache.layers, strict=True))
        cache.layers += [copy.deepcopy(blanks[e]) for e in prefix.windows[len(cache.layers) :]]
        saved = prefix.marks.get(length, {})
        nbytes = 2 * sum(each.nbytes for each in saved.values())
        if any(isinstance(each, IndexedLayer) for each in cache.layers):  # never in KV blocks
            nbytes += self._owner.sequence_bytes(length, self._itemsize)
        self._owner.claim_prefix(cache, length, self._itemsize, nbytes)
        for index, runs in prefix.runs.items():
            if isinstance(layer := cache.layers[index], SlidingLayer):
                first = max(0, length - layer.window + 1)
                fill(layer, runs, first, length, runs[0].kv_block.forms, length - first)
                layer.skip(length - layer.get_seq_length())
            elif isinstance(layer, IndexedLayer):
                fill(layer, runs, 0, length, runs[0].kv_block.forms, length)
            elif index not in saved:
                TieredLayer.take_over(layer, self._owner, runs)
        for (index, name), rows in prefix.rows.items():
            restore_rows(cache.layers[index], name, rows)
        for index, states in saved.items():
            if isinstance(states, SavedTails):
                states.restore(cache.layers[index])
            else:
                cache.layers[index] = states.restored(prefix.runs.get(index, ()))

    def follow(self, cache: Any, prefix: Prefix) -> None:
        """Call it after each pass. A window lets go of its past only once the prefix has it."""
        for index, layer in enumerate(cache.layers):
            if isinstance(layer, SlidingLayer) and layer.held:
                (first, end), size = layer.held, sum(each.token_bytes for each in layer.forms)
                if end - first >= layer.window + min(layer.window, blocks.kv_block_tokens(size)):
                    self._catch_up(layer, prefix.runs.setdefault(index, []))
                    layer.drop_past()
            if isinstance(layer, IndexedLayer):  # It records for a crop, which never comes.
                layer.compression_history.clear()

    def mark(self, cache: Any, prefix: Prefix, length: int) -> None:
        """Saves the cache's recurrent states and tails, as they are after `length` tokens."""
        layers = [(i, e) for i, e in enumerate(cache.layers) if has_states(e) or has_tails(e)]
        if layers and length >= LEAST_TOKENS and length not in prefix.marks:
            self._owner.open_ring(self._itemsize)
            prefix.marks[length] = {index: self._snapshot(each) for index, each in layers}
            for place in sorted(prefix.marks)[:-_MOST_MARKS]:
                del prefix.marks[place]

    def keep(self, ids: Sequence[int], scope: Hashable, cache: Any, prefix: Prefix) -> None:
        """Adds an entry for `ids`, which must be just the tokens that the cache holds."""
        nbytes = self._owner.sequence_bytes(len(ids), self._itemsize)
        if len(ids) < LEAST_TOKENS or nbytes > self._limit:
            return
        own = np.array(ids)
        unmarked = (e.ids for e in self._entries if e.scope == scope and not e.prefix.marks)
        if any(shared_length(own, each) == len(own) for each in unmarked):
            return
        self.mark(cache, prefix, len(ids))
        prefix.windows = _windows_of(cache)
        for index, layer in enumerate(cache.layers):
            is_paged = isinstance(layer, GrowingLayer | TieredLayer)
            if (is_paged or _growing_states(layer)) and layer.get_seq_length():
                self._catch_up(layer, prefix.runs.setdefault(index, []))
            if isinstance(layer, IndexedLayer):
                for name, rows in layer.compressed_states.items():
                    saved = prefix.rows.get((index, name), SavedRows(layer.group_sizes[name]))
                    prefix.rows[index, name] = saved.extended(self._owner.pager, rows, len(ids))
        self._entries = [
            e for e in self._entries if e.scope != scope or shared_length(e.ids, own) < len(e.ids)
        ]
        self._entries.append(_Entry(own, scope, prefix.cut(len(ids))))
        with (pager := self._owner.pager).working():
            runs = (run for each in prefix.runs.values() for run in each)
            pager.reassign(blocks.pages_of(runs), Role.PREFIXES)
        self._evict()

    def _snapshot(self, layer: Any) -> _SavedStates | SavedTails:
        owner = self._owner
        return SavedTails(layer, owner.pager) if has_tails(layer) else _SavedStates(layer, owner)

    def _catch_up(self, layer: Any, runs: list[Run]) -> None:
        self._owner.open_ring(self._itemsize)
        if isinstance(layer, TieredLayer):
            layer.seal_all()
            runs[:] = layer.runs
        elif missing := layer.get_seq_length() - blocks.tokens_of(runs):
            states = tuple(e.movedim(-2, 0)[-missing:] for e in (layer.keys, layer.values))
            runs += blocks.seal(self._owner.pager, states, Role.PREFIXES, is_rounded=False)

    def _evict(self) -> None:
        while True:
            with (pager := self._owner.pager).working():  # which frees what was let go
                is_over = self.held_bytes > self._limit or len(self._entries) > _MOST_ENTRIES
                if not is_over or len(self._entries) <= 1:
                    pager.review(Role.KEYS)
                    return pager.review(Role.PREFIXES)
            del self._entries[0]


def _windows_of(cache: Any) -> tuple[int | None, ...]:
    return tuple(getattr(each, "sliding_window", None) for each in cache.layers)


def can_keep(cache: Any) -> bool:
    """Whether each layer holds keys and values, recurrent states, both, or nothing."""
    dummies = getattr(cache, "is_dummy", [False] * len(cache.layers))
    return all(
        isinstance(each, GrowingLayer) or has_states(each) or is_dummy
        for each, is_dummy in zip(caches.layers_of(cache), dummies, strict=True)
    )


def shared_length(one: Sequence[int] | np.ndarray, other: Sequence[int] | np.ndarray) -> int:
    """Returns the length of the longest common prefix."""
    length = min(len(one), len(other))
    differs = np.flatnonzero(np.asarray(one[:length]) != np.asarray(other[:length]))
    return int(differs[0]) if len(differs) else length
