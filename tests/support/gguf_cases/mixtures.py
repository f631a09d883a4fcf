"""The large mixtures and hybrids, with the settings and spellings of their published configs."""

import torch
from support.gguf_cases import Case
from support.gguf_cases.publishing import edit_config, edit_tensors, renamed

_FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FP4_EXPONENT = -4  # The weights of a case are whole sixteenths, up to 3.


def _spelled(*dropped, **entries):
    """Returns a `publish` that edits the text model's config."""

    def edit(config):
        for name in dropped:
            config.pop(name, None)
        config.update(entries)

    return lambda folder: edit_config(folder, edit)


def _as_deepseek_v4(name, tensor):
    """Yields a tensor as DeepSeek stores it: without a prefix, and an expert's in FP4."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    name = name.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm.")
    if ".experts." not in name:
        yield name, tensor
        return
    codes = torch.bucketize(tensor.abs() / 2**_FP4_EXPONENT, _FP4_MAGNITUDES) + 8 * (tensor < 0)
    yield name, (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    scales = torch.full((len(tensor), tensor.shape[1] // 32), 127 + _FP4_EXPONENT)
    yield name.replace(".weight", ".scale"), scales.to(torch.uint8)


def _publish_deepseek_v4(folder):
    edit_tensors(folder, _as_deepseek_v4)
    _spelled(
        *("rope_parameters", "layer_types", "mlp_layer_types"),
        **{"compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 1, "qk_rope_head_dim": 8},
        rope_scaling=_YARN,
    )(folder)


def _append_predictor(folder):
    """Appends a fifth layer, which only predicts further tokens."""

    def copy_last(name, tensor):
        yield name, tensor
        if ".layers.3." in name:
            yield name.replace(".layers.3.", ".layers.4."), -tensor
        if name == "model.norm.weight":
            yield "model.layers.4.eh_proj.weight", torch.ones(len(tensor), 2 * len(tensor))
            yield from ((f"model.layers.4.{each}norm.weight", tensor) for each in "eh")

    edit_tensors(folder, copy_last)
    _spelled(num_nextn_predict_layers=1)(folder)


def _llama3(factor, high):
    rope = {"rope_type": "llama3", "rope_theta": 700.0, "factor": factor, "low_freq_factor": 1.0}
    return rope | {"high_freq_factor": high, "original_max_position_embeddings": 64}


_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
_LATENT_YARN = _YARN | {"rope_theta": 700.0, "mscale": 1.0, "mscale_all_dim": 1.0}
# The converter then takes config.json as it is, as it did before transformers knew the type.
_UNPARSED = {"model_type": "unknown"}
_MISTRAL_ROPE = {"llama_4_scaling_beta": 0.1, "partial_rotary_factor": 0.5}
_SIGMOID = {"scoring_func": "sigmoid"}
_SIZES = {"num_hidden_layers": 4, "moe_intermediate_size": 32, "routed_scaling_factor": 1.7}
_LATENT = _SIZES | {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
# llama.cpp also uses it in the latent norms, where transformers has 1e-6, so it must be small.
_LATENT |= {"rms_norm_eps": 2e-5}
_STRETCHED = _LATENT | {"rope_parameters": _LATENT_YARN, "max_position_embeddings": 1024}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
_ONE_DENSE = {"mlp_layer_types": ["dense"] + ["sparse"] * 3}
# With fewer heads, several keys would score 0, and any of them might be chosen.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 64}
_INDEXED = _INDEXER | _ONE_DENSE
_DELTA = {"head_dim": 16, "num_heads": 4, "short_conv_kernel_size": 3}
_HYPER = {"hc_sinkhorn_iters": 3, "hc_eps": 1e-3, "swiglu_limit": 0.8}

_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
_GRANITE |= {"residual_multiplier": 0.5, "position_embedding_type": "nope"}
_GRANITE |= {"intermediate_size": 32, "mamba_n_groups": 2, "tie_word_embeddings": True}
_GRANITE_LAYERS = {"layer_types": ["mamba", "attention"] * 2}
_NEMOTRON = {"n_groups": 2, "mamba_num_heads": 4, "head_dim": 32, "conv_kernel": 3}
_NEMOTRON_EXPERTS = _NEMOTRON | {"moe_intermediate_size": 32, "routed_scaling_factor": 2.5}
_NEMOTRON_EXPERTS |= {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}
_LLAMA4 = {"attention_chunk_size": 8192, "intermediate_size": 32, "num_experts_per_tok": 1}
_LLAMA4 |= {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "moe_layers": [0, 1, 2, 3]}
_LLAMA4 |= {"layer_types": ["chunked_attention"] * 3 + ["full_attention"]}
_HALF_ROTARY = {"rope_type": "default", "rope_theta": 700.0, "partial_rotary_factor": 0.5}
_GLM_AXES = _HALF_ROTARY | {"mrope_section": [2, 1, 1]}
_STEP_LAYERS = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]

CASES = {
    "deepseek_v2": Case(_STRETCHED | {"topk_method": "greedy", **_ONE_GROUP}),
    "deepseek_v3": Case(_STRETCHED, published=_SIGMOID),
    "deepseek_v32": Case(_STRETCHED | _INDEXED, published=_SIGMOID, publish=_append_predictor),
    "deepseek_v4": Case(
        {
            **_SIZES,
            **_HYPER,
            "num_key_value_heads": 1,
            **{"head_dim": 32, "partial_rotary_factor": 0.25, "o_lora_rank": 32},
            **_INDEXER,
            **{"index_topk": 4, "max_position_embeddings": 1024},
            **{"rope_theta": 700.0, "compress_rope_theta": 3000.0, "rope_parameters": _YARN},
            "layer_types": [
                "sliding_attention",
                "compressed_sparse_attention",
                "heavily_compressed_attention",
                "compressed_sparse_attention",
            ],
            "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        },
        publish=_publish_deepseek_v4,
    ),
    "glm_moe_dsa": Case(
        _LATENT | _INDEXED | {"indexer_types": ["full", "shared", "full", "shared"]},
        publish=_append_predictor,
    ),
    "glm5_next": Case(
        {
            "text_config": {
                **_LATENT,
                **_HYPER,
                **_INDEXED,
                **{
                    "qk_rope_head_dim": 0,
                    "index_head_dim": 32,
                    "index_kpool": 4,
                    "indexer_types": ["full"] * 4,
                },
                **{"linear_conv_kernel_dim": 3, "linear_lower_bound": -3.0},
                "layer_types": ["linear_attention", "full_attention"] * 2,
            }
        },
        publish=_spelled(
            linear_attn_config=_DELTA | {"gate_lower_bound": -3.0},
            mla_use_nope=True,
            first_k_dense_replace=1,
        ),
    ),
    "kimi_linear": Case(
        {
            **_LATENT,
            **_ONE_GROUP,
            **_ONE_DENSE,
            **{"num_experts_per_token": 2, "num_expert_group": 1, "linear_conv_kernel_dim": 3},
            "layer_types": ["linear_attention", "full_attention"] * 2,
        },
        published={
            "linear_attn_config": _DELTA | {"full_attn_layers": [2, 4], "kda_layers": [1, 3]},
            "first_k_dense_replace": 1,
            "moe_router_activation_func": "sigmoid",
        },
        # transformers saves the dense layer under the name of a layer of experts.
        publish=renamed({r"0\.block_sparse_moe": "0.mlp"}),
    ),
    "mistral4": Case(
        _STRETCHED
        | {"head_dim": 64, "qk_rope_head_dim": 32, "rope_parameters": _LATENT_YARN | _MISTRAL_ROPE},
        published={"architectures": ["Mistral3ForConditionalGeneration"]},
    ),
    "minimax_m2": Case({"rotary_dim": 8, "intermediate_size": 32}, published=_SIGMOID),
    "minimax_m3_vl_text": Case(
        {
            "text_config": {
                **_ONE_DENSE,
                **{"num_hidden_layers": 4, "intermediate_size": 32, "shared_intermediate_size": 32},
                "layer_types": None,
                "sparse_attention_config": {"sparse_attention_freq": [0, 1, 1, 1]},
                "index_topk_blocks": 3,
                "rope_parameters": _HALF_ROTARY,
            }
        },
        model_type="minimax_m3_vl",
        publish=_spelled(
            **_SIGMOID,
            n_shared_experts=1,
            moe_layer_freq=[0, 1, 1, 1],
            sparse_attention_config={
                **{"sparse_num_index_heads": 2, "sparse_index_dim": 32, "sparse_topk_blocks": 3},
                **{"sparse_block_size": 4, "sparse_local_block": 1},
                "sparse_attention_freq": [0, 1, 1, 1],
            },
        ),
    ),
    "step3p7": Case(
        {
            "text_config": {
                **_ONE_DENSE,
                **{"num_hidden_layers": 4, "moe_intermediate_size": 32, "share_expert_dim": 64},
                **{"layer_types": _STEP_LAYERS, "sliding_window": 24},
                **{"num_sliding_attention_heads": 6, "moe_router_scaling_factor": 3.0},
                **{"swiglu_limits": [0, 0, 0.4, 0.7], "swiglu_limits_shared": [0, 0, 0, 0.5]},
                "rope_parameters": {
                    "full_attention": _llama3(2.0, 32.0) | {"partial_rotary_factor": 0.5},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
                },
            }
        },
        published=_UNPARSED,
        publish=_spelled(
            "per_layer_config",
            **{"num_attention_groups": 2, "moe_num_experts": 8, "moe_top_k": 2},
            **{"partial_rotary_factors": [0.5, 1.0, 1.0, 0.5], "rope_theta": [700, 90, 90, 700]},
            **{"norm_expert_weight": True, "moe_layers_enum": "1,2,3"},
            attention_other_setting={"num_attention_heads": 6},
        ),
    ),
    "llama4_text": Case(_LLAMA4 | {"rope_parameters": _llama3(16.0, 1.0)}),
    "llama4_maverick": Case(
        {
            **_LLAMA4,
            **{"num_local_experts": 128, "use_qk_norm": False},
            **{"interleave_moe_layer_step": 4, "moe_layers": [3]},
        },
        model_type="llama4_text",
    ),
    "nemotron_h": Case(
        _NEMOTRON | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]},
        published=_UNPARSED,
        publish=_spelled(
            *(
                "layers_block_type",
                "num_experts_per_tok",
                "n_routed_experts",
                "n_group",
                "topk_group",
            ),
            **{"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4},
        ),
    ),
    "nemotron_h_moe": Case(_NEMOTRON_EXPERTS, model_type="nemotron_h"),
    "nemotron_h_latent": Case(_NEMOTRON_EXPERTS | {"moe_latent_size": 32}, model_type="nemotron_h"),
    "granitemoehybrid": Case(_GRANITE, published=_GRANITE_LAYERS),
    "granitemoehybrid_dense": Case(
        _GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 96},
        model_type="granitemoehybrid",
        published=_GRANITE_LAYERS,
    ),
    "bamba": Case(published={"attn_rotary_emb": 8}),
    "lfm2_moe": Case({"moe_intermediate_size": 32, "conv_L_cache": 4}),
    "glm4_moe_lite": Case(_LATENT, published={"first_k_dense_replace": 1, **_SIGMOID}),
    "solar_open": Case(published={"partial_rotary_factor": 1.0}),
    "glm4v": Case({"text_config": {"rope_parameters": _GLM_AXES}}),
    "glm_ocr": Case({"text_config": {"rope_parameters": _GLM_AXES}}),
    "glm4v_moe": Case({"text_config": {"rope_parameters": _GLM_AXES}}),
}
