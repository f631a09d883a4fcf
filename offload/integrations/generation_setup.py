"""The steps that `generate` takes before its loop, and offload's changes to them."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from offload.integrations.keywords import positional_names, takes_any_keyword
from offload.integrations.patching import replace_method
from offload.integrations.private import require


def merged_generation_config(model: Any, overrides: Mapping[str, Any]) -> Any:
    """Returns the generation config that `model.generate(**overrides)` would follow."""
    return require(model, "_prepare_generation_config")(None, **overrides)[0]


def logits_processors(model: Any, config: Any, prompt: torch.Tensor, max_new_tokens: int) -> Any:
    """Returns the processors that `generate` would build on the CPU for this config and prompt."""
    config, length = copy.copy(config), prompt.shape[1]
    config.max_new_tokens = max_new_tokens
    require(model, "_prepare_special_tokens")(config, True, device="cpu")
    config = require(model, "_prepare_generated_length")(
        generation_config=config,
        has_default_max_length=True,
        has_default_min_length=True,
        model_input_name="input_ids",
        input_ids_length=length,
        inputs_tensor=prompt,
    )
    build = require(model, "_get_logits_processor")
    return build(config, input_ids_seq_length=length, encoder_input_ids=prompt, device="cpu")


def adjust_logits_processors(model: Any, adjust: Callable[[Any, Any], Any]) -> None:
    """Makes this model's `generate` use `adjust(processors, generation_config)` for its own."""
    require(model, "_get_logits_processor")

    def build(model: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        built = type(model)._get_logits_processor(model, generation_config, *args, **kwargs)
        return adjust(built, generation_config)

    replace_method(model, "_get_logits_processor", build)


def without_compiling(
    generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments of a call of `generate`, with `disable_compile` set.

    With a static cache on a GPU it would compile the model, offloaded tensors and all. Neither the
    caller's generation config nor the model's changes.
    """
    given = dict(zip(positional_names(generate), args, strict=False)) | kwargs
    if (config := given.get("generation_config")) is None:
        takes_settings = takes_any_keyword(generate)  # A model's own `generate` may not.
        return args, (kwargs | {"disable_compile": True} if takes_settings else kwargs)
    # transformers warns about settings that come beside a config.
    own = copy.copy(config)
    own.disable_compile = True
    kept = {name: each for name, each in kwargs.items() if name != "disable_compile"}
    if "generation_config" in kept:
        kept["generation_config"] = own
    return tuple(own if each is config else each for each in args), kept
