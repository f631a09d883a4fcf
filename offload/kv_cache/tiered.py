"""A cache layer that keeps only its latest tokens at hand, and the others in KV blocks."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import DynamicLayer

from offload.kv_cache import blocks
from offload.kv_cache.blocks import Run, States
from offload.kv_cache.layers import Form, GrowingLayer, Pages, can_append
from offload.machine.rates import Rates
from offload.memory.paging.page import Role
from offload.memory.paging.pager import Pager


class KvBlockOwner(Protocol):
    """What a tiered layer needs from the engine."""

    is_rounded: bool
    rates: Rates | None  # None unless the cache is on a GPU
    hands_out_kv_blocks: bool  # whether this pass's attention can read KV blocks

    @property
    def pager(self) -> Pager: ...

    def claim_gathering(self, nbytes: int) -> None: ...


class LayerSnapshot:
    """A layer's tokens at one moment: those in KV blocks, and then the latest."""

    def __init__(self, owner: KvBlockOwner, runs: Sequence[Run], latest: States) -> None:
        self.owner, self.runs, self.latest = owner, tuple(runs), latest
        self.tokens = blocks.tokens_of(runs) + len(latest[0])

    @cached_property
    def gathered(self) -> States:
        """A contiguous copy of the keys and of the values, in transformers' order."""
        self.owner.claim_gathering(sum(self.tokens * e.stride(0) * e.itemsize for e in self.latest))
        whole = tuple(each.new_empty((self.tokens, *each.shape[1:])) for each in self.latest)
        blocks.copy_out(self.runs, 0, whole)
        for target, each in zip(whole, self.latest, strict=True):
            target[self.tokens - len(each) :] = each
        return tuple(each.movedim(0, -2) for each in whole)


class BlockedStates(torch.Tensor):
    """Keys or values that offload's attention reads block by block. Other uses gather them."""

    past: LayerSnapshot
    side: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, past: LayerSnapshot, side: int) -> "BlockedStates":
        like = past.latest[side]
        shape = (*like.shape[1:-1], past.tokens, like.shape[-1])
        strides = like.movedim(0, -2).stride()
        made: BlockedStates = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=like.dtype, device=like.device
        )
        made.past, made.side = past, side
        return made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, gathered, (args, kwargs or {}))
        return function(*args, **kwargs)


def gathered(states: torch.Tensor) -> torch.Tensor:
    return states.past.gathered[states.side] if isinstance(states, BlockedStates) else states


def _states(side: int, name: str) -> Any:
    """Makes the property `keys` or `values`. Reading copies, and assigning ends the tiering."""

    def get(layer: "TieredLayer") -> Any:
        return layer.past().gathered[side] if layer.is_initialized else None

    def assign(layer: "TieredLayer", value: Any) -> None:
        layer.make_contiguous()
        setattr(layer, name, value)

    return property(get, assign)


class TieredLayer(DynamicLayer):
    """A `GrowingLayer` becomes one in place, and back, so that whoever holds it can go on."""

    keys, values = _states(0, "keys"), _states(1, "values")
    owner: KvBlockOwner
    runs: list[Run]
    _tail: tuple[Pages, ...] = ()
    _sealed: int  # the tokens in KV blocks
    _filled = 0  # the tokens in the tail
    _written = 0

    @classmethod
    def take_over(cls, layer: Any, owner: KvBlockOwner, runs: Sequence[Run] = ()) -> None:
        """Makes `layer` a tiered one in place. It holds all of its past, or else gets `runs`."""
        states = (layer.keys, layer.values) if layer.get_seq_length() else ()
        own = cls._like(owner, runs)
        if states:
            own._append(tuple(each.detach().movedim(-2, 0) for each in states))
        layer.__class__, layer.__dict__ = cls, vars(own)

    @classmethod
    def _like(cls, owner: KvBlockOwner, runs: Sequence[Run]) -> "TieredLayer":
        own = cls.__new__(cls)
        own.is_initialized, own.owner = False, owner
        own.runs, own._sealed = list(runs), blocks.tokens_of(runs)
        if runs:
            rows, forms = runs[0].rows, runs[0].kv_block.forms
            batch = forms[0].shape[0] if rows is None else len(rows)
            own._start([each._replace(shape=(batch, *each.shape[1:])) for each in forms])
        return own

    def make_contiguous(self) -> None:
        layer, length = GrowingLayer(), self.get_seq_length()
        if length:
            fill(layer, self.runs, 0, self._sealed, self.forms, length)
        if self._filled:  # An empty update would take the keys out of their pages again.
            layer.update(*(each.movedim(0, -2) for each in self._latest()))
        self.__class__, self.__dict__ = GrowingLayer, vars(layer)  # type: ignore[assignment]

    @property
    def forms(self) -> tuple[Form, ...]:
        return tuple(each.form for each in self._tail)

    @property
    def held(self) -> tuple[int, int]:
        return 0, self.get_seq_length()

    def get_seq_length(self) -> int:
        return self._sealed + self._filled

    def past(self) -> LayerSnapshot:
        return LayerSnapshot(self.owner, self.runs, self._latest())

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        new = key_states, value_states
        if not can_append(new) or (self.is_initialized and tuple(map(Form.of, new)) != self.forms):
            self.make_contiguous()
            return self.update(key_states, value_states, *args, **kwargs)
        self._append(tuple(each.movedim(-2, 0) for each in new))
        past = self.past()
        if not self.runs:
            keys, values = (each.movedim(0, -2) for each in past.latest)
        elif self.owner.hands_out_kv_blocks:
            keys, values = BlockedStates(past, 0), BlockedStates(past, 1)
        else:
            keys, values = past.gathered
        return keys, values

    def crop(self, tokens_to_remove: int) -> None:
        """Older versions of transformers give the length to keep, which is positive."""
        length = self.get_seq_length()
        kept = min(length, tokens_to_remove) if tokens_to_remove > 0 else length + tokens_to_remove
        self.runs = blocks.first_tokens(self.runs, kept)
        self._sealed = blocks.tokens_of(self.runs)
        self._filled = max(0, kept - self._sealed)

    def take_back(self, count: int, held: int) -> None:
        """Drops the last `count` tokens. They stay in the tail, past its end."""
        if (missing := count - self._filled) > 0:
            latest, runs, first = self._latest(), self.runs, self._sealed - missing
            self._start(self.forms, count)
            whole = tuple(each.tokens(0, count) for each in self._tail)
            blocks.copy_out(runs, first, whole)
            for target, each in zip(whole, latest, strict=True):
                target[missing:] = each
            self.runs, self._sealed = blocks.first_tokens(runs, first), first
            self._filled = self._written = count
        self._filled -= count

    def accept_token(self, ahead: int) -> None:
        end = self._filled
        for pages in self._tail if ahead else ():
            pages.copy_token(end + ahead, end)
        self._filled += 1

    def seal_all(self) -> None:
        self.runs += blocks.seal(self.owner.pager, self._latest(), Role.KEYS, self.owner.is_rounded)
        self._sealed, self._filled = self._sealed + self._filled, 0

    def reset(self) -> None:
        self.__class__, self.__dict__ = GrowingLayer, vars(GrowingLayer())  # type: ignore[assignment]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._choose_rows(lambda rows: rows[beam_idx.cpu()])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._choose_rows(lambda rows: rows[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._choose_rows(lambda rows: rows.repeat_interleave(repeats))

    def written_bytes(self) -> int:
        is_lazy = all(each.form.device.type == "cpu" for each in self._tail)
        touched = max(self._written, self.get_seq_length()) if is_lazy else 2**62
        return sum(min(touched, each.capacity) * each.token_bytes for each in self._tail)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TieredLayer":
        own = self._like(self.owner, self.runs)
        if self._filled:
            own._append(self._latest())
        return own

    def __reduce__(self) -> Any:
        layer = DynamicLayer()
        if self.get_seq_length():
            layer.update(*self.past().gathered)
        return DynamicLayer, (), vars(layer)

    def _latest(self) -> States:
        return tuple(each.tokens(0, self._filled) for each in self._tail)

    def _start(self, forms: Sequence[Form], least: int = 0) -> None:
        """Gives the layer an empty tail, with room for at least `least` tokens."""
        capacity = max(least, blocks.kv_block_tokens(sum(each.token_bytes for each in forms)))
        self._tail = tuple(Pages(form, capacity, may_grow=False) for form in forms)
        self._filled = self._written = 0
        self.device, self.is_initialized = forms[0].device, True

    def _append(self, states: States) -> None:
        if not self.is_initialized:
            self._start([Form.of(each.movedim(0, -2)) for each in states])
        capacity, start = self._tail[0].capacity, 0
        while start < len(states[0]):
            if self._filled == capacity:
                self.seal_all()
            count = min(len(states[0]) - start, capacity - self._filled)
            for pages, each in zip(self._tail, states, strict=True):
                pages.tokens(self._filled, self._filled + count).copy_(each[start : start + count])
            self._filled, start = self._filled + count, start + count
            self._written = max(self._written, self._filled)

    def _choose_rows(self, choose: Callable[[torch.Tensor], torch.Tensor]) -> None:
        if not self.is_initialized:
            return
        rows = choose(torch.arange(self.forms[0].shape[0], device="cpu"))
        latest = tuple(each.index_select(1, rows.to(each.device)) for each in self._latest())
        self.runs = [
            run._replace(rows=rows if run.rows is None else run.rows[rows]) for run in self.runs
        ]
        self._filled = 0
        if len(rows) != self.forms[0].shape[0]:
            self._start([each._replace(shape=(len(rows), *each.shape[1:])) for each in self.forms])
        self._append(latest)


def fill(
    layer: GrowingLayer, runs: Sequence[Run], first: int, end: int, forms: Sequence[Form], room: int
) -> None:
    """Gives an empty layer the tokens of the runs from `first` to `end`, and room for `room`."""
    empty = (torch.empty(0, dtype=each.dtype, device=each.device) for each in forms)
    layer.lazy_initialization(*empty)
    layer.open(tuple(forms), max(1, room))
    blocks.copy_out(runs, first, tuple(each.tokens(0, end - first) for each in layer.pages))
    layer.commit(end - first)
