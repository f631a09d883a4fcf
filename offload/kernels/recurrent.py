"""The operations of recurrent layers, on the CPU or a GPU. csrc/kernels/recurrent.h defines each.

The functions that make a call return None if the kernels do not take those operands.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from offload.base import native
from offload.devices.registry import gpu_of
from offload.kernels.attention import view_of
from offload.kernels.cuda import recurrent as on_gpu
from offload.kernels.cuda import recurrent_backward as backward_on_gpu
from offload.kernels.cuda import trust
from offload.kernels.cuda.building import FLOATS
from offload.kernels.isa import Isa
from offload.kernels.recurrent_calls import Kind, NormGating, RecurrentCall

CPU_DTYPES = (torch.float32, torch.bfloat16)

_PLAIN = (Tensor, torch.nn.Parameter)


def run(isa: Isa, call: RecurrentCall) -> Tensor:
    """Returns the output. A torch function mode sees this as one function, and on the meta device
    it only allocates."""
    if has_torch_function(call.inputs):
        found: Tensor = handle_torch_function(run, call.inputs, isa, call)
        return found
    run_into(isa, call, out := call.new_output())
    return out


def run_into(isa: Isa, call: RecurrentCall, out: Tensor) -> None:
    if gpu := gpu_of(out.device):
        state_dtype = None if call.state is None else call.state.dtype
        operands = call.inputs, call.state, state_dtype, out
        gpu.launch(on_gpu.recur(gpu, call.kind, *operands, call.settings))
    elif not out.is_meta:
        native_call(call, out).run(isa.index, torch.get_num_threads())


def native_call(call: RecurrentCall, out: Tensor) -> Any:
    """Returns a call of csrc/kernels/recurrent.h. The caller must keep the tensors alive."""
    inputs, state = [*map(view_of, call.inputs)], view_of(call.state)
    return native.core.RecurrentCall(int(call.kind), inputs, state, view_of(out), call.settings)


def records_gradients(*tensors: Tensor | None) -> bool:
    """Whether a call on these must go through recurrent_gradients.py."""
    return torch.is_grad_enabled() and any(e is not None and e.requires_grad for e in tensors)


def can_take(*tensors: Tensor | None) -> bool:
    """Whether these are plain, filled tensors of the kernels' dtypes, and lie together on the CPU,
    on the meta device, or on a GPU where their self-test has passed."""
    given = [each for each in tensors if each is not None]
    if not all(type(each) in _PLAIN and each.numel() for each in given):
        return False
    device = given[0].device
    dtypes = CPU_DTYPES if device.type == "cpu" else FLOATS
    if not all(each.device == device and each.dtype in dtypes for each in given):
        return False
    if device.type in ("cpu", "meta"):
        return True
    return (gpu := gpu_of(device)) is not None and trust.has_passed(gpu, on_gpu.PATH)


def has_backward(call: RecurrentCall) -> bool:
    """Whether kernels can also give the gradients of a call that they take."""
    assert call.inputs[0] is not None
    if (gpu := gpu_of(call.inputs[0].device)) is None:
        return True
    return trust.has_passed(gpu, backward_on_gpu.PATH) and backward_on_gpu.can_run(call)


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    has_silu: bool,
    starts: Tensor | None = None,
) -> RecurrentCall | None:
    if not can_take(x, weight, bias, state, starts) or (x.ndim, weight.ndim) != (3, 2):
        return None
    batch, _, channels = x.shape
    taps = weight.shape[1]
    if len(weight) != channels or taps > native.core.MOST_TAPS or not weight.is_contiguous():
        return None
    if bias is not None and bias.shape != (channels,):
        return None
    if not _is_state(state, (batch, channels, taps), x.dtype):
        return None
    if starts is not None and (starts.shape != x.shape[:2] or state is not None):
        return None
    inputs = (x, weight, bias) if starts is None else (x, weight, bias, starts)
    return _call(Kind.CONVOLUTION, inputs, state, (float(has_silu),), x.dtype)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    state: Tensor | None,
    normalizes: bool,
) -> RecurrentCall | None:
    inputs = query, key, value, log_decay, strength
    if not can_take(*inputs, state) or (key.ndim, value.ndim) != (4, 4):
        return None
    batch, tokens, heads, columns = value.shape
    key_heads, rows = key.shape[2:]
    if not query.shape == key.shape == (batch, tokens, key_heads, rows) or heads % key_heads:
        return None
    if strength.shape != (batch, tokens, heads):
        return None
    if log_decay.shape not in ((*strength.shape, 1), (*strength.shape, rows)):
        return None
    if not _is_state(state, (batch, heads, rows, columns), torch.float32):
        return None
    return _call(Kind.DELTA_RULE, inputs, state, (float(normalizes),), query.dtype)


def state_space(
    operands: tuple[Tensor, Tensor, Tensor, Tensor],
    parameters: tuple[Tensor, Tensor, Tensor],
    state: Tensor | None,
    step_limits: tuple[float, float],
    dtype: torch.dtype,
) -> RecurrentCall | None:
    """The operands are x, B, C and the time steps. The parameters are the bias, log(-A) and D."""
    x, b, c, steps = operands
    if not can_take(*operands, *parameters, state) or (x.ndim, b.ndim) != (4, 4):
        return None
    batch, tokens, heads, size = x.shape
    groups, length = b.shape[2:]
    if not b.shape == c.shape == (batch, tokens, groups, length) or heads % groups:
        return None
    if steps.shape != (batch, tokens, heads) or any(e.shape != (heads,) for e in parameters):
        return None
    if not _is_state(state, (batch, heads, size, length), torch.float32):
        return None
    return _call(Kind.STATE_SPACE, (*operands, *parameters), state, step_limits, dtype)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, gating: NormGating) -> RecurrentCall | None:
    if not can_take(x, gate, weight) or x.ndim != 3:
        return None
    if gate.shape != x.shape or weight.shape != x.shape[1:]:
        return None
    settings = tuple(map(float, gating))
    return _call(Kind.GATED_NORM, (x, gate, weight), None, settings, x.dtype)


def _call(kind: Kind, inputs: tuple[Any, ...], *rest: Any) -> RecurrentCall | None:
    call = RecurrentCall(kind, inputs, *rest)
    if gpu_of(inputs[0].device) is None:
        return call
    if records_gradients(*inputs, call.state) and not has_backward(call):
        return None
    return call if on_gpu.can_run(call) else None


def _is_state(state: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    if state is None:
        return True
    if state.requires_grad and not torch.is_grad_enabled():  # It would be updated in place.
        return False
    return state.is_contiguous() and state.shape == shape and state.dtype is dtype
