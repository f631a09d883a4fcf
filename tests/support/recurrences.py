"""Random calls of the recurrent kernels, and what each gives by definition."""

import math

import torch
from torch.nn import functional

from offload.kernels import recurrent, recurrent_gradients
from offload.kernels.recurrent_calls import Kind, NormGating

_LENGTHS = [1, 1, 2, 3, 4, 7, 9, 17, 42]


def scattered(rng, dtype, *shape):
    """Noise that is contiguous, a slice of something wider, or laid out in reverse."""
    layout = rng.randrange(3)
    if layout == 0:
        return torch.randn(shape).to(dtype)
    if layout == 1:
        return torch.randn(*shape[:-1], shape[-1] + 5).to(dtype)[..., 3:-2]
    return torch.randn(shape[::-1]).to(dtype).permute(*reversed(range(len(shape))))


def maybe_state(rng, *shape):
    return torch.randn(shape) if rng.random() < 0.8 else None


def start_of(state, *shape):
    return torch.zeros(shape, dtype=torch.float64) if state is None else state.double()


def draw_convolution(rng, dtype):
    batch, tokens, channels = rng.choice([1, 2]), rng.choice(_LENGTHS), rng.choice([5, 64, 1100])
    taps, has_silu = rng.choice([1, 2, 3, 4, 4, 8]), rng.random() < 0.5
    x, weight = (
        scattered(rng, dtype, batch, tokens, channels),
        torch.randn(channels, taps).to(dtype),
    )
    bias = rng.choice([None, torch.randn(channels).to(dtype)])
    state = maybe_state(rng, batch, channels, taps)
    state = None if state is None else state.to(dtype)
    return recurrent.convolution(x, weight, bias, state, has_silu)


def draw_packed_convolution(rng, dtype):
    call = draw_convolution(rng, dtype)
    starts = (torch.rand(call.inputs[0].shape[:2]) < 0.3).float()
    return recurrent.convolution(*call.inputs, None, *call.settings, starts)


def draw_delta_rule(rng, dtype):
    batch, tokens, key_heads = rng.choice([1, 2]), rng.choice(_LENGTHS), rng.choice([1, 2])
    rows, columns = rng.choice([(128, 128), (16, 16), (7, 21), (24, 112), (96, 192)])
    heads, normalizes = key_heads * rng.choice([1, 3]), rng.random() < 0.7
    query, key = (scattered(rng, dtype, batch, tokens, key_heads, rows) for _ in range(2))
    key = key if normalizes else key * 0.5 * rows**-0.5
    value = scattered(rng, dtype, batch, tokens, heads, columns)
    spread = rng.choice([1, 4])  # The wider one has decays that underflow.
    decay = -(spread * torch.randn(batch, tokens, heads, rng.choice([1, rows])) - 2).exp()
    strength = (2 * torch.rand(batch, tokens, heads)).to(dtype)
    state = maybe_state(rng, batch, heads, rows, columns)
    return recurrent.delta_rule(query, key, value, decay, strength, state, normalizes)


def draw_linear_attention(rng, dtype):
    return draw_delta_rule(rng, dtype)._replace(kind=Kind.LINEAR_ATTENTION, settings=())


def draw_state_space(rng, dtype):
    batch, tokens, groups = rng.choice([1, 2]), rng.choice(_LENGTHS), rng.choice([1, 2])
    size, length = rng.choice([(64, 128), (16, 16), (21, 7), (80, 32)])
    heads, limits = groups * rng.choice([1, 3]), rng.choice([(0, math.inf), (0.1, 2)])
    x = scattered(rng, dtype, batch, tokens, heads, size)
    b, c = (scattered(rng, dtype, batch, tokens, groups, length) for _ in range(2))
    steps = scattered(rng, dtype, batch, tokens, heads) * rng.choice([1, 20])
    parameters = tuple(torch.randn(heads).to(dtype) for _ in range(3))
    state = maybe_state(rng, batch, heads, size, length)
    return recurrent.state_space((x, b, c, steps), parameters, state, limits, dtype)


def draw_gated_norm(rng, dtype):
    shape = rng.choice([1, 3, 150]), rng.choice([1, 4]), rng.choice([5, 128, 200])
    x, gate = scattered(rng, dtype, *shape), 4 * scattered(rng, dtype, *shape)
    weight = scattered(rng, dtype, *shape[1:])
    gating = NormGating(rng.choice([1e-6, 0.5]), rng.random() < 0.5, rng.random() < 0.5)
    return recurrent.gated_norm(x, gate, weight, gating)


def with_gradients(call, run):
    """Returns what `run` gives for the call, and then the gradients of its operands. It returns an
    output and a state or None, and the loss weighs each of their elements by noise."""
    operands = [e if e is None else e.detach().requires_grad_() for e in (*call.inputs, call.state)]
    results = run(call._replace(inputs=tuple(operands[:-1]), state=operands[-1]))
    results = [each for each in results if each is not None]
    generator = torch.Generator().manual_seed(0)
    noise = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in results]
    if call.kind is Kind.CONVOLUTION:  # The starts have no gradient, and the state is not kept.
        operands, results, noise = operands[:3], results[:1], noise[:1]
    wanted = [each for each in operands if each is not None]
    return *results, *torch.autograd.grad(results, wanted, noise)


def by_kernels(isa, call):
    if call.kind in (Kind.DELTA_RULE, Kind.LINEAR_ATTENTION):
        return recurrent_gradients.scan(isa, call)
    return recurrent_gradients.run(isa, call), None


def draw_trained(draw, rng, dtype):
    call = draw(rng, dtype)
    return call._replace(state=None) if call.kind is Kind.CONVOLUTION else call


DRAWS = [
    *(draw_convolution, draw_packed_convolution, draw_gated_norm),
    *(draw_delta_rule, draw_linear_attention, draw_state_space),
]
TRAINED_DRAWS = DRAWS[:-1]


def by_definition(call):
    """Returns the call's output and its new state in float64, by torch's operators."""
    inputs = (None if each is None else each.double() for each in call.inputs)
    return _DEFINITIONS[call.kind](call, *inputs)


def _convolution(call, x, weight, bias, starts=None):
    (batch, _, channels), taps = x.shape, weight.shape[1]
    whole = torch.cat([start_of(call.state, batch, channels, taps), x.mT], -1)
    windows = whole.unfold(-1, taps, 1)[:, :, 1:]
    if starts is not None:
        numbers = functional.pad(starts.cumsum(1), (taps - 1, 0)).unfold(-1, taps, 1)
        windows = windows * (numbers == numbers[..., -1:])[:, None]
    out = (windows * weight[:, None]).sum(-1).mT
    out = out if bias is None else out + bias
    return functional.silu(out) if call.settings[0] else out, whole[..., -taps:]


def _scan(call, query, key, value, decay, strength):
    (batch, tokens, heads, columns), (key_heads, rows) = value.shape, key.shape[2:]
    is_delta = call.kind is Kind.DELTA_RULE
    q, k = (each.repeat_interleave(heads // key_heads, 2) for each in (query, key))
    if is_delta and call.settings[0]:
        q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    now, outs = start_of(call.state, batch, heads, rows, columns), []
    for t in range(tokens):
        now = now * decay[:, t, :, :, None].exp()
        written = value[:, t, :, None] - (k[:, t, :, None] @ now if is_delta else 0)
        now = now + k[:, t, :, :, None] * (written * strength[:, t, :, None, None])
        outs.append((q[:, t, :, None] @ now)[:, :, 0] / (math.sqrt(rows) if is_delta else 1))
    return torch.stack(outs, 1), now


def _state_space(call, x, b, c, steps, bias, log_rate, skip):
    (batch, tokens, heads, size), (groups, length) = x.shape, b.shape[2:]
    step = functional.softplus(steps + bias).clamp(*call.settings)
    own_b, own_c = (each.repeat_interleave(heads // groups, 2) for each in (b, c))
    now, outs = start_of(call.state, batch, heads, size, length), []
    for t in range(tokens):
        now = now * (-log_rate.exp() * step[:, t]).exp()[..., None, None]
        now = now + torch.einsum("bh,bhs,bhl->bhsl", step[:, t], x[:, t], own_b[:, t])
        outs.append((now * own_c[:, t, :, None]).sum(-1) + skip[:, None] * x[:, t])
    return torch.stack(outs, 1), now


def _gated_norm(call, x, gate, weight):
    gating = NormGating(*call.settings)
    factor = gate.sigmoid() if gating.is_sigmoid else functional.silu(gate)
    before, after = (factor, 1) if gating.gates_first else (1, factor)
    return functional.rms_norm(x * before, x.shape[2:], eps=gating.epsilon) * weight * after, None


_DEFINITIONS = {
    Kind.CONVOLUTION: _convolution,
    Kind.DELTA_RULE: _scan,
    Kind.LINEAR_ATTENTION: _scan,
    Kind.STATE_SPACE: _state_space,
    Kind.GATED_NORM: _gated_norm,
}
