"""The experts' kernels for training, against torch's autograd in float64."""

import random
from dataclasses import replace

import pytest
import torch
from support.definitions import GATES
from support.stored_weights import random_weight
from support.tiny import relative_error

from offload.formats.encodings import QUANT_TYPES
from offload.kernels.gate import recognise
from offload.kernels.isa import available_isas, choose_isa
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape, Routing, locate
from offload.kernels.mixture_training import FactorRows, TrainedLora, TrainingWork, train_expert
from offload.kernels.rotation import Rotation

NATIVE = [choose_isa(name) for name in available_isas() if name != "torch"]
EXPERTS, SCALE = 4, 0.7


def random_shape(rng, function, has_up, is_packed):
    if is_packed:
        hidden, width = 256, 64
        first, second = QUANT_TYPES["Q4_K"], QUANT_TYPES["Q8_0"]
    else:
        hidden, width = rng.choice([8, 70, 1100]), rng.choice([5, 64, 300])
        first = second = rng.choice([torch.float32, torch.bfloat16])
    gate = recognise(function, width, has_up, [0.7, 1.3, 64])
    is_apart = has_up and not gate.interleaved and rng.random() < 0.4
    turned = [not (is_packed or is_apart) and rng.random() < 0.5 for _ in range(2)]
    signs = bytes(rng.choice([1, 255]) for _ in range(width))
    return ExpertShape(
        Matrix(first, hidden, width << has_up, turned[0]),
        Matrix(second, width, hidden, turned[1]),
        rng.choice([None, torch.bfloat16]),
        gate,
        Rotation(16, signs) if width == 64 and rng.random() < 0.5 else None,
        second if is_apart else None,
    )


def random_expert(shape, seed):
    """Returns its parts as they are stored, its two matrices and its two biases."""
    parts, values = {}, {}
    for place, matrix in (shape.first_matmul | {1: shape.down}).items():
        rows = matrix.inputs if matrix.transposed else matrix.outputs
        parts[place], found = random_weight(matrix.encoding, rows, matrix.row_length, seed + place)
        values[place] = (found if matrix.transposed else found.t()).double()
    biases = [torch.randn(1, each.outputs).bfloat16() for each in (shape.up, shape.down)]
    stored = [parts[0], parts[1], *(biases if shape.bias_dtype else ())]
    stored += [parts[-1]] if -1 in parts else []
    up = torch.cat([values[place] for place in shape.first_matmul], 1)
    return stored, up, values[1], [each.double() * bool(shape.bias_dtype) for each in biases]


def table_of(factor):
    return torch.tensor([[row.data_ptr() for row in rows] for rows in factor])


def run(isa, shape, work, experts):
    for index, (parts, *_) in enumerate(experts):
        blocks = [[(part.data_ptr(), 0, len(part))] for part in parts]

        def read(place, matmul, blocks=blocks):
            matmul.multiply(blocks[place])

        train_expert(replace(isa, rounds=False), shape, work, locate(index, blocks), read)


@pytest.mark.parametrize("isa", NATIVE, ids=lambda isa: isa.name)
@pytest.mark.parametrize("seed", range(18))
def test_random_layers(isa, seed):
    rng, (function, has_up) = random.Random(seed), GATES[seed % len(GATES)]
    torch.manual_seed(seed)
    shape = random_shape(rng, function, has_up, is_packed=seed >= 12)
    experts = [random_expert(shape, 10 * index + 1) for index in range(EXPERTS)]
    tokens, rank, is_blank = rng.choice([1, 9, 100]), rng.choice([1, 6, 16]), rng.random() < 0.5
    x = torch.randn(tokens, shape.up.inputs) / experts[0][1].square().sum(0).mean().sqrt().item()
    weights, gradient = torch.rand(tokens, 3), torch.randn_like(x)
    chosen = torch.randint(-1, EXPERTS + 1, (tokens, 3))  # with repeats, and no expert's numbers
    chosen[0, 0] = 0
    sizes = [size for each in (shape.up, shape.down) for size in (each.inputs, each.outputs)]
    factors = [torch.randn(EXPERTS, rank, size) / size**0.5 for size in sizes]

    leaves = [each.double().requires_grad_() for each in (x, weights, *factors)]
    expected = 0
    for index, (_, up, down, biases) in enumerate(experts):
        a, b, c, d = (SCALE**0.5 * each[index] for each in leaves[2:])
        inner = function(leaves[0] @ (up + a.t() @ b) + biases[0])
        inner = shape.rotation.apply(inner) if shape.rotation else inner
        share = (leaves[1] * (chosen == index)).sum(1, keepdim=True)
        expected += share * (inner @ (down + c.t() @ d) + biases[1])
    wanted = torch.autograd.grad(expected, leaves, gradient.double())

    gradients = [torch.ones_like(each) for each in factors]
    rows = [
        FactorRows(table_of(factor), table_of(own), is_blank)
        for factor, own in zip(factors, gradients, strict=True)
    ]
    loras = TrainedLora(*rows[:2], SCALE), TrainedLora(*rows[2:], SCALE)
    products, for_weights = torch.empty(tokens, 3, shape.up.outputs), torch.zeros_like(weights)
    forward = TrainingWork(Routing.of(x, chosen, weights), products, *loras)
    run(isa, shape, forward, experts)
    assert relative_error(forward.routing.sums, expected) < 1e-5

    backward = TrainingWork(Routing.of(x, chosen, weights), products, *loras, gradient, for_weights)
    idle = [index for index in range(EXPERTS) if index not in chosen]
    for lora, matrix in zip(loras, (shape.up, shape.down), strict=True):
        lora.clear_gradients(idle, matrix)
    run(isa, shape, backward, experts)
    found = backward.routing.sums, for_weights, *gradients
    for place, (each, right) in enumerate(zip(found, wanted, strict=True)):
        assert relative_error(each, right + (place >= 2 and not is_blank)) < 2e-5
