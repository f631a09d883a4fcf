"""Cases for the mixtures of experts with ordinary attention, and for the recurrent models."""

from support.gguf_cases import Case, rotary, windows, yarn

_ALL_HEADS = {"num_key_value_heads": 4}
_ONE_DENSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
_SIGMOID = {"scoring_func": "sigmoid"}
_LONGROPE = {
    **{"rope_type": "longrope", "original_max_position_embeddings": 16},
    **{"short_factor": [1.5] * 8, "long_factor": [1.0 + n / 8 for n in range(8)]},
    **dict.fromkeys(("short_mscale", "long_mscale"), 1.5**0.5),  # as the converter works them out
}
_MIMO = {
    **{"swa_head_dim": 24, "swa_num_attention_heads": 4, "swa_v_head_dim": 16},
    **{"swa_num_key_value_heads": 2, "topk_method": "noaux_tc", "layernorm_epsilon": 2e-3},
    **{"hybrid_layer_pattern": [0, 1, 1, 0], "swa_rope_theta": 1e4},
    "rope_parameters": {"rope_theta": 5e6, "partial_rotary_factor": 0.334},
}
_MAMBA = {"intermediate_size": 128}


def _by_kind(full, sliding):
    both = {"full_attention": full, "sliding_attention": sliding}
    return full | {
        "rope_parameters": {kind: each["rope_parameters"] for kind, each in both.items()}
    }


CASES = {
    "afmoe": Case(
        windows("sssf") | {"mup_enabled": True, "route_scale": 2.0}, published={"route_norm": True}
    ),
    "cohere2_moe": Case(
        windows("fssf")
        | _ONE_DENSE
        | {"num_shared_experts": 1, "expert_selection_fn": "sigmoid", "rope_theta": 700.0}
        | {"prefix_dense_intermediate_size": 32, "rms_norm_eps": None}
    ),
    "cohere2_moe_softmax": Case(windows("sssf"), "cohere2_moe"),
    "dbrx": Case(rotary(rope_theta=1e4)),
    "dots1": Case(
        windows("ffff") | _ALL_HEADS | {"norm_topk_prob": True, "routed_scaling_factor": 2.5},
        published=_SIGMOID,
    ),
    "ernie4_5_moe": Case({"moe_intermediate_size": 24}),
    "exaone_moe": Case(windows("sssf") | _ONE_DENSE, published=_SIGMOID),
    "flint": Case(
        windows("ffsf"),
        published={"no_rope_layer_indices": [0, 1, 3], "router_score_function": "sigmoid"},
    ),
    "hunyuan_v1_moe": Case(
        published={
            "moe_intermediate_size": [96] * 4,
            "moe_topk": [2] * 4,
            "num_shared_expert": [1] * 4,
        }
    ),
    "laguna": Case(
        windows("fsss")
        | _ONE_DENSE
        | _by_kind(yarn(partial_rotary_factor=0.5), rotary(rope_theta=90.0))
        | {"num_attention_heads_per_layer": [4, 6, 6, 6], "moe_routed_scaling_factor": 2.5}
    ),
    "laguna_wide_gates": Case(
        windows("ffff") | _ONE_DENSE | {"gating": "per-element", "sliding_window": 0}, "laguna"
    ),
    "mellum": Case(windows("sssf") | _by_kind(yarn(), rotary(rope_theta=90.0))),
    "mimo_v2_flash": Case(
        windows("fssf") | _ONE_DENSE | {"num_key_value_heads": 1, "head_dim": 24},
        published=_MIMO,
        flags=("--no-mtp",),
    ),
    "olmoe": Case(_ALL_HEADS | {"rms_norm_eps": 1e-5}),
    "phimoe": Case(
        rotary(**_LONGROPE)
        | {"max_position_embeddings": 64, "attention_bias": True, "lm_head_bias": True}
    ),
    # The recurrent models.
    "mamba": Case(_MAMBA),
    "falcon_mamba": Case(_MAMBA),
    "falcon_h1": Case(
        {
            **{"head_dim": 16, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
            **{"mamba_n_groups": 2, "embedding_multiplier": 2.0, "lm_head_multiplier": 0.5},
            **{"key_multiplier": 0.7, "attention_in_multiplier": 1.2, "ssm_in_multiplier": 0.8},
            **{"attention_out_multiplier": 0.9, "ssm_out_multiplier": 1.1},
            **{"mlp_multipliers": [0.6, 1.3], "ssm_multipliers": [0.5, 1.5, 0.7, 1.2, 0.9]},
        }
    ),
    "jamba_dense": Case({"num_experts": 1, "num_experts_per_tok": 1}, "jamba"),
}
