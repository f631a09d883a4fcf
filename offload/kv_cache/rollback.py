"""Takes a sequence's cache back to the last accepted token, after a pass over draft tokens.

Keys and values stay in their pages, past the end, and are accepted one by one. Recurrent states and
an indexer's unfinished groups cannot be cut back. A fused step leaves them be until the accepted
tokens are known. After any other pass they come from a snapshot, and those tokens are read again.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from offload.kv_cache import recurrent
from offload.kv_cache.caches import layers_of
from offload.kv_cache.deferral import deferring
from offload.kv_cache.layers import EMPTY_LAYER, GrowingLayer
from offload.kv_cache.saved_index import has_tails
from offload.kv_cache.snapshot import Snapshot
from offload.kv_cache.tiered import TieredLayer
from offload.memory.ledger import Ledger


def has_fixed_states(cache: Any) -> bool:
    """Whether the cache has states that a pass overwrites. Those take only a chain of tokens."""
    return any(recurrent.has_states(each) or has_tails(each) for each in layers_of(cache))


def can_roll_back(cache: Any) -> bool:
    """Whether a `Rollback` knows every layer of this cache, which has read a prompt."""
    layers = getattr(cache, "layers", ())
    return bool(layers) and all(map(_is_known, layers))


def _is_known(layer: Any) -> bool:
    if recurrent.has_states(layer):
        return not (vars(layer).get("record_past") or hasattr(layer, "max_cache_len"))
    return type(layer) is EMPTY_LAYER or (_is_paged(layer) and bool(layer.held))


def _is_paged(layer: Any) -> bool:
    return isinstance(layer, GrowingLayer | TieredLayer) and bool(layer.forms)


def _reopen(layer: Any) -> None:
    if layer.held is None:  # A crop or an undo has assigned its states.
        layer.open(layer.forms, 0)


class _End(NamedTuple):
    """Where a layer's keys and values ended before a pass."""

    layer: Any
    length: int
    held: int  # fewer than `length` if it slides

    @classmethod
    def of(cls, layer: Any) -> "_End":
        _reopen(layer)
        return cls(layer, layer.get_seq_length(), layer.held[1] - layer.held[0])

    def go_back(self, kept: int = 0) -> None:
        """Takes back all but `kept` of the tokens that have come since."""
        layer = self.layer
        _reopen(layer)
        layer.take_back(layer.get_seq_length() - self.length, self.held)
        for _ in range(kept):
            layer.accept_token(0)


@dataclass
class _Pass:
    tokens: int
    has_states: bool
    ends: list[_End]
    accepted: int = 0
    is_saved: bool = False
    advance: Callable[[int], None] | None = None  # given a pass that left the states as they were


class Rollback:
    """Serves one sequence for any number of rounds, each of which goes like this:

        with rollback.tentative(len(tokens)):
            run the model on the tokens
        rollback.accept(place)  # for each token that the text takes, the first one too
        unread = rollback.settle()

    Until `settle`, a cache with fixed states is marked as half updated. It is held weakly.
    """

    def __init__(self, cache: Any, ledger: Ledger | None) -> None:
        """The snapshot is claimed from `ledger`, which must be that of the cache's tier."""
        self._cache, self._snapshot = weakref.ref(cache), Snapshot(ledger)
        self._pass: _Pass | None = None
        self.was_fused = self.was_set_up = False  # of the latest pass, as in `Deferred`

    @contextmanager
    def tentative(self, tokens: int, may_fuse: bool = False) -> Iterator[None]:
        """Surrounds a pass over so many tokens. If that fails, the cache is left as it was. Raises
        BudgetError if there is no room for the snapshot.

        With `may_fuse`, the round must be settled before the model's next pass."""
        cache: Any = self._cache()
        assert self._pass is None
        recurrent.require_whole(cache)
        ends = [_End.of(each) for each in cache.layers if _is_paged(each)]
        own = _Pass(tokens, has_fixed_states(cache), ends)

        def save() -> None:
            if own.has_states and not own.is_saved:
                self._snapshot.take(cache)
                own.is_saved = True

        try:
            self._pass = own
            if not may_fuse:
                save()
            with deferring(cache, save) if may_fuse else nullcontext() as deferred:
                yield
            own.advance = deferred.advance if deferred else None
            self.was_fused = bool(own.advance)
            self.was_set_up = bool(deferred and deferred.was_set_up)
            if own.has_states:
                assert own.advance or own.is_saved
                recurrent.mark_unfinished(cache)
            for end in own.ends:
                end.go_back()
        except BaseException:
            self.settle()
            raise

    def accept(self, place: int) -> None:
        """Appends the pass's token at this place. With fixed states, it must be the next one."""
        own = self._pass
        assert own
        ahead = place - own.accepted
        assert not (ahead and own.has_states)
        for end in own.ends:
            end.layer.accept_token(ahead)
        own.accepted += 1

    def settle(self) -> int:
        """Ends the round, if one is open. Returns how many of the accepted tokens the cache lacks,
        which is none or all. They belong at the front of the sequence's next pass."""
        own, cache = self._pass, self._cache()
        if own is None or cache is None:
            self._pass = None
            return 0
        if own.has_states:
            recurrent.mark_unfinished(cache)
        is_restored = own.is_saved and own.accepted < own.tokens
        kept = 0 if is_restored else own.accepted
        for end in own.ends:
            if end.layer.get_seq_length() != end.length + kept:
                end.go_back(kept)
        if is_restored:
            self._snapshot.restore()
        self._pass = None  # All so far can be done again after an interrupt. This cannot.
        self._snapshot.forget()
        if own.advance and own.has_states:
            own.advance(kept)
        recurrent.mark_finished(cache)
        return own.accepted - kept

    def release(self) -> None:
        """Frees the snapshot's memory and its claim. A later round takes them again."""
        assert self._pass is None
        self._snapshot.release()

    @property
    def length(self) -> int:
        """The tokens in the cache, read without waiting for a GPU where that can be. While a round
        is open, one that has only recurrent layers counts all of the pass's."""
        cache: Any = self._cache()
        return int(next(filter(_is_paged, cache.layers), cache).get_seq_length())
