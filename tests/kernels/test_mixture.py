"""The fused expert kernel, against plain torch in float64."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from support.blocks import by_gguf, random_rows
from support.definitions import GATES, halves
from support.tiny import relative_error
from torch.nn import functional

from offload.formats.encodings import QUANT_TYPES
from offload.kernels.gate import Gate, recognise
from offload.kernels.isa import available_isas, choose_isa
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape, Routing, locate, run_experts

NATIVE = [choose_isa(name) for name in available_isas() if name != "torch"]


def blocks(matrix, rng):
    cuts = sorted({0, len(matrix), rng.randrange(len(matrix))})
    return [(matrix[a].data_ptr(), a, b - a) for a, b in itertools.pairwise(cuts)]


@pytest.mark.parametrize("isa", NATIVE, ids=lambda isa: isa.name)
@pytest.mark.parametrize("seed", range(24))
def test_random_layers(isa, seed):
    rng, (function, has_up) = random.Random(seed), GATES[seed % len(GATES)]
    torch.manual_seed(seed)
    hidden, width, tokens = (
        rng.choice([8, 70, 300]),
        rng.choice([5, 130]),
        rng.choice([1, 3, 40, 300]),
    )
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    stored = rng.choice([dtype, torch.bfloat16])
    sizes, has_bias = [(hidden, width << has_up), (width, hidden)], rng.random() < 0.5
    matrices = [Matrix(stored, *size, rng.random() < 0.5) for size in sizes]
    up, down = ((torch.randn(5, *size) / size[0] ** 0.5).to(stored) for size in sizes)
    biases = [torch.randn(5, 1, size[1]).to(stored) * has_bias for size in sizes]
    x, weights = torch.randn(tokens, hidden).to(dtype), torch.rand(tokens, 3)
    chosen = torch.randint(-1, 6, (tokens, 3))  # with repeats, and numbers that are no expert's

    expected = torch.zeros(tokens, hidden, dtype=torch.float64)
    for index in range(5):
        inner = function(x.double() @ up[index].double() + biases[0][index])
        share = (weights * (chosen == index)).sum(1, keepdim=True)
        expected += share * (inner @ down[index].double() + biases[1][index])

    held = [
        w if m.transposed else w.mT.contiguous() for w, m in zip((up, down), matrices, strict=True)
    ]
    parts = held + biases * has_bias
    experts = [locate(index, [blocks(part[index], rng) for part in parts]) for index in range(5)]
    gate = recognise(function, width, has_up, [0.7, 1.3, 64])
    shape = ExpertShape(*matrices, stored if has_bias else None, gate)
    routing = Routing(x, chosen, weights, torch.zeros_like(expected))
    for some in (experts[3:], experts[:3]):
        run_experts(isa, shape, routing, some)
    narrows = isa.has_bf16 and dtype is torch.bfloat16
    assert relative_error(routing.sums, expected) < (1e-2 if narrows else 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        halves(lambda gate, up: functional.gelu(gate) * up),
        halves(lambda gate, up: functional.silu(up) * gate),
        halves(lambda gate, up: functional.silu(gate.clamp(max=9000)) * up),
    ],
)
def test_a_gate_that_only_nearly_matches_is_not_recognised(function):
    assert recognise(function, 64, True, [7]) is None


@pytest.mark.parametrize("isa", NATIVE, ids=lambda isa: isa.name)
def test_extreme_values_pass_through_the_gate(isa):
    x = torch.tensor([[-1e30], [-200.0], [0.0], [200.0], [1e30], [torch.nan]])
    one, sums = torch.ones(1, 1), torch.zeros(6, 1, dtype=torch.float64)
    matrix, block = Matrix(torch.float32, 1, 1, False), [(one.data_ptr(), 0, 1)]
    routing = Routing(x, torch.zeros(6, 1, dtype=torch.long), torch.ones(6, 1), sums)
    run_experts(
        isa, ExpertShape(matrix, matrix, None, Gate(False)), routing, [locate(0, [block] * 2)]
    )
    torch.testing.assert_close(sums.float(), functional.silu(x), equal_nan=True)


@pytest.mark.parametrize("isa", NATIVE, ids=lambda isa: isa.name)
@pytest.mark.parametrize("tokens", [1, 40])
def test_quantized_experts_whose_two_types_differ(isa, tokens):
    rng, first, second = random.Random(0), QUANT_TYPES["Q4_K"], QUANT_TYPES["Q6_K"]
    up, down = random_rows(first, 3 * 512, 256).chunk(3), random_rows(second, 3 * 256, 256).chunk(3)
    x = torch.randn(tokens, 256, generator=torch.Generator().manual_seed(0)) / 50
    expected = sum(
        GATES[0][0](x @ by_gguf(first, one).t()) @ by_gguf(second, other).t()
        for one, other in zip(up, down, strict=True)
    )
    shape = ExpertShape(
        Matrix(first, 256, 512, False), Matrix(second, 256, 256, False), None, Gate(True)
    )
    experts = [locate(n, [blocks(up[n], rng), blocks(down[n], rng)]) for n in range(3)]
    for rounds, least, most in ((False, 0, 1e-5), (True, 1e-4, 0.03)):
        chosen, sums = torch.arange(3).repeat(tokens, 1), torch.zeros(tokens, 256).double()
        routing = Routing(x, chosen, torch.ones(tokens, 3), sums)
        run_experts(replace(isa, rounds=rounds), shape, routing, experts)
        assert least <= relative_error(sums, expected) < most


@pytest.mark.parametrize("isa", NATIVE, ids=lambda isa: isa.name)
@pytest.mark.parametrize("kind", ["packed", "gate apart", "transposed"])
def test_a_token_has_the_same_sums_whatever_the_threads_and_the_calls(isa, kind, set_threads):
    rng, first, second = random.Random(0), QUANT_TYPES["Q4_K"], QUANT_TYPES["Q8_0"]
    torch.manual_seed(0)
    hidden, width, count = 1280, 256, 8
    if kind == "transposed":
        sizes = [(hidden, 2 * width), (width, hidden)]
        shape = ExpertShape(
            *(Matrix(torch.float32, *size, True) for size in sizes), torch.float32, Gate(True)
        )
        parts = [torch.randn(count, *size) for size in (*sizes, (1, 2 * width), (1, hidden))]
    else:
        up, down = Matrix(first, hidden, 2 * width, False), Matrix(first, width, hidden, False)
        shape = ExpertShape(up, down, None, Gate(True))
        sizes = [(first, 2 * width, hidden), (first, hidden, width)]
        if kind == "gate apart":
            shape = shape._replace(gate_encoding=second)
            sizes = [(first, width, hidden), sizes[1], (second, width, hidden)]
        parts = [random_rows(one, count * rows, size).chunk(count) for one, rows, size in sizes]
    experts = [locate(n, [blocks(part[n], rng) for part in parts]) for n in range(count)]
    x, weights = torch.randn(1, hidden) / 50, torch.rand(1, count)

    def sums(threads, calls, tokens=1):
        set_threads(threads)
        chosen = torch.full((tokens, count), -1)
        chosen[0] = torch.arange(count)
        zeros = torch.zeros(tokens, hidden, dtype=torch.float64)
        routing = Routing(x.repeat(tokens, 1), chosen, weights.repeat(tokens, 1), zeros)
        for some in calls:
            run_experts(replace(isa, rounds=True), shape, routing, some)
        return routing.sums[0]

    expected = sums(1, [experts], tokens=2)  # Several tokens take another path.
    assert expected.isfinite().all()
    assert expected.all()
    for threads in (1, 2, 7, 64):
        assert torch.equal(sums(threads, [experts]), expected)
        shuffled = rng.sample(experts, count)
        assert torch.equal(sums(threads, [shuffled[:5], shuffled[5:]]).float(), expected.float())
