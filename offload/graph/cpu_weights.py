"""Binds a native program's matmuls and lookups to the places where their weights lie."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeGuard, cast

import torch

from offload.base import native, tracing
from offload.devices.interface import CPU
from offload.formats.native_table import format_number
from offload.graph.steps import AddLora, ByHead, LookUp, Matmul, Recording, Step, Value, WeightCall
from offload.kernels.attention import View
from offload.kernels.isa import Isa
from offload.kernels.matmul import Block, Matrix
from offload.kernels.neurons import Part
from offload.layers.expert_forward import SparseOperands, call_of
from offload.memory.cyclic import Span
from offload.memory.native_ring import NativeRing
from offload.memory.residency import State
from offload.storage.reader import lead
from offload.tensor.matmul import WeightMatmul
from offload.tensor.offloaded import OffloadedTensor

Viewer = Callable[[Value | None], View]

_FLOATS = (torch.float32, torch.bfloat16)
_KEPT = -1  # in place of a unit of the ring
_NO_ROWS: tuple[list[Block], list[int]] = [], []


class _Rows(NamedTuple):
    """A weight's rows. `units` is as in the Placed of csrc/steps/program.h."""

    matrix: Matrix
    blocks: list[Block]
    nbytes: int
    units: list[int]


class BoundWeights:
    """Gives the program the weights that it can use without the host.

    If some stream, the program reads them itself when it uses all of them. Otherwise the host
    multiplies by every offloaded weight, since it learns their order from that.
    """

    def __init__(self, recording: Recording, program: Any, isa: Isa, matmul: WeightMatmul) -> None:
        self._steps, self._program, self._isa, self._matmul = recording.steps, program, isa, matmul
        self._epoch: int | None = None
        self._ring: NativeRing | None = None
        self._streamed_units = 0  # The ring numbers them in the order of their use.
        self._binds_offloaded = False
        self._sparse: dict[Step, SparseOperands] = {}
        self._weight_bytes = self._missed_bytes = 0
        self.is_complete = False  # whether none of these steps is left to the host

    def prepare(self, view: Viewer, start: int) -> None:
        """Binds the weights anew if they have moved. It must be called within the governor's `run`
        that then runs the program, from the step at `start`."""
        stream = self._matmul.stream
        if self._epoch != stream.epoch:
            self._bind(view, start)
            self._epoch = stream.epoch
        if self._ring:
            stream.lend_ring(self._ring)

    def traced(self) -> AbstractContextManager[None]:
        return self._ring.traced() if self._ring else tracing.UNTRACED

    def account(self, seconds: float, attention_seconds: float) -> None:
        """Counts one run, whose matmuls took this long with their waits."""
        stalled = self._ring.take_stall_seconds() if self._ring else 0
        self._matmul.stream.count_fused(self._weight_bytes, self._missed_bytes, stalled)
        self._matmul.count_fused(self._weight_bytes, seconds - stalled, attention_seconds)

    def _bind(self, view: Viewer, start: int) -> None:
        program, stream = self._program, self._matmul.stream
        self._epoch, self._ring, self._streamed_units = None, None, 0
        # The program points into these.
        self._sparse = {step: found for step in self._steps if (found := _sparse_operands(step))}
        if stream.drive_share and not self._matmul.uses_gpu:
            spans = (span for step in self._steps for span in self._spans_of(step))
            pieces = (piece for span in spans if span for piece in span.pieces)
            self._ring = stream.make_ring([e.unit for e in pieces if e.unit.resident_slot is None])
        self._binds_offloaded = bool(self._ring or not stream.drive_share)
        self._weight_bytes = self._missed_bytes = 0
        self.is_complete = True
        program.take_seconds()  # those of the check
        first, group, written = 0, list[Any](), set[Any]()
        for place, step in enumerate(self._steps):
            if type(step) is ByHead:
                self._bind_by_head(place, step, view)
            elif type(step) is LookUp:
                self._bind_look_up(place, step, view)
            elif step in self._sparse:
                self._bind_neurons(place, step, view)
            elif type(step) is Matmul or type(step) is AddLora:
                member = self._factor(step, view) if type(step) is Matmul else _sum(step, view)
                if member is None:
                    self._leave_to_host(place)
                    continue
                # Neighbours that are independent run as one group, at the place of the first. A
                # token that is under way would skip a group that began before its `start`.
                follows = place == first + len(group) and place != start
                follows &= type(step) is type(self._steps[first])
                if not follows or any(e and e.buffer in written for e in step.ins):
                    first, group, written = place, [], set()
                group.append(member)
                written.add(step.outs[0].buffer)
                program.matmuls(place, [], None)
                if type(step) is Matmul:
                    program.matmuls(first, group, self._ring and self._ring.core)
                else:
                    program.lora(first, group)

    def _leave_to_host(self, place: int) -> None:
        self._program.clear(place)
        self.is_complete = False

    def _factor(self, step: Matmul, view: Viewer) -> Any:
        if not (_is_usual(step) and (rows := self._locate(step.weight, may_stream=True))):
            return None
        (x, bias), (out,) = step.ins, step.outs
        self._weight_bytes += rows.nbytes
        return self._describe((x, bias, out), math.prod(x.shape[:-1]), rows, view)

    def _bind_neurons(self, place: int, step: Step, view: Viewer) -> None:
        if not self._binds_offloaded:
            self._leave_to_host(place)
            return
        neurons, parts = self._sparse[step].neurons, [_NO_ROWS] * len(Part)
        for part, span in zip(neurons.matrices, self._spans_of(step), strict=True):
            assert span
            parts[part] = self._place(span)
            self._weight_bytes += span.length
        views = [*map(view, (*step.ins, *step.outs))]
        ring = self._ring and self._ring.core
        self._program.neurons(place, neurons.for_core(self._isa), views, parts, ring)

    def _bind_by_head(self, place: int, step: ByHead, view: Viewer) -> None:
        (x,), (out,) = step.ins, step.outs
        if not (rows := self._locate(step.weight)) or rows.matrix.transposed:
            self._leave_to_host(place)
            return
        (heads, tokens, inputs), whole = x.shape, rows.matrix
        matrix = Matrix(whole.encoding, inputs, out.shape[-1], step.is_transposed)
        factor = self._describe((x, None, out), tokens, rows._replace(matrix=matrix), view)
        head_rows = whole.outputs // heads
        self._program.by_head(place, factor, heads, head_rows, step.rows.start)
        self._weight_bytes += rows.nbytes * (step.rows.stop - step.rows.start) // head_rows

    def _bind_look_up(self, place: int, step: LookUp, view: Viewer) -> None:
        (indices,), (out,) = step.ins, step.outs
        is_usable = out.dtype in _FLOATS and is_read(step.weight)
        rows = self._locate(step.weight) if is_usable else None
        if not rows or rows.matrix.transposed:
            self._leave_to_host(place)
            return
        count = math.prod(indices.shape)
        views = [view(indices.view(count)), view(out.view(count, rows.matrix.inputs))]
        self._program.look_up(place, views, format_number(rows.matrix.encoding), rows.blocks)

    def _spans_of(self, step: Step) -> list[Span | None]:
        """Returns the rows that the step could stream by itself, in the order of their use."""
        if sparse := self._sparse.get(step):
            operands = (each.operand() for each in sparse.weights.values())
            return [each.span if each else None for each in operands]
        return [self._span_of(step.weight)] if _is_usual(step) else []

    def _span_of(self, weight: torch.Tensor) -> Span | None:
        """Returns the rows of an offloaded weight, unless only the host can multiply by them."""
        operand = weight.operand() if isinstance(weight, OffloadedTensor) else None
        if not operand or operand.weight.holds_experts or self._matmul.uses_gpu:
            return None
        return operand.span if operand.matrix.is_native else None

    def _locate(self, weight: torch.Tensor, may_stream: bool = False) -> _Rows | None:
        """Returns where the weight's rows are, or None if the program cannot have them."""
        if not (matrix := _matrix_of(weight)):
            return None
        if not isinstance(weight, OffloadedTensor):
            return _Rows(matrix, [(weight.data_ptr(), 0, matrix.outputs)], 0, [])
        if not (self._binds_offloaded and (span := self._span_of(weight))):
            return None
        streams = any(piece.unit.resident_slot is None for piece in span.pieces)
        if streams and not (may_stream and self._ring):
            return None
        blocks, units = self._place(span)
        return _Rows(matrix, blocks, span.length, units)

    def _place(self, span: Span) -> tuple[list[Block], list[int]]:
        """Returns a span's blocks and their units, as in the Placed of csrc/steps/program.h."""
        blocks, units = [], []
        for unit, skipped, row, count in span.pieces:
            if unit.resident_slot is not None:
                blocks.append((self._matmul.stream.address_of(unit) + skipped, row, count))
                units.append(_KEPT)
            else:
                blocks.append((lead(unit.extent) + skipped, row, count))
                units.append(self._streamed_units)
                self._streamed_units += 1
                self._missed_bytes += min(unit.extent.length, span.length)
        return blocks, units if set(units) != {_KEPT} else []

    def _describe(self, values: tuple[Any, ...], tokens: int, rows: _Rows, view: Viewer) -> Any:
        (x, _, out), matrix = values, rows.matrix
        addresses = (view(each)[0] for each in values)
        formats = map(format_number, (x.dtype, matrix.encoding, out.dtype))
        sizes, flags = (
            (tokens, matrix.inputs, matrix.outputs),
            (matrix.transposed, self._isa.rounds),
        )
        return native.core.Factor(*addresses, *sizes, *formats, *flags, rows.blocks, rows.units)


def _sum(step: Any, view: Viewer) -> tuple[Any, int, list[View]] | None:
    """Returns an AddLora as the LoraSum of csrc/steps/program.h, if the core takes its values."""
    values, adapted = (*step.ins, *step.outs), step.adapted
    if any(each.dtype not in _FLOATS for each in values):
        return None
    views = [view(each.view(math.prod(each.shape[:-1]), each.shape[-1])) for each in values]
    return adapted.lora.core, adapted.adapters.table.data_ptr(), views


def _matrix_of(weight: torch.Tensor) -> Matrix | None:
    if isinstance(weight, OffloadedTensor):
        return operand.matrix if (operand := weight.operand()) else None
    if weight.dtype not in _FLOATS or not weight.is_contiguous():
        return None
    return Matrix(weight.dtype, weight.shape[1], weight.shape[0], False)


def _sparse_operands(step: Step) -> SparseOperands | None:
    """Returns the block, if the step calls one that skips neurons and the core can run it."""
    is_module = type(step) is WeightCall and isinstance(step.compute, torch.nn.Module)
    if not is_module or len(step.ins) != 1:
        return None
    (x,), module = step.ins, cast(WeightCall, step).compute
    return call_of(module).sparse_operands(module, torch.empty(x.shape, dtype=x.dtype, device=CPU))


def _is_usual(step: Step) -> TypeGuard[Matmul]:
    """Whether this is a matmul whose input, bias and result the core takes."""
    if type(step) is not Matmul or not (matrix := _matrix_of(step.weight)):
        return False
    (x, bias), (out,) = step.ins, step.outs
    has_usual_bias = not bias or (bias.dtype, bias.shape) == (x.dtype, out.shape[-1:])
    is_summable = out.dtype is torch.float32 or not matrix.transposed
    return x.dtype in _FLOATS and has_usual_bias and is_summable


def is_read(table: torch.Tensor) -> bool:
    """Whether all of a table is in RAM already. Locating one that is not would read it."""
    weight = table.offloaded_storage.weight if isinstance(table, OffloadedTensor) else None
    return weight is None or all(unit.state is State.READY for unit in weight.units)
