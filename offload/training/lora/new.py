"""Gives a model new LoRA adapters, through PEFT."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from offload.base.errors import UsageError
from offload.integrations.peft_patches import keep_ranks_of_stacks
from offload.training.adapters import require_peft
from offload.training.lora.targets import Matrix, adaptable_matrices, choose_matrices


@dataclass(frozen=True)
class LoraShape:
    """Which matrices get adapters, and how those differ from the usual ones of their rank."""

    targets: tuple[str, ...] = ("all",)
    alpha: float | None = None  # by default, twice the rank
    expert_rank: int | None = None  # by default, the rank of the others


def add_adapters(model: Any, rank: int, shape: LoraShape) -> Any:
    """Returns PEFT's wrapper of the model."""
    peft, matrices = require_peft(), adaptable_matrices(model)
    chosen = choose_matrices(matrices, shape.targets)
    alpha = shape.alpha or 2 * rank
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=_plain_number(alpha),
        target_modules=[each.path for each in chosen if not each.is_stack],
        target_parameters=[each.path for each in chosen if each.is_stack] or None,
        fan_in_fan_out=any(isinstance(each, Conv1D) for each in model.modules()),
        task_type="CAUSAL_LM",
    )
    if shape.expert_rank:
        pattern = _pattern_of_experts(chosen)
        config.rank_pattern = {pattern: shape.expert_rank}
        config.alpha_pattern = {pattern: _plain_number(alpha * shape.expert_rank / rank)}
    keep_ranks_of_stacks(config)
    with warnings.catch_warnings(action="ignore"):  # PEFT warns of settings that it corrects.
        adapted = peft.get_peft_model(model, config)
    spell_out_targets(adapted, matrices)
    return adapted


def spell_out_targets(adapted: Any, matrices: Sequence[Matrix]) -> None:
    """Makes the config name its modules by their whole paths, if some experts have no adapter.

    PEFT shortens a long list of targets to their last names. On loading, it would take a shared
    expert's down_proj for that of every expert. `matrices` are those of the model without adapters.
    """
    config, stacks = adapted.active_peft_config, {e.path for e in matrices if e.is_stack}
    if stacks - set(adapted.base_model.targeted_parameter_names):
        config.target_modules = set(adapted.base_model.targeted_module_names)


def set_dropout(adapted: Any, probability: float) -> None:
    """Drops the inputs of each linear module's adapter. PEFT has no dropout on stacks of experts,
    and refuses to load a config that has both, so there the config does not record it."""
    lora = require_peft().tuners.lora
    layers = [each for each in adapted.modules() if isinstance(each, lora.LoraLayer)]
    linear = [each for each in layers if not isinstance(each, lora.ParamWrapper)]
    if probability and not linear:
        raise UsageError("--lora-dropout does nothing on stacks of experts, the only targets here.")
    for layer in linear:
        for name in layer.lora_dropout:
            layer.lora_dropout[name] = nn.Dropout(probability) if probability else nn.Identity()
    if len(linear) == len(layers):
        adapted.active_peft_config.lora_dropout = probability


def _pattern_of_experts(chosen: Sequence[Matrix]) -> str:
    """Returns a key of PEFT's `rank_pattern`. PEFT saves those keys sorted and takes the first that
    matches, so this one starts with a character that sorts before the dot of `.*`."""
    paths = {re.escape(each.path) for each in chosen if each.part == "experts"}
    if not paths:
        raise UsageError("--lora-expert-rank is for a mixture's experts, and none is a target.")
    in_any_layer = {re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", path) for path in paths}
    return f"({'|'.join(sorted(in_any_layer))})"


def _plain_number(value: float) -> float:
    """Some readers of PEFT's config want an alpha that is whole to be written as an integer."""
    return int(value) if value == int(value) else value
