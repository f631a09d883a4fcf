"""Patches of transformers' Trainer, which is not imported unless the user has done so."""

import sys
from typing import Any

from torch import nn

from offload.integrations.patching import Around, set_forward, surround_while_alive
from offload.integrations.private import require


def surround_optimizer_loading(holder: object, around: Around) -> None:
    """Puts `around` around a Trainer's reading of `optimizer.pt`, while `holder` is alive."""
    if module := sys.modules.get("transformers.trainer"):
        trainer = require(module, "Trainer")
        surround_while_alive(holder, trainer, "_load_optimizer_and_scheduler", around)


def drop_wrappers_of_forward(model: nn.Module) -> None:
    """Leaves the class's own forward, without what accelerate and TRL have put around it."""
    set_forward(model, None)
    vars(model).pop("_original_forward", None)


def adapts_by_position(model: Any) -> bool:
    """Whether PEFT gives it a learned prompt, or an adapter that starts within the text."""
    if "prepare_inputs_for_generation" not in vars(model):  # PEFT puts its own there.
        return False
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", model)
    configs = getattr(wrapper, "peft_config", {}).values()
    return any(e.is_prompt_learning or getattr(e, "alora_invocation_tokens", None) for e in configs)
