"""The steps that `generate` takes before its loop, for which transformers has no public names."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from offload.base.errors import OffloadError


def merged_generation_config(model: Any, overrides: Mapping[str, Any]) -> Any:
    """Returns the generation config that `model.generate(**overrides)` would follow."""
    return _method(model, "_prepare_generation_config")(None, **overrides)[0]


def logits_processors(model: Any, config: Any, prompt: torch.Tensor, max_new_tokens: int) -> Any:
    """Returns the processors that `generate` would build on the CPU for this config and prompt."""
    config, length = copy.copy(config), prompt.shape[1]
    config.max_new_tokens = max_new_tokens
    _method(model, "_prepare_special_tokens")(config, True, device="cpu")
    config = _method(model, "_prepare_generated_length")(
        generation_config=config,
        has_default_max_length=True,
        has_default_min_length=True,
        model_input_name="input_ids",
        input_ids_length=length,
        inputs_tensor=prompt,
    )
    build = _method(model, "_get_logits_processor")
    return build(config, input_ids_seq_length=length, encoder_input_ids=prompt, device="cpu")


def _method(model: Any, name: str) -> Any:
    if not hasattr(model, name):
        raise OffloadError(
            f"offload needs {type(model).__name__}.{name}, which transformers "
            f"{transformers.__version__} does not have. Upgrade offload, or downgrade transformers."
        )
    return getattr(model, name)
