"""The operations of recurrent layers under autograd.

Each keeps its inputs for backward, and computes the rest again. A scan also keeps its state
before every span of tokens, so that its backward takes one span at a time, from the last.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from offload.base import native
from offload.base.first_order import first_order
from offload.devices.registry import gpu_of
from offload.kernels import recurrent
from offload.kernels.attention import view_of
from offload.kernels.cuda import recurrent_backward as on_gpu
from offload.kernels.isa import Isa
from offload.kernels.recurrent_calls import Kind, RecurrentCall

SPAN_TOKENS = 192  # a multiple of what every kernel takes at once
_MOST_BUNDLED_HEADS = 4
_MOST_NORM_PARTS = 64


def run(isa: Isa, call: RecurrentCall) -> Tensor:
    """Returns the output of a call that has no state, with its gradient if one is wanted."""
    if not recurrent.records_gradients(*call.inputs):
        return recurrent.run(isa, call)
    out: Tensor = _Stateless.apply(isa, call._replace(inputs=()), *call.inputs)
    return out


def scan(isa: Isa, call: RecurrentCall) -> tuple[Tensor, Tensor]:
    """Returns the output and the last state of a delta rule or a linear attention. The call's own
    state is left as it was."""
    form = call._replace(inputs=(), state=None)
    results: tuple[Tensor, Tensor] = _Scan.apply(isa, form, call.state, *call.inputs)
    return results


def reverse(
    isa: Isa,
    call: RecurrentCall,
    out_gradient: Tensor,
    gradients: Sequence[Tensor | None],
    state_gradient: Tensor | None = None,
) -> None:
    """Fills the inputs' gradients, as `reverse_recurrent` in csrc/kernels/recurrent.h does."""
    if gpu := gpu_of(out_gradient.device):
        on_gpu.reverse(gpu, call, out_gradient, gradients, state_gradient)
        return
    partial = _new_partial_sums(call, out_gradient)
    if not out_gradient.is_meta:
        views = [*map(view_of, gradients)], view_of(state_gradient), view_of(partial)
        recurrent.native_call(call, out_gradient).reverse(
            isa.index, torch.get_num_threads(), *views
        )


class _Stateless(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, isa: Isa, form: RecurrentCall, *inputs: Tensor | None) -> Tensor:
        ctx.isa, ctx.form = isa, form
        ctx.save_for_backward(*inputs)
        return recurrent.run(isa, form._replace(inputs=inputs))

    @staticmethod
    @first_order
    def backward(ctx: Any, out_gradient: Tensor) -> Any:
        inputs, wanted = ctx.saved_tensors, [*ctx.needs_input_grad[2:]]
        if ctx.form.kind is Kind.GATED_NORM:  # Its kernel always gives the first two.
            wanted[:2] = True, True
        pairs = zip(inputs, wanted, strict=True)
        gradients = [each.new_empty(each.shape) if is_wanted else None for each, is_wanted in pairs]
        reverse(ctx.isa, ctx.form._replace(inputs=inputs), out_gradient, gradients)
        return None, None, *gradients


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, isa: Isa, form: RecurrentCall, first: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        call = form._replace(inputs=inputs)
        out, state = call.new_output(), call.new_state()
        if first is not None:
            state.copy_(first)
        states = []
        for span in _spans(out):
            states.append(state.clone() if span.start or first is not None else None)
            part = form._replace(inputs=_within(span, inputs), state=state)
            recurrent.run_into(isa, part, out[:, span])
        ctx.isa, ctx.form = isa, form
        ctx.save_for_backward(*inputs, *states)
        return out, state

    @staticmethod
    @first_order
    def backward(ctx: Any, out_gradient: Tensor, last_gradient: Tensor) -> Any:
        saved, spans = ctx.saved_tensors, [*_spans(out_gradient)]
        inputs, states = saved[: -len(spans)], saved[-len(spans) :]
        gradients = [each.new_empty(each.shape) for each in inputs]
        carried = last_gradient.clone(memory_format=torch.contiguous_format)
        for span, state in zip(reversed(spans), reversed(states), strict=True):
            part = ctx.form._replace(inputs=_within(span, inputs), state=state)
            reverse(ctx.isa, part, out_gradient[:, span], _within(span, gradients), carried)
        return None, None, carried if ctx.needs_input_grad[2] else None, *gradients


def _spans(out: Tensor) -> Iterator[slice]:
    return (slice(first, first + SPAN_TOKENS) for first in range(0, out.shape[1], SPAN_TOKENS))


def _within(span: slice, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(each[:, span] for each in tensors)


def _new_partial_sums(call: RecurrentCall, out: Tensor) -> Tensor | None:
    """Their shape divides the work, so it must depend on nothing but the call."""
    if call.kind is Kind.CONVOLUTION:
        return None
    if call.kind is Kind.GATED_NORM:
        shape = [min(len(out), _MOST_NORM_PARTS), *out.shape[1:]]
    else:
        key, chunk = call.inputs[1], native.core.CHUNK_TOKENS
        assert key is not None
        batch, tokens, key_heads, rows = key.shape
        sharing = out.shape[2] // key_heads
        bundled = max(n for n in range(1, _MOST_BUNDLED_HEADS + 1) if sharing % n == 0)
        shape = [batch, out.shape[2] // bundled, 2, tokens + -tokens % chunk, rows + -rows % chunk]
    return out.new_empty(shape, dtype=torch.float32)
