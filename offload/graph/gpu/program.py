"""Turns a schedule's steps into launches, wherever the GPU can run them by itself."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload.devices.interface import Gpu
from offload.devices.launches import Launch
from offload.graph.executor import Tokens
from offload.graph.gpu.arena import Arena
from offload.graph.gpu.call_table import CallTable
from offload.graph.gpu.schedule import Schedule
from offload.graph.gpu.source import Group, Pointer
from offload.graph.several_tokens import BY_TOKEN
from offload.graph.steps import (
    Attend,
    ByHead,
    ExtendGroup,
    LookUp,
    Matmul,
    Recur,
    SelectKeys,
    Step,
    UnfusableError,
    Value,
    WeightCall,
)
from offload.hybrid.split import Splitter
from offload.kernels.cuda import (
    attention,
    indexer,
    matvec,
    neurons,
    neurons_check,
    recurrent,
    trust,
)
from offload.kernels.cuda.building import FLOATS, Long, launch_of
from offload.kernels.matmul import Matrix
from offload.kernels.recurrent import Kind
from offload.kv_cache.layers import Form
from offload.layers.expert_forward import call_of
from offload.tensor.offloaded import OffloadedTensor


class Stored(NamedTuple):
    """A weight that lies whole in VRAM."""

    rows: Tensor
    matrix: Matrix
    counted_bytes: int  # 0 unless it is offloaded


class Program:
    """A schedule with its memory. It keeps no view of a weight, which could then not be freed."""

    def __init__(
        self,
        gpu: Gpu,
        schedule: Schedule,
        tokens: Tokens,
        allocate: Callable[[int], Tensor],
    ) -> None:
        self.gpu, self.schedule, self.tokens = gpu, schedule, tokens
        self.arena = Arena(schedule, tokens, allocate)
        self._gathered: dict[int, Tensor] = {}  # room for selected tokens, which the layers share

    def count_at(self, place: int) -> int:
        """Returns for how many tokens the step at this place runs."""
        return self.tokens.kept if place >= self.schedule.head else self.tokens.new

    def by_token(self, value: Value, place: int = 0) -> Tensor:
        """Returns a value of the arena or a constant, with the tokens as a first dimension."""
        if value.buffer.constant is None:
            return self.arena.by_token(value, place >= self.schedule.head)
        return value.within(value.buffer.constant, 0).expand(self.count_at(place), *value.shape)

    def rows(self, value: Value, place: int) -> Tensor | None:
        """Returns a contiguous value's rows for all tokens, unless they are unevenly apart."""
        found, length = self.by_token(value, place), value.shape[-1]
        count = math.prod(value.shape[:-1])
        is_even = 1 in (count, len(found)) or found.stride(0) == count * length
        return found.view(-1, length) if is_even and value.is_contiguous else None

    def small_steps(self, place: int, table: CallTable | None) -> list[Launch]:
        def launch(group: Group) -> Launch:
            pointers = [self._address_of(each, place, table) for each in group.pointers] or [0]
            grid = self.count_at(place), group.blocks
            return launch_of(group.kernel, grid, *map(Long, pointers))

        return [*map(launch, self.schedule.units[place].groups)]

    def product(self, step: Matmul, place: int) -> tuple[matvec.Product, int] | None:
        """Returns a matmul's operands and its weight's counted bytes, if the kernels take them."""
        (x, bias), (out,) = step.ins, step.outs
        if not (stored := self.stored(step.weight)) or x.dtype not in FLOATS:
            return None
        if bias and (bias.dtype, bias.shape) != (x.dtype, out.shape[-1:]):
            return None
        if bias and bias.buffer.is_in_arena and self.count_at(place) > 1:
            return None
        inputs, outputs = self.rows(x, place), self.rows(out, place)
        if inputs is None or outputs is None:
            return None
        added = self.by_token(bias, place)[0] if bias else None
        return matvec.Product(inputs, *stored[:2], added, outputs), stored.counted_bytes

    def with_weight(self, step: Step, place: int) -> tuple[list[Launch], int] | None:
        """Returns the launches of a lookup or of a projection by head, and its counted bytes."""
        if type(step) not in (LookUp, ByHead):
            return None
        assert isinstance(step, LookUp | ByHead)
        x, out = (self.by_token(each, place) for each in (*step.ins, *step.outs))
        stored = self.stored(step.weight)
        if not stored or stored.matrix.transposed or out.dtype not in FLOATS:
            return None
        rows, (encoding, length, count, _), nbytes = stored
        if isinstance(step, ByHead):
            head_rows = count // x.shape[1]
            settings = head_rows, step.rows, step.is_transposed
            launches = matvec.multiply_by_head(self.gpu, x[0], rows, encoding, *settings, out[0])
            return launches, nbytes * (step.rows.stop - step.rows.start) // head_rows
        if not (x.is_contiguous() and out.is_contiguous()):
            return None
        return matvec.look_up(self.gpu, x.view(-1), rows, encoding, out.view(-1, length)), 0

    def sparse_block(
        self, step: Step, place: int, get_floats: Callable[[int], Tensor]
    ) -> tuple[list[Launch], int] | None:
        """Returns the launches of a block that skips neurons, and its counted bytes."""
        module = step.compute if type(step) is WeightCall else None
        if not isinstance(module, torch.nn.Module) or len(step.ins) != 1:
            return None
        x, out = (self.rows(each, place) for each in (*step.ins, *step.outs))
        if x is None or out is None or not (block := call_of(module).sparse_operands(module, x)):
            return None
        found = {part: e for part, weight in block.weights.items() if (e := self.stored(weight))}
        paths = {neurons_check.path_of(each.matrix.encoding): None for each in found.values()}
        if len(found) < len(block.weights) or trust.failure_of(self.gpu, *paths):
            return None
        scratch = get_floats(neurons.scratch_floats(x.shape[1], len(block.neurons.limits.of_whole)))
        rows = {part: each.rows for part, each in found.items()}
        launches = neurons.run(self.gpu, block.neurons, rows, x, out, scratch)
        return launches, sum(each.counted_bytes for each in found.values())

    def stored(self, weight: Tensor) -> Stored | None:
        if isinstance(weight, OffloadedTensor):
            operand = weight.operand()
            rows = Splitter.whole_in_vram(*operand[:2]) if operand else None
            if not operand or rows is None:
                return None
            found = Stored(rows, operand.matrix, operand.span.length)
        elif weight.dtype in FLOATS and weight.is_contiguous() and weight.device == self.gpu.device:
            found = Stored(weight, Matrix(weight.dtype, weight.shape[1], len(weight), False), 0)
        else:
            return None
        return None if trust.failure_of(self.gpu, matvec.path_of(found.matrix.encoding)) else found

    def queries(self, step: Attend, place: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the query and the result, as [batch, heads, tokens, size], and the sinks."""
        query, out = (_joined(self.by_token(e, place), 2) for e in (step.ins[0], step.outs[0]))
        sinks = self.by_token(step.ins[1], place)[0] if step.ins[1] else None
        return query, out, sinks

    def attention(
        self,
        step: Attend,
        place: int,
        forms: Sequence[Form],
        table: CallTable,
        get_scratch: Callable[[int], Tensor],
    ) -> list[Launch]:
        query, out, sinks = self.queries(step, place)
        scratch = get_scratch(attention.scratch_bytes(self.gpu, query.shape, out.shape[-1]))
        entry, launches = table.layers[step.layer], []
        mask = table.masks.get(step.mask) if step.mask is not None else None
        if step.ins[2]:
            selected = self.by_token(step.ins[2], place)[0, :, 0]
            token_bytes = [each.token_bytes // len(selected) for each in forms]
            if (nbytes := indexer.gathered_bytes(selected, token_bytes)) not in self._gathered:
                self._gathered[nbytes] = self.gpu.allocate(nbytes)
            gathering, entry, mask = indexer.gather(
                entry, selected, token_bytes, self._gathered[nbytes]
            )
            launches.append(gathering)
        cache = entry, forms[0].shape, forms[1].shape
        return launches + attention.attend(
            self.gpu,
            query,
            out,
            sinks,
            *cache,
            step.scoring,
            step.window,
            step.is_latent,
            mask,
            scratch,
        )

    def indexing(self, step: Step, place: int, table: CallTable) -> list[Launch]:
        assert isinstance(step, ExtendGroup | SelectKeys)
        entry, out = table.indexers[step.layer], self.by_token(step.outs[0], place)[0]
        states = self.by_token(step.ins[0], place)[0]
        if isinstance(step, ExtendGroup):
            return [
                indexer.extend_group(entry, states, table.states[step.ins[1].buffer.state], out)
            ]
        query, weights = (each and self.by_token(each, place)[0, :, 0] for each in step.ins[1:])
        if query[0].numel() > indexer.MOST_QUERY_ELEMENTS:
            raise UnfusableError("its indexer has too many heads")
        return indexer.select_keys(self.gpu, entry, states, query, weights, out[:, 0], step.rule)

    def recurrence(self, step: Recur, place: int, table: CallTable) -> list[Launch]:
        *given, held = step.ins
        kind = Kind(step.kind)
        out, *inputs = (e and self.by_token(e, place) for e in (step.outs[0], *given))
        by_token, parameters = [out, *inputs[: BY_TOKEN[kind]]], inputs[BY_TOKEN[kind] :]
        parameters = [None if each is None else each[0] for each in parameters]
        if kind is not Kind.GATED_NORM:
            by_token = [_joined(each, 1) for each in by_token]
        elif out.shape[2] == 1:  # Its rows become groups, and the tokens rows.
            by_token = [each[:, :, 0] for each in by_token]
            parameters = [parameters[0].expand(by_token[0].shape[1:])]
        else:
            by_token = [each.view(-1, *each.shape[2:]) for each in by_token]
        state: Any = None
        if held:
            state = table.states[held.buffer.state] if held.buffer.state else self.by_token(held)[0]
        operands = [*by_token[1:], *parameters], state, held.dtype if held else torch.float32
        return recurrent.recur(self.gpu, kind, *operands, by_token[0], step.settings)

    def _address_of(self, pointer: Pointer, place: int, table: CallTable | None) -> int:
        buffer, offset = pointer
        if table and buffer in self.schedule.pages:
            return table.layers[self.schedule.pages[buffer][0]]
        if table and buffer.state:
            return table.states[buffer.state]
        if buffer.constant is not None:
            return buffer.constant.data_ptr() + offset
        return self.arena.address_of(buffer, place >= self.schedule.head) + offset


def _joined(by_token: Tensor, dim: int) -> Tensor:
    """Moves the first dimension to that of a value's own tokens. One of the two has a size of 1."""
    return by_token[0] if len(by_token) == 1 else by_token.transpose(0, dim + 1)[0]
