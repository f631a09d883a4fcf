"""The kernels that train a group of experts, against torch's autograd in float64."""

import pytest
import torch
from support.machine_code import CAPABILITIES, machine_code
from support.stored_experts import BF16, MXFP4, Q4_K, Q6_K, SHAPES, in_slot, make_weights, shape_of

from offload.experts.waves import sort_pairs
from offload.formats.encodings import QUANT_TYPES
from offload.kernels.cuda import matmul, trust
from offload.kernels.cuda.matmul_check import name_of
from offload.kernels.cuda.training import check, experts
from offload.kernels.cuda.training.experts import DeviceLora, LayerPass, Scratch
from offload.kernels.cuda.training.grouped import Group, Members
from offload.kernels.matmul import Matrix

F16, F32 = torch.float16, torch.float32
SCALE = 0.75


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def activate(gate, values):
    """`Gate.apply` works in place, so autograd cannot follow it."""
    first = up = values
    if gate.has_up:
        first, up = (values[:, ::2], values[:, 1::2]) if gate.interleaved else values.chunk(2, 1)
    first = first.clamp(max=gate.limit)
    if gate.relu_power:
        first = first.relu() ** gate.relu_power
    else:
        first = first * torch.sigmoid(gate.linear * first + gate.cubic * first**3)
    first = first.clamp(max=gate.cap)
    return first * (up.clamp(-gate.up_limit, gate.up_limit) + gate.up_offset) ** gate.has_up


def in_torch(shape, weights, chosen, gradient, inputs):
    x, routing, *factors = leaves = [each.double().requires_grad_() for each in inputs]
    out = 0
    for index, (up, up_bias, down, down_bias) in enumerate(weights):
        if factors:
            up = up + SCALE * factors[0][index].t() @ factors[1][index]
            down = down + SCALE * factors[2][index].t() @ factors[3][index]
        own = activate(shape.gate, x @ up + up_bias) @ down + down_bias
        out = out + (routing * (chosen == index)).sum(1, keepdim=True) * own
    return [out.detach(), *torch.autograd.grad(out, leaves, gradient.double())]


def passes(shape, gradient, x, routing, *factors):
    """Returns the forward and the backward pass, and their results in `in_torch`'s order."""
    results = [torch.zeros_like(each, dtype=F32) for each in (x, x, routing, *factors)]
    loras = [
        DeviceLora(*factors[n : n + 2], SCALE, *results[3 + n : 5 + n]) if factors else None
        for n in (0, 2)
    ]
    products = x.new_empty((*routing.shape, shape.up.outputs))
    forward = LayerPass(x, routing, products, results[0], *loras)
    return (
        forward,
        LayerPass(x, routing, products, results[1], *loras, gradient, results[2]),
        results,
    )


def draw_inputs(shape, dtype, chosen, count, ranks):
    x, gradient = (torch.randn(2, len(chosen), shape.up.inputs) / 4).to(dtype)
    factors = [
        torch.randn(rank, count, length).transpose(0, 1) / 8  # as PEFT lays out its second
        for matrix, rank in zip((shape.up, shape.down), ranks, strict=False)
        for length in (matrix.inputs, matrix.outputs)
    ]
    return gradient, [x, torch.rand(chosen.shape), *factors]


def check_group(gpu, shape, dtype, chosen, count, ranks):
    """Returns the numbers of launches, forward and backward."""
    assert experts.can_run(gpu, shape, dtype)
    parts, weights = zip(*(make_weights(shape, n, dtype) for n in range(count)), strict=True)
    slots, offsets = zip(*(in_slot(gpu, each) for each in parts), strict=True)
    gradient, inputs = draw_inputs(shape, dtype, chosen, count, ranks)
    used = [index for index in range(count) if (chosen == index).any()]
    members = Members(
        [slots[n].data_ptr() for n in used], used, [int((chosen == n).sum()) for n in used]
    )
    pairs = sort_pairs(chosen.numpy(), count)
    group = Group.of(members, pairs, dtype, lambda each: torch.from_numpy(each).to(gpu.device))
    *both, found = passes(shape, *(each.to(gpu.device) for each in (gradient, *inputs)))
    counts = []
    for work in both:
        scratch = Scratch.allocate(shape, work)
        gpu.launch(launches := experts.run(shape, offsets[0], group, work, scratch))
        counts.append(len(launches))
    # In 16 bits, a product that is rounded across a limit of the gate changes one neuron's slope.
    allowed = 1e-4 if dtype is F32 else 0.03
    for own, wanted in zip(found, in_torch(shape, weights, chosen, gradient, inputs), strict=True):
        assert (own.cpu() - wanted).norm() <= allowed * wanted.norm()
    return counts


QUICK = ("interleaved, with biases", "a gate apart", "transposed and ragged")


@pytest.mark.parametrize("name", [each if each in QUICK else slow(each) for each in SHAPES])
@pytest.mark.parametrize("dtype", [F32, slow(F16)])
def test_every_layout(gpu, name, dtype):
    """One expert has no token, one has two tiles in float32, and a token has no expert."""
    torch.manual_seed(0)
    chosen = torch.tensor([[0, 2 + n % 3] for n in range(18)] + [[-1, 2**40]])
    counts = check_group(gpu, SHAPES[name], dtype, chosen, 4, (5, 8))
    is_apart = name == "a gate apart"
    assert counts == [5 + is_apart, 11 + is_apart]


@pytest.mark.parametrize("ranks", [(), (16, 16), slow((136, 1))], ids=str)
def test_full_tiles_on_tensor_cores(gpu, ranks):
    torch.manual_seed(0)
    chosen = torch.tensor([[0, 1 + (n > 63)] for n in range(70)])
    shape, dtype = shape_of(Q4_K, Q6_K, 256, 64), BF16 if gpu.has_bf16 else F16
    assert check_group(gpu, shape, dtype, chosen, 3, ranks) == ([5, 11] if ranks else [3, 3])


@pytest.mark.parametrize(
    "encoding",
    [e if e is Q4_K else slow(e) for e in (BF16, F32, *QUANT_TYPES.values())],
    ids=name_of,
)
def test_the_self_test_passes_in_float16(gpu, encoding):
    assert trust.failure_of(gpu, check.path_of(encoding, F16)) is None


@pytest.mark.parametrize("lost", [0, 3, *map(slow, (1, 2, 4, 5, 6, 7, 8, 9, 10))])
def test_the_self_test_notices_a_lost_launch(gpu, monkeypatch, lost):
    def shortened(*arguments, run=experts.run):
        launches = run(*arguments)
        return launches[:lost] + launches[lost + 1 :]

    monkeypatch.setattr(experts, "run", shortened)
    with pytest.raises(ArithmeticError), torch.no_grad():
        check.path_of(Q4_K, F16).check(gpu)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "capability"),
    [*((Q4_K, each) for each in CAPABILITIES), *((each, (8, 6)) for each in (Q6_K, MXFP4, BF16))],
)
def test_real_cards_use_tensor_cores_and_spill_nothing(standin, encoding, capability):
    shape = shape_of(encoding, encoding, 2048, 512)
    dtype, chosen = BF16 if capability >= (8, 0) else F16, torch.zeros((1, 1))
    gradient, inputs = draw_inputs(shape, dtype, chosen, 1, (16, 16))
    group = Group.of(Members([0], [0], [1]), [0], dtype, torch.from_numpy)
    x, matrix = inputs[0], Matrix(encoding, 2048, 2048, True)
    launches = matmul.add_transposed(standin, x, x, matrix, x.float())
    for work in passes(shape, gradient, *inputs)[:2]:
        launches += experts.run(shape, [0, 256], group, work, Scratch.allocate(shape, work))
    for kernel in {each.kernel for each in launches}:
        code = machine_code(kernel, capability)
        has_tensor_cores = any(text.startswith("HMMA") for _, text in code.instructions)
        assert has_tensor_cores == ("gate" not in kernel.name)
        assert code.stack_bytes == 0
