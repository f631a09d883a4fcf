"""Llama, and the families that differ little from it."""

from dataclasses import replace

from offload.loading.gguf.families.changes import ROTARY_PAIRS
from offload.loading.gguf.families.family import Family
from offload.loading.gguf.families.layers import per_layer
from offload.loading.gguf.families.settings import (
    EXPERTS,
    NORMALIZED,
    PARTLY_ROTARY,
    has,
    head_size,
    shared_expert_width,
    unless_zero,
)
from offload.loading.gguf.families.windows import layer_kinds, rotary_base
from offload.loading.gguf.metadata import Metadata


def _temperature_length(m: Metadata) -> int | None:
    """Ministral's queries grow by a step each time that the position passes this many tokens."""
    if not m.get("attention.temperature_scale"):
        return None
    return m.get("rope.scaling.original_context_length") or m["context_length"]


def _granite_rotary_bases(m: Metadata) -> list[float]:
    """A layer that does not rotate has a base of 0."""
    return [rotary_base(m) if each else 0 for each in per_layer(m, "attention.rope_pattern", True)]


_FUSED_SHARED_EXPERT = {"shared_mlp.input_linear": ("ffn_gate_up_shexp", "ffn_up_shexp")}
_GRANITE = Family(
    "granite",
    {
        "attention_multiplier": lambda m: m.get("attention.scale") or head_size(m) ** -0.5,
        "embedding_multiplier": unless_zero("embedding_scale", 1.0),
        "residual_multiplier": unless_zero("residual_scale", 1.0),
        "logits_scaling": "logit_scale",
    },
    ROTARY_PAIRS,
    fixed_keys={"rope.scaling.finetuned": (True,)},  # its switch for the rotary embedding
)

FAMILIES = {
    "llama": Family(
        lambda m: "mixtral" if m.get("expert_count") else "llama",
        EXPERTS | {"mlp_bias": has("ffn_down.bias")},
        ROTARY_PAIRS,
        fixed_keys=NORMALIZED,
    ).made_from("llama", "mistral", "mixtral", "internlm3", "iquestcoder"),
    "mistral3": Family(
        lambda m: "ministral3" if m.get("attention.temperature_scale") else "mistral",
        {"sliding_window": None},
        ROTARY_PAIRS,
        {
            "mscale": lambda m: m.get("rope.scaling.yarn_log_multiplier") and 1.0,
            "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "llama_4_scaling_beta": "attention.temperature_scale",
            "original_max_position_embeddings": _temperature_length,
        },
    ).made_from("mistral", "ministral3"),
    "granite": _GRANITE.made_from("granite", "granitemoehybrid"),
    "granitemoe": _GRANITE.adding(
        lambda m: "granitemoeshared" if m.has_tensor("ffn_down_shexp.weight") else "granitemoe",
        **EXPERTS,
        shared_intermediate_size=shared_expert_width,
    ).made_from("granitemoe", "granitemoeshared", "granitemoehybrid"),
    "granite_swa": replace(_GRANITE, names=_FUSED_SHARED_EXPERT)
    .adding(
        lambda m: "granitemoe_swa" if m.get("expert_count") else "granite_swa",
        **EXPERTS,
        layer_types=layer_kinds(is_first_full=True),
        sliding_window=lambda m: m["attention.sliding_window"],
        layer_rope_theta=_granite_rotary_bases,
        mlp_bias=has("ffn_down.bias"),
        shared_intermediate_size=lambda m: (
            shared_expert_width(m) if m.has_tensor("ffn_down_shexp.weight") else 0
        ),
    )
    .made_from("granite_swa", "granitemoe_swa"),
    "phi3": Family(
        "phi3",
        {
            "sliding_window": lambda m: m.get("attention.sliding_window") or None,
            "original_max_position_embeddings": "rope.scaling.original_context_length",
        },
        rope=PARTLY_ROTARY,
    ),
}
