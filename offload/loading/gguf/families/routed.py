"""Mixtures of experts with ordinary attention, in which a router picks a few experts per token."""

from offload.loading.gguf.families.dense import COHERE, HUNYUAN_NAMES
from offload.loading.gguf.families.family import Family, Setting
from offload.loading.gguf.families.layers import MLP_KINDS, per_layer
from offload.loading.gguf.families.settings import (
    GROUPED_EXPERTS,
    NORMALIZED,
    PARTLY_ROTARY,
    SHARED_EXPERT,
    SIGMOID,
    SOFTMAX,
    UNNORMALIZED,
    dense_layers,
    has,
    head_size,
    shared_expert_width,
    unless_zero,
    windows,
)
from offload.loading.gguf.families.windows import (
    ONLY_WINDOWS_ROTATE,
    ROTATING_WINDOWS,
    STATED_YARN_SCALE,
    layer_kinds,
    rotary_base,
    where,
)
from offload.loading.gguf.metadata import Metadata


def _expert_width(m: Metadata) -> int:
    return m.shape_of("ffn_down_exps.weight")[2]


def _shared_experts(m: Metadata) -> int:
    has_some = m.has_tensor("ffn_down_shexp.weight")
    return shared_expert_width(m) // _expert_width(m) if has_some else 0


def _cohere_scoring(m: Metadata) -> str:
    return "softmax" if m.get("expert_gating_func") == 1 else "sigmoid"


def _beam_rotation(m: Metadata) -> dict[str, object]:
    base = m.get("rope.freq_base_swa", rotary_base(m))
    return {
        "sliding_attention": {"rope_type": "default", "rope_theta": base},
        "full_attention": None,
    }


def _local_rotary_share(m: Metadata) -> float:
    size = m.get("rope.dimension_count_swa", m.get("rope.dimension_count", head_size(m)))
    return size / head_size(m)


def _has_one_gate_per_head(m: Metadata) -> bool:
    return m.shape_of("attn_gate.weight")[0] == per_layer(m, "attention.head_count")[0]


def _longrope_scale(m: Metadata) -> float | None:
    is_long = "rope_factors_long.weight" in m.tensors
    return m.get("rope.scaling.attn_factor", 1.0) if is_long else None


_SCALE = unless_zero("expert_weights_scale", 1.0)
_EXPERTS: dict[str, Setting] = {
    **GROUPED_EXPERTS,
    **MLP_KINDS,
    "num_experts": "expert_count",
    "moe_intermediate_size": _expert_width,
    "num_shared_experts": _shared_experts,
}
_NORMALIZED_SIGMOID = SIGMOID | {"expert_weights_norm": (True,)}
_GATED_ATTENTION = {"self_attn.gate_proj": "attn_gate", "self_attn.g_proj": "attn_gate"}

FAMILIES = {
    "afmoe": Family(
        "afmoe",
        {
            **_EXPERTS,
            **ROTATING_WINDOWS,
            "num_dense_layers": lambda m: m.get("leading_dense_block_count", 0),
            "route_scale": _SCALE,
            "mup_enabled": True,  # No file states it, and llama.cpp always scales the embeddings.
        },
        names={
            **_GATED_ATTENTION,
            "pre_mlp_layernorm": "ffn_norm",
            "post_mlp_layernorm": "post_ffw_norm",
            "mlp.router.gate": "ffn_gate_inp",
            "mlp.expert_bias": "exp_probs_b.bias",
        },
        fixed_keys=_NORMALIZED_SIGMOID | ONLY_WINDOWS_ROTATE,
    ),
    "beam": Family(
        "beam",
        {
            **_EXPERTS,
            **ROTATING_WINDOWS,
            "rope_parameters": _beam_rotation,
            "final_logit_softcapping": unless_zero("final_logit_softcapping", None),
        },
        names=_GATED_ATTENTION | {"self_attn.gate_bias": "attn_gate.bias"},
        fixed_keys={
            **SIGMOID,
            **ONLY_WINDOWS_ROTATE,
            "attention.temperature_scale": (0.1,),
            "attention.temperature_length": (2048,),
        },
    ),
    "cohere2moe": Family(
        "cohere2_moe",
        {
            **_EXPERTS,
            **COHERE,
            **ROTATING_WINDOWS,
            "layer_types": layer_kinds(is_first_full=True),
            "intermediate_size": _expert_width,
            "prefix_dense_intermediate_size": "feed_forward_length",
            "rms_norm_eps": "attention.layer_norm_rms_epsilon",
            "rope_theta": rotary_base,
            "expert_selection_fn": _cohere_scoring,
        },
        fixed_keys={"expert_gating_func": (0, 1, 2), "rope.scaling.type": ("none",)},
    ),
    "dots1": Family(
        "dots1",
        _EXPERTS | {"sliding_window": None, "max_window_layers": lambda m: m.layers},
        fixed_keys=SIGMOID,
    ),
    "ernie4_5-moe": Family(
        "ernie4_5_moe",
        {
            **_EXPERTS,
            "use_bias": has("attn_q.bias"),
            "moe_num_shared_experts": _shared_experts,
            "moe_layer_start_index": lambda m: m.get("leading_dense_block_count", 0),
            "moe_layer_interval": "interleave_moe_layer_step",
        },
        names={"mlp.gate.moe_statics.e_score_correction_bias": "exp_probs_b.bias"},
        fixed_keys=NORMALIZED,
    ),
    "exaone-moe": Family(
        "exaone_moe", _EXPERTS | ROTATING_WINDOWS, fixed_keys=SIGMOID | ONLY_WINDOWS_ROTATE
    ),
    "flint": Family(
        "flint",
        _EXPERTS | SHARED_EXPERT | ROTATING_WINDOWS | {"mlp_only_layers": dense_layers},
        fixed_keys=SIGMOID | ONLY_WINDOWS_ROTATE,
    ),
    "hunyuan-moe": Family(
        "hunyuan_v1_moe",
        _EXPERTS | {"intermediate_size": _expert_width},
        names={
            **HUNYUAN_NAMES,
            "mlp.gate.wg": "ffn_gate_inp",
            **{f"mlp.shared_mlp.{e}_proj": f"ffn_{e}_shexp" for e in ("gate", "up", "down")},
        },
        fixed_keys=NORMALIZED,
    ),
    "hy_v3": Family(
        "hy_v3",
        _EXPERTS | {"router_scaling_factor": _SCALE},
        names={"mlp.e_score_correction_bias": ("exp_probs_b", "exp_probs_b.bias")},
        fixed_keys=_NORMALIZED_SIGMOID,
    ),
    "kolibri1": Family(
        "kolibri1",
        _EXPERTS | SHARED_EXPERT | ROTATING_WINDOWS,
        names={
            "post_self_attn_layernorm": "post_attention_norm",
            "post_attention_layernorm": "ffn_norm",
            "post_mlp_layernorm": "post_ffw_norm",
        },
        fixed_keys=SIGMOID | ONLY_WINDOWS_ROTATE,
    ),
    "laguna": Family(
        "laguna",
        {
            **_EXPERTS,
            **SHARED_EXPERT,
            **windows(4),
            "layer_types": layer_kinds(is_first_full=True),
            "num_attention_heads": lambda m: per_layer(m, "attention.head_count")[0],
            "num_attention_heads_per_layer": lambda m: per_layer(m, "attention.head_count"),
            "gating": lambda m: "per-head" if _has_one_gate_per_head(m) else "per-element",
            "moe_routed_scaling_factor": _SCALE,
        },
        rope=PARTLY_ROTARY | STATED_YARN_SCALE,
        local_rope_base=rotary_base,
        local_rope={"partial_rotary_factor": _local_rotary_share},
        uncompared=("gating", "num_attention_heads"),  # The tensors' shapes check them.
        names=_GATED_ATTENTION,
        fixed_keys=_NORMALIZED_SIGMOID,
    ),
    "mellum": Family(
        "mellum",
        _EXPERTS | windows(4) | {"norm_topk_prob": lambda m: m.get("expert_weights_norm", True)},
        rope=STATED_YARN_SCALE,
        local_rope_base=rotary_base,
        fixed_keys=SOFTMAX,
    ),
    "mimo2": Family(
        "mimo_v2_flash",
        {
            **_EXPERTS,
            **windows(4),
            "num_key_value_heads": lambda m: where(m, "attention.head_count_kv", is_sliding=False),
            "v_head_dim": "attention.value_length",
            "attention_value_scale": unless_zero("attention.value_scale", 1.0),
            "norm_topk_prob": True,
        },
        rope=PARTLY_ROTARY,
        local_rope_base=1e4,
        local_rope=PARTLY_ROTARY,
        fixed_keys=_NORMALIZED_SIGMOID,
    ),
    "olmoe": Family("olmoe", _EXPERTS | {"norm_topk_prob": False}, fixed_keys=UNNORMALIZED),
    "phimoe": Family(
        "phimoe",
        {
            "num_local_experts": "expert_count",
            "sliding_window": lambda m: m.get("attention.sliding_window") or None,
            "lm_head_bias": lambda m: "output.bias" in m.tensors,
        },
        rope=dict.fromkeys(("short_mscale", "long_mscale"), _longrope_scale),
        fixed_keys={"expert_used_count": (2,)},  # Its router always picks two.
    ),
}
