"""A layer of frozen experts whose activations are on the GPU, as one autograd function.

The kernels take each of LoRA's factors as one float32 tensor in VRAM, so one that is paged is
copied there for the call, and its gradient leaves through the pages' link.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offload.base.first_order import first_order
from offload.kernels.cuda.training.experts import DeviceLora, LayerPass
from offload.tensor.frozen_experts import FrozenExperts, StackLora
from offload.tensor.gradients import add_to_gradient, require_unchanged, trained_owner
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.row_tables import Factor


def run_on_gpu(experts: FrozenExperts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Returns each token's weighted sum over its `chosen` experts."""
    parameters = [each.parameter for each in experts.factors]
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, weights, *parameters)):
        return _Function.apply(experts, x, chosen, weights, *parameters)
    return _forward(experts, x, chosen, weights)[0]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, experts: FrozenExperts, x: Tensor, chosen: Tensor, weights: Tensor, *_: Tensor
    ) -> Tensor:
        out, *saved = experts.matmul.run_or_restore_experts(
            lambda: _forward(experts, x, chosen, weights)
        )
        ctx.experts, ctx.versions = experts, experts.versions
        ctx.save_for_backward(x, weights, *saved)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        experts, (x, weights, products, chosen) = ctx.experts, ctx.saved_tensors
        require_unchanged(experts.versions, ctx.versions)
        cpu_bytes = experts.matmul.claim_cpu_share(experts.layer, x)
        work = _start(experts, x, weights, products, gradient)
        experts.matmul.train_experts_on_gpu(experts.layer, chosen.long(), work, cpu_bytes)
        assert work.for_routing is not None
        gradients = (e for lora in (work.up, work.down) if lora for e in (lora.for_a, lora.for_b))
        for_factors = map(_hand_over, experts.factors, gradients)
        return None, work.sums.to(x.dtype), None, work.for_routing.to(weights.dtype), *for_factors


def _forward(
    experts: FrozenExperts, x: Tensor, chosen: Tensor, weights: Tensor
) -> Sequence[Tensor]:
    """Returns the sums, the results of the first matmul, and the choices in RAM. Fetching those is
    the layer's one wait for the GPU."""
    layer = experts.layer
    assert layer.shape is not None
    cpu_bytes = experts.matmul.claim_cpu_share(layer, x)
    products = x.new_empty((*chosen.shape, layer.shape.up.outputs))
    work, chosen = _start(experts, x, weights, products, None), chosen.cpu().long().contiguous()
    experts.matmul.train_experts_on_gpu(layer, chosen, work, cpu_bytes)
    # They wait in RAM for the backward pass, so they are kept small.
    kept = torch.int16 if len(layer.experts) < 2**15 else torch.int32
    return work.sums.to(x.dtype), products, chosen.clamp(-1, len(layer.experts)).to(kept)


def _start(
    experts: FrozenExperts, x: Tensor, weights: Tensor, products: Tensor, gradient: Tensor | None
) -> LayerPass:
    count, routing = len(experts.layer.experts), weights.float().contiguous()
    up, down = (
        _lora(each, count, x.device, gradient is not None) if each else None
        for each in (experts.up, experts.down)
    )
    sums = x.new_zeros(x.shape, dtype=torch.float32)
    work = LayerPass(x.contiguous(), routing, products.contiguous(), sums, up, down)
    if gradient is None:
        return work
    return work._replace(gradient=gradient.contiguous(), for_routing=torch.zeros_like(routing))


def _lora(lora: StackLora, count: int, device: torch.device, is_backward: bool) -> DeviceLora:
    a, b = (_by_expert(each, count, device) for each in (lora.a, lora.b))
    for_a, for_b = (
        torch.zeros_like(values) if is_backward and factor.wants_gradient() else None
        for factor, values in ((lora.a, a), (lora.b, b))
    )
    return DeviceLora(a, b, lora.scale, for_a, for_b)


def _by_expert(factor: Factor, count: int, device: torch.device) -> Tensor:
    """Returns [experts, rank, length]. A factor's rows go by expert, and its columns by rank."""
    matrix = factor.parameter
    values = matrix.read(device) if isinstance(matrix, OffloadedTensor) else matrix.detach()
    rows = (values.t() if factor.by_columns else values).to(device, torch.float32).contiguous()
    if factor.by_columns:
        return rows.view(-1, count, rows.shape[1]).transpose(0, 1)
    return rows.view(count, -1, rows.shape[1])


def _hand_over(factor: Factor, gradient: Tensor | None) -> Tensor | None:
    """Adds a gradient to its parameter's pages, or else returns it as autograd takes it."""
    if gradient is None:
        return None
    parameter = factor.parameter
    values = gradient.permute(2, 1, 0).flatten(1) if factor.by_columns else gradient.flatten(0, 1)
    if (owner := trained_owner(parameter)) is not parameter:
        return values.to(parameter.device, parameter.dtype)
    add_to_gradient(owner, values.permute(owner.view_of.storage_order).contiguous())
    return None
