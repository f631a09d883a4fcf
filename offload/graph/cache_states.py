"""The tensors of fixed size in a cache, such as a recurrent layer's, which steps update in place.

A recording names each by where it lies in the cache, and never by its address. So it follows a
cache that is replaced, reordered or copied.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from offload.kv_cache.recurrent import has_states

_SHARED_BYTES = 2**16  # In a dry run, the layers share each state that is larger.
_GROWING = ("keys", "values", "compressed_states")
_SETTINGS = "has_previous_state"
_FORM_OF = attrgetter("shape", "dtype", "device", "requires_grad")


class State(NamedTuple):
    """Where a state lies in a cache, and its form. It is contiguous."""

    layer: int
    name: str  # the layer's attribute
    key: Hashable  # None unless that attribute is a dictionary
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def find(self, layers: Any) -> torch.Tensor | None:
        """Returns the tensor, or None if it is absent or has another form."""
        holder, key = self._place(layers[self.layer])
        tensor = holder.get(key)
        if tensor is None or tensor.requires_grad:
            return None
        if (tensor.shape, tensor.dtype, tensor.device) != self[3:]:
            return None
        if not tensor.is_contiguous():
            tensor = holder[key] = tensor.contiguous()
        return tensor

    def put(self, layer: Any, tensor: torch.Tensor) -> None:
        holder, key = self._place(layer)
        holder[key] = tensor

    def _place(self, layer: Any) -> tuple[dict[Any, Any], Hashable]:
        fields = vars(layer)
        return (fields, self.name) if self.key is None else (fields[self.name], self.key)


class StateFinder:
    """Finds a recording's states for each token, with no call of Python's for each."""

    def __init__(self, states: Sequence[State], settings: dict[int, Any]) -> None:
        """`settings` has what `settings_of` must give for each of some layers."""
        self._states, self._settings = states, settings
        self._forms = [(*each[3:], False) for each in states]

    def find(self, layers: Any) -> dict[State, torch.Tensor] | None:
        """Returns None if a state is absent or has another form."""
        owners = [layers[index] for index in self._settings]
        if [*map(getattr, owners, repeat(_SETTINGS), repeat(None))] != [*self._settings.values()]:
            return None
        try:
            held = [(layers[each.layer].__dict__[each.name], each.key) for each in self._states]
            found = [holder if key is None else holder[key] for holder, key in held]
            is_usual = [*map(_FORM_OF, found)] == self._forms
        except (AttributeError, LookupError):
            is_usual = False
        if not (is_usual and all(map(torch.Tensor.is_contiguous, found))):
            found = [each.find(layers) for each in self._states]
            if any(each is None for each in found):
                return None
        return dict(zip(self._states, found, strict=True))


def can_stand_in(layer: Any) -> bool:
    """Whether the layer has only states, which stay in place. Those kept for a rollback grow."""
    return has_states(layer) and not (hasattr(layer, "keys") or vars(layer).get("record_past"))


def settings_of(layer: Any) -> Any:
    """Returns what a model's code branches on: which of the layer's states have been written."""
    return getattr(layer, _SETTINGS, None)


def fields_of(layer: Any) -> dict[str, Any]:
    """Returns the layer's attributes, with a copy of each that is a dictionary."""
    return {name: e.copy() if isinstance(e, dict) else e for name, e in vars(layer).items()}


def states_in(index: int, layer: Any) -> Iterator[tuple[State, torch.Tensor]]:
    for name, value in vars(layer).items():
        for key, each in value.items() if isinstance(value, dict) else [(None, value)]:
            if torch.is_tensor(each) and name not in _GROWING:
                yield State(index, name, key, each.shape, each.dtype, each.device), each


class MadeUpStates:
    """Copies layers for a dry run, with other states, so that the real ones are never touched."""

    def __init__(self, noise: Callable[..., torch.Tensor], shares: bool = True) -> None:
        """`noise` takes a shape, a dtype and a device. If it `shares`, large states of one form
        are one tensor, so each layer finds what the one before has left."""
        self._noise, self._shares = noise, shares
        self._made: dict[Hashable, torch.Tensor] = {}

    def layer_like(self, index: int, layer: Any, side: int = 0) -> Any:
        """The later sides of a comparison get copies of the first's values, before it has run."""
        other = copy.copy(layer)
        vars(other).update(fields_of(layer))
        for state, real in states_in(index, layer):
            if real.is_floating_point():
                is_shared = self._shares and real.nbytes > _SHARED_BYTES
                state.put(other, self._floats(state, side, is_shared))
            else:  # Counts and token ids must stay valid.
                state.put(other, real.clone(memory_format=torch.contiguous_format))
        return other

    def _floats(self, state: State, side: int, is_shared: bool) -> torch.Tensor:
        kind = state[1:] if is_shared else state
        if (kind, side) not in self._made:
            first = self._made.get((kind, 0))
            self._made[kind, side] = self._noise(*state[3:]) if first is None else first.clone()
        tensor = self._made[kind, side]
        if not is_shared:
            return tensor
        # The tracer tells tensors apart by their storages, and a slice of one is another.
        storage = tensor.untyped_storage()[: tensor.nbytes]
        return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
