"""How long an input may be, and how long one may be and still be split into chunks."""

import inspect
import sys
from typing import Any

import torch
import transformers
from packaging.version import Version

from offload.integrations.forgetful_scans import has_continued_scans
from offload.integrations.model_facts import (
    default_cache_layers,
    generates,
    has_modern_attention,
    is_stateful,
    takes_dynamic_cache,
)
from offload.kv_cache.indexed import INDEXED
from offload.kv_cache.layers import EMPTY_LAYER, PAGED
from offload.kv_cache.tiered import TieredLayer

APPENDING_LAYERS = (*PAGED, *PAGED.values(), *INDEXED, *INDEXED.values(), TieredLayer, EMPTY_LAYER)
# The hybrids whose own code gives the same logits in parts. A test tries every hybrid against this.
CONTINUING = (
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_text", "qwen4_moe_text"),
    *("qwen4_exp_text", "kimi_linear", "glm5_next_text", "bailing_hybrid", "olmo_hybrid"),
    *("lfm2", "lfm2_moe", "lfm3", "lara_mini", "zaya"),
    *("inkling_text", "inkling2_text", "inkling2_loop_text"),
    *("granitemoehybrid", "falcon_h1", "nemotron_h", "bamba", "zamba2", "mamba2"),
)
_CONTINUING_SINCE = Version("5.27")
_CHANGING_ROPES = ("dynamic", "longrope")  # They go by the longest position of each call.
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


def context_limit(config: Any) -> int | None:
    """Returns the most tokens that a decoder was built for, if its config says."""
    text = config.get_text_config(decoder=True)
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if type(limit) is not int or limit <= 0 or config.is_encoder_decoder:
        return None
    for rope in _rope_settings(text):
        if rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
            base = rope.get("original_max_position_embeddings") or text.max_position_embeddings
            limit = max(limit, int(base * rope["factor"]))
    return limit


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    settings = getattr(config, "rope_parameters", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, dict)]


def chunkable_length(model: Any) -> float:
    """Returns the longest context at which chunks give the whole prompt's answer, or 0."""
    if not generates(model) or model.config.is_encoder_decoder:
        return 0
    text, layers = model.config.get_text_config(decoder=True), default_cache_layers(model.config)
    names = inspect.signature(type(model).forward).parameters
    decoder = model.get_decoder().modules()
    # Older configs state this setting even where their class has none. GPT-NeoX never reads it.
    is_read = hasattr(type(text), "is_decoder") and text.model_type != "gpt_neox"
    is_decoder = not is_read or text.is_decoder
    is_causal = is_decoder and all(getattr(each, "is_causal", True) for each in (text, *decoder))
    if (
        not (is_causal and has_modern_attention(model) and takes_dynamic_cache(model))
        or not (layers and all(type(layer) in APPENDING_LAYERS for layer in layers))
        or not ("cache" in names or "past_key_values" in names)
        or is_stateful(model)
    ):
        return 0
    switches = _rope_switches(text, _CHANGING_ROPES)
    # If the cache slides and the mask does not, a whole prompt sees keys that chunks would not.
    code = sys.modules[type(model.get_decoder()).__module__]
    if not any(hasattr(code, name) for name in _WINDOW_MASKS):
        switches += [layer.sliding_window for layer in layers if getattr(layer, "is_sliding", 0)]
    return min(switches, default=float("inf"))


def has_indexer(config: Any) -> bool:
    """Whether some layers have sparse attention, whose mask can only count the real tokens."""
    return any(type(layer) in INDEXED for layer in default_cache_layers(config))


def rope_switch(config: Any) -> float:
    """Returns the length past which all positions rotate otherwise, which spoils cached keys."""
    text = config.get_text_config(decoder=True)
    return min(_rope_switches(text, ("longrope",)), default=float("inf"))


def _rope_switches(text: Any, kinds: tuple[str, ...]) -> list[int]:
    return [
        rope.get("original_max_position_embeddings") or text.max_position_embeddings
        for rope in _rope_settings(text)
        if rope.get("rope_type") in kinds
    ]


def continues_states(model: Any) -> bool:
    """Whether its recurrent layers take several tokens after a state, rather than forget it."""
    if not generates(model) or Version(transformers.__version__) < _CONTINUING_SINCE:
        return False
    kind = model.config.get_text_config(decoder=True).model_type
    return kind in CONTINUING or has_continued_scans(model)


def longest_split(model: Any) -> float:
    """Returns `chunkable_length`, or its like for a model whose recurrent states continue."""
    if not continues_states(model):
        return chunkable_length(model)
    text = model.config.get_text_config(decoder=True)
    return min(_rope_switches(text, _CHANGING_ROPES), default=float("inf"))


def position_limit(model: Any) -> int | None:
    """Returns the size of the model's table of positions, if it has one."""
    config = getattr(model, "config", None)
    tables = (
        module.num_embeddings
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding)
        and name.endswith(("position_embeddings", "embed_positions", "wpe"))
    )
    limit = getattr(config, "max_position_embeddings", None)
    # Some tables have two more rows, for padding.
    return limit if type(limit) is int and any(0 <= rows - limit <= 2 for rows in tables) else None
