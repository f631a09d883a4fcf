"""Runs a packed recording in the native core. Its matmuls and experts take all the rows at once.
The steps that use a cache go through a table of the sequences, which each call fills in."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from offload.graph.on_cpu import CpuExecutor, cache_entries, token_view
from offload.graph.several_tokens import BY_TOKEN
from offload.graph.steps import Append, Attend, Buffer, Recur, Step, UnfusableError
from offload.kernels.recurrent import Kind
from offload.kv_cache.deferral import Deferred
from offload.kv_cache.layers import commit_all


class Member(NamedTuple):
    """One sequence of a packed batch. If it is `deferred`, its recurrent states are kept."""

    cache: Any
    tokens: int
    deferred: Deferred | None = None


class PackExecutor(CpuExecutor):
    """One program serves every way of dividing its rows among sequences."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Their rows are the Stretch and the CacheEntry of csrc/steps/program.h, and addresses.
        self._stretches = numpy.zeros((self.count + 1, 3), numpy.int64)
        self._cache_table = numpy.zeros((len(self._caches), self.count, 3), numpy.int64)
        self._state_table = numpy.zeros((len(self.states), self.count), numpy.int64)
        self._members: Sequence[Member] = ()
        self._first_row = 0

    def divide(self, members: Sequence[Member], first_row: int = 0) -> None:
        """Gives the rows of the next call to these sequences, in order."""
        assert first_row + sum(each.tokens for each in members) <= self.count
        self._members, self._first_row = members, first_row

    def enter(self, leaves: list[Any]) -> bool:
        row, recording = self._first_row, self.recording
        for place, (cache, tokens, deferred) in enumerate(self._members):
            layers = cache.layers
            cursors, states = self._open(layers, tokens), self._finder.find(layers)
            if cursors is None or states is None:
                return False
            if cursors:
                self._cache_table[:, place] = cache_entries(layers, cursors, tokens)
            self._state_table[:, place] = [each.data_ptr() for each in states.values()]
            self._stretches[place] = row, tokens, bool(deferred)
            for index, value in recording.lengths.items():
                lengths = torch.arange(tokens, device="cpu") + layers[index].get_seq_length()
                self.tensor(value)[row : row + tokens] = lengths
            row += tokens
        self._stretches[len(self._members)] = 0
        for index, value in recording.inputs.items():
            self._load(value, leaves[index])
        if not self._has_small_steps:
            self._add_small_steps(range(len(recording.steps)), leaves)
            self._has_small_steps = True
        return True

    def release_cache(self) -> None:
        self._members = ()

    def _commit(self, leaves: list[Any]) -> None:
        for cache, tokens, _ in self._members:
            commit_all(cache.layers, self.recording.forms, tokens)

    def _address_of(self, buffer: Buffer) -> int:
        return 0 if buffer.state else super()._address_of(buffer)

    def _add_small_steps(self, places: Iterable[int], leaves: list[Any]) -> None:
        shared = []
        for place in places:
            step = self.recording.steps[place]
            if isinstance(step, Append | Attend):
                self._add_cache_step(place, step)
            elif step.states:
                self._add_state_step(place, step)
            else:
                shared.append(place)
        super()._add_small_steps(shared, leaves)

    def _add_cache_step(self, place: int, step: Append | Attend) -> None:
        caches = self._cache_table[self._caches[step.layer]]
        tables = self._stretches.ctypes.data, caches.ctypes.data
        if isinstance(step, Append):
            form = self.recording.forms[step.layer][step.is_values]
            views = [token_view(form), self._view(step.ins[0])]
            self._program.packed_append(place, views, step.is_values, *tables)
        else:
            attention = self._describe_attention(step)
            self._program.packed_attention(place, attention, step.window or 0, *tables)

    def _add_state_step(self, place: int, step: Step) -> None:
        states = self._state_table[self.states.index(step.states[0])]
        tables = self._stretches.ctypes.data, states.ctypes.data
        if type(step) is Recur:
            _, state, *spare = step.outs
            call, by_token = self._describe_recurrence(step), BY_TOKEN[Kind(step.kind)]
            address = self._view(spare[0])[0] if spare else 0
            nbytes = math.prod(state.shape) * state.dtype.itemsize
            self._program.packed_recurrent(place, call, by_token, address, nbytes, *tables)
            return
        counter, total = step.ins
        if math.prod(counter.shape) != 1:
            raise UnfusableError("it counts its tokens in more than one number")
        self._program.packed_count(place, self._view(counter), total // self.count, *tables)
