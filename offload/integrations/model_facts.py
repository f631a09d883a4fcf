"""What a transformers model is and can do, as far as offload needs to know."""

import functools
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, initialization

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
    """The mark is only ever looked for, so only its effect shows that it still exists."""
    probe = torch.ones(1, device="cpu")
    vars(probe)[_INITIALIZED] = True
    if not initialization.zeros_(probe).item():
        require(initialization, _INITIALIZED)  # This raises the usual error.
