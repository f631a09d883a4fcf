"""The self-test of the kernels in matmul.py and grouped_experts.py, against torch."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from offload.devices.interface import Gpu
from offload.devices.self_test import FastPath
from offload.formats.encodings import QUANT_TYPES, Encoding, QuantType
from offload.kernels.cuda import grouped_experts, matmul
from offload.kernels.cuda.matvec_check import random_weight, require
from offload.kernels.gate import Gate
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape

_TOKENS, _HIDDEN, _WIDTH = 11, 288, 32  # A row takes three steps, so each stage is used again.
DRAWS = 64  # With fewer, weights of some types would overflow float16.
_TOLERANCE = 1e-5  # of the sum of the terms' magnitudes
_FALLBACK = "Prompts take more launches for such weights, which is slower."

Check = Callable[[Encoding, torch.dtype, Gpu], None]


def path_of(encoding: Encoding, dtype: torch.dtype) -> FastPath:
    """Returns the self-test for such weights and such activations."""
    return typed_path(_check, "the {weights} kernels for {x} prompts", _FALLBACK, encoding, dtype)


def transposed_path_of(encoding: Encoding, dtype: torch.dtype) -> FastPath:
    """Returns the self-test of `matmul.add_transposed`, which a backward pass takes."""
    title = "the {weights} kernel for {x} gradients"
    fallback = "A backward pass expands such weights first, which is slower."
    return typed_path(_check_transposed, title, fallback, encoding, dtype)


@cache
def typed_path(
    check: Check, title: str, fallback: str, encoding: Encoding, dtype: torch.dtype
) -> FastPath:
    """Returns the self-test that calls `check`. The types go to its process by name, and those
    names also fill `{weights}` and `{x}` in the title."""
    weights, x = name_of(encoding), name_of(dtype)
    run = partial(_check_by_names, check, weights, x)
    return FastPath(title.format(weights=weights, x=x), run, fallback)


def name_of(encoding: Encoding) -> str:
    return getattr(encoding, "name", str(encoding).removeprefix("torch."))


def _check_by_names(check: Check, weights: str, x: str, gpu: Gpu) -> None:
    check(QUANT_TYPES.get(weights) or getattr(torch, weights), getattr(torch, x), gpu)


def _check_transposed(encoding: Encoding, dtype: torch.dtype, gpu: Gpu) -> None:
    """It adds twice. The result has a column to spare, which must stay zero."""
    generator, outputs = torch.Generator().manual_seed(0), 5 * _WIDTH
    stored, weight = random_weight(encoding, _HIDDEN, outputs, generator, DRAWS)
    x = torch.randn((_TOKENS, _HIDDEN), generator=generator, device="cpu").to(dtype)
    out = torch.zeros((_TOKENS, outputs + 1), dtype=torch.float32, device=gpu.device)
    matrix, operands = Matrix(encoding, _HIDDEN, outputs, True), (x, stored.contiguous())
    x_there, stored_there = (each.to(gpu.device) for each in operands)
    gpu.launch(2 * matmul.add_transposed(gpu, x_there, stored_there, matrix, out[:, :-1]))
    _require_product(out.cpu()[:, :-1] / 2, x, weight.to(dtype).t())
    require(not out.cpu()[:, -1].any())


def _check(encoding: Encoding, dtype: torch.dtype, gpu: Gpu) -> None:
    """Raises unless the kernels give torch's values and write nothing else."""
    generator = torch.Generator().manual_seed(0)
    sizes = (2 * _WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)
    (up, up_weight), (down, down_weight) = (
        random_weight(encoding, *e, generator, DRAWS) for e in sizes
    )
    up_weight, down_weight = up_weight.to(dtype), down_weight.to(dtype)
    matrices = [Matrix(encoding, inputs, outputs, False) for outputs, inputs in sizes]
    slot = torch.cat([up.flatten(), down.flatten()]).to(gpu.device)
    x = torch.randn((_TOKENS, _HIDDEN), generator=generator, device="cpu")
    x = (x / up_weight.float().norm(dim=1).max()).to(dtype)  # The gate's product stays finite.
    x_there = x.to(gpu.device)

    if isinstance(encoding, QuantType):  # The result has a column to spare, which must stay zero.
        out = x_there.new_zeros((_TOKENS, 2 * _WIDTH + 1))
        gpu.launch(matmul.multiply(gpu, x_there, slot[: up.nbytes], matrices[0], out[:, :-1]))
        _require_product(out.cpu()[:, :-1], x, up_weight)
        require(not out.cpu()[:, -1].any())

    # Each token but the first has chosen this expert second.
    shape = ExpertShape(matrices[0], matrices[1], None, gate := Gate(has_up=True))
    pairs = range(3, 2 * _TOKENS, 2)
    work = torch.from_numpy(
        grouped_experts.list_work([slot.data_ptr()], [len(pairs)], pairs, dtype)
    )
    weights = torch.tensor([[3, 0.5]] * _TOKENS, dtype=torch.float32, device="cpu")
    results = x.new_zeros((len(pairs), _WIDTH)), weights.new_zeros(x.shape)
    operands = [each.to(gpu.device) for each in (work, x, weights, *results)]
    gpu.launch(grouped_experts.run(shape, [0, up.nbytes], *operands))
    inner, sums = (each.cpu() for each in operands[-2:])
    expected = gate.apply(x[1:].double() @ up_weight.double().t())
    allowed = max(1e-4, torch.finfo(dtype).eps) * expected.abs().max()
    require((inner - expected).abs().max() <= allowed)
    _require_product(2 * sums[1:], inner, down_weight)
    require(not sums[0].any())


def _require_product(found: Tensor, x: Tensor, weight: Tensor) -> None:
    x, weight, limits = x.double(), weight.double().t(), torch.finfo(found.dtype)
    allowed = _TOLERANCE * (x.abs() @ weight.abs()) + limits.eps * (
        (x @ weight).abs() + limits.tiny
    )
    require(((found - x @ weight).abs() <= allowed).all())
