"""The keys and values of earlier sequences, for later ones that begin alike.

They are kept as KV blocks, which get the memory that no weight wants, or else lie on the drive.
"""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from offload.kv_cache import blocks, caches
from offload.kv_cache.blocks import Run
from offload.kv_cache.indexed import IndexedLayer
from offload.kv_cache.layers import GrowingLayer, SlidingLayer
from offload.kv_cache.prefix import LEAST_TOKENS, Match, Prefix, shared_length
from offload.kv_cache.recurrent import has_states
from offload.kv_cache.saved_index import SavedRows, SavedTails, has_tails, restore_rows
from offload.kv_cache.saved_states import SavedStates, growing_states
from offload.kv_cache.stored.store import PromptStore
from offload.kv_cache.tiered import KvBlockOwner, TieredLayer, fill
from offload.memory.paging.page import Role
from offload.memory.paging.pager import Pager

_MOST_ENTRIES = 256
_LEAST_MARKS, _MOST_MARKS = 4, 48  # the bounds on the marks that a long sequence keeps
_MARKS_SHARE = 4  # Within those, its marks take at most this part of the limit.


class PrefixOwner(KvBlockOwner, Protocol):
    """Gives the prefix cache its pager, and keeps it within the budget."""

    def open_ring(self, itemsize: int) -> None: ...

    def sequence_bytes(self, tokens: int, itemsize: int) -> int: ...

    def claim_prefix(self, cache: Any, tokens: int, itemsize: int, restored_bytes: int) -> None: ...


class _Entry(NamedTuple):
    ids: np.ndarray
    scope: Hashable
    prefix: Prefix


class PrefixCache:
    """Keeps finished sequences, each in a scope."""

    def __init__(
        self, owner: PrefixOwner, itemsize: int, limit_bytes: int, store: PromptStore | None = None
    ) -> None:
        """With a `store`, each entry is also written there, and later processes find it."""
        self._owner, self._itemsize, self._limit, self._store = owner, itemsize, limit_bytes, store
        self._entries: list[_Entry] = []  # the least recently used first

    @property
    def held_bytes(self) -> int:
        return self._owner.pager.live_bytes(Role.PREFIXES) if self._entries else 0

    def clear(self) -> None:
        self._entries.clear()
        self._cancel_writes()

    def measure(self, ids: Sequence[int], scopes: Sequence[Hashable]) -> Match:
        """Returns what `find` would of these tokens, without reading any keys."""
        matches = [self._find_held(ids, scopes)[0]]
        matches += [self._store.measure(ids, each) for each in scopes] if self._store else []
        return Match(max(each.shared for each in matches), max(each.usable for each in matches))

    def find(self, ids: Sequence[int], scopes: Sequence[Hashable]) -> tuple[Match, Prefix]:
        """Returns the longest prefix of `ids` in any of the scopes, from the store if need be."""
        match, prefix = self._find_held(ids, scopes)
        for scope in scopes:
            if self._store:
                match, prefix = self._store.extend(ids, scope, match, prefix, self._open_pager)
        return match, prefix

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

    def mark(self, cache: Any, prefix: Prefix, length: int, is_boundary: bool = True) -> None:
        """Saves the cache's recurrent states and tails, as they are after `length` tokens."""
        layers = [(i, e) for i, e in enumerate(cache.layers) if has_states(e) or has_tails(e)]
        if layers and length >= LEAST_TOKENS and length not in prefix.marks:
            pager = self._open_pager()
            prefix.marks[length] = saved = {
                index: (SavedTails if has_tails(each) else SavedStates).of(each, pager)
                for index, each in layers
            }
            if not is_boundary:
                prefix.chunk_ends.add(length)
            nbytes = sum(each.fixed_bytes for each in saved.values())
            fitting = self._limit // _MARKS_SHARE // max(1, nbytes)
            prefix.thin_marks(max(_LEAST_MARKS, min(_MOST_MARKS, fitting)))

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
            if (is_paged or growing_states(layer)) and layer.get_seq_length():
                self._catch_up(layer, prefix.runs.setdefault(index, []))
            if isinstance(layer, IndexedLayer):
                for name, rows in layer.compressed_states.items():
                    saved = prefix.rows.get((index, name), SavedRows(layer.group_sizes[name]))
                    prefix.rows[index, name] = saved.extended(self._owner.pager, rows, len(ids))
        self._entries = [
            e for e in self._entries if e.scope != scope or shared_length(e.ids, own) < len(e.ids)
        ]
        self._entries.append(entry := _Entry(own, scope, prefix.cut(len(ids))))
        if self._store:
            self._store.save(*entry)
        with (pager := self._owner.pager).working():
            runs = (run for each in prefix.runs.values() for run in each)
            pager.reassign(blocks.pages_of(runs), Role.PREFIXES)
        self._evict()

    def _find_held(self, ids: Sequence[int], scopes: Sequence[Hashable]) -> tuple[Match, Prefix]:
        wanted, most, best = np.asarray(ids), 0, (0, -1)
        for index, (own, own_scope, prefix) in enumerate(self._entries):
            if own_scope not in scopes:
                continue
            usable = shared = shared_length(own, wanted)
            if prefix.marks:
                usable = max((each for each in prefix.marks if each <= shared), default=0)
            most, best = max(most, shared), max(best, (usable, index))
        if best[0] < LEAST_TOKENS:
            return Match(most, 0), Prefix()
        entry = self._entries.pop(best[1])
        self._entries.append(entry)
        return Match(most, best[0]), entry.prefix.cut(best[0])

    def _open_pager(self) -> Pager:
        self._owner.open_ring(self._itemsize)
        return self._owner.pager

    def _cancel_writes(self) -> None:
        """Keeps the store from holding on to the KV blocks of entries that are gone."""
        if self._store:
            self._store.cancel_all_but([each.prefix for each in self._entries])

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
            self._cancel_writes()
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
