"""The private parts of the expert modules that follow transformers' ExpertsInterface."""

from typing import Any

import torch

from offload.integrations.private import require

_BUILT_IN = (None, "eager", "auto", "batched_mm", "grouped_mm")  # These all give the same answer.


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
