"""All that differs between GGUF architectures: config keys, tensor names, and what llama.cpp's
converter did to the tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any

from offload.models.gguf.metadata import Metadata

# A setting of the config is a constant, a key of the metadata that may be absent, or a function.
Setting = Callable[[Metadata], Any] | str | bool | int | None


class Change(Flag):
    NONE = 0
    ROTARY_PAIRS = auto()  # each head's query and key rows alternate between its two halves
    NORMS_PLUS_ONE = auto()
    TILED_VALUE_HEADS = auto()  # of linear attention: by their place in a group, then by group
    SPLIT_GATED_EXPERTS = auto()  # the model's gate and up rows alternate; the file's lie apart


@dataclass(frozen=True)
class Family:
    model_type: str | Callable[[Metadata], str] | None  # None if the user must name a config
    settings: Mapping[str, Setting] = field(default_factory=dict)
    changes: Change = Change.NONE
    rope: Mapping[str, Setting] = field(default_factory=dict)
    local_rope_base: float | None = None  # of layers with a window, if they have their own

    def adding(self, model_type: str, **settings: Setting) -> "Family":
        return replace(self, model_type=model_type, settings={**self.settings, **settings})


def _head_size(m: Metadata) -> int:
    return m.get("attention.key_length") or m["embedding_length"] // m["attention.head_count"]


def _rotary_share(m: Metadata) -> float:
    return m.get("rope.dimension_count", _head_size(m)) / _head_size(m)


def _has(leaf: str) -> Setting:
    return lambda m: m.has_tensor(leaf)


def _query_scalar(layers_of_27b: int) -> Setting:
    """No file states it. Only the 27B models do not use the head size."""
    return lambda m: (
        m["embedding_length"] // m["attention.head_count"]
        if m.layers == layers_of_27b
        else _head_size(m)
    )


def _linear_layers(m: Metadata) -> list[str]:
    is_linear = (f"blk.{layer}.ssm_out.weight" in m.tensors for layer in range(m.layers))
    return ["linear_attention" if each else "full_attention" for each in is_linear]


def _dense_layers(m: Metadata) -> list[int]:
    return [n for n in range(m.layers) if f"blk.{n}.ffn_gate_inp.weight" not in m.tensors]


def _by_layer(m: Metadata, key: str) -> list[Any]:
    return value if isinstance(value := m[key], list) else [value]


def _of_first_layer(key: str) -> Setting:
    return lambda m: _by_layer(m, key)[0]


def _of_last_layer(key: str) -> Setting:
    return lambda m: _by_layer(m, key)[-1]


def _latent_key_size(m: Metadata) -> int:
    return m.get("attention.key_length_mla", m["attention.key_length"]) - m["rope.dimension_count"]


def _yarn_strength(unit: float) -> dict[str, Setting]:
    def strength(m: Metadata) -> float | None:
        stored = m.get("rope.scaling.yarn_log_multiplier")
        return stored and round(stored / unit, 6)

    return {"mscale": strength, "mscale_all_dim": strength}


COMMON: dict[str, Setting] = {
    "hidden_size": lambda m: m["embedding_length"],
    "num_hidden_layers": lambda m: m.layers,
    "num_attention_heads": lambda m: m["attention.head_count"],
    "num_key_value_heads": lambda m: m.get("attention.head_count_kv", m["attention.head_count"]),
    "head_dim": _head_size,
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "attention_bias": lambda m: m.has_tensor("attn_q.bias") or m.has_tensor("attn_qkv.bias"),
}

_EXPERTS: dict[str, Setting] = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}
_QWEN_EXPERTS: dict[str, Setting] = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": lambda m: m.shape_of("ffn_down_exps.weight")[2],
}
_SHARED_EXPERT: dict[str, Setting] = {
    "shared_expert_intermediate_size": lambda m: m.shape_of("ffn_down_shexp.weight")[1]
}
_GROUPED_EXPERTS: dict[str, Setting] = {
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": lambda m: m.get("leading_dense_block_count", 0),
    "routed_scaling_factor": lambda m: m.get("expert_weights_scale", 1.0),
    "norm_topk_prob": lambda m: m.get("expert_weights_norm", False),
    "n_group": lambda m: m.get("expert_group_count") or 1,
    "topk_group": lambda m: m.get("expert_group_used_count") or 1,
}
_WINDOWED = "attention.sliding_window_pattern"
_PARTLY_ROTARY: dict[str, Setting] = {"partial_rotary_factor": _rotary_share}

_GRANITE = Family(
    "granite",
    {
        "attention_multiplier": lambda m: m.get("attention.scale") or _head_size(m) ** -0.5,
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    },
    Change.ROTARY_PAIRS,
)
_GEMMA = Family("gemma", changes=Change.NORMS_PLUS_ONE)
_QWEN3_MOE = Family(
    "qwen3_moe", _QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": _dense_layers}
)
_QWEN35 = Family(
    "qwen3_5_text",
    {
        "layer_types": _linear_layers,
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
        "linear_value_head_dim": lambda m: m["ssm.inner_size"] // m["ssm.time_step_rank"],
    },
    Change.NORMS_PLUS_ONE | Change.TILED_VALUE_HEADS,
    _PARTLY_ROTARY
    | {"mrope_section": lambda m: m["rope.dimension_sections"][:3], "mrope_interleaved": True},
)

FAMILIES = {
    "llama": Family(
        lambda m: "mixtral" if m.get("expert_count") else "llama",
        _EXPERTS | {"mlp_bias": _has("ffn_down.bias")},
        Change.ROTARY_PAIRS,
    ),
    "mistral3": Family(
        lambda m: "ministral3" if m.get("attention.temperature_scale") else "mistral",
        {"sliding_window": None},
        Change.ROTARY_PAIRS,
        _yarn_strength(1) | {"llama_4_scaling_beta": "attention.temperature_scale"},
    ),
    "granite": _GRANITE,
    "granitemoe": _GRANITE.adding("granitemoe", **_EXPERTS),
    **dict.fromkeys(("qwen2", "qwen2vl"), Family("qwen2")),
    "qwen2moe": Family(
        "qwen2_moe",
        _QWEN_EXPERTS
        | _SHARED_EXPERT
        | {"norm_topk_prob": False, "mlp_only_layers": _dense_layers},
    ),
    # On text alone, the vision models' three rotary axes are one.
    **dict.fromkeys(("qwen3", "qwen3vl"), Family("qwen3")),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _QWEN3_MOE),
    "qwen3next": Family(
        "qwen3_next",
        {**_QWEN35.settings, **_QWEN_EXPERTS, **_SHARED_EXPERT, "norm_topk_prob": True},
        Change.NORMS_PLUS_ONE,
        _PARTLY_ROTARY,
    ),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35.adding("qwen3_5_moe_text", **_QWEN_EXPERTS, **_SHARED_EXPERT),
    "gpt-oss": Family(
        "gpt_oss",
        _EXPERTS
        | {
            "intermediate_size": "expert_feed_forward_length",
            "sliding_window": "attention.sliding_window",
        },
        Change.SPLIT_GATED_EXPERTS,
        {"truncate": lambda m: m.get("rope.scaling.yarn_truncate", False)},
    ),
    "glm4moe": Family(
        "glm4_moe",
        _GROUPED_EXPERTS | {"use_qk_norm": _has("attn_q_norm.weight")},
        rope=_PARTLY_ROTARY,
    ),
    "deepseek2": Family(
        lambda m: "deepseek_v3" if m.has_tensor("exp_probs_b.bias") else "deepseek_v2",
        _GROUPED_EXPERTS
        | {
            "num_key_value_heads": "attention.head_count",
            "head_dim": "rope.dimension_count",
            "q_lora_rank": lambda m: m.get("attention.q_lora_rank") or None,
            "kv_lora_rank": "attention.kv_lora_rank",
            "qk_rope_head_dim": "rope.dimension_count",
            "qk_nope_head_dim": _latent_key_size,
            "v_head_dim": lambda m: m.get(
                "attention.value_length_mla", m["attention.value_length"]
            ),
            "topk_method": lambda m: (
                "group_limited_greedy" if m.get("expert_group_count", 1) > 1 else "greedy"
            ),
        },
        rope=_yarn_strength(0.1),
    ),
    "gemma": _GEMMA,
    "gemma2": _GEMMA.adding(
        "gemma2",
        sliding_window="attention.sliding_window",
        attn_logit_softcapping="attn_logit_softcapping",
        final_logit_softcapping="final_logit_softcapping",
        query_pre_attn_scalar=_query_scalar(46),
    ),
    "gemma3": replace(_GEMMA, local_rope_base=1e4).adding(
        "gemma3_text",
        sliding_window=lambda m: m.get("attention.sliding_window") or m["context_length"],
        final_logit_softcapping="final_logit_softcapping",
        query_pre_attn_scalar=_query_scalar(62),
    ),
    "gemma4": Family(
        "gemma4_text",
        {
            "layer_types": lambda m: [
                "sliding_attention" if e else "full_attention" for e in m[_WINDOWED]
            ],
            "head_dim": "attention.key_length_swa",
            "global_head_dim": "attention.key_length",
            "num_key_value_heads": _of_first_layer("attention.head_count_kv"),
            "num_global_key_value_heads": _of_last_layer("attention.head_count_kv"),
            "intermediate_size": _of_first_layer("feed_forward_length"),
            "use_double_wide_mlp": lambda m: len(set(_by_layer(m, "feed_forward_length"))) > 1,
            "attention_k_eq_v": lambda m: (
                f"blk.{m[_WINDOWED].index(False)}.attn_v.weight" not in m.tensors
            ),
            "num_kv_shared_layers": "attention.shared_kv_layers",
            "hidden_size_per_layer_input": lambda m: m.get("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": lambda m: m.shape_of("token_embd.weight")[0],
            "sliding_window": "attention.sliding_window",
            "final_logit_softcapping": "final_logit_softcapping",
            "enable_moe_block": _has("ffn_gate_inp.weight"),
            "num_experts": "expert_count",
            "top_k_experts": "expert_used_count",
            "moe_intermediate_size": "expert_feed_forward_length",
        },
        local_rope_base=1e4,
    ),
    "phi3": Family(
        "phi3",
        {
            "sliding_window": lambda m: m.get("attention.sliding_window") or None,
            "original_max_position_embeddings": "rope.scaling.original_context_length",
        },
        rope=_PARTLY_ROTARY,
    ),
    # Of these, only what the converter changes is known.
    **dict.fromkeys(("arcee", "olmo", "smollm3"), Family(None, changes=Change.ROTARY_PAIRS)),
    **dict.fromkeys(("gpt2", "olmo2", "olmoe", "seed_oss", "starcoder2"), Family(None)),
}

# By model type: keys that change llama.cpp's answers, and the one value that transformers has.
_SOFTMAX, _SIGMOID = {"expert_gating_func": 1}, {"expert_gating_func": 2}
FIXED_KEYS: dict[str, Mapping[str, object]] = {
    "deepseek_v2": {**_SOFTMAX, "attention.temperature_scale": 0, "expert_weights_norm": False},
    "deepseek_v3": {**_SIGMOID, "attention.temperature_scale": 0},
    "glm4_moe": _SIGMOID,
    **dict.fromkeys(("granite", "granitemoe"), {"rope.scaling.finetuned": True}),  # noqa: RUF024
}

# Config classes take these without listing them.
UNLISTED_SETTINGS = ("head_dim", "global_head_dim", "num_global_key_value_heads")

# The end of a name in the model, less .weight or .bias, and the names that a file may have for it.
OUTER_NAMES = {
    "embed_tokens": ("token_embd",),
    "norm": ("output_norm",),
    "lm_head": ("output",),
    "embed_tokens_per_layer": ("per_layer_token_embd",),
    "per_layer_model_projection": ("per_layer_model_proj",),
    "per_layer_projection_norm": ("per_layer_proj_norm",),
}
LAYER_NAMES = {
    "input_layernorm": ("attn_norm",),
    "post_attention_layernorm": ("post_attention_norm", "ffn_norm"),
    "pre_feedforward_layernorm": ("ffn_norm",),
    "pre_feedforward_layernorm_2": ("pre_ffw_norm_2",),
    **{f"post_feedforward_layernorm{each}": (f"post_ffw_norm{each}",) for each in ("", "_1", "_2")},
    "layer_scalar": ("layer_output_scale.weight",),
    "per_layer_input_gate": ("inp_gate",),
    "per_layer_projection": ("proj",),
    "post_per_layer_input_norm": ("post_norm",),
    "router.proj": ("ffn_gate_inp",),
    "router.scale": ("ffn_gate_inp.scale",),
    "router.per_expert_scale": ("ffn_down_exps.scale",),
    "experts.gate_up_proj": ("ffn_gate_up_exps.weight",),
    "experts.down_proj": ("ffn_down_exps.weight",),
    **{f"self_attn.{each}_proj": (f"attn_{each}",) for each in ("q", "k", "v", "qkv")},
    **{f"self_attn.{each}_proj": (f"attn_{each}",) for each in ("q_a", "q_b", "kv_b")},
    **{f"self_attn.{each}_norm": (f"attn_{each}_norm",) for each in "qk"},
    **{f"self_attn.{each}_layernorm": (f"attn_{each}_norm",) for each in ("q_a", "kv_a")},
    "self_attn.kv_a_proj_with_mqa": ("attn_kv_a_mqa",),
    "self_attn.o_proj": ("attn_output",),
    "self_attn.sinks": ("attn_sinks.weight",),
    "linear_attn.in_proj_qkv": ("attn_qkv",),
    "linear_attn.in_proj_z": ("attn_gate",),
    "linear_attn.in_proj_qkvz": ("ssm_in",),
    "linear_attn.in_proj_a": ("ssm_alpha",),
    "linear_attn.in_proj_b": ("ssm_beta",),
    "linear_attn.in_proj_ba": ("ssm_ba",),
    "linear_attn.conv1d": ("ssm_conv1d",),
    "linear_attn.norm": ("ssm_norm",),
    "linear_attn.out_proj": ("ssm_out",),
    "linear_attn.A_log": ("ssm_a",),
    "linear_attn.dt_bias": ("ssm_dt.bias",),
    **{f"mlp.{each}_proj": (f"ffn_{each}",) for each in ("gate", "up", "down")},
    "mlp.gate_up_proj": ("ffn_up",),
    "mlp.gate": ("ffn_gate_inp",),
    "mlp.router": ("ffn_gate_inp",),
    "mlp.gate.e_score_correction_bias": ("exp_probs_b.bias",),
    "mlp.experts.gate_up_proj": ("ffn_gate_up_exps.weight",),
    "mlp.experts.gate_up_proj_bias": ("ffn_gate_up_exps.bias",),
    "mlp.experts.down_proj": ("ffn_down_exps.weight",),
    "mlp.experts.down_proj_bias": ("ffn_down_exps.bias",),
    "mlp.shared_expert_gate": ("ffn_gate_inp_shexp",),
    **{
        f"mlp.{owner}.{each}_proj": (f"ffn_{each}_shexp",)
        for owner in ("shared_expert", "shared_experts")
        for each in ("gate", "up", "down")
    },
}
MLP_SYNONYM = "block_sparse_moe"

# One tensor in the model and several in a file, and the other way round.
SPLIT_IN_FILE = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_kv_b": ("attn_k_b", "attn_v_b"),
    "ssm_in": ("attn_qkv", "attn_gate"),
}
JOINED_IN_FILE = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# They become settings of the config.
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
