"""The private parts of the expert modules that follow transformers' ExpertsInterface."""

from typing import Any

import torch

from offload.integrations.private import require

_BUILT_IN = (None, "eager", "auto", "batched_mm", "grouped_mm")  # These all give the same answer.


class GatedExperts(torch.nn.Module):
    """The base of a module of our own that follows the interface, with a gate and no biases."""

    has_gate, has_bias, is_transposed = True, False, False
    act_fn: Any

    @classmethod
    def can_replace(cls, module: Any) -> bool:
        """Whether the module has just the two stacks, laid out and gated in the usual way."""
        names = ("has_gate", "has_bias", "is_transposed")
        if any(getattr(module, name, None) is not getattr(cls, name) for name in names):
            return False
        if len([*module.parameters()]) != 2 or not hasattr(module, "act_fn"):
            return False
        values = torch.linspace(-100, 100, 64, device="cpu").view(2, -1)
        return torch.allclose(apply_gate(module, values), cls.activate(module, values))

    def activate(self, values: torch.Tensor) -> torch.Tensor:
        gate, up = values.chunk(2, -1)
        return self.act_fn(gate) * up

    def _apply_gate(self, values: torch.Tensor) -> torch.Tensor:
        return self.activate(values)


def apply_gate(module: Any, values: torch.Tensor) -> torch.Tensor:
    """Runs the module's activation on the output of its first matmul."""
    return require(module, "_apply_gate")(values) if module.has_gate else module.act_fn(values)


def apply_post_norm(module: Any, values: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    """Runs the module's norm on the rows that these experts, one for each row, have given."""
    return require(module, "_apply_post_expert_norm")(values, experts)


def gate_settings(module: Any) -> tuple[object, ...]:
    """Returns a value that changes if a user replaces the module's gate or its implementation."""
    own = vars(module)
    config = own.get("config")
    name = None if config is None else require(config, "_experts_implementation")
    return name in _BUILT_IN, own.get("act_fn"), own.get("_apply_gate")
