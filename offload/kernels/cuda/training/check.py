"""The self-test of the kernels that train experts, against torch's autograd in float64."""

from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from offload.devices.interface import Gpu
from offload.devices.self_test import FastPath
from offload.formats.encodings import Encoding
from offload.kernels.cuda.matmul_check import DRAWS, typed_path
from offload.kernels.cuda.matvec_check import random_weight, require
from offload.kernels.cuda.training import experts
from offload.kernels.cuda.training.experts import DeviceLora, LayerPass, Scratch
from offload.kernels.cuda.training.grouped import Group, Members
from offload.kernels.gate import Gate
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape

# The pairs fill more than one slab, and the hidden values more than two stages.
_TOKENS, _HIDDEN, _WIDTH, _RANK, _SCALE = 35, 288, 32, 4, 0.5
_FALLBACK = "Such experts are trained one at a time, which is slower."


def path_of(encoding: Encoding, dtype: torch.dtype) -> FastPath:
    """Returns the self-test for such weights and such activations."""
    title = "the kernels that train {weights} experts in {x}"
    return typed_path(_check, title, _FALLBACK, encoding, dtype)


def _check(encoding: Encoding, dtype: torch.dtype, gpu: Gpu) -> None:
    """Each token has chosen an absent expert, and then the second of two."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    sizes = (2 * _WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)
    stored, weights = zip(
        *(random_weight(encoding, *each, generator, DRAWS) for each in sizes), strict=True
    )
    up, down = (each.to(dtype).float() for each in weights)
    # These sizes keep every value within float16, and let LoRA count as much as the weights do.
    x = (draw((_TOKENS, _HIDDEN)) / up.norm(dim=1).max()).to(dtype)
    gradient = (draw((_TOKENS, _HIDDEN)) / down.norm(dim=0).max()).to(dtype)
    factors = [
        each
        for weight in (up, down)
        for each in (
            draw((2, _RANK, weight.shape[1])) * weight.std(),
            draw((2, _RANK, len(weight))),
        )
    ]
    matrices = [Matrix(encoding, inputs, outputs, False) for outputs, inputs in sizes]
    shape = ExpertShape(matrices[0], matrices[1], None, Gate(has_up=True))
    inputs = [x, draw((_TOKENS, 2)), *factors]
    found = _on_gpu(gpu, shape, stored, gradient, *inputs)
    # It may run within a block that is being recomputed, whose hooks must not see these tensors.
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        expected = _in_torch(up, down, gradient, inputs)
    for own, wanted in zip(found, expected, strict=True):
        allowed = max(1e-4, 4 * torch.finfo(dtype).eps) * wanted.abs().max()
        require((own.cpu() - wanted).abs().max() <= allowed)


def _on_gpu(
    gpu: Gpu, shape: ExpertShape, stored: tuple[Tensor, ...], *tensors: Tensor
) -> list[Tensor]:
    """Returns the output, and the gradients of x, of the routing weights and of the factors."""
    gradient, x, routing, *factors = (each.to(gpu.device) for each in tensors)
    slot = torch.cat([each.flatten() for each in stored]).to(gpu.device)
    results = [torch.zeros_like(each, dtype=torch.float32) for each in (x, x, routing, *factors)]
    out, for_x, for_routing, *for_factors = results
    up, down = (
        DeviceLora(factors[n], factors[n + 1], _SCALE, for_factors[n], for_factors[n + 1])
        for n in (0, 2)
    )
    products = x.new_zeros((*routing.shape, shape.up.outputs))
    members, pairs = Members([slot.data_ptr()], [1], [_TOKENS]), range(1, 2 * _TOKENS, 2)
    group = Group.of(members, pairs, x.dtype, lambda each: torch.from_numpy(each).to(gpu.device))
    for work in (
        LayerPass(x, routing, products, out, up, down),
        LayerPass(x, routing, products, for_x, up, down, gradient, for_routing),
    ):
        scratch = Scratch.allocate(shape, work)
        gpu.launch(experts.run(shape, [0, stored[0].nbytes], group, work, scratch))
    return results


def _in_torch(up: Tensor, down: Tensor, gradient: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    x, routing, *factors = leaves = [each.double().requires_grad_() for each in inputs]
    first, second = (
        weight.double().t() + _SCALE * a[1].t() @ b[1]
        for weight, a, b in zip((up, down), factors[::2], factors[1::2], strict=True)
    )
    gate, other = (x @ first).chunk(2, dim=1)
    out = routing[:, 1:] * (torch.nn.functional.silu(gate) * other) @ second
    return [out.detach(), *torch.autograd.grad(out, leaves, gradient.double())]
