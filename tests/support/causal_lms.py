"""A tiny checkpoint of any causal LM type, which keeps each kind of layer that the type has."""

import torch
import transformers
from support.tiny import VOCABULARY, by_name, tiny_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_LAYERS = 4
_MOST_PARAMETERS = 60 * 10**6
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")

# Where the default is a number.
_SIZES = by_name(
    {
        1: "first_k_dense_replace num_dense_layers topk_group attn_layer_offset n_groups",
        2: "attn_layer_period moe_k moe_topk linear_num_key_heads swa_num_key_value_heads "
        "index_n_heads index_num_heads indexer_n_heads o_groups max_window_layers "
        "num_encoder_layers zero_expert_num index_topk_blocks num_global_layers",
        4: "attention_heads linear_num_heads linear_num_value_heads swa_num_attention_heads "
        "num_decoder_attention_heads num_encoder_attention_heads index_block_size",
        8: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
        "mamba_num_heads mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size",
        16: "kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim linear_head_dim dim_head "
        "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim swa_head_dim "
        "kv_channels d_head attention_head_size hidden_size_per_layer_input laurel_rank "
        "global_head_dim adapter_rank o_lora_rank hc_lowrank router_hidden_size index_topk",
        24: "attention_chunk_size attention_window_size sliding_window_size window_size "
        "local_attention keep_window_size",
        32: "q_lora_rank index_head_dim indexer_head_dim qk_head_dim",
        64: "embedding_dim input_embedding_size output_embedding_size pronunciation_embed_dim "
        "shape_embed_dim text_hidden_size",
        96: "d_inner dim_ff feed_forward_size dense_intermediate_size expert_ffn_hidden_size "
        "first_dense_intermediate_size intermediate_size_mlp mlp_dim mlp_only_intermediate_size "
        "moe_shared_expert_intermediate_size shared_experts_intermediate_size "
        "shared_intermediate_size prefix_dense_intermediate_size",
        128: "mamba_d_ssm",
        VOCABULARY: "vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size "
        "decoder_vocab_size",
    }
)
# Also where it is None, which few models can run with.
_REQUIRED = {
    "is_decoder": True,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "head_dim": 16,
    "pad_token_id": 0,
}

_TWO_HYBRIDS = {"layers_block_type": ["linear_attention", "hybrid"] * 2}  # they share weights
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_LOOP = {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1}
_SHARED_KEYS = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_GEMMA3N = _SHARED_KEYS | {
    "num_hidden_layers": 4,
    "intermediate_size": [96] * 4,
    "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0],
}
_NARROW = {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 24}
_DOTS3 = {"head_dim": 32, "per_layer_config": {2: _NARROW}}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_NGRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 200, "split_ngram_parts": 2}
_QWEN4 = _INDEXER | _NGRAMS | {"eos_token_id": 2}

# What a type needs beyond that.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "bailing_hybrid": {"num_expert_group": 2, "num_experts_per_token": 2},
    "blt": {
        "encoder_hash_byte_group_vocab": 200,
        "num_hidden_layers": 4,
        "encoder_config": {"hidden_size_global": 64},
        "decoder_config": {"hidden_size_global": 64},
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 0.5},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "text_config": _DOTS3,
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {"adapter_input_size": 64, "adapter_output_size": 64},
    },
    "dots3_note_text": _DOTS3,
    "gemma3n": {"text_config": _GEMMA3N},
    "gemma3n_text": _GEMMA3N,
    "gemma4_text": _SHARED_KEYS,
    "got_ocr2": {"vision_config": {"output_channels": 16, "image_size": 64}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "inkling2_loop_text": _LOOP,
    "kolibri1_1": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "kv_source_layers": [0, 1, 2, 1],
        "index_pool_size": 32,
        "index_compression": 4,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "num_hidden_layers": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "musicgen": {"num_codebooks": 1, "decoder_start_token_id": 1},
    "musicgen_melody": {"num_codebooks": 1, "decoder_start_token_id": 1},
    "qwen4_exp": {"text_config": _QWEN4},
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe": {"text_config": _QWEN4},
    "qwen4_moe_text": _QWEN4,
    "reformer": {"axial_pos_embds_dim": [16, 48], "hash_seed": 0},
    "xlstm": {"qk_dim_factor": 1.0, "hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _TWO_HYBRIDS | {"attention_hidden_size": 128},
    "zamba2": _TWO_HYBRIDS | {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}

# The types that transformers may be unable to run as text models, and why.
_ASSISTS = "it takes another model's states, not tokens"
UNRUNNABLE = {
    "gemma3n": "its vision tower needs timm",
    "gemma4_assistant": _ASSISTS,
    "gemma4_unified_assistant": _ASSISTS,
}


def write_causal_lm(folder, model_type, refine=lambda config: {}):
    """Returns the class. Whatever starts as a constant is made random, so that a lost one shows.
    `refine` gives more settings, as for `tiny_config`."""
    build, overrides = transformers.AutoModelForCausalLM.from_config, OVERRIDES.get(model_type, {})
    if model_type.startswith("musicgen"):  # the class takes only the decoder's config
        build = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
        model_type = build.config_class
    config = tiny_config(model_type, lambda each: small_settings(each) | refine(each), **overrides)
    with torch.device("meta"):
        sizes = {name: each.numel() for name, each in build(config).named_parameters()}
    if sum(sizes.values()) > _MOST_PARAMETERS:
        raise ValueError(f"It is not tiny: {max(sizes, key=sizes.get)} has {max(sizes.values())}.")
    torch.manual_seed(0)
    model = build(config)
    learned = {each.data_ptr() for each in model.parameters() if each.requires_grad}
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.numel():
            is_constant = tensor.min() == tensor.max()
            if tensor.data_ptr() in learned or is_constant:
                tensor.add_(torch.randn_like(tensor), alpha=0.2 if tensor.ndim < 2 else 0.05)
    model.to(torch.bfloat16).save_pretrained(folder)
    return type(model)


def small_settings(config):
    defaults = config.to_dict()
    settings = {name: _SIZES[name] for name in _SIZES if type(defaults.get(name)) is int}
    settings |= {name: _REQUIRED[name] for name in _REQUIRED if name in defaults}
    if "kv_lora_rank" in defaults:  # latent attention has a key for each head
        settings["num_key_value_heads"] = 4
    return settings | _few_layers(defaults)


def _few_layers(defaults):
    """The first layer of each kind, the last, and then the earliest of the rest."""
    count = next((name for name in _LAYER_COUNTS if type(defaults.get(name)) is int), None)
    if count is None:
        return {}
    total = defaults[count]
    lists = {n: each for n, each in defaults.items() if type(each) is list and len(each) == total}
    kinds = [str([each[index] for each in lists.values()]) for index in range(total)]
    kept = {kinds.index(kind) for kind in kinds} | {total - 1}
    rest = [index for index in range(total) if index not in kept]
    kept = sorted([*kept, *rest[: max(0, _LAYERS - len(kept))]])
    return {count: len(kept)} | {n: [each[index] for index in kept] for n, each in lists.items()}
