"""Settings that a file gives layer by layer, in a list or through the tensors that a layer has."""

import math
from collections.abc import Callable
from typing import Any

from transformers import configuration_utils

from offload.loading.gguf.families.family import Setting
from offload.loading.gguf.metadata import Metadata


def per_layer(m: Metadata, key: str, default: Any = None) -> list[Any]:
    """Returns each layer's value of a key that lists them, or has one for all. Without a default,
    the key is required."""
    value = m[key] if default is None else m.get(key, default)
    if not isinstance(value, list):
        return [value] * m.layers
    if len(value) < m.layers:
        raise m.refusal(f"{m.architecture}.{key}")
    return value[: m.layers]


def kinds(otherwise: str, **kind_by_tensor: str) -> Callable[[Metadata], list[str]]:
    """Names each layer for the first of these tensors that it has."""

    def kind_of(m: Metadata, layer: int) -> str:
        found = (each for each in kind_by_tensor if f"blk.{layer}.{each}.weight" in m.tensors)
        return kind_by_tensor.get(next(found, ""), otherwise)

    return lambda m: [kind_of(m, layer) for layer in range(m.layers)]


def indexed_attention(older_name: str) -> str:
    """Returns the kind of a layer with an indexer. Older transformers name it for each model."""
    is_shared = "indexed_attention" in configuration_utils.ALLOWED_LAYER_TYPES
    return "indexed_attention" if is_shared else older_name


MLP_KINDS: dict[str, Setting] = {"mlp_layer_types": kinds("dense", ffn_gate_inp="sparse")}


def _one_swiglu_limit(m: Metadata) -> float:
    limits = set(per_layer(m, "swiglu_clamp_exp", 0))
    if len(limits) > 1:
        raise m.refusal(f"{m.architecture}.swiglu_clamp_exp")
    if set(per_layer(m, "swiglu_clamp_shexp", *limits)) != limits:
        raise m.refusal(f"{m.architecture}.swiglu_clamp_shexp")
    return float(limits.pop()) or math.inf  # llama.cpp takes 0 for no limit


# The model has one limit for all layers and for its shared experts. A file may have many.
ONE_SWIGLU_LIMIT: dict[str, Setting] = {"swiglu_limit": _one_swiglu_limit}
