"""Cases for the models whose layers are of kinds of their own."""

import json

from support.gguf_cases import Case, rotary, windows, yarn
from support.gguf_cases.publishing import renamed

_INKLING = {
    "num_hidden_layers": 4,
    "layer_types": ["hybrid_sliding", "hybrid"] * 2,
    **{"swa_num_attention_heads": 2, "swa_num_key_value_heads": 1, "swa_head_dim": 32},
    **{"rel_extent": 32, "log_scaling_n_floor": 16, "log_scaling_alpha": 0.2, "route_scale": 3.0},
    **{"qk_l2_clip_threshold": 3.0, "rel_l2_clip_threshold": 2.0, "n_layers_per_attn_res_block": 1},
    **{"mlp_gate_softcap": 2.0, "mlp_up_softcap": 3.0, "final_logit_softcapping": 5.0},
}
_LOOP = {"core_start": 1, "core_end": 3, "num_passes": 2, "gate_rank": 8, "is_varloop": False}
_MUSE = windows("sssf") | rotary() | {"layer_rope_theta": [700.0] * 3 + [0]}
_MUSE |= {"qk_scale_factor": 1.5, "output_multiplier": 0.7, "final_logit_softcapping": 3.0}
_DOTS_SLIDING = {
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 24},
    **{"head_dim": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 8},
}
# llama.cpp gives the latent norms this epsilon too, and transformers always gives them 1e-6.
_INDEXED = {
    "index_n_heads": 32,
    "index_head_dim": 64,
    "routed_scaling_factor": 1.5,
    "rms_norm_eps": 2e-5,
    "n_group": 1,
}

_LARGE4 = {
    **_INDEXED,
    **yarn(attention_factor=1.0),
    **{"num_hidden_layers": 4, "layer_types": ["indexed_attention"] * 4},
    **{"mlp_layer_types": ["dense"] + ["sparse"] * 3, "final_logit_softcapping": 3.0},
    **{"no_rope_layers": [1, 1, 1, 0], "kv_source_layers": [0, 1, 1, 3]},
    "indexer_types": ["full", "full", "shared", "full"],
}
_LARGE4_PARAMETERS = {
    **{"dim": 64, "n_layers": 4, "n_heads": 4, "n_kv_heads": 4, "hidden_dim": 96, "head_dim": 32},
    **{"norm_eps": 2e-5, "vocab_size": 200, "rope_theta": 700.0, "max_position_embeddings": 256},
    **{"q_lora_rank": None, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
    **{"v_head_dim": 16, "nope": "rope,rope,rope,nope", "softmax_tanh_gating": 3.0},
    "kv_sharing": {"source_layers_str": "0,1,1,3"},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64, "apply_scale": False}
    | {"beta": 32, "alpha": 1},
    "dsa": {"n_heads": 32, "head_dim": 64, "topk": 16, "sharing": "full,full,shared,full"}
    | {"match_nope": True, "ssmax_scaling": True},
    "moe": {"first_k_dense_replace": 1, "num_experts": 8, "num_experts_per_tok": 2}
    | {"expert_hidden_dim": 96, "routed_scale": 1.5, "num_shared_experts": 1},
}


def _in_mistrals_format(folder):
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(_LARGE4_PARAMETERS))


CASES = {
    "mistral_large4": Case(
        {"text_config": _LARGE4}, publish=_in_mistrals_format, flags=("--mistral-format",)
    ),
    "inkling2_text": Case(_INKLING),
    "inkling2_loop_text": Case(_INKLING | {"loop_config": _LOOP}),
    "muse_glimmer": Case({"text_config": _MUSE}),
    "muse_spark": Case(
        {
            "text_config": _MUSE
            | {"moe_hidden_size": 32, "routed_scaling_factor": 1.5, "post_norm_eps": 1e-3},
            "audio_config": {"hidden_sizes": [16] * 4, "depths": [1] * 4},
            "projector_hidden_size": 32,
        }
    ),
    "dots3_note_text": Case(
        _INDEXED
        | {
            "num_hidden_layers": 4,
            "layer_types": ["indexed_attention"] * 2 + ["sliding_attention", "indexed_attention"],
            "per_layer_config": {2: _DOTS_SLIDING},
            "sliding_window": 24,
        },
        published={
            **{f"swa_{name}": value for name, value in _DOTS_SLIDING.items()},
            **{"scoring_func": "sigmoid", "sliding_window_size": 24, "first_k_dense_replace": 1},
            **{"apply_mla_qkv_lora_rescale": True, "rope_parameters": None},
            **{"rope_theta": 8e7, "swa_rope_theta": 5e4},
        },
    ),
    "hy_v4": Case(
        _INDEXED | {"hc_magnitude": 1.5, "swiglu_limit": 1.0},
        publish=renamed(
            {
                r"hc_pre\.hc_head\.": "hc_head.",
                r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre",
                r"(mlp|experts)\.linear_gate": r"\1.gate_proj",
            }
        ),
    ),
}
