"""The matmul for many tokens, alone and over groups of experts, against torch in float64."""

import random

import numpy
import pytest
import torch
from support.machine_code import CAPABILITIES, machine_code
from support.stored_experts import BF16, Q4_K, Q6_K, SHAPES, in_slot, make_expert, shape_of
from support.stored_weights import assert_product, on_card, random_weight

from offload.experts.waves import sort_pairs
from offload.formats.encodings import QUANT_TYPES
from offload.kernels import device_matmul
from offload.kernels.cuda import grouped_experts, matmul, matmul_check, trust
from offload.kernels.matmul import Matrix

F16, F32 = torch.float16, torch.float32


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check_product(gpu, encoding, dtype, tokens, inputs, outputs, offset=0, transposed=False):
    """Both x and the result lie in wider rows. Those of x are filled up with NaN. A transposed
    product is added twice, to a result in float32."""
    if not matmul.can_multiply(gpu, dtype, Matrix(encoding, inputs, outputs, False)):
        pytest.skip("this card has no such dtype")
    matrix = Matrix(encoding, inputs, outputs, transposed)
    stored, weight = random_weight(encoding, inputs if transposed else outputs, matrix.row_length)
    rows = torch.full((tokens, inputs + 8), torch.nan, dtype=dtype)
    rows[:, offset : offset + inputs] = x = (torch.randn(tokens, inputs) / 4).to(dtype)
    out = torch.zeros((tokens + 1, outputs + 3), dtype=F32 if transposed else dtype).to(gpu.device)
    operands = rows.to(gpu.device)[:, offset : offset + inputs], on_card(gpu, stored, offset)
    multiply = matmul.add_transposed if transposed else matmul.multiply
    gpu.launch(2 * multiply(gpu, *operands, matrix, out[:-1, :outputs]))
    out, weight = out.cpu(), weight.to(dtype).double()
    assert_product(out[:-1, :outputs], x, 2 * weight if transposed else weight.t())
    assert not out[-1].any()
    assert not out[:, outputs:].any()


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "inputs", "outputs", "offset"),
    [
        ("Q4_K", BF16, 75, 512, 130, 0),
        ("Q6_K", F16, 17, 256, 9, 0),
        ("Q6_K", F32, 21, 512, 33, 0),
        ("Q8_0", BF16, 9, 299, 20, 1),
        slow("Q8_0", F32, 9, 299, 20, 1),
    ],
)
def test_a_product(gpu, name, dtype, tokens, inputs, outputs, offset):
    check_product(gpu, QUANT_TYPES[name], dtype, tokens, inputs, outputs, offset)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANT_TYPES)
def test_every_quant_type(gpu, name):
    check_product(gpu, QUANT_TYPES[name], BF16, 19, 416, 20)
    dtypes = (F32, F16, BF16) if gpu.has_bf16 else (F32, F16)
    paths = [matmul_check.path_of(QUANT_TYPES[name], dtype) for dtype in dtypes]
    assert trust.failure_of(gpu, *paths) is None


@pytest.mark.parametrize("encoding", [QUANT_TYPES["MXFP4"], slow(BF16), slow(F32)], ids=str)
def test_the_self_test_stays_within_float16(gpu, encoding):
    assert trust.failure_of(gpu, matmul_check.path_of(encoding, F16)) is None


@pytest.mark.parametrize("lost", [0, 1])
def test_the_self_test_notices_a_lost_block(gpu, monkeypatch, lost):
    def shortened(*arguments, run=grouped_experts.run):
        launches = run(*arguments)
        blocks = launches[lost].grid[0] - 1
        launches[lost : lost + 1] = [launches[lost]._replace(grid=(blocks, 1, 1))][:blocks]
        return launches

    monkeypatch.setattr(grouped_experts, "run", shortened)
    with pytest.raises(ArithmeticError):
        matmul_check.path_of(QUANT_TYPES["MXFP4"], F16).check(gpu)


@pytest.mark.parametrize(
    ("tokens", "scratch", "launches"), [(40, 16, 1), (600, 16, 2), (600, 8, 1)]
)
def test_a_prompt_takes_at_most_two_launches_a_matrix(standin, tokens, scratch, launches):
    standin.capability = (8, 6)
    (stored, weight), x = random_weight(Q4_K, 32, 256), torch.randn(tokens, 256).to(BF16)
    out, room = x.new_empty((tokens, 32), device=standin.device), standin.allocate(1024 * scratch)
    operands = x.to(standin.device), stored.to(standin.device), Matrix(Q4_K, 256, 32, False)
    assert device_matmul.multiply_into(out, *operands, lambda: room) == launches
    assert_product(out.cpu(), x, weight.to(BF16).t())


@pytest.mark.parametrize(
    ("name", "dtype", "tokens", "inputs", "outputs", "offset"),
    [
        ("Q4_K", BF16, 75, 264, 256, 0),
        ("Q6_K", F32, 21, 300, 256, 0),
        ("Q8_0", F16, 9, 11, 299, 1),
        slow("Q8_0", F32, 9, 129, 299, 1),
    ],
)
def test_a_transposed_product(gpu, name, dtype, tokens, inputs, outputs, offset):
    check_product(gpu, QUANT_TYPES[name], dtype, tokens, inputs, outputs, offset, transposed=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANT_TYPES)
def test_every_quant_type_transposed(gpu, name):
    check_product(gpu, QUANT_TYPES[name], F16, 19, 40, 416, transposed=True)
    assert trust.failure_of(gpu, matmul_check.transposed_path_of(QUANT_TYPES[name], F16)) is None


def test_backward_takes_one_launch_for_each_block_of_packed_rows(standin):
    (stored, weight), x = random_weight(Q4_K, 72, 256), torch.randn(40, 72).to(BF16)
    matrix = Matrix(Q4_K, 72, 256, True)
    product = device_matmul.DeviceMatmul(x.to(standin.device), matrix, 72, scratch=None)
    for first, last in ((0, 40), (40, 72)):
        product.multiply(stored[first:last].to(standin.device), first)
    assert product.launches == 2
    assert_product(product.out.cpu(), x, weight.to(BF16))


def check_wave(gpu, shape, dtype, chosen, count):
    experts = [make_expert(shape, index, dtype) for index in range(count)]
    slots, offsets = zip(*(in_slot(gpu, parts) for parts, _ in experts), strict=True)
    x = (torch.randn(len(chosen), shape.up.inputs) / 4).to(dtype)
    weights, before = torch.rand(chosen.shape).to(dtype), torch.randn(x.shape) / 100
    pairs = sort_pairs(chosen.numpy(), count)
    counts = [int((chosen == index).sum()) for index in range(count)]
    work = grouped_experts.list_work([each.data_ptr() for each in slots], counts, pairs, dtype)
    inner = x.new_full((len(pairs), shape.down.inputs), torch.nan)
    operands = [e.to(gpu.device) for e in (torch.from_numpy(work), x, weights, inner, before)]
    assert grouped_experts.can_run(gpu, shape, dtype)
    launches = grouped_experts.run(shape, offsets[0], *operands)
    assert len(launches) == 2
    gpu.launch(launches)
    expected = before.double()
    for index, (_, expert) in enumerate(experts):
        expected += (weights.double() * (chosen == index)).sum(1, keepdim=True) * expert(x.double())
    errors, allowed = (operands[-1].cpu() - expected).abs(), max(2e-5, 3 * torch.finfo(dtype).eps)
    assert (errors <= allowed * expected.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("dtype", [F32, slow(F16)])
def test_a_wave_of_every_layout(gpu, name, dtype):
    """One expert has no token, one has two tiles in float32, and a token has no expert."""
    chosen = torch.tensor([[0, 2 + n % 3] for n in range(18)] + [[-1, 2**40]])
    check_wave(gpu, SHAPES[name], dtype, chosen, 4)


def test_a_wave_with_full_tiles_on_tensor_cores(gpu):
    chosen = torch.tensor([[0, 1 + (n > 63)] for n in range(70)])
    dtype = BF16 if gpu.has_bf16 else F16
    check_wave(gpu, shape_of(Q4_K, Q6_K, 256, 80), dtype, chosen, 3)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_each_pair_once(seed):
    rng = random.Random(seed)
    counts = [rng.choice([0, 1, 64, 65, rng.randrange(3000)]) for _ in range(rng.randint(1, 30))]
    dtype, total = rng.choice([BF16, F32]), sum(counts)
    work = grouped_experts.list_work(range(len(counts)), counts, range(total), dtype)
    tiles = work[: len(work) - total].reshape(-1, 4).tolist()
    assert all(0 < count <= matmul.tile_tokens(dtype) for *_, count in tiles)
    found = [(slot, first + n) for slot, _, first, count in tiles for n in range(count)]
    assert found == list(zip(numpy.arange(len(counts)).repeat(counts), range(total), strict=True))


@pytest.mark.parametrize("capability", [e if e == (8, 6) else slow(e) for e in CAPABILITIES])
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", slow("Q8_0"), slow("MXFP4"), slow("IQ4_XS")])
def test_real_cards_use_tensor_cores_and_spill_nothing(name, capability):
    shape = shape_of(QUANT_TYPES[name], QUANT_TYPES[name], 2048, 768)
    dtype = BF16 if capability >= (8, 0) else F16
    x, inner = torch.zeros((1, 2048), dtype=dtype), torch.zeros((1, 768), dtype=dtype)
    work = torch.from_numpy(grouped_experts.list_work([0], [1], [0], dtype))
    for launch in grouped_experts.run(shape, [0, 256], work, x, x, inner, x.float()):
        code = machine_code(launch.kernel, capability)
        assert any(text.startswith("HMMA") for _, text in code.instructions)
        assert code.stack_bytes == 0
