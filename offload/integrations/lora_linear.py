"""Adds PEFT's LoRA to a linear module's result inside a matmul, in the activations' dtype.

PEFT widens the input to float32, and then scales, adds and narrows the whole result in passes of
their own. Over a packed weight, those take about half as long as the weight's own matmul.
"""

import sys
from typing import Any

import torch
from torch import nn

from offload.integrations.hooks import has_users_hooks
from offload.integrations.patching import Forward, replaced_forward, surround

_LEAST_TOKENS = 16  # Fewer gain nothing, and decoding keeps PEFT's own arithmetic.


def speed_up_lora(block: nn.Module) -> None:
    """Takes over the forward of each linear LoRA module in the block."""
    if peft := sys.modules.get("peft"):
        for module in block.modules():
            if type(module) is peft.tuners.lora.Linear and not replaced_forward(module):
                surround(module, "forward", add_lora_in_matmul)


def add_lora_in_matmul(layer: Any, forward: Forward, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Stands around that forward, which still runs whatever is not one plain, active adapter."""
    names = [each for each in layer.active_adapters if each in layer.lora_A]
    is_plain = len(names) == 1 and not (
        layer.lora_variant or layer.disable_adapters or layer.merged
    )
    if kwargs or len(args) != 1 or not is_plain:
        return forward(*args, **kwargs)
    (x,), (name,) = args, names
    down, up = layer.lora_A[name], layer.lora_B[name]
    if x.shape[:-1].numel() < _LEAST_TOKENS or not all(_can_skip(e, x) for e in (down, up)):
        return forward(x)
    base = layer.base_layer(x)
    low = nn.functional.linear(layer.lora_dropout[name](x), down.weight.to(x.dtype))
    low = (low * layer.scaling[name]).flatten(0, -2)
    return torch.addmm(base.flatten(0, -2), low, up.weight.to(x.dtype).t()).view(base.shape)


def _can_skip(factor: Any, x: torch.Tensor) -> bool:
    """Whether a factor's module is only a matmul, whose weight may take the input's dtype. That is
    what autocast would do for bfloat16. In float16, small gradients would become zero."""
    is_matmul = type(factor) is nn.Linear and factor.bias is None and not has_users_hooks(factor)
    if not is_matmul or type(factor.weight) is not nn.Parameter:
        return False
    return x.dtype in (factor.weight.dtype, torch.bfloat16)
