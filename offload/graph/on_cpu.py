"""Runs a recording in the native core: one call for a token, when all its weights are in RAM."""

import math
from collections.abc import Iterable
from typing import Any

import numpy
import torch
from torch.nn.functional import pad

from offload.base import native, tracing
from offload.experts.resident import ResidentLayers
from offload.experts.runner import ExpertRunner
from offload.formats.native_table import format_number
from offload.graph.executor import Cursors, Executor
from offload.graph.steps import (
    FUNCTIONS,
    KINDS,
    Along,
    Append,
    Attend,
    ByHead,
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
from offload.kernels.matmul import Block, Matrix
from offload.kernels.mixture import native_shape
from offload.kv_cache.layers import Form
from offload.layers.expert_forward import call_of
from offload.memory.governor import Governor
from offload.memory.residency import State
from offload.tensor.matmul import WeightMatmul
from offload.tensor.offloaded import OffloadedTensor

_FLOATS = (torch.float32, torch.bfloat16)


class CpuExecutor(Executor):
    """Builds a native program from the steps, and rebinds its weights whenever they move."""

    def __init__(
        self,
        recording: Recording,
        arena: torch.Tensor,
        governor: Governor,
        isa: Isa,
        matmul: WeightMatmul,
        experts: ExpertRunner | None,
    ) -> None:
        super().__init__(recording, arena, governor)
        self._isa, self._matmul, self._expert_runner = isa, matmul, experts
        assert isa.index is not None
        self._program = native.core.Program(isa.index, len(recording.steps))
        self._address, self._numbers = arena.data_ptr(), dict[str, torch.Tensor]()
        # Their rows are the CacheEntry, MaskEntry and IndexEntry of csrc/steps/program.h.
        self._caches = {layer: row for row, layer in enumerate(recording.forms)}
        masks = sorted({step.mask for step in self.attends if step.mask is not None})
        self._masks = {argument: row for row, argument in enumerate(masks)}
        self._cache_table = numpy.zeros((len(self._caches), 3), numpy.int64)
        self._mask_table = numpy.zeros((len(masks), 4), numpy.int64)
        self._index_table = numpy.zeros((len(self.selections), 4), numpy.int64)
        self._counts: dict[int, torch.Tensor] = {}  # what that points to, by the mask's argument
        self._has_small_steps = False
        self._stateful = [place for place, step in enumerate(recording.steps) if step.states]
        self._state_addresses: list[int] | None = None  # those for which their steps were made
        self._epoch: int | None = None
        self._weight_bytes = 0
        self._experts = [
            (place, step) for place, step in enumerate(recording.steps) if type(step) is Experts
        ]
        self._experts_version: int | None = None  # the expert cache's `whole_version` when bound
        self._resident: ResidentLayers | None = None

    def point_at(self, layers: Any, cursors: Cursors, leaves: list[Any]) -> bool:
        addresses = [each.data_ptr() for each in self._found_states.values()]
        if not self._has_small_steps:  # They wait for a call, which shows the masks' dtypes.
            self._add_small_steps(range(len(self.recording.steps)), leaves)
        elif addresses != self._state_addresses:
            self._state_addresses = None  # in case of an interrupt
            self._add_small_steps(self._stateful, leaves)
        self._state_addresses, self._has_small_steps = addresses, True
        rows = []
        for index, (first, place) in cursors.items():
            keys, values = layers[index].pages
            newest_keys = keys.address + place * keys.token_bytes
            newest_values = values.address + place * values.token_bytes
            rows.append((newest_keys, newest_values, place - first + 1))
        if rows:
            self._cache_table[:] = rows
        for argument, row in self._masks.items():
            mask = leaves[argument]
            sizes = zip(mask.shape, mask.stride(), strict=True)
            steps = [mask.itemsize * step if size > 1 else 0 for size, step in sizes]
            last = mask.data_ptr() + (mask.shape[-1] - 1) * steps[-1]
            self._mask_table[row] = last, steps[0], steps[1] if len(steps) == 4 else 0, steps[-1]
        return self._point_indexers_at(layers, cursors, leaves)

    def _point_indexers_at(self, layers: Any, cursors: Cursors, leaves: list[Any]) -> bool:
        paddings = {step.padding for step in self.selections if step.padding is not None}
        self._counts = {each: pad(leaves[each].bool().cumsum(-1), (1, 0)) for each in paddings}
        for step, row in zip(self.selections, self._index_table, strict=True):
            if not (found := layers[step.layer].open_index(step.form, step.rule.group_size)):
                return False
            counts = 0 if step.padding is None else self._counts[step.padding].data_ptr()
            tokens = cursors[step.layer][1] + 1
            row[:] = found[0], counts, tokens + 1, tokens
        return True

    def advance(self, place: int) -> int:
        runner = self._expert_runner
        if self._has_weights:
            if self._epoch != self._matmul.stream.epoch:
                self._bind_matmuls()
            if runner and self._experts and self._experts_version != runner.ram.whole_version:
                self._bind_experts(runner)
        with tracing.span("fused steps"):
            return self._program.run(place, torch.get_num_threads())

    def account(self) -> None:
        _, matmuls, experts, attention = self._program.take_seconds()
        self._matmul.count_fused(self._weight_bytes, matmuls, attention)
        if self._resident:
            self._resident.note(experts)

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
                views = [_token_view(form), self._view(step.ins[0])]
                program.map(place, FUNCTIONS.index("copy"), views, entry.ctypes.data)
            elif type(step) is Recur:
                *inputs, state, out = map(self._view, (*step.ins, step.outs[0]))
                call = native.core.RecurrentCall(step.kind, inputs, state, out, step.settings)
                program.recurrent(place, call)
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
        keys, values = map(_token_view, self.recording.forms[step.layer])
        values, extra = (keys, values) if step.is_latent else (values, NO_VIEW)
        mask, entry, is_additive = NO_VIEW, 0, False
        if step.mask is not None:
            given = leaves[step.mask]
            mask = (0, TYPES[given.dtype], (), ())
            entry = self._mask_table[self._masks[step.mask]].ctypes.data
            is_additive = given.ndim == 4 and given.is_floating_point()
        query, sinks, selected, out = (self._view(each) for each in (*step.ins, *step.outs))
        scale, softcap = step.scoring[:2]
        views = [query, keys, values, out, extra, mask, sinks, NO_VIEW, NO_VIEW, selected]
        attention = native.core.Attention(views, is_additive, False, scale, softcap, 0, 0)
        cache = self._cache_table[self._caches[step.layer]].ctypes.data
        self._program.attention(place, attention, cache, entry, step.window or 0)

    def _bind_matmuls(self) -> None:
        """Binds the weights that are in RAM. Neighbours that are independent run as one group."""
        program, self._weight_bytes = self._program, 0
        program.take_seconds()  # those of the check
        first, group, written = 0, list[Any](), set[Any]()
        for place, step in enumerate(self.recording.steps):
            if type(step) is ByHead:
                self._bind_by_head(place, step)
            elif type(step) is LookUp:
                self._bind_look_up(place, step)
            elif type(step) is Matmul:
                if (factor := self._factor(step)) is None:
                    program.clear(place)
                    continue
                if place != first + len(group) or any(e and e.buffer in written for e in step.ins):
                    first, group, written = place, [], set()
                group.append(factor)
                written.add(step.outs[0].buffer)
                program.matmuls(place, [])
                program.matmuls(first, group)
        self._epoch = self._matmul.stream.epoch

    def _factor(self, step: Matmul) -> Any:
        (x, bias), (out,) = step.ins, step.outs
        has_usual_bias = not bias or (bias.dtype, bias.shape) == (x.dtype, out.shape[-1:])
        if x.dtype not in _FLOATS or not has_usual_bias:
            return None
        if not (found := self._locate(step.weight)):
            return None
        matrix, blocks, nbytes = found
        if matrix.transposed and out.dtype is not torch.float32:
            return None
        self._weight_bytes += nbytes
        return self._describe(x, bias, out, math.prod(x.shape[:-1]), matrix, blocks)

    def _bind_by_head(self, place: int, step: ByHead) -> None:
        (x,), (out,) = step.ins, step.outs
        if not (found := self._locate(step.weight)) or found[0].transposed:
            self._program.clear(place)
            return
        (heads, tokens, inputs), (whole, blocks, nbytes) = x.shape, found
        matrix = Matrix(whole.encoding, inputs, out.shape[-1], step.is_transposed)
        factor = self._describe(x, None, out, tokens, matrix, blocks)
        head_rows = whole.outputs // heads
        self._program.by_head(place, factor, heads, head_rows, step.rows.start)
        self._weight_bytes += nbytes * (step.rows.stop - step.rows.start) // head_rows

    def _bind_look_up(self, place: int, step: LookUp) -> None:
        (rows,), (out,) = step.ins, step.outs
        is_usable = out.dtype in _FLOATS and _is_read(step.weight)
        found = self._locate(step.weight) if is_usable else None
        if not found or found[0].transposed:
            self._program.clear(place)
            return
        (matrix, blocks, _), count = found, math.prod(rows.shape)
        views = [self._view(rows.view(count)), self._view(out.view(count, matrix.inputs))]
        self._program.look_up(place, views, format_number(matrix.encoding), blocks)

    def _locate(self, weight: torch.Tensor) -> tuple[Matrix, list[Block], int] | None:
        """Returns the weight's matrix, its rows in RAM and its bytes, or None if it is absent."""
        if isinstance(weight, OffloadedTensor):
            if not (operand := weight.operand()):
                return None
            blocks = self._matmul.resident_blocks(operand.weight, operand.span)
            is_native = operand.matrix.is_native
            return (operand.matrix, blocks, operand.span.length) if blocks and is_native else None
        if weight.dtype not in _FLOATS or not weight.is_contiguous():
            return None
        outputs, inputs = weight.shape
        return Matrix(weight.dtype, inputs, outputs, False), [(weight.data_ptr(), 0, outputs)], 0

    def _describe(
        self, x: Value, bias: Value | None, out: Value, tokens: int, matrix: Matrix, blocks: Any
    ) -> Any:
        addresses = (self._view(each)[0] for each in (x, bias, out))
        formats = map(format_number, (x.dtype, matrix.encoding, out.dtype))
        sizes = tokens, matrix.inputs, matrix.outputs
        flags = matrix.transposed, self._isa.rounds
        return native.core.Factor(*addresses, *sizes, *formats, *flags, blocks)

    def _bind_experts(self, runner: ExpertRunner) -> None:
        """Binds all layers of experts or none, since one that the host runs prefetches the next."""
        self._resident = None
        layers = [
            call_of(s.module).routed_layer(s.module, (*map(self.tensor, s.ins[:3]),))
            for _, s in self._experts
        ]
        if runner.ram.whole_version is not None and all(layers):
            x, chosen = self._experts[0][1].ins[0], [s.ins[2].shape for _, s in self._experts]
            self._resident = ResidentLayers.of(runner, layers, chosen, x.dtype)
        for index, (place, step) in enumerate(self._experts):
            if not (resident := self._resident):
                self._program.clear(place)
                continue
            shape = native_shape(layers[index].experts[0].shape, self._isa.rounds)
            views = [self._view(each) for each in (*step.ins[:3], *step.outs)]
            self._program.experts(place, shape, resident.located(index), views, resident.log(index))
        self._experts_version = runner.ram.whole_version

    def _view(self, value: Any, shape: tuple[int, ...] = ()) -> View:
        """Describes a value to the core. A plain number is broadcast to `shape`."""
        if value is None:
            return NO_VIEW
        if type(value) is not Value:
            if (number := self._numbers.get(repr(value))) is None:
                dtype = torch.float32 if type(value) is float else torch.int64
                number = self._numbers[repr(value)] = torch.tensor(value, dtype=dtype, device="cpu")
            return number.data_ptr(), TYPES[number.dtype], shape, (0,) * len(shape)
        buffer, size = value.buffer, value.dtype.itemsize
        outside = self._found_states[buffer.state] if buffer.state else buffer.constant
        base = self._address + buffer.start if outside is None else outside.data_ptr()
        strides = tuple([step * size for step in value.stride])
        return base + value.offset * size, TYPES[value.dtype], value.shape, strides


def _is_read(table: torch.Tensor) -> bool:
    """Whether all of a table is in RAM already. Locating one that is not would read it."""
    weight = table.offloaded_storage.weight if isinstance(table, OffloadedTensor) else None
    return weight is None or all(unit.state is State.READY for unit in weight.units)


def _groups_view(form: Form) -> View:
    """Describes an indexer's keys, which lie group after group. Each call gives their address."""
    (batch, size), item = form.shape, form.dtype.itemsize
    return 0, TYPES[form.dtype], (batch, 1, size), (size * item, batch * size * item, item)


def _token_view(form: Form) -> View:
    """Describes one token of a layer's pages. Its address is filled in for each call."""
    (batch, heads, size), item = form.shape, form.dtype.itemsize
    strides = (heads * size * item, size * item, batch * heads * size * item, item)
    return 0, TYPES[form.dtype], (batch, heads, 1, size), strides
