"""The self-tests of the kernels that skip neurons."""

from functools import cache, partial

import torch

from offload.devices.interface import Gpu
from offload.devices.self_test import FastPath
from offload.formats.encodings import QUANT_TYPES, Encoding, QuantType
from offload.kernels.cuda import neurons
from offload.kernels.cuda.matvec_check import random_weight, require
from offload.kernels.gate import Gate
from offload.kernels.matmul import Matrix
from offload.kernels.neurons import COLUMN_QUANT_TYPE, Limits, Neurons, Part, activate

_HIDDEN, _WIDTH = 256, 160  # The neurons fill one group and one share, and begin another.
_GATE = Gate(has_up=True, relu_power=1)


@cache
def path_of(encoding: Encoding) -> FastPath:
    """Returns the self-test of a block with matrices of this encoding."""
    name = encoding.name if isinstance(encoding, QuantType) else str(encoding).split(".")[1]
    fallback = "The GPU drops the same neurons, but saves no work."
    return FastPath(f"the {name} kernels for neurons", partial(_check_block, name), fallback)


def _limits(generator: torch.Generator) -> Limits:
    """Each limit drops a neuron always or never, so that rounding decides nothing."""
    are_dropped = torch.rand((2, _WIDTH), generator=generator, device="cpu") < 0.3
    return Limits(*torch.where(are_dropped, torch.inf, 0.0).float())


def _check_block(name: str, gpu: Gpu) -> None:
    encoding = QUANT_TYPES.get(name) or getattr(torch, name)
    of_down = COLUMN_QUANT_TYPE if isinstance(encoding, QuantType) else encoding
    generator, by_output = (
        torch.Generator().manual_seed(0),
        Matrix(encoding, _HIDDEN, _WIDTH, False),
    )
    matrices = dict(
        zip(Part, (by_output, by_output, Matrix(of_down, _WIDTH, _HIDDEN, True)), strict=True)
    )
    drawn = {p: random_weight(e.encoding, _WIDTH, _HIDDEN, generator) for p, e in matrices.items()}
    stored = {part: each.to(gpu.device) for part, (each, _) in drawn.items()}
    gate, up, down = (values.double() for _, values in drawn.values())
    limits = _limits(generator)
    there = Limits(*(each.to(gpu.device) for each in limits))
    x = torch.randn((1, _HIDDEN), generator=generator, dtype=torch.float32, device="cpu")
    x /= max(gate.abs().max(), up.abs().max())
    counts, x_there = neurons.CountsWithGpu(), x.to(gpu.device)
    block = Neurons(_GATE, matrices, dict.fromkeys(Part), there, counts)
    out = x_there.new_zeros((1, _HIDDEN + 1))  # The spare column must stay zero.
    scratch = x_there.new_ones(neurons.scratch_floats(_HIDDEN, _WIDTH))
    gpu.launch(neurons.run(gpu, block, stored, x_there, out[:, :-1], scratch))
    values = [x.double() @ each.t() for each in (gate, up)]
    kept, found = activate(_GATE, values, limits), out.cpu()
    require(((found[:, :-1] - kept @ down).abs() <= 1e-4 * (kept.abs() @ down.abs())).all())
    require(not found[:, -1].any())
    require(counts.read_gpu()[:2] == [kept.numel(), int(kept.count_nonzero())])


def _check_activation(gpu: Gpu) -> None:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn((1, 2 * _WIDTH), generator=generator, dtype=torch.float32, device="cpu")
    limits, counts = _limits(generator), neurons.CountsWithGpu()
    given, there = values.to(gpu.device), Limits(*(each.to(gpu.device) for each in limits))
    inner, table = given.new_ones((1, _WIDTH)), counts.table_on(gpu.device)
    gpu.launch([neurons.activate(_GATE, given.chunk(2, 1), there, inner, table, (5, 3))])
    kept = activate(_GATE, values.chunk(2, 1), limits)
    require(torch.allclose(inner.cpu(), kept))
    require(counts.read_gpu() == [kept.numel(), int(kept.count_nonzero()), 5, 3])


ACTIVATION = FastPath(
    "the kernel that drops neurons", _check_activation, "torch drops them, which is slower."
)
