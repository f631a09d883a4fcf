"""What a transformers model is and can do, as far as offload needs to know."""

import functools
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, initialization

from offload.integrations.blocks import find_blocks
from offload.integrations.private import require

_INITIALIZED = "_is_hf_initialized"
_MODERN_FLAGS = ("_supports_sdpa", "_supports_attention_backend", "_can_compile_fullgraph")


def generates(model: Any) -> bool:
    """Whether it is a transformers model with a working `generate`."""
    return hasattr(model, "can_generate") and model.can_generate()


def output_head(model: Any) -> nn.Module | None:
    """Returns the module that turns hidden states into logits, if the model names one."""
    try:
        return model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def default_cache_layers(config: Any) -> list[Any]:
    """Returns the empty layers of a new DynamicCache, or none if the model has its own cache."""
    try:
        return DynamicCache(config=config.get_text_config(decoder=True)).layers
    except (AttributeError, KeyError, TypeError, ValueError):
        return []


def has_modern_attention(model: Any) -> bool:
    """Older models mask in their own ways, and some take only one token after a cache."""
    return any(require(model, name) for name in _MODERN_FLAGS)


def unsaved_keys(model: Any) -> set[str]:
    """Returns the names in the state dict that `save_pretrained` leaves out."""
    return set(require(model, "_keys_to_ignore_on_save") or ())


def mark_initialized(tensor: torch.Tensor) -> None:
    """Keeps transformers from overwriting the tensor with random values."""
    _require_initialized_mark()
    vars(tensor)[_INITIALIZED] = True


@functools.cache
def _require_initialized_mark() -> None:
    """Checks, by its effect, that transformers still skips tensors marked as initialized."""
    probe = torch.ones(1, device="cpu")
    vars(probe)[_INITIALIZED] = True
    if not initialization.zeros_(probe).item():
        require(initialization, _INITIALIZED)  # This raises the usual error.


def has_adapters(model: Any) -> bool:
    """Whether PEFT has put adapters into the model, even if they are frozen or switched off."""
    return bool(getattr(model, "peft_config", None))


def has_added_adapter(model: Any) -> bool:
    """Whether transformers' `add_adapter` or `load_adapter` gave the model an adapter."""
    return bool(require(model, "_hf_peft_config_loaded"))


def takes_dynamic_cache(model: Any) -> bool:
    """Whether `generate` would give the model a DynamicCache, and not let it make its own."""
    return bool(require(model, "_supports_default_dynamic_cache")())


def is_stateful(model: Any) -> bool:
    """Whether the decoder carries a recurrent state from token to token, in its cache or not.

    Recurrent mixers begin with a convolution over the latest tokens, and attention has none. Only
    older versions of transformers, and models' own code written for them, set `_is_stateful`.
    """
    modules = (each for block in find_blocks(model.get_decoder()) for each in block.modules())
    has_convolution = any(isinstance(each, nn.Conv1d) for each in modules)
    return has_convolution or bool(getattr(model, "_is_stateful", False))
