"""What the prefix cache keeps of a recurrent layer, in KV blocks."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from offload.kv_cache import blocks
from offload.kv_cache.blocks import Run
from offload.kv_cache.recurrent import states_of
from offload.memory.paging.page import Role
from offload.memory.paging.pager import Pager

_ROW_BYTES = 2048  # A KV block takes this much of a recurrent state as if it were a token.


class SavedStates(NamedTuple):
    """A snapshot of one recurrent layer. Keys and values that grow are left out."""

    layer: Any  # a copy whose states, keys and values are on the meta device
    runs: dict[str, list[Run]]  # the bytes of each state

    @classmethod
    def of(cls, layer: Any, pager: Pager) -> "SavedStates":
        states = {name: table[key] for name, (table, key) in _places(layer).items()}
        held = (*states.values(), *growing_states(layer))
        runs = {}
        for name, each in states.items():
            flat = each.flatten().view(torch.uint8)
            rows = torch.nn.functional.pad(flat, (0, -len(flat) % _ROW_BYTES)).view(-1, _ROW_BYTES)
            runs[name] = blocks.seal(pager, (rows,), Role.PREFIXES, is_rounded=False)
        return cls(copy.deepcopy(layer, {id(each): each.to("meta") for each in held}), runs)

    @property
    def fixed_bytes(self) -> int:
        """The bytes that the snapshot itself holds."""
        return sum(table[key].nbytes for table, key in _places(self.layer).values())

    @property
    def nbytes(self) -> int:
        """The bytes of the restored layer."""
        return self.fixed_bytes + sum(each.nbytes for each in growing_states(self.layer))

    def restored(self, past: Sequence[Run]) -> Any:
        """`past` has the keys and values of a layer that attends too."""
        layer = copy.deepcopy(self.layer)
        if blanks := growing_states(layer):
            device = past[0].kv_block.forms[0].device
            layer.keys, layer.values = (torch.empty_like(each, device=device) for each in blanks)
            blocks.copy_out(past, 0, tuple(e.movedim(-2, 0) for e in growing_states(layer)))
        for name, (table, key) in _places(layer).items():
            blank, runs = table[key], self.runs[name]
            shape, device = (blocks.tokens_of(runs), _ROW_BYTES), runs[0].kv_block.forms[0].device
            rows = torch.empty(shape, dtype=torch.uint8, device=device)
            blocks.copy_out(runs, 0, (rows,))
            states = rows.flatten()[: blank.nbytes].view(blank.dtype)
            table[key] = states.view(blank.shape)
        return layer


def growing_states(layer: Any) -> tuple[torch.Tensor, ...]:
    """Returns the keys and values of a recurrent layer that also attends to all of its past."""
    is_growing = getattr(layer, "keys", None) is not None and not layer.is_sliding
    return (layer.keys, layer.values) if is_growing else ()


def _places(layer: Any) -> dict[str, tuple[dict[Any, Any], Any]]:
    """Names each tensor of bounded size in a recurrent layer, and gives its dictionary and key."""
    places: dict[str, tuple[dict[Any, Any], Any]] = {
        f"{name}.{key}": (getattr(layer, name), key) for name, key, _ in states_of(layer)
    }
    if getattr(layer, "is_sliding", False) and layer.keys is not None:
        places |= {name: (vars(layer), name) for name in ("keys", "values")}
    return places
