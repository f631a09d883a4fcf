"""Native counterparts of the functions that transformers' recurrent layers call.

Each takes the ISA and then the arguments of the function that it stands for. It returns None, and
has then changed nothing, where that function must run instead. transformers' keyword `seq_idx`
numbers the sequences that are packed in a row, and none of them then sees another.
"""

import math
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus
from transformers.cache_utils import Cache, LinearAttentionLayer

from offload.kernels import recurrent as kernels
from offload.kernels import recurrent_gradients as with_gradients
from offload.kernels.isa import Isa
from offload.kernels.recurrent_calls import Kind, RecurrentCall

SILU_NAMES = ("silu", "swish")
_PACKING_KEYWORD = "seq_idx"
_HARMLESS_KEYWORDS = ("chunk_size",)  # Any other may ask for something that we do not do.
_STEP_LIMITS = (0.0, math.inf)  # transformers does not limit the time step of a single token.
_CACHE_METHODS = ("update_conv_state", "update_recurrent_state")

running_layer: ContextVar[Any] = ContextVar("running_layer", default=None)
"""The cache's layer for the module that is running, if its states may be updated in place."""


def updatable_layer(cache: Any, index: Any) -> Any:
    """Returns the cache's layer if it only ever overwrites its states, or else None."""
    if not (_is_plain(cache, Cache) and type(index) is int and 0 <= index < len(cache.layers)):
        return None
    layer = cache.layers[index]
    return layer if _is_plain(layer, LinearAttentionLayer) and not layer.record_past else None


def convolution(
    isa: Isa,
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **others: Any,
) -> Tensor | None:
    """The short causal convolution. The states are [batch, channels, tokens], as is the result, but
    that lies token after token, which spares the layer two transposes."""
    weight = conv1d.weight
    if activation not in (None, *SILU_NAMES) or not _are_understood(others, hidden_states.mT):
        return None
    if not (kernels.can_take(weight) and weight.ndim == hidden_states.ndim == 3):
        return None
    x, taps = hidden_states.transpose(1, 2), weight.shape[2]
    state = None if cache is None else cache.get_conv_state(layer_idx, state_idx=state_idx)
    layer, starts, past = None, _starts_in(others), 0
    if state is not None and kernels.records_gradients(x, weight, conv1d.bias, state):
        x, past, state = torch.cat([state.mT, x], 1), state.shape[-1], None
    elif state is not None and (layer := updatable_layer(cache, layer_idx)) is None:
        # It may hold more tokens than the taps, or fewer.
        state = pad(state, (taps - state.shape[-1], 0)).contiguous()
    operands = x, weight.squeeze(1), conv1d.bias, state, activation is not None
    call = kernels.convolution(*operands, None if starts is None else starts.float())
    if not (call and _can_pack(call, starts)):
        return None
    out = with_gradients.run(isa, call)
    out = out[:, past:] if past else out
    if layer is None and cache is not None:
        cache.update_conv_state(hidden_states, layer_idx, state_idx, conv_kernel_size=taps)
    elif layer is not None and state_idx == 0:
        layer.cumulative_length_linear.add_(x.shape[1])
    return out.transpose(1, 2)


def delta_rule(
    isa: Isa,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *unnamed: Any,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None] | None:
    """The gated delta rule. `g` has a decay for each head, or for each channel of its keys.

    A state that is the cache's own is updated in place, since the layer would copy the result over
    it anyway. Any other is copied first.
    """
    if unnamed or not _are_understood(others, value):
        return None
    starts = _starts_in(others)
    g = _forgetting_at(starts, g[..., None] if g.ndim == 3 else g)
    call = kernels.delta_rule(query, key, value, g, beta, initial_state, use_qk_l2norm_in_kernel)
    if not (call and _can_pack(call, starts)):
        return None
    if kernels.records_gradients(*call.inputs, initial_state):
        out, last = with_gradients.scan(isa, call)
        return out, last if output_final_state else None
    state, layer = initial_state, running_layer.get()
    owned = layer.recurrent_states.values() if layer is not None and output_final_state else ()
    if state is None and output_final_state:
        state = call.new_state()
    elif state is not None and not any(state is each for each in owned):
        state = state.clone()
    return kernels.run(isa, call._replace(state=state)), state if output_final_state else None


def state_space(
    isa: Isa,
    module: Any,
    hidden_states: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    cache: Any,
    **others: Any,
) -> Tensor | None:
    """Mamba-2's selective scan, with its skip connection."""
    if not _are_understood(others, hidden_states):
        return None
    index = module.layer_idx
    state = None if cache is None else cache.get_recurrent_state(index, state_idx=0)
    x = hidden_states.unflatten(-1, (module.num_heads, module.head_dim))
    b, c = (each.unflatten(-1, (module.n_groups, module.ssm_state_size)) for each in (B, C))
    limits, dtype = tuple(module.time_step_limit), torch.float32
    if state is not None and x.shape[1] == 1:
        limits, dtype = _STEP_LIMITS, x.dtype
    parameters = module.dt_bias, module.A_log, module.D
    call = kernels.state_space((x, b, c, dt), parameters, state, limits, dtype)
    starts = _starts_in(others)
    if not (call and _can_pack(call, starts)):
        return None
    if starts is not None or kernels.records_gradients(*call.inputs, state):
        if cache is not None and cache.get_recurrent_states_to_keep(index):
            return None
        out, last = _as_linear_attention(isa, call, starts)
        if cache is not None:
            cache.update_recurrent_state(last.contiguous(), index)
        return out.flatten(2)
    if cache is None or (state is not None and updatable_layer(cache, index) is not None):
        return kernels.run(isa, call).flatten(2)
    # The cache is given new states: the last, and those that a rollback may return to.
    tokens, outputs, states = x.shape[1], [], []
    first_kept = max(0, tokens - cache.get_recurrent_states_to_keep(index))
    for start, end in pairwise(sorted({0, *range(first_kept, tokens + 1)})):
        state = _zeros(x, *x.shape[2:], b.shape[3]) if state is None else state.clone()
        inputs = (*(each[:, start:end] for each in (x, b, c, dt)), *parameters)
        settings = limits if start < first_kept else _STEP_LIMITS
        part = call._replace(inputs=inputs, state=state, settings=settings)
        outputs.append(kernels.run(isa, part))
        states.append(state)
    cache.update_recurrent_state(states, index)
    return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).flatten(2)


def _as_linear_attention(
    isa: Isa, call: RecurrentCall, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the output and the last state of a Mamba-2 call. Its time steps and its skip
    connection are left to torch, which then also gives the gradients of their parameters."""
    x, b, c, raw_steps, bias, log_rate, skip = cast(tuple[Tensor, ...], call.inputs)
    steps = softplus(raw_steps.float() + bias).clamp(*call.settings)
    log_decays = _forgetting_at(starts, (-log_rate.float().exp() * steps)[..., None])
    state = None if call.state is None else call.state.mT
    inputs = c, b, x, log_decays, steps
    scan = RecurrentCall(Kind.LINEAR_ATTENTION, inputs, state, (), torch.float32)
    out, last = with_gradients.scan(isa, scan)
    return out.addcmul(x, skip[:, None]).to(call.dtype), last.mT


def _starts_in(keywords: dict[str, Any]) -> Tensor | None:
    """Returns whether each token, [batch, tokens], starts a packed sequence after another."""
    if (numbers := keywords.get(_PACKING_KEYWORD)) is None:
        return None
    return pad(numbers[:, 1:] != numbers[:, :-1], (1, 0))


def _can_pack(call: RecurrentCall, starts: Tensor | None) -> bool:
    """Packed rows are taken only if their backward would be too, since a trial pass without
    gradients decides whether a model trains on them."""
    return starts is None or kernels.has_backward(call)


def _forgetting_at(starts: Tensor | None, log_decays: Tensor) -> Tensor:
    """A decay of zero wipes the state out, which the kernels' products of decays do exactly."""
    if starts is None:
        return log_decays
    return log_decays.masked_fill(starts[..., None, None], -math.inf)


def _zeros(like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros((len(like), *shape), dtype=torch.float32)


def _is_plain(value: Any, kind: type) -> bool:
    """Whether it is of that class, and updates its states as that class does."""
    own = (getattr(type(value), name, None) is getattr(kind, name) for name in _CACHE_METHODS)
    return isinstance(value, kind) and all(own)


def _are_understood(keywords: dict[str, Any], x: Tensor) -> bool:
    """Whether they ask for nothing but the packing of x, which is [batch, tokens, ...]."""
    given = {name for name, each in keywords.items() if each is not None and type(each) is not bool}
    numbers = keywords.get(_PACKING_KEYWORD)
    if type(numbers) is Tensor and (numbers.shape, numbers.device) == (x.shape[:2], x.device):
        given.remove(_PACKING_KEYWORD)
    return given.issubset(_HARMLESS_KEYWORDS)
