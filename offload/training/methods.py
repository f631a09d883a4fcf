"""Which of a model's weights are trained: all of them, or adapters."""

import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from offload.base.errors import UsageError
from offload.integrations.model_facts import output_head
from offload.integrations.peft_patches import keep_ranks_of_stacks
from offload.tensor.offloaded import OffloadedTensor
from offload.training.adapters import require_peft

NAMES = ("full", "lora", "qlora")


@dataclass(frozen=True)
class Method:
    """A value of `--method`, with the rank of its adapters."""

    name: str = "full"
    rank: int = 16

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise UsageError(f"--method takes {', '.join(NAMES)}, not {self.name!r}.")

    @property
    def learning_rate(self) -> float:
        return 2e-5 if self.name == "full" else 2e-4


def apply_method(model: Any, method: Method, trainable: frozenset[str]) -> Any:
    """Returns the model, or PEFT's wrapper with adapters on every matrix but the routers'."""
    if method.name == "full":
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in trainable)
        return model
    peft, head = require_peft(), output_head(model)
    modules = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
        if isinstance(module.weight, OffloadedTensor) and not path.endswith((".gate", ".router"))
    ]
    stacks = [
        path
        for path, each in model.named_parameters()
        if isinstance(each, OffloadedTensor) and each.ndim == 3 and "expert" in path
    ]
    config = peft.LoraConfig(
        r=method.rank,
        lora_alpha=2 * method.rank,
        target_modules=modules,
        target_parameters=stacks or None,
        fan_in_fan_out=any(isinstance(each, Conv1D) for each in model.modules()),
        task_type="CAUSAL_LM",
    )
    keep_ranks_of_stacks(config)
    with warnings.catch_warnings(action="ignore"):  # PEFT warns of settings that it corrects.
        return peft.get_peft_model(model, config)
