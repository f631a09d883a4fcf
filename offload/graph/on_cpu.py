"""Runs a recording in the native core: one call for a token, wherever its weights lie."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy
import torch

from offload.base import native, tracing
from offload.devices.interface import CPU
from offload.experts.runner import ExpertRunner
from offload.graph.cpu_experts import BoundExperts
from offload.graph.cpu_weights import BoundWeights
from offload.graph.executor import ONE_TOKEN, Cursors, Executor, is_additive, mask_entry, new_arena
from offload.graph.steps import (
    FUNCTIONS,
    KINDS,
    Along,
    Append,
    Attend,
    Buffer,
    Experts,
    ExtendGroup,
    LookUp,
    Map,
    Matmul,
    Recording,
    Recur,
    SelectKeys,
    Value,
)
from offload.kernels.attention import NO_VIEW, TYPES, View
from offload.kernels.isa import Isa
from offload.kv_cache.layers import Form
from offload.memory.governor import Governor
from offload.tensor.matmul import WeightMatmul

# A streamed token can take a minute, for which neither Ctrl-C nor a shrinking budget may wait.
_LONGEST_RUN_SECONDS = 0.25


class CpuExecutor(Executor):
    """Builds a native program from the steps, and rebinds its weights whenever they move."""

    def __init__(
        self,
        recording: Recording,
        allocate: Callable[[int], torch.Tensor],
        governor: Governor,
        isa: Isa,
        matmul: WeightMatmul,
        experts: ExpertRunner | None,
    ) -> None:
        super().__init__(recording, governor, ONE_TOKEN)
        self._arena = allocate(max(1, recording.arena_bytes))
        self._tensors: dict[Value, torch.Tensor] = {}
        self._expert_runner = experts
        assert isa.index is not None
        self._program = native.core.Program(isa.index, len(recording.steps))
        self._address, self._numbers = self._arena.data_ptr(), dict[str, torch.Tensor]()
        # Their rows are the CacheEntry, MaskEntry and IndexEntry of csrc/steps/program.h.
        self._caches = {layer: row for row, layer in enumerate(recording.forms)}
        masks = sorted({step.mask for step in self.attends if step.mask is not None})
        self._masks = {argument: row for row, argument in enumerate(masks)}
        self._cache_table = numpy.zeros((len(self._caches), 3), numpy.int64)
        self._mask_table = numpy.zeros((len(masks), 4), numpy.int64)
        self._index_table = numpy.zeros((len(self.selections), 4), numpy.int64)
        self._has_small_steps = False
        self._stateful = [place for place, step in enumerate(recording.steps) if step.states]
        self._state_addresses: list[int] | None = None  # those for which their steps were made
        self._weights = BoundWeights(recording, self._program, isa, matmul)
        self._experts = None
        if experts and any(type(step) is Experts for step in recording.steps):
            make_predictor = partial(_make_predictor, governor, isa, matmul)
            shared = self._program, experts, matmul.stream, make_predictor
            self._experts = BoundExperts(recording, *shared)

    def point_at(self, layers: Any, cursors: Cursors, leaves: list[Any]) -> bool:
        addresses = [each.data_ptr() for each in self._found_states.values()]
        if not self._has_small_steps:  # They wait for a call, which shows the masks' dtypes.
            self._add_small_steps(range(len(self.recording.steps)), leaves)
        elif addresses != self._state_addresses:
            self._state_addresses = None  # in case of an interrupt
            self._add_small_steps(self._stateful, leaves)
        self._state_addresses, self._has_small_steps = addresses, True
        if cursors:
            self._cache_table[:] = cache_entries(layers, cursors, self.count)
        for argument, row in self._masks.items():
            self._mask_table[row] = mask_entry(leaves[argument])
        if (entries := self._open_indexers(layers, cursors, leaves)) is None:
            return False
        if entries:
            self._index_table[:] = entries
        return True

    def advance(self, place: int) -> int:
        if self._has_weights and self.recording.weight_calls:
            self._weights.prepare(self._view, place)
            if self._experts:
                self._experts.prepare(self._view, self.operand, is_start=place == 0)
        experts = self._expert_runner.ram.traced() if self._expert_runner else tracing.UNTRACED
        with tracing.span("fused steps"), self._weights.traced(), experts:
            return self._program.run(place, torch.get_num_threads(), _LONGEST_RUN_SECONDS)

    def tensor(self, value: Value) -> torch.Tensor:
        if not value.buffer.is_in_arena:
            return self._outside(value)
        if value not in self._tensors:
            self._tensors[value] = value.within(self._arena.untyped_storage(), value.buffer.start)
        return self._tensors[value]

    def has_paused_at(self, place: int) -> bool:
        return self._program.has_step(place)

    def account(self) -> None:
        # The experts' cache counts its own seconds.
        _, matmuls, _, attention = self._program.take_seconds()
        self._weights.account(matmuls, attention)

    def as_lookahead(self) -> tuple[Any, int, int] | None:
        """Returns the program, and the address and length of its one result, if the core can run
        all of it without being given anything."""
        self.enter([])
        self._weights.prepare(self._view, 0)
        kinds = {type(step) for step in self.recording.steps}
        if not (self._weights.is_complete and kinds <= {Map, Along, Matmul, LookUp}):
            return None
        (result,) = self.recording.outputs
        assert isinstance(result, Value)
        return self._program, self._view(result)[0], math.prod(result.shape)

    def _add_small_steps(self, places: Iterable[int], leaves: list[Any]) -> None:
        program = self._program
        for place in places:
            step = self.recording.steps[place]
            if type(step) is Map:
                shape = step.outs[0].shape
                views = [self._view(each, shape) for each in (*step.outs, *step.ins)]
                program.map(place, FUNCTIONS.index(step.function), views, 0)
            elif type(step) is Along:
                views = [self._view(each) for each in (*step.outs, *step.ins)]
                program.along(place, KINDS.index(step.kind), views)
            elif type(step) is Append:
                form = self.recording.forms[step.layer][step.is_values]
                entry = self._cache_table[self._caches[step.layer], int(step.is_values) :]
                views = [token_view(form, self.count), self._view(step.ins[0])]
                program.map(place, FUNCTIONS.index("copy"), views, entry.ctypes.data)
            elif type(step) is Recur:
                program.recurrent(place, self._describe_recurrence(step))
            elif type(step) is ExtendGroup:
                views = [*map(self._view, (*step.ins, step.outs[0]))]
                program.extend_group(place, views, self._index_entry(step.layer))
            elif type(step) is SelectKeys:
                views = [*map(self._view, (*step.ins, *step.outs)), _groups_view(step.form)]
                program.select_keys(place, views, self._index_entry(step.layer), *step.rule[:3])
            elif type(step) is Attend:
                self._add_attention(place, step, leaves)

    def _index_entry(self, layer: int) -> int:
        row = [step.layer for step in self.selections].index(layer)
        return self._index_table[row].ctypes.data

    def _add_attention(self, place: int, step: Attend, leaves: list[Any]) -> None:
        mask, entry, adds = NO_VIEW, 0, False
        if step.mask is not None:
            given = leaves[step.mask]
            mask = (0, TYPES[given.dtype], (), ())
            entry = self._mask_table[self._masks[step.mask]].ctypes.data
            adds = is_additive(given)
        attention = self._describe_attention(step, mask, adds)
        cache = self._cache_table[self._caches[step.layer]].ctypes.data
        self._program.attention(place, attention, cache, entry, step.window or 0)

    def _describe_attention(self, step: Attend, mask: View = NO_VIEW, adds: bool = False) -> Any:
        keys, values = map(token_view, self.recording.forms[step.layer])
        values, extra = (keys, values) if step.is_latent else (values, NO_VIEW)
        query, sinks, selected, out = (self._view(each) for each in (*step.ins, *step.outs))
        scale, softcap = step.scoring[:2]
        views = [query, keys, values, out, extra, mask, sinks, NO_VIEW, NO_VIEW, selected]
        return native.core.Attention(views, adds, False, scale, softcap, 0, 0)

    def _describe_recurrence(self, step: Recur) -> Any:
        *inputs, state, out = map(self._view, (*step.ins, step.outs[0]))
        return native.core.RecurrentCall(step.kind, inputs, state, out, step.settings)

    def _view(self, value: Any, shape: tuple[int, ...] = ()) -> View:
        """Describes a value to the core. A plain number is broadcast to `shape`."""
        if value is None:
            return NO_VIEW
        if type(value) is not Value:
            if (number := self._numbers.get(repr(value))) is None:
                dtype = torch.float32 if type(value) is float else torch.int64
                number = self._numbers[repr(value)] = torch.tensor(value, dtype=dtype, device="cpu")
            return number.data_ptr(), TYPES[number.dtype], shape, (0,) * len(shape)
        size = value.dtype.itemsize
        address = self._address_of(value.buffer) + value.offset * size
        return address, TYPES[value.dtype], value.shape, tuple([e * size for e in value.stride])

    def _address_of(self, buffer: Buffer) -> int:
        outside = self._found_states[buffer.state] if buffer.state else buffer.constant
        return self._address + buffer.start if outside is None else outside.data_ptr()


def cache_entries(layers: Any, cursors: Cursors, count: int) -> list[tuple[int, int, int]]:
    """Returns the CacheEntry of csrc/steps/program.h for each layer that gets `count` tokens."""
    entries = []
    for index, (first, place) in cursors.items():
        keys, values = layers[index].pages
        newest_keys = keys.address + place * keys.token_bytes
        newest_values = values.address + place * values.token_bytes
        entries.append((newest_keys, newest_values, place - first + count))
    return entries


def _groups_view(form: Form) -> View:
    """Describes an indexer's keys, which lie group after group. Each call gives their address."""
    (batch, size), item = form.shape, form.dtype.itemsize
    return 0, TYPES[form.dtype], (batch, 1, size), (size * item, batch * size * item, item)


def _make_predictor(
    governor: Governor, isa: Isa, matmul: WeightMatmul, recording: Recording
) -> CpuExecutor:
    return CpuExecutor(recording, partial(new_arena, CPU), governor, isa, matmul, None)


def token_view(form: Form, count: int = 1) -> View:
    """Describes some tokens of a layer's pages. Their address is filled in for each call."""
    (batch, heads, size), item = form.shape, form.dtype.itemsize
    strides = (heads * size * item, size * item, batch * heads * size * item, item)
    return 0, TYPES[form.dtype], (batch, heads, count, size), strides
