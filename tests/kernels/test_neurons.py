import random

import pytest
import torch

from offload.kernels.gate import Gate
from offload.kernels.isa import available_isas, choose_isa
from offload.kernels.neurons import NeuronMatmul, Neurons


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("seed", range(8))
def test_any_neurons_in_any_blocks(isa, seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    hidden, width, tokens = (
        rng.choice([5, 64, 300]),
        rng.choice([3, 70, 1100]),
        [1, 3, 8, 37][seed % 4],
    )
    has_up, is_relu = rng.random() < 0.5, rng.random() < 0.5
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    rows = (torch.randn(width, 2 + has_up, hidden) / hidden**0.5).to(dtype)
    x, bias = torch.randn(tokens, hidden), torch.randn(1 + has_up, width)
    mask = torch.rand(tokens, width) < 0.6
    values = torch.einsum("th,nph->ptn", x.double(), rows[:, :-1].double()) + bias[:, None]
    activated = values[0].relu() if is_relu else torch.nn.functional.silu(values[0])
    activated = activated * values[1] if has_up else activated
    given = sorted(rng.sample(range(width), rng.choice([width, width // 2 + 1])))
    expected = (activated * mask)[:, given] @ rows[given, -1].double()
    neurons = Neurons(dtype, hidden, width, Gate(has_up, relu_power=int(is_relu)), bias, mask)
    matmul = NeuronMatmul(choose_isa(isa), x, neurons, notes_activations=True)
    for part in (given[:2], given[2:]):
        matmul.multiply([(rows[n].data_ptr(), n, 1) for n in part])
    torch.testing.assert_close(matmul.result().double(), expected, rtol=1e-4, atol=1e-4)
    found = matmul.activations[:, given].double()
    torch.testing.assert_close(found, activated[:, given], rtol=1e-4, atol=1e-4)
