"""Turns one token's recording into that of a few: a chain, which any executor can run, or a packed
batch."""

import math
from dataclasses import replace
from typing import Any

import torch

from offload.graph.layout import lay_out
from offload.graph.several_tokens import BY_TOKEN, counts_tokens, require_tokens_apart
from offload.graph.steps import (
    MOST_DIMENSIONS,
    AddLora,
    Along,
    Append,
    Attend,
    Buffer,
    ByHead,
    Collect,
    Experts,
    LookUp,
    Map,
    Matmul,
    Recording,
    Recur,
    Step,
    UnfusableError,
    Value,
)
from offload.kernels.recurrent import Kind


class Chain:
    """The recording for so many tokens, with their logits. No mask may hide any of them.

    If it `defers`, its recurrences work on copies of their states and keep their inputs, from which
    `advancing` later moves the real states on.

    If it `is_packed`, the tokens are those of any sequences, end to end. Each call then says which
    tokens go with which cache, and which of the sequences defer.
    """

    def __init__(
        self, source: Recording, tokens: int, defers: bool, is_packed: bool = False
    ) -> None:
        require_tokens_apart(source)
        self._tokens, self._defers = tokens, defers
        self._buffers: dict[Buffer, Buffer] = {}
        self._deferred: list[Step] = []
        self.recording = own = replace(source, steps=[], kept=[], arena_bytes=0, tokens=tokens)
        own.is_packed = is_packed
        own.inputs = {
            index: self._along(value, 1 if value.dtype.is_floating_point else -1)
            for index, value in source.inputs.items()
        }
        length_of = self._each if is_packed else self._first_length
        own.lengths = {index: length_of(each) for index, each in source.lengths.items()}
        made = {step: self._add(step) for step in source.steps}
        own.outputs = [self._along(e, 1) if isinstance(e, Value) else e for e in source.outputs]
        own.taps = [(sink, self._along(value, 1)) for sink, value in source.taps]
        lay_out(own)
        own.weight_calls = [made[each] for each in source.weight_calls]

    def advancing(self, count: int, tensor_of: Any) -> Recording | None:
        """Returns a recording that takes only the cache, and updates its states by the chain's
        first tokens. `tensor_of` is that of the executor that has run the chain."""

        def left(value: Value | None, is_by_token: bool) -> Value | None:
            if value is None or not value.buffer.is_in_arena:
                return value
            return Value.of(tensor_of(value.narrow(1, 0, count) if is_by_token else value))

        steps: list[Step] = []
        for step in self._deferred:
            if type(step) is Recur:
                by_token, (out, state) = BY_TOKEN[Kind(step.kind)], step.outs
                ins = [left(each, place < by_token) for place, each in enumerate(step.ins)]
                unused = Value.new((1, count, *out.shape[2:]), out.dtype)
                steps.append(replace(step, outs=(unused, state), ins=(*ins,)))
            else:
                steps.append(replace(step, ins=(step.ins[0], step.ins[1] * count)))
        own = Recording(self.recording.device, steps, cache=0, settings=self.recording.settings)
        if self.recording.is_packed:
            own.tokens, own.is_packed = count, True
        lay_out(own)
        return own if steps else None

    def _add(self, step: Step) -> Step:
        """Adds the chain's steps for a token's, and returns the chief one."""
        steps, after = self.recording.steps, list[Step]()
        if type(step) is Collect:  # `lay_out` adds these anew.
            return step
        if counts_tokens(step) and self._defers:
            self._deferred.append(step)
            if not self.recording.is_packed:
                return step
        outs: Any = step.outs
        ins: Any = step.ins
        changes: dict[str, Any] = {}
        if counts_tokens(step):
            ins = ins[0], ins[1] * self._tokens
        elif type(step) in (Map, Along):
            outs, ins = ([self._flat(e, type(step) is Along) for e in own] for own in (outs, ins))
        elif type(step) is Matmul:
            x, out = (self._dense(self._each(value)) for value in (ins[0], outs[0]))
            ins = x.view(1, math.prod(x.shape[:-1]), x.shape[-1]), self._first(ins[1])
            outs = [out.view(1, ins[0].shape[1], out.shape[-1])]
        elif type(step) in (LookUp, Experts, AddLora):
            outs, ins = ([each and self._rows(each) for each in own] for own in (outs, ins))
        elif type(step) is ByHead:
            target = self._along(outs[0], 1)
            outs, ins = (
                [Value.new(target.shape, target.dtype)],
                [self._dense(self._along(ins[0], 1))],
            )
            after.append(Map((target,), (*outs,), "copy"))
        elif type(step) is Append:
            ins = [self._along(ins[0], 2)]
        elif type(step) is Attend:
            outs, ins = (
                [self._along(outs[0], 2)],
                [self._along(ins[0], 2), self._first(ins[1]), None],
            )
            changes = {"mask": None}
        else:
            assert type(step) is Recur
            outs, ins = self._recurrence(step)
        made = replace(step, outs=tuple(outs), ins=tuple(ins), **changes)
        steps += [made, *after]
        return made

    def _recurrence(self, step: Recur) -> tuple[list[Any], list[Any]]:
        kind, (*given, state) = Kind(step.kind), step.ins
        by_token = [step.outs[0], *given[: BY_TOKEN[kind]]]
        parameters = [*map(self._first, given[BY_TOKEN[kind] :])]
        if kind is Kind.GATED_NORM:
            out, *ins = map(self._rows, by_token)
        else:
            out, *ins = (self._along(each, 1) for each in by_token)
        inputs = [*ins, *parameters]
        if state and self._defers:
            self._deferred.append(replace(step, outs=(out, state), ins=(*inputs, state)))
            self.recording.kept += [each for each in inputs if each]
            if self.recording.is_packed:
                return [out, state, Value.new(state.shape, state.dtype)], [*inputs, state]
            state = self._copy(state)
        return [out, state] if state else [out], [*inputs, state]

    def _each(self, value: Value) -> Value:
        """Returns the value for all the tokens, which are a new first dimension."""
        buffer, step = value.buffer, 0
        if buffer.is_in_arena:
            step = buffer.nbytes // value.dtype.itemsize
            buffer = self._buffers.setdefault(buffer, Buffer(self._tokens * buffer.nbytes))
        shape, stride = (self._tokens, *value.shape), (step, *value.stride)
        return value._replace(buffer=buffer, shape=shape, stride=stride)

    def _first(self, value: Value | None) -> Value | None:
        """Returns a value that is the same for every token."""
        return value and value._replace(buffer=self._each(value).buffer)

    def _along(self, value: Value, dim: int) -> Value:
        """Returns the value with the tokens in this dimension, which has a size of 1."""
        each, dim = self._each(value), dim % len(value.shape)
        if value.shape[dim] != 1:
            raise UnfusableError("its tokens are not where they usually are")
        shape, stride = (
            (*own[1 : dim + 1], own[0], *own[dim + 2 :]) for own in (each.shape, each.stride)
        )
        return each._replace(shape=shape, stride=stride)

    def _flat(self, value: Any, keeps_last: bool) -> Any:
        """Returns an operand of a small step, without the dimensions that have a size of 1."""
        if type(value) is not Value:
            return value
        each = self._each(value)
        last = len(each.shape) - 1 if keeps_last else None
        dims = [dim for dim, size in enumerate(each.shape) if size > 1 or dim == last]
        if len(dims) > MOST_DIMENSIONS:
            raise UnfusableError("it has too many dimensions")
        return each.permute(*dims)

    def _rows(self, value: Value) -> Value:
        """Returns the tokens' values, contiguous and joined along their first dimension."""
        each = self._dense(self._each(value))
        return each.view(self._tokens * value.shape[0], *value.shape[1:])

    def _dense(self, value: Value) -> Value:
        """A result is always contiguous, so only an input is ever copied."""
        return value if value.is_contiguous else self._copy(value)

    def _copy(self, value: Value) -> Value:
        copy = Value.new(value.shape, value.dtype)
        self.recording.steps.append(Map((copy,), (value,), "copy"))
        return copy

    def _first_length(self, value: Value) -> Value:
        """Returns a place for the length before the chain, from which the others are counted."""
        first, shape = Value.new((), value.dtype), (self._tokens,)
        with torch.inference_mode(False):
            steps = Value.of(torch.arange(self._tokens, device=self.recording.device))
        self.recording.steps.append(Map((self._each(value),), (first.expand(shape), steps), "add"))
        return first
