"""AdamW's update and the gradient's norm, on contiguous float32 tensors."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from offload.base import native


class AdamStep(NamedTuple):
    """The coefficients of one step of AdamW, with the bias corrections worked in."""

    gradient_scale: float
    decay: float
    first_rate: float
    beta2: float
    second_rate: float
    root_correction: float
    eps: float
    step_size: float

    @classmethod
    def of(
        cls, step: int, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> "AdamStep":
        beta1, beta2 = betas
        root_correction = (1 - beta2**step) ** 0.5
        step_size = lr / (1 - beta1**step)
        decay = 1 - lr * weight_decay
        return cls(1.0, decay, 1 - beta1, beta2, 1 - beta2, root_correction, eps, step_size)


def update(step: AdamStep, *tensors: torch.Tensor) -> None:
    """Takes the weight, its gradient and the two moments, and updates all but the gradient."""
    weight, gradient, first, second = tensors
    if all(map(is_native, tensors)):
        addresses = (each.data_ptr() for each in tensors)
        numbers = native.core.AdamStep(*step)
        native.core.adamw(torch.get_num_threads(), numbers, *addresses, weight.numel())
        return
    gradient = gradient * step.gradient_scale
    first.lerp_(gradient, step.first_rate)
    second.mul_(step.beta2).addcmul_(gradient, gradient, value=step.second_rate)
    denominator = torch.sqrt(second, out=gradient).div_(step.root_correction).add_(step.eps)
    weight.mul_(step.decay).addcdiv_(first, denominator, value=-step.step_size)


def sum_of_squares(values: torch.Tensor) -> float | torch.Tensor:
    """Returns a float from the native kernel, or else a tensor, so that no GPU is waited for."""
    if is_native(values):
        threads = torch.get_num_threads()
        return native.core.sum_of_squares(threads, values.data_ptr(), values.numel())
    dtype = torch.float64 if values.is_cpu else torch.promote_types(values.dtype, torch.float32)
    return torch.linalg.vector_norm(values, dtype=dtype).double().square()


def add_up(sums: Iterable[float | torch.Tensor]) -> float | torch.Tensor:
    """Adds results of `sum_of_squares`. If any is on a GPU, the total stays there."""
    on_host, on_gpu = list[float](), list[torch.Tensor]()
    for each in sums:
        if isinstance(each, torch.Tensor) and not each.is_cpu:
            on_gpu.append(each)
        else:
            on_host.append(float(each))
    total = math.fsum(on_host)
    return torch.stack(on_gpu).sum() + total if on_gpu else total


def is_native(tensor: torch.Tensor) -> bool:
    is_plain = tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()
    return is_plain and not native.MISSING
