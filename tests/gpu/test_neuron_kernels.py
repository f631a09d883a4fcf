"""The kernels that skip neurons, against torch in float64, and what they compile to."""

import random
from types import SimpleNamespace

import pytest
import torch
from support.machine_code import CAPABILITIES, machine_code
from support.matvec_code import cost_of, main_loop

from offload.formats.encodings import QUANT_TYPES, row_bytes
from offload.kernels.cuda import neurons, neurons_check, trust
from offload.kernels.cuda.decoders import PIECE
from offload.kernels.cuda.matvec_check import random_weight
from offload.kernels.gate import Gate
from offload.kernels.matmul import Matrix
from offload.kernels.neurons import Limits, Neurons, Part

Q4_K, Q8_0 = QUANT_TYPES["Q4_K"], QUANT_TYPES["Q8_0"]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# The inputs, the neurons, and the first and last matrices' encodings.
CASES = [
    (1056, 300, BF16, BF16),
    (50, 131, F32, F32),
    (64, 8300, Q8_0, Q8_0),
    (256, 96, Q4_K, Q8_0),
    (256, 256, Q4_K, Q4_K),
    (72, 40, F16, F16),
]


def matrices_of(hidden, width, first, last, has_up=True):
    found = {
        part: Matrix(first, hidden, width, False) for part in [Part.GATE, Part.UP][: 1 + has_up]
    }
    return found | {Part.DOWN: Matrix(last, width, hidden, neurons.adds_rows(last))}


@pytest.mark.parametrize("has_up", [True, False])
@pytest.mark.parametrize(("hidden", "width", "first", "last"), CASES, ids=str)
def test_a_block_reads_only_the_rows_that_it_needs(gpu, hidden, width, first, last, has_up):
    generator, rng = torch.Generator().manual_seed(width), random.Random(width)
    matrices, stored, weights = matrices_of(hidden, width, first, last, has_up), {}, {}
    for part, each in matrices.items():
        rows = each.inputs if each.transposed else each.outputs
        stored[part], values = random_weight(each.encoding, rows, each.row_length, generator)
        weights[part] = values.double() if each.transposed else values.double().t()
    x = torch.randn(1, hidden, generator=generator) / weights[Part.GATE].norm(dim=0).mean().float()
    biases = {part: torch.randn(e.outputs, generator=generator) for part, e in matrices.items()}
    limits = Limits(*(torch.rand(width, generator=generator) * rng.uniform(0.3, 1) for _ in "gw"))

    def product(part, given):
        return given.double() @ weights[part] + biases[part]

    kept, needed = torch.nn.functional.silu(product(Part.GATE, x)), {}
    if has_up:
        kept *= kept.abs() > limits.of_gate
        needed[Part.UP] = kept.any(0)
        kept *= product(Part.UP, x)
    kept *= kept.abs() > limits.of_whole
    if matrices[Part.DOWN].transposed:
        needed[Part.DOWN] = kept.any(0)
    for part, rows in needed.items():
        assert 0 < rows.sum() < width
        stored[part][~rows] = 255  # NaN, which would spread if it were used

    def there(tensors):
        return {part: each.to(gpu.device) for part, each in tensors.items()}

    counts, on_gpu, given = neurons.CountsWithGpu(), there(stored), x.to(gpu.device)
    block = Neurons(
        Gate(has_up), matrices, there(biases), Limits(*(e.to(gpu.device) for e in limits)), counts
    )
    out = given.new_full((1, hidden), torch.nan)
    scratch = given.new_full((neurons.scratch_floats(hidden, width),), torch.nan)
    gpu.launch(neurons.run(gpu, block, on_gpu, given, out, scratch))
    allowed = 1e-4 * (1 + kept.abs() @ weights[Part.DOWN].abs())
    assert ((out.cpu() - product(Part.DOWN, kept)).abs() <= allowed).all()
    dense = sum(each.nbytes for each in stored.values())
    skipped = sum(stored[part][~rows].nbytes for part, rows in needed.items())
    assert counts.read_gpu() == [kept.numel(), kept.count_nonzero(), dense, dense - skipped]


def test_the_self_test_finds_a_wrong_kernel(standin, monkeypatch):
    path = neurons_check.path_of(Q8_0)
    assert trust.failure_of(standin, path, neurons_check.ACTIVATION) is None
    monkeypatch.setattr(neurons, "_shares_of", lambda width: (1, 128))  # It leaves neurons out.
    with pytest.raises(ArithmeticError):
        path.check(standin)


def kernels_of(first, last):
    """Returns those for the wanted up rows and for the active down rows."""
    size, card = 256, SimpleNamespace(multiprocessors=28)
    matrices = matrices_of(size, size, first, last)
    stored = {
        p: torch.empty(size, row_bytes(e.encoding, size), dtype=torch.uint8)
        for p, e in matrices.items()
    }
    x, scratch = torch.empty(1, size), torch.empty(neurons.scratch_floats(size, size))
    block = Neurons(
        Gate(True), matrices, dict.fromkeys(Part), Limits(x, x), neurons.CountsWithGpu()
    )
    return [each.kernel for each in neurons.run(card, block, stored, x, x, scratch)[1:3]]


@pytest.mark.parametrize("capability", [CAPABILITIES[0], CAPABILITIES[-1]], ids=str)
@pytest.mark.parametrize(
    ("first", "last"), [(BF16, BF16), (Q8_0, Q8_0), (F32, F32), (Q4_K, Q8_0)], ids=str
)
def test_a_weight_takes_few_instructions_and_nothing_spills(first, last, capability):
    up, down = kernels_of(first, last)
    instructions, code = cost_of(up, first, capability)
    assert instructions <= 6
    assert not code.stack_bytes
    code = machine_code(down, capability)
    loop, weights = main_loop(code), 2 * PIECE
    assert sum("FFMA" in each for each in loop) >= weights
    assert len(loop) <= 6 * weights
    assert not code.stack_bytes


@pytest.mark.slow
@pytest.mark.parametrize("encoding", QUANT_TYPES.values(), ids=str)
def test_every_encoding_passes_its_self_test(gpu, encoding):
    neurons_check.path_of(encoding).check(gpu)
