"""The core's LoRA step against the definition in float64, for random sizes and adapters."""

import random

import pytest
import torch

from offload.base import native
from offload.kernels.attention import TYPES
from offload.kernels.lora import AdapterRows, Factors, Lora


def view(tensor):
    strides = tuple(step * tensor.itemsize for step in tensor.stride())
    return tensor.data_ptr(), TYPES[tensor.dtype], tuple(tensor.shape), strides


def random_factors(rng, inputs, outputs):
    rank, dtype = rng.randint(1, 20), rng.choice([torch.float32, torch.bfloat16, torch.float16])
    a, b = (torch.randn(rank, size).to(dtype) for size in (inputs, outputs))
    return Factors(a, b, rng.uniform(0.5, 2))


@pytest.mark.parametrize("isa", range(len(native.core.isas())))
def test_each_row_gets_its_own_adapter(isa):
    rng = random.Random(isa)
    torch.manual_seed(isa)
    for _ in range(40):
        numbers = [n for _ in range(3) for n in [rng.randrange(4)] * rng.randint(1, 10)]
        numbers = numbers[: rng.choice([1, 30])]
        rows, dtype = AdapterRows.of(numbers), rng.choice([torch.float32, torch.bfloat16])
        cases = []
        for _ in range(rng.randint(1, 3)):
            inputs, outputs, repeats = rng.randint(1, 700), rng.randint(1, 700), rng.randint(1, 2)
            factors = [None, None, *(random_factors(rng, inputs, outputs) for _ in range(2))]
            x, base = (torch.randn(len(numbers) * repeats, n).to(dtype) for n in (inputs, outputs))
            cases.append((Lora(inputs, outputs, factors), x, base, torch.empty_like(base)))
        program, table = native.core.Program(isa, 1), rows.table.data_ptr()
        program.lora(0, [(lora.core, table, [*map(view, own)]) for lora, *own in cases])
        program.run(0, rng.randint(1, 3), 1.0)
        for lora, x, base, out in cases:
            expected = base.double()
            for row in range(len(x)):
                if own := lora.by_adapter[numbers[row * len(numbers) // len(x)]]:
                    expected[row] += own.scale * x[row].double() @ own.a.double().T @ own.b.double()
            allowed = 1e-5 if dtype is torch.float32 else 5e-3
            assert (out - expected).norm() <= allowed * expected.norm()
