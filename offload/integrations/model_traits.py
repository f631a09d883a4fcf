"""What transformers knows about a model, and tells only in private or not at all."""

from typing import Any

from torch import nn

from offload.integrations.blocks import find_blocks
from offload.integrations.private import require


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
