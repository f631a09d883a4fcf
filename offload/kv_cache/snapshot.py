"""A copy of what a pass overwrites in a cache: recurrent states, and an indexer's last groups."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from offload.kv_cache.recurrent import has_states, states_of
from offload.kv_cache.saved_index import has_tails
from offload.memory.ledger import Ledger

_COUNT = "cumulative_length_linear"
_WINDOW = ("keys", "values", "cumulative_length")


class _Place(NamedTuple):
    """A tensor, and the dictionary and key under which it lies."""

    holder: dict[Any, Any]
    key: Any
    tensor: torch.Tensor


class Snapshot:
    """Its buffers and its claim last from one use to the next, until they are released."""

    def __init__(self, ledger: Ledger | None, paid_bytes: int = 0) -> None:
        """It claims only what it takes beyond `paid_bytes`."""
        self._ledger, self._owner, self._paid_bytes = ledger, object(), paid_bytes
        self._copies: list[torch.Tensor] = []
        self._places: list[_Place] = []
        self._cuts: list[Callable[[], None]] = []
        if ledger:
            weakref.finalize(self, ledger.disclaim, self._owner)

    def take(self, cache: Any) -> None:
        """Raises BudgetError if there is no room."""
        places = [place for layer in cache.layers for place in _places_in(layer)]
        keyed = [each for each in cache.layers if has_states(each) and _has_keys(each)]
        sliding = [each for each in keyed if each.is_sliding]
        nbytes = sum(each.tensor.nbytes for each in places)
        nbytes += sum(e.untyped_storage().nbytes() for s in sliding for e in (s.keys, s.values))
        nbytes -= self._paid_bytes
        if self._ledger and nbytes > self._ledger.claim_of(self._owner):
            self._ledger.claim(self._owner, nbytes, "A snapshot of the recurrent states")
        if [*map(_form, self._copies)] != [_form(each.tensor) for each in places]:
            self._copies = []
            with torch.inference_mode(False):
                self._copies = [torch.empty_like(each.tensor) for each in places]
        for copy, place in zip(self._copies, places, strict=True):
            copy.copy_(place.tensor)
        self._places, self._cuts = places, [*map(_prepare_cut, keyed)]

    def restore(self) -> None:
        """Each state keeps the address that it had."""
        with torch.inference_mode():  # Only then may states that were made in it be written.
            for copy, (holder, key, tensor) in zip(self._copies, self._places, strict=True):
                tensor.copy_(copy)
                holder[key] = tensor
        for cut in self._cuts:
            cut()

    def forget(self) -> None:
        """Lets go of the cache's own tensors."""
        self._places, self._cuts = [], []

    def release(self) -> None:
        self.forget()
        self._copies = []
        if self._ledger:
            self._ledger.disclaim(self._owner)


def _places_in(layer: Any) -> Iterator[_Place]:
    fields = vars(layer)
    if has_states(layer):
        yield from (_Place(fields[name], key, each) for name, key, each in states_of(layer))
        if torch.is_tensor(count := fields.get(_COUNT)):
            yield _Place(fields, _COUNT, count)
    if has_tails(layer):
        yield from (_Place(layer.compression_tails, *e) for e in layer.compression_tails.items())


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _prepare_cut(layer: Any) -> Callable[[], None]:
    """Returns what takes back the keys and values that a recurrent layer has besides. transformers
    replaces those in each pass, so a window's old ones can simply be kept."""
    if layer.is_sliding:
        return partial(vars(layer).update, {name: getattr(layer, name) for name in _WINDOW})
    length = layer.keys.shape[-2]

    def cut() -> None:
        layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]

    return cut
