"""`make neon`: the aarch64 build under emulation, against torch in float64 and gguf's decoders."""

import itertools
import random

import pytest
import torch
from native.emulated import EmulatedCore, build_driver
from support.blocks import by_gguf, is_integer, is_known_to_gguf, random_rows
from support.definitions import GATES, by_definition, rounded
from support.recurrences import DRAWS
from support.tiny import relative_error
from torch.nn import functional

from offload.formats.codebooks import WITH_CODEBOOK, codebook
from offload.formats.encodings import QUANT_TYPES
from offload.formats.layouts import LAYOUTS
from offload.formats.quantizing import pack
from offload.graph.lowering import _ONLY_ON_INTEGERS
from offload.graph.steps import FUNCTIONS, KINDS
from offload.kernels.adamw import AdamStep
from offload.kernels.attention import TYPES
from offload.kernels.gate import Gate, recognise
from offload.kernels.isa import choose_isa
from offload.kernels.scoring import Scoring
from offload.kernels.unpacking import unpack

pytestmark = pytest.mark.timeout(1800)  # the first test compiles

PLAIN = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
BINARY = (
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "maximum",
    "minimum",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
)
UNUSUAL = {
    "copy": lambda a, b, c: a,
    "where": lambda a, b, c: torch.where(a != 0, b, c),
    "softplus": lambda a, b, c: functional.softplus(a),
    "silu": lambda a, b, c: functional.silu(a),
    "gelu": lambda a, b, c: functional.gelu(a),
    "gelu_tanh": lambda a, b, c: functional.gelu(a, approximate="tanh"),
}


@pytest.fixture(scope="session")
def core(tmp_path_factory):
    core = EmulatedCore(build_driver(), tmp_path_factory.mktemp("neon") / "memory")
    for name in WITH_CODEBOOK:
        core.call("codebook", name, core.share(codebook(name)), codebook(name).numel())
    yield core
    core.close()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def view(tensor):
    if tensor is None:
        return None, 0, [], []
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return tensor, TYPES[tensor.dtype], [*tensor.shape], strides


def blocks(core, rows, skew=0):
    rows, cut = core.share(rows, skew), len(rows) // 3
    return [(rows[a], a, b - a) for a, b in itertools.pairwise(sorted({0, cut, len(rows)}))]


def multiply(core, x, rows, name, outputs, bias=None, transposed=False, rounds=False):
    dtype = torch.bfloat16 if x.dtype is torch.bfloat16 and not transposed else torch.float32
    out = core.share(torch.zeros(len(x), outputs, dtype=dtype))
    tensors, formats = (core.share(x), core.share(bias), out), (PLAIN[x.dtype], name, PLAIN[dtype])
    listed = blocks(core, rows, skew=3)
    core.call("multiply", *tensors, *x.shape, outputs, *formats, transposed, rounds, listed)
    return out


def decoded(quant_type, rows, length):
    """By gguf, or by the tables of bit fields if gguf lacks the format."""
    if is_known_to_gguf(quant_type):
        return by_gguf(quant_type, rows)
    return unpack(choose_isa("torch"), rows, quant_type, length)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_widened_exactly(core, dtype):
    values, out = torch.arange(2**16).to(torch.int16).view(dtype), core.share(torch.zeros(2**16))
    core.call("widen", PLAIN[dtype], (core.share(values), 0, len(values)), out)
    torch.testing.assert_close(out, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("stored", PLAIN, ids=str)
@pytest.mark.parametrize("active", PLAIN, ids=str)
def test_plain_matmuls(core, stored, active):
    rng = random.Random(0)
    for tokens, transposed in itertools.product((*range(1, 10), 17, 33), (False, True)):
        inputs, outputs = rng.choice([1, 7, 64, 257, 600]), rng.choice([1, 5, 48, 101])
        x, weight = torch.randn(tokens, inputs).to(active), torch.randn(outputs, inputs).to(stored)
        bias = rng.choice([None, torch.randn(outputs).to(active)])
        rows = (weight.t() if transposed else weight).contiguous()
        ours = multiply(core, x, rows, PLAIN[stored], outputs, bias, transposed)
        exact = x.double() @ weight.double().t() + (0 if bias is None else bias.double())
        allowed = (0.51 * torch.finfo(ours.dtype).eps + 1e-5) * max(exact.abs().max(), 1)
        assert (ours - exact).abs().max() <= allowed, (tokens, inputs, outputs, transposed)


@pytest.mark.parametrize("quant_type", LAYOUTS, ids=str)
def test_packed_values(core, quant_type):
    for extreme, count in itertools.product((False, True), (1, 11, 64)):
        length = count * quant_type.block
        rows, out = (
            random_rows(quant_type, 1, length, count, extreme),
            core.share(torch.zeros(length)),
        )
        core.call("widen", quant_type.name, (core.share(rows, skew=1), 0, length), out)
        assert torch.equal(out, decoded(quant_type, rows, length)[0])


@pytest.mark.parametrize("quant_type", LAYOUTS, ids=str)
def test_packed_matmuls(core, quant_type):
    rng, can_round = random.Random(0), is_integer(quant_type)
    for tokens, rounds in itertools.product((1, 3, 8, 9, 17), (False, can_round)):
        length = quant_type.block * rng.choice([1, 3, 1280 // quant_type.block])
        rows = random_rows(quant_type, rng.choice([1, 7, 30]), length, tokens)
        x, weight = torch.randn(tokens, length), decoded(quant_type, rows, length).double()
        exact = (rounded(x, LAYOUTS[quant_type].group) if rounds else x.double()) @ weight.t()
        ours = multiply(core, x, rows, quant_type.name, len(rows), rounds=rounds)
        errors = (ours - exact).abs() / (weight.norm(dim=1) + exact.abs() + 1e-30)
        # A value half-way between two steps may go either way.
        assert errors.max() < (4e-3 if rounds else 2e-5), (tokens, rounds, length)
        assert errors.median() < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("queries", "length"), [(1, 1), (1, 700), (2, 97), (9, 9), (50, 300)])
def test_attention(core, dtype, queries, length):
    rng = random.Random(length)
    for group, (size, value_size) in itertools.product((1, 7), [(8, 8), (70, 18)]):
        query = torch.randn(1, 2 * group, queries, size).to(dtype)
        keys, values = (torch.randn(1, 2, length, n).to(dtype) for n in (size, value_size))
        seen = torch.rand(1, 2 * group, queries, length) > 0.3
        mask = rng.choice([None, seen, torch.randn(seen.shape).to(dtype)])
        sinks = rng.choice([None, torch.randn(2 * group)])
        scoring = Scoring(size**-0.5, rng.choice([0, 2.5]), mask is None and queries == length)
        out = core.share(query.new_zeros(1, queries, 2 * group, value_size)).transpose(1, 2)
        views = [view(core.share(each)) for each in (query, keys, values, mask, sinks)]
        flags = mask is not None and mask.is_floating_point(), scoring.is_causal
        core.call("attention", *views[:3], view(out), *views[3:], *flags, *scoring[:2])
        exact = by_definition(query, keys, values, mask, sinks, scoring).transpose(1, 2)
        assert (out - exact).norm() <= (1e-5 if dtype is torch.float32 else 4e-3) * exact.norm()


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_recurrent_layers(core, draw, dtype):
    rng = random.Random(0)
    for _ in range(12):
        call, exact, exact_state = draw(rng, dtype)
        state, out = core.share(call.state), core.share(call.new_output())
        inputs = [view(core.share(each)) for each in call.inputs]
        core.call("recurrent", int(call.kind), inputs, view(state), view(out), [*call.settings])
        assert (out - exact).norm() <= (1e-5 if dtype is torch.float32 else 4e-3) * exact.norm()
        assert state is None or (state - exact_state).norm() <= 1e-5 * exact_state.norm()


@pytest.mark.parametrize(("tokens", "size"), [(9, 8), (130, 70)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_gradients_of_attention(core, tokens, size, is_causal):
    states = [torch.randn(1, heads, tokens, size) for heads in (6, 2, 2)]
    mask, given = None if is_causal else torch.rand(1, 6, tokens, tokens) > 0.3, states[0].cos()
    out, *found = (core.share(torch.zeros_like(each)) for each in (given, *states))
    *operands, seen, of_out, statistics = (
        view(core.share(each)) for each in (*states, mask, given, torch.zeros(1, 6, tokens, 2))
    )
    forward = *operands, view(out), seen, is_causal, size**-0.5, statistics
    core.call("attention_backward", *forward, of_out, *map(view, found))
    wide = [each.double().requires_grad_() for each in states]
    exact = functional.scaled_dot_product_attention(*wide, mask, 0, is_causal, enable_gqa=True)
    for one, other in zip(found, torch.autograd.grad(exact, wide, given.double()), strict=True):
        assert (one - other).norm() <= 1e-5 * other.norm()


@pytest.mark.parametrize(("function", "has_up"), GATES)
@pytest.mark.parametrize("tokens", [1, 30])
def test_experts(core, function, has_up, tokens):
    hidden, width, quant_type = 256, 37, QUANT_TYPES["Q4_K"]
    ups = [random_rows(quant_type, width << has_up, hidden, seed) for seed in range(3)]
    downs, x = torch.randn(3, hidden, width).bfloat16(), torch.randn(tokens, hidden) / 50
    chosen, weights = torch.randint(3, (tokens, 2)), torch.rand(tokens, 2)
    exact = sum(
        (weights * (chosen == n)).sum(1, keepdim=True)
        * (function(x.double() @ by_gguf(quant_type, ups[n]).double().t()) @ downs[n].double().t())
        for n in range(3)
    )
    shape = hidden, width, quant_type.name, "BF16", recognise(function, width, has_up, [0.7, 1.3])
    sums = core.share(torch.zeros_like(exact))
    routing = core.share(x), *chosen.shape, core.share(chosen), core.share(weights), sums
    experts = [(n, blocks(core, ups[n]), blocks(core, downs[n]), None, None) for n in range(3)]
    core.call("experts", shape, routing, experts)
    assert relative_error(sums, exact) < 1e-5


@pytest.mark.parametrize("encoding", [*PLAIN, QUANT_TYPES["Q8_0"]], ids=str)
def test_neurons(core, encoding):
    values, x = torch.randn(3 * 90, 96) / 8, torch.randn(1, 96)
    stored = values.to(encoding) if encoding in PLAIN else pack(encoding, values)
    values = unpack(choose_isa(), stored.view(torch.uint8), encoding, 96)
    gate, up, down = values.double().chunk(3)
    limits, out = core.share(torch.rand(2, 90) / 4), core.share(torch.zeros_like(x))
    kept = functional.silu(x.double() @ gate.t())
    kept = kept * (kept.abs() > limits[0]) * (x.double() @ up.t())
    name = PLAIN.get(encoding) or encoding.name
    shape = 96, 90, Gate(True), *limits, name, False, name, False, name, True
    rows = [blocks(core, each) for each in stored.chunk(3)]
    core.call("neurons", *shape, core.share(x), out, *rows)
    assert relative_error(out, (kept * (kept.abs() > limits[1])) @ down) < 1e-5


@pytest.mark.parametrize("name", [each for each in FUNCTIONS if each not in _ONLY_ON_INTEGERS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_elementwise_steps(core, name, dtype):
    operands = core.share((torch.randn(3, 2, 601) * 24).round().div(8).to(dtype))
    out = core.share(torch.zeros_like(operands[0]))
    core.call("map", FUNCTIONS.index(name), [*map(view, (out, *operands))])
    wide = [*operands.double()]
    if name in UNUSUAL:
        exact = UNUSUAL[name](*wide)
    else:
        exact = getattr(torch, name)(*wide[: 1 + (name in BINARY)])
    torch.testing.assert_close(out, exact.to(dtype), equal_nan=True)


def test_steps_along_a_row(core):
    x, places = core.share(torch.randn(3, 77)), core.share(torch.zeros(3, 4, dtype=torch.int64))

    def run(kind, length, *operands):
        out = core.share(torch.zeros(3, length))
        core.call("along", KINDS.index(kind), [*map(view, (out, *operands))])
        return out

    for kind in ("sum", "mean", "amax"):
        torch.testing.assert_close(run(kind, 1, x), getattr(x, kind)(-1, keepdim=True))
    torch.testing.assert_close(run("softmax", 77, x), x.softmax(-1))
    best = run("topk", 4, places, x)
    torch.testing.assert_close((best, places), tuple(x.topk(4)))
    assert torch.equal(run("gather", 4, x, places), best)
    assert torch.equal(
        run("scatter", 77, places, best), torch.zeros(3, 77).scatter(1, places, best)
    )


def test_adamw(core):
    weight, gradient = torch.randn(2, 70_001)
    tensors = [core.share(each.clone()) for each in (weight, gradient, *torch.zeros(2, 70_001))]
    exact = torch.nn.Parameter(weight.double())
    exact.grad, optimizer = gradient.double(), torch.optim.AdamW([exact], 0.1, weight_decay=0.1)
    for step in (1, 2, 3):
        optimizer.step()
        core.call("update", AdamStep.of(step, 0.1, (0.9, 0.999), 1e-8, 0.1), tensors, len(weight))
    torch.testing.assert_close(tensors[0], exact.detach().float())


def test_reads_without_linux_aio(core):
    """The emulator has none, so this is the path that other systems take."""
    data = core.share(torch.randint(256, (100, 9000), dtype=torch.uint8))
    out = core.share(torch.zeros_like(data))
    offsets = [row.data_ptr() - core.address for row in data]
    core.call("read", [(row, offset, 9000) for row, offset in zip(out, offsets, strict=True)])
    assert torch.equal(out, data)
