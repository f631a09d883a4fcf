"""A tiny Qwen4, which make_qwen4_samples.py has llama.cpp convert."""

import transformers
from support.gguf_models import VOCABULARY, with_known_weights
from support.tiny import tiny_config
from support.versions import require_type

_SETTINGS = {
    **{"hidden_size": 32, "head_dim": 32, "vocab_size": VOCABULARY, "eos_token_id": 4},
    **{"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    **{"layer_types": ["linear_attention", "indexed_attention"], "output_gate_type": "sigmoid"},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6, "hc_count": 2, "hc_lowrank": 32},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16},
    **{"indexer_budget": 8, "indexer_compress_ratio": 2},
    **{"ple_layer_ids": [1], "ple_embed_dim": 128, "heads_per_ngram": 2, "seed": 7},
    **{"ngram_vocab_size_base": 50, "split_ngram_parts": 2},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
        **{"mrope_section": [2, 1, 1], "mrope_interleaved": True},
    },
}


def tiny_qwen4(model_type="qwen4_exp_text"):
    require_type(model_type)
    config = tiny_config(model_type, **_SETTINGS)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    return with_known_weights(model)
