"""Mixtures of experts to test, each with the settings that make it tiny."""

from support.tiny import tiny_config, write_tiny

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
}
_GROUPED = {"n_group": 2, "topk_group": 1}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1}

MIXTURES = {
    "afmoe": {},
    "aria_text": {},
    "deepseek_v2": _LATENT | {"num_experts_per_tok": 2},
    "deepseek_v3": _LATENT | _GROUPED,
    "ernie4_5_moe": {"moe_k": 2},
    "glm4_moe": _GROUPED,
    "gpt_oss": {},
    "granitemoe": {},
    "jamba": _JAMBA | {"expert_layer_period": 2, "expert_layer_offset": 0},
    "llama4_text": {},
    "minimax_m2": {},
    "mixtral": {},
    "nemotron_h": {},
    "olmoe": {},
    "phimoe": {},
    "qwen2_moe": {},
    "qwen3_5_moe_text": _LINEAR,
    "qwen3_moe": {},
    "qwen3_next": _LINEAR,
}


def write_mixture(folder, name, experts=8, layers=3, auto="CausalLM", **overrides):
    """Returns the class."""
    known = tiny_config(name).to_dict()
    settings = {key: experts for key in _COUNTS if key in known}
    settings |= {"num_hidden_layers": layers} if "num_hidden_layers" in known else {}
    return write_tiny(folder, name, auto, **settings | MIXTURES.get(name, {}) | overrides)
