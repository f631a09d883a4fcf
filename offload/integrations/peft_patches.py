"""Patches of PEFT, which is not imported unless the user has done so."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from offload.integrations.patching import Around, replace_method, surround_while_alive
from offload.integrations.private import require

Factors = tuple[torch.Tensor, torch.Tensor]  # Their matmul is what LoRA adds to a weight.


def surround_peft_saving(holder: object, around: Around) -> None:
    """Puts `around` around `PeftModel.save_pretrained`, while `holder` is alive."""
    if peft := sys.modules.get("peft"):
        surround_while_alive(holder, require(peft, "PeftModel"), "save_pretrained", around)


def adapt_experts(model: nn.Module, offloaded: type[torch.Tensor]) -> None:
    """Keeps LoRA's factors apart from the stacks of experts of the type `offloaded`.

    PEFT would add the adapter to the whole stack on each call.
    """
    if not (peft := sys.modules.get("peft")):
        return
    wrapper_type = require(peft.tuners.lora, "ParamWrapper")
    for module in model.modules():
        if isinstance(module, wrapper_type) and "_activate_lora" not in vars(module):
            require(module, "_activate_lora")
            replace_method(module, "_activate_lora", partial(_activate, offloaded))


@contextmanager
def _activate(offloaded: type[torch.Tensor], wrapper: Any, adapters: list[str]) -> Iterator[None]:
    owner, name = wrapper.get_base_layer(), wrapper.parameter_name
    base = owner._parameters[name]
    if not isinstance(base, offloaded):
        with type(wrapper)._activate_lora(wrapper, adapters):
            yield
        return
    names = [each for each in adapters if each in wrapper.lora_A]
    try:
        vars(owner)[name] = _Wrapped(base, wrapper, names) if names else base
        yield
    finally:
        del vars(owner)[name]


@contextmanager
def adding_to_stacks(owner: nn.Module, deltas: Mapping[str, Factors]) -> Iterator[None]:
    """Within it, the module's own code finds these factors added to the stacks of these names."""
    try:
        for name, factors in deltas.items():
            vars(owner)[name] = _Adapted(getattr(owner, name), [factors])
        yield
    finally:
        for name in deltas:
            vars(owner).pop(name, None)


def keep_ranks_of_stacks(config: Any) -> None:
    """Makes a LoRA config that names the stacks of gate and up rows keep the rank that it has.

    PEFT shortens a long list of targets to their last names before it saves them. On loading, it
    then takes a shared expert's gate_proj and up_proj for those of every expert, and doubles the
    stacks' rank and alpha with a pattern. An earlier pattern that matches everything prevents that.
    """
    if any(e.endswith("gate_up_proj") for e in getattr(config, "target_parameters", None) or ()):
        config.rank_pattern = {**(config.rank_pattern or {})}
        config.alpha_pattern = {**(config.alpha_pattern or {})}
        config.rank_pattern.setdefault(".*", config.r)
        config.alpha_pattern.setdefault(".*", config.lora_alpha)


def is_stored_by_output(wrapper: Any) -> bool:
    """Whether lora_B of PEFT's ParamWrapper runs along the rows of its stack's matrices."""
    return bool(require(wrapper, "_did_swap_in_out_features"))


def lora_factors(wrapper: Any, adapter: str) -> Factors:
    """Returns the scaled factors of one adapter of PEFT's ParamWrapper."""
    left, right, scaling = wrapper.get_delta_factors(adapter)
    is_stack = wrapper.get_param().ndim == 3
    return (left * scaling, right) if is_stack else (left[0] * scaling, right[0])


class PeftLora(NamedTuple):
    """The parameters of one adapter of PEFT's ParamWrapper, for a stack."""

    a: torch.Tensor  # [experts * rank, n]
    b: torch.Tensor  # [m, rank * experts]
    scale: float
    is_stored_by_output: bool  # whether the stack is [experts, m, n], and not [experts, n, m]


def adapters_of(stack: Any) -> tuple[Any, list[PeftLora]]:
    """Takes apart what a module finds under a stack's name while PEFT's wrapper calls it."""
    if type(stack) is not _Wrapped:
        return stack, []
    wrapper, by_output = stack.wrapper, is_stored_by_output(stack.wrapper)
    return stack.base, [
        PeftLora(wrapper.lora_A[e].weight, wrapper.lora_B[e].weight, wrapper.scaling[e], by_output)
        for e in stack.names
    ]


class _Adapted:
    """Stands in for a stack of experts, or for one expert's matrix, with its adapters added."""

    def __init__(self, base: torch.Tensor, factors: list[Factors]) -> None:
        self.base, self.factors = base, factors

    @cached_property
    def _by_expert(self) -> list[list[Factors]]:
        """Cut once, since each slice that is taken alone has a gradient of the whole's size."""
        return [list(zip(a.unbind(), b.unbind(), strict=True)) for a, b in self.factors]

    def __getattr__(self, name: str) -> Any:
        is_as_base = name in ("shape", "ndim", "dtype", "device")
        return getattr(self.base if is_as_base else self._whole(), name)

    def __getitem__(self, index: Any) -> Any:
        is_number = isinstance(index, int) or getattr(index, "ndim", None) == 0
        if not (is_number and self.base.ndim == 3):
            return self._whole()[index]
        index = int(index)
        return _Adapted(self.base[index], [each[index] for each in self._by_expert])

    def __rmatmul__(self, x: torch.Tensor) -> torch.Tensor:
        if self.base.ndim == 3:
            return torch.stack([part @ self[index] for index, part in enumerate(x.unbind())])
        out = x @ self.base
        for left, right in self.factors:
            out = out + (x.to(left.dtype) @ left @ right).to(out.dtype)
        return out

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, weight, bias = list[Any]((*args, None, None))[:3]
        is_by_weight = isinstance(x, torch.Tensor) and isinstance(weight, _Adapted) and not kwargs
        if is_by_weight and func is nn.functional.linear:
            out = x @ _Adapted(weight.base.t(), [(b.t(), a.t()) for a, b in weight.factors])
            return out if bias is None else out + bias
        is_matmul = getattr(func, "__name__", "") in ("matmul", "__matmul__", "mm", "bmm")
        if is_by_weight and is_matmul and weight.base.ndim in (2, x.ndim):
            return weight.__rmatmul__(x)
        args = [each._whole() if isinstance(each, _Adapted) else each for each in args]
        return func(*args, **kwargs or {})

    def _whole(self) -> torch.Tensor:
        added: Any = sum(left @ right for left, right in self.factors)
        return self.base + added.to(self.base.dtype)


class _Wrapped(_Adapted):
    """A stack within a call of PEFT's wrapper. Its factors are copies, and are made only if the
    model's own code runs."""

    def __init__(self, base: torch.Tensor, wrapper: Any, names: list[str]) -> None:
        self.base, self.wrapper, self.names = base, wrapper, names

    @cached_property
    def factors(self) -> list[Factors]:  # type: ignore[override]
        return [lora_factors(self.wrapper, each) for each in self.names]
