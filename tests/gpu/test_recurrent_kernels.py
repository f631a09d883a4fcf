"""The recurrent layers' kernels on a GPU, against their definitions in float64."""

import random
from functools import partial

import pytest
import torch
from support.machine_code import CAPABILITIES, machine_code
from support.recurrences import (
    DRAWS,
    TRAINED_DRAWS,
    by_definition,
    by_kernels,
    draw_trained,
    with_gradients,
)

from offload.kernels import recurrent, recurrent_gradients
from offload.kernels.cuda import recurrent_backward, trust
from offload.kernels.cuda.recurrent import PATH, recur
from offload.kernels.isa import choose_isa
from offload.kernels.recurrent_calls import Kind, RecurrentCall

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
slow = pytest.mark.slow


def with_its_layout(tensor, device):
    if tensor is None:
        return None
    moved = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return moved.copy_(tensor)


def run_on(gpu, call, is_indirect=False):
    """Returns the output and the new state. An indirect state is not aligned either."""
    inputs = [with_its_layout(each, gpu.device) for each in call.inputs]
    state = given = with_its_layout(call.state, gpu.device)
    if is_indirect and state is not None:
        state = state.new_empty(state.numel() + 1)[1:].view(state.shape).copy_(state)
        given = (entry := torch.tensor([state.data_ptr()], device=gpu.device)).data_ptr()
        assert entry.item() % 8
    shape = call.new_output().shape
    out = torch.full(shape[::-1], torch.nan, dtype=call.dtype, device=gpu.device)
    out = out.permute(*reversed(range(len(shape))))
    dtype = None if state is None else state.dtype
    (launch,) = recur(gpu, int(call.kind), inputs, given, dtype, out, call.settings)
    gpu.launch([launch])
    return out.cpu(), None if state is None else state.cpu()


def assert_close(found, expected):
    allowed = max(1e-5, torch.finfo(found.dtype).eps / 2)
    assert (found.double() - expected).norm() <= allowed * expected.double().norm()


def test_the_self_tests_pass(gpu):
    assert trust.failure_of(gpu, PATH, recurrent_backward.PATH) is None


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize(
    ("dtype", "count"),
    [(F32, 3), (BF16, 2), (F16, 1), *(pytest.param(e, 20, marks=slow) for e in (F32, BF16))],
    ids=str,
)
def test_random_calls_match_the_definition(gpu, monkeypatch, draw, dtype, count):
    monkeypatch.setattr(recurrent, "can_take", lambda *_: True)  # They are drawn in RAM.
    rng = random.Random(f"{dtype} {count}")
    torch.manual_seed(0)
    for turn in range(count):
        expected, expected_state = by_definition(call := draw(rng, dtype))
        out, state = run_on(gpu, call, is_indirect=turn % 2)
        assert_close(out, expected)
        if state is not None:
            assert_close(state, expected_state)


def noise(*shape):
    return torch.randn(shape).to(BF16)


def convolution(tokens, channels):
    inputs = noise(1, tokens, channels), noise(channels, 4), None
    return RecurrentCall(Kind.CONVOLUTION, inputs, noise(1, channels, 4), (1.0,), BF16)


def delta_rule(tokens, key_heads, heads, rows, columns, decays=1):
    query, key = noise(2, 1, tokens, key_heads, rows)
    gates = -torch.rand(1, tokens, heads, decays), noise(1, tokens, heads).sigmoid()
    inputs = query, key, noise(1, tokens, heads, columns), *gates
    return RecurrentCall(
        Kind.DELTA_RULE, inputs, torch.randn(1, heads, rows, columns), (1.0,), BF16
    )


def state_space(tokens, groups, heads, size, length):
    operands = noise(1, tokens, heads, size), *noise(2, 1, tokens, groups, length)
    inputs, state = (*operands, noise(1, tokens, heads), *noise(3, heads)), (1, heads, size, length)
    return RecurrentCall(Kind.STATE_SPACE, inputs, torch.randn(state), (0.0, torch.inf), F32)


def gated_norm(tokens, groups, size):
    inputs = *noise(2, tokens, groups, size), noise(groups, size)
    return RecurrentCall(Kind.GATED_NORM, inputs, None, (1e-6, 1.0, 0.0), BF16)


REAL = {
    "qwen3.5-convolution": (convolution, 8192),
    "qwen3.5-delta-rule": (delta_rule, 16, 32, 128, 128),
    "qwen3.5-norm": (gated_norm, 32, 128),
    "kimi-delta-rule": (delta_rule, 32, 32, 128, 128, 128),
    "olmo-delta-rule": (delta_rule, 30, 30, 96, 192),
    "widest-delta-rule": (delta_rule, 1, 2, 512, 24, 512),
    "nemotron-state-space": (state_space, 8, 64, 64, 128),
    "nemotron-norm": (gated_norm, 8, 512),
    "granite-norm": (gated_norm, 1, 8192),
    "falcon-state-space": (state_space, 1, 24, 128, 256),
}
real_layers = pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[slow] * ("qwen" not in each)) for each in REAL]
)


def assert_matches_the_cpu(gpu, call):
    out, state = run_on(gpu, call)
    assert_close(out, recurrent.run(choose_isa(), call._replace(dtype=F32)))
    if state is not None:
        assert_close(state, call.state)


@real_layers
@pytest.mark.parametrize("tokens", [1, pytest.param(18, marks=slow)])
def test_true_dimensions_match_the_cpu(gpu, name, tokens):
    make, *sizes = REAL[name]
    assert_matches_the_cpu(gpu, make(tokens, *sizes))


@slow
def test_a_prompt_of_thousands_matches_the_cpu(gpu):
    for make, *sizes in (
        (convolution, 70),
        (delta_rule, 1, 1, 128, 32),
        (state_space, 1, 1, 8, 64),
    ):
        assert_matches_the_cpu(gpu, make(4099, *sizes))


def launch_for(name, tokens):
    make, *sizes = REAL[name]
    call = make(tokens, *sizes)
    return recur(None, *call[:3], BF16, call.new_output(), call.settings)[0]


@real_layers
@pytest.mark.parametrize(
    "capability", [pytest.param(e, marks=[slow] * (e != (8, 6))) for e in CAPABILITIES], ids=str
)
def test_nothing_spills(name, capability):
    for kernel in {launch_for(name, tokens).kernel for tokens in (1, 2)}:
        assert not machine_code(kernel, capability).stack_bytes


@slow
@pytest.mark.parametrize("draw", DRAWS)
def test_strides_and_odd_sizes_compile_for_real_cards(draw):
    rng = random.Random(0)
    for capability in CAPABILITIES:
        call = draw(rng, F32)
        (launch,) = recur(None, *call[:3], F32, call.new_output(), call.settings)
        assert not machine_code(launch.kernel, capability).stack_bytes


def assert_gradients_match(gpu, call, reference):
    *inputs, state = (with_its_layout(each, gpu.device) for each in (*call.inputs, call.state))
    moved = call._replace(inputs=tuple(inputs), state=state)
    found = with_gradients(moved, partial(by_kernels, choose_isa()))
    for index, (own, wanted) in enumerate(zip(found, with_gradients(call, reference), strict=True)):
        allowed = max(5e-5, torch.finfo(own.dtype).eps)
        assert (own.cpu().double() - wanted).norm() <= allowed * wanted.double().norm(), index


@pytest.mark.parametrize("draw", TRAINED_DRAWS)
@pytest.mark.parametrize(
    ("dtype", "count"),
    [(F32, 1), *(pytest.param(*each, marks=slow) for each in ((F32, 8), (BF16, 3), (F16, 1)))],
    ids=str,
)
def test_random_gradients_match_the_definition(gpu, monkeypatch, draw, dtype, count):
    monkeypatch.setattr(recurrent, "can_take", lambda *_: True)  # They are drawn in RAM.
    monkeypatch.setattr(recurrent_gradients, "SPAN_TOKENS", 20)
    rng = random.Random(f"{dtype} {count}")
    torch.manual_seed(0)
    for _ in range(count):
        assert_gradients_match(gpu, draw_trained(draw, rng, dtype), by_definition)


def trained_call(name, tokens):
    make, *sizes = REAL[name]
    call = make(tokens, *sizes)
    if call.kind is Kind.STATE_SPACE:
        x, b, c, steps = call.inputs[:4]
        inputs = c, b, x, -steps[..., None].float().exp(), steps.float()
        return RecurrentCall(Kind.LINEAR_ATTENTION, inputs, None, (), F32)
    return call._replace(state=None)


@slow
@pytest.mark.parametrize("name", REAL)
def test_gradients_at_true_dimensions_match_the_cpu(gpu, name):
    assert_gradients_match(gpu, trained_call(name, 3), partial(by_kernels, choose_isa()))


@slow
def test_a_strong_decay_keeps_the_precision_of_its_gradient(gpu):
    call = delta_rule(recurrent_gradients.SPAN_TOKENS + 9, 1, 1, 16, 16)
    call.inputs[3].sub_(15)
    assert_gradients_match(gpu, call._replace(state=None), by_definition)


@real_layers
@pytest.mark.parametrize(
    "capability", [pytest.param(e, marks=[slow] * (e != (8, 6))) for e in CAPABILITIES], ids=str
)
def test_no_backward_spills(name, capability):
    call = trained_call(name, 2)
    for kernel, _ in recurrent_backward.work_for(call, call.new_output()).kernels:
        assert not machine_code(kernel, capability).stack_bytes
