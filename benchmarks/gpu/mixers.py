"""Checks and times the GPU's kernels for attention and for recurrent layers, at true dimensions."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu.context import GB, Context, relative_error
from benchmarks.gpu.timing import SAMPLE_BYTES, copy_rate, seconds_on_device
from offload.devices.launches import Launch
from offload.kernels import recurrent, recurrent_gradients
from offload.kernels.cuda import attention, recurrent_backward, trust
from offload.kernels.cuda import recurrent as recurrent_on_gpu
from offload.kernels.isa import choose_isa
from offload.kernels.recurrent_calls import Kind, RecurrentCall
from offload.kernels.scoring import Scoring

# The heads, the heads of keys, the keys' size, and the rest of it under latent attention.
_ATTENTION = {
    "Qwen3-30B-A3B": (32, 4, 128, 0),
    "Qwen3.5-35B-A3B": (16, 2, 256, 0),
    "gpt-oss": (64, 8, 64, 0),
    "DeepSeek-V2-Lite": (16, 1, 512, 64),
}
_MOST_LAYERS = 48
_TOLERANCE = 0.01


def check_mixers(context: Context) -> None:
    if failure := trust.failure_of(
        context.gpu, trust.GRAPHS, attention.PATH, recurrent_on_gpu.PATH, recurrent_backward.PATH
    ):
        raise RuntimeError(failure)
    bandwidth = copy_rate(context)
    context.report("The card's bandwidth, in a copy within VRAM", f"{bandwidth / GB:,.0f} GB/s")
    torch.manual_seed(0)
    for name, sizes in _ATTENTION.items() if context.is_real else [("Tiny", (4, 2, 32, 0))]:
        with context.attempt(name):
            for length in (128, 2048, 32768) if context.is_real else (40,):
                _check_decoding(context, name, sizes, length, bandwidth)
            if not sizes[3]:
                _check_prompt(context, name, *sizes[:3])
    for tokens in (1, 2048 if context.is_real else 9):
        for call in _recurrent_calls(context, tokens):
            with context.attempt(call.kind.name):
                _check_recurrence(context, call, tokens, bandwidth)
                if tokens > 1 and call.kind is not Kind.STATE_SPACE:
                    _check_backward(context, call._replace(state=None), tokens)


def _noise(context: Context, *shape: int) -> Tensor:
    dtype = torch.bfloat16 if context.gpu.has_bf16 else torch.float16
    return torch.randn(shape, device=context.gpu.device).to(dtype)


def _layers(context: Context, nbytes: int) -> int:
    """Returns how many layers take turns, so that each finds little of its own in the cache."""
    return min(_MOST_LAYERS, -(-SAMPLE_BYTES // nbytes)) if context.is_real else 2


def _speeds(
    context: Context, launches: list[Launch], nbytes: int, bandwidth: float
) -> dict[str, float]:
    """Times launches in a graph, each of which reads and writes so many bytes."""
    seconds = seconds_on_device(context, context.gpu.make_graph(launches)) / len(launches)
    rate = nbytes / seconds
    return {
        "Microseconds": seconds * 1e6,
        "GB/s": rate / GB,
        "% of bandwidth": 100 * rate / bandwidth,
    }


def _error(context: Context, title: str, found: Tensor, expected: Tensor) -> dict[str, float]:
    error = relative_error(found, expected)
    context.expect(error < _TOLERANCE, f"{title} is off by {error:.2g}.")
    return {"Error": error}


def _check_decoding(
    context: Context, name: str, sizes: tuple[int, ...], length: int, bandwidth: float
) -> None:
    gpu, (heads, key_heads, size, rest) = context.gpu, sizes
    query, out = _noise(context, 1, heads, 1, size + rest), _noise(context, 1, heads, 1, size)
    shapes = [(1, key_heads, each) for each in (size, rest or size)]
    pages = [_noise(context, length, *each) for each in shapes]
    nbytes, scoring = sum(each.nbytes for each in pages), Scoring((size + rest) ** -0.5)
    layers = [[each.clone() for each in pages] for _ in range(_layers(context, nbytes))]
    table = [[keys.data_ptr(), values.data_ptr(), 0, length - 1] for keys, values in layers]
    entries = torch.tensor(table, device=gpu.device)
    scratch = gpu.allocate(attention.scratch_bytes(gpu, query.shape, size)).zero_()
    attend = partial(attention.attend, gpu, query, out, None)
    settings = *shapes, scoring, None, bool(rest), None, scratch
    launches = [attend(entry.data_ptr(), *settings)[0] for entry in entries]
    row = {"Model": name, "Context": length} | _speeds(context, launches, nbytes, bandwidth)
    keys, values = (each.permute(1, 2, 0, 3).float() for each in pages)
    keys, values = (torch.cat([keys, values], -1), keys) if rest else (keys, values)
    scores = query.float().view(1, key_heads, -1, size + rest) @ keys.mT * scoring.scale
    expected = (scores.softmax(-1) @ values).view(out.shape)
    row |= _error(context, f"{name}'s attention to {length} keys", out, expected)
    context.add_row("Attention: one token", row)


def _check_prompt(context: Context, name: str, heads: int, key_heads: int, size: int) -> None:
    """Sets a whole causal prompt beside torch's kernel, which needs no mask for that."""
    gpu, tokens = context.gpu, 4096 if context.is_real else 20
    query, keys, values = (_noise(context, 1, e, tokens, size) for e in (heads, *[key_heads] * 2))
    out, scoring = torch.full_like(query, torch.nan), Scoring(size**-0.5, is_causal=True)
    operands = query, keys, values, None
    launches = attention.attend_to_states(gpu, operands, out, None, scoring, None)
    repeated = (each.repeat_interleave(heads // key_heads, 1) for each in (keys, values))
    by_torch = partial(scaled_dot_product_attention, query, *repeated, is_causal=True)
    ours, theirs = (seconds_on_device(context, each) for each in (gpu.prepare(launches), by_torch))
    row = {"Model": name, "TFLOP/s": 2 * heads * size * tokens**2 / ours / 1e12}
    row["Times torch's speed"] = theirs / ours
    row |= _error(context, f"{name}'s attention to a prompt", out, by_torch())
    context.add_row(f"Attention: a prompt of {tokens} tokens", row)


def _recurrent_calls(context: Context, tokens: int) -> list[RecurrentCall]:
    """Returns those of a layer of Qwen3.5-35B-A3B, and the state space of Nemotron 3 Nano."""
    noise, (heads, size) = partial(_noise, context), (32, 128) if context.is_real else (4, 16)
    x, channels = noise(1, tokens, heads, size), 2 * heads * size
    gates, state = noise(1, tokens, heads), noise(1, heads, size, size).float()
    convolved = noise(1, tokens, channels), noise(channels, 4), None
    written = *noise(2, 1, tokens, heads // 2, size), x, -gates[..., None].exp(), gates.sigmoid()
    narrow = x.view(1, tokens, 2 * heads, -1), *noise(2, 1, tokens, heads // 4, size)
    scanned = *narrow, noise(1, tokens, 2 * heads), *noise(3, 2 * heads)
    normed = x[0], noise(tokens, heads, size), noise(heads, size)
    return [
        RecurrentCall(Kind.CONVOLUTION, convolved, noise(1, channels, 4), (1,), x.dtype),
        RecurrentCall(Kind.DELTA_RULE, written, state, (1,), x.dtype),
        RecurrentCall(
            Kind.STATE_SPACE, scanned, state.view(1, -1, size // 2, size), (0, 9), x.dtype
        ),
        RecurrentCall(Kind.GATED_NORM, normed, None, (1e-6, 0, 0), x.dtype),
    ]


def _check_recurrence(context: Context, call: RecurrentCall, tokens: int, bandwidth: float) -> None:
    gpu, out, name = context.gpu, call.new_output(), call.kind.name.lower().replace("_", " ")
    used = (*call.inputs, call.state, call.state, out)  # The state is read and written.
    nbytes = sum(each.nbytes for each in used if each is not None)
    count = _layers(context, nbytes)
    states = [None if call.state is None else call.state.clone() for _ in range(count)]
    recur = partial(recurrent_on_gpu.recur, gpu, call.kind, call.inputs)
    launches = [recur(e, getattr(e, "dtype", None), out, call.settings)[0] for e in states]
    gpu.launch(launches[:1])
    *inputs, state = (e if e is None else e.cpu().float() for e in (*call.inputs, call.state))
    on_cpu = call._replace(inputs=tuple(inputs), state=state, dtype=torch.float32)
    error = _error(context, f"The {name} of {tokens}", out, recurrent.run(choose_isa(), on_cpu))
    row = {"Kernel": name, "Tokens": tokens} | _speeds(context, launches, nbytes, bandwidth)
    context.add_row("Recurrent layers", row | error)


def _check_backward(context: Context, call: RecurrentCall, tokens: int) -> None:
    """Times a backward pass with its host's work, and compares its gradients with the CPU's."""

    def backward_of(call: RecurrentCall, device: torch.device) -> Callable[[], tuple[Tensor, ...]]:
        leaves = [e.detach().to(device).requires_grad_() for e in call.inputs if e is not None]
        own, isa = call._replace(inputs=(*leaves, *call.inputs[len(leaves) :])), choose_isa()
        if call.kind is Kind.DELTA_RULE:
            out = recurrent_gradients.scan(isa, own)[0]
        else:
            out = recurrent_gradients.run(isa, own)
        return partial(torch.autograd.grad, out, leaves, out.detach(), retain_graph=True)

    name, backward = call.kind.name.lower().replace("_", " "), backward_of(call, context.gpu.device)
    row = {"Kernel": name, "Tokens": tokens}
    row["Microseconds"] = seconds_on_device(context, backward) * 1e6
    found = torch.cat([each.float().flatten() for each in backward()])
    inputs = tuple(e if e is None else e.float() for e in call.inputs)
    wide = call._replace(inputs=inputs, dtype=torch.float32)
    expected = torch.cat([each.flatten() for each in backward_of(wide, torch.device("cpu"))()])
    context.add_row("Recurrent layers: backward", row | _error(context, name, found, expected))
