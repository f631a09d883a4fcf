"""PEFT's own LoRA modules, as fused decoding takes them.

One frozen adapter on a linear module becomes one step, and otherwise a recording follows PEFT's own
code. Those on stacks of experts become part of the experts' step. Either way a recording points
into PEFT's parameters, so training them never outdates it.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from offload.integrations.lora_linear import add_lora_in_matmul
from offload.integrations.patching import around_forward, replaced_forward
from offload.integrations.peft_patches import is_stored_by_output
from offload.kernels.lora import Factors, Lora
from offload.layers.adapters import AdaptedExperts, AdaptedLinear, Adapter, Adapters
from offload.layers.expert_forward import call_of
from offload.tensor.offloaded import PLAIN

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_IS_TRAINED = "_offload_is_trained"  # an attribute of a lora_B


def is_from_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def is_stack_wrapper(module: nn.Module) -> bool:
    return is_from_peft(module) and type(module) is _lora_layers().ParamWrapper


def is_fusable(module: Any) -> bool:
    """Whether one of PEFT's modules does no more than add plain LoRA to a matmul or to experts."""
    is_patched = replaced_forward(module) and around_forward(module) is not add_lora_in_matmul
    if is_patched or not (is_stack_wrapper(module) or _is_linear(module)):
        return False
    if module.lora_variant or (module.disable_adapters and module.merged):
        return False
    stacks = getattr(call_of(module.get_base_layer()), "stack_names", ())
    return _is_linear(module) or module.parameter_name in stacks


def settings_of(module: Any) -> tuple[Any, ...]:
    """Returns what a program may switch in a LoRA module between any two tokens."""
    switches = module.disable_adapters, *module.active_adapters, len(module.merged_adapters)
    return *switches, *module.scaling.values()


def transpose_frozen_factors(block: Any) -> None:
    """Stores each lora_B by columns, as the core reads it. That changes neither its shape nor its
    values. In a stack's, each of one expert's elements would otherwise take a cache line."""
    for module in (each for each in block.modules() if is_from_peft(each) and is_fusable(each)):
        for up in module.lora_B.values():
            factor = up.weight
            is_frozen = not (factor.requires_grad or _IS_TRAINED in vars(up))
            if is_frozen and type(factor) in PLAIN and factor.is_cpu and factor.stride(0) != 1:
                with torch.inference_mode(False):
                    factor.data = factor.data.t().contiguous().t()
                if _store_by_rows not in up._state_dict_pre_hooks.values():
                    up.register_state_dict_pre_hook(_store_by_rows)  # as safetensors needs it


def keep_trained_factors_by_rows(model: nn.Module) -> None:
    """Gives each lora_B that is being trained its usual layout for good, also for the times when
    `disable_adapter` freezes it. torch's fused optimizers pair a weight with its gradient and its
    moments by their places in memory."""
    for module in filter(is_from_peft, model.modules()):
        if is_stack_wrapper(module) or _is_linear(module):
            for up in module.get_submodule("lora_B").children():
                if _IS_TRAINED not in vars(up) and any(e.requires_grad for e in up.parameters()):
                    vars(up)[_IS_TRAINED] = True
                    _store_by_rows(up)


def _store_by_rows(up: Any, *_: object) -> None:
    if type(up.weight) in PLAIN and not up.weight.is_contiguous():
        with torch.inference_mode(False):
            up.weight.data = up.weight.data.contiguous()


def is_adapting(outermost: nn.Module) -> bool:
    """Whether the wrappers around a layer's experts add anything to them."""
    return any(map(_active_names, _wrappers(outermost)))


def adapted_linear(module: Any) -> AdaptedLinear | None:
    """Returns what a module adds if it is PEFT's linear one and the core can read it in place."""
    if (
        not (is_from_peft(module) and _is_linear(module))
        or len(names := _active_names(module)) != 1
    ):
        return None
    dropout, down, up = (e[names[0]] for e in (module.lora_dropout, module.lora_A, module.lora_B))
    is_dropping = dropout.training and type(dropout) is not nn.Identity
    if is_dropping or up.bias is not None or not _are_readable(down.weight, up.weight):
        return None
    factors = Factors(down.weight.detach(), up.weight.detach().t(), float(module.scaling[names[0]]))
    lora = Lora(down.in_features, up.out_features, (None, factors))
    return AdaptedLinear(Adapters({None: Adapter(1)}), lora, is_head=False, is_fusable=True)


def adapted_experts(outermost: Any) -> AdaptedExperts | None:
    """Returns what those wrappers add, or None unless the core can read that where it is."""
    experts = outermost.get_base_layer()
    stacks = {name: Lora(0, 0, (None, None)) for name in call_of(experts).stack_names}
    for wrapper in _wrappers(outermost):
        for name in _active_names(wrapper):
            factors = _factors(wrapper, name, getattr(experts, "is_transposed", True))
            if factors is None or any(stacks[wrapper.parameter_name].by_adapter):
                return None
            sizes = factors.a.shape[-1], factors.b.shape[-1]
            stacks[wrapper.parameter_name] = Lora(*sizes, (None, factors))
    return AdaptedExperts(Adapters({None: Adapter(1)}), stacks)


def _factors(wrapper: Any, name: str, takes_rows: bool) -> Factors | None:
    a, b = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
    if not _are_readable(a, b):
        return None
    is_reversed = takes_rows == is_stored_by_output(wrapper)
    pair = a.detach(), b.detach()
    return Factors.of_stack(*pair, wrapper.r[name], float(wrapper.scaling[name]), is_reversed)


def _are_readable(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the core can take this lora_A and lora_B where they are."""
    if not all(type(each) in PLAIN and each.is_cpu for each in (a, b)):
        return False
    return a.dtype is b.dtype and a.dtype in _FLOATS and (a.stride(1), b.stride(0)) == (1, 1)


def _wrappers(module: Any) -> Iterator[Any]:
    """Each stack has a wrapper of its own, and they enclose one another."""
    while is_stack_wrapper(module):
        yield module
        module = module.base_layer


def _active_names(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [each for each in wrapper.active_adapters if each in wrapper.lora_A]


def _is_linear(module: nn.Module) -> bool:
    return type(module) is _lora_layers().Linear


def _lora_layers() -> Any:
    return sys.modules["peft"].tuners.lora.layer
