"""Tiny models of each GGUF family, which make_samples.py has llama.cpp convert."""

import lzma
from pathlib import Path

import gguf
import transformers
from support.gguf_cases import fill_by_name
from support.tiny import tiny_config

SAMPLES = Path(__file__).parents[1] / "loading/gguf/samples"
VOCABULARY = 320

_SMALL = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": VOCABULARY}
_SPARSE = {"moe_intermediate_size": 32}
_SHARED = _SPARSE | {"shared_expert_intermediate_size": 64}
_GROUPED = _SPARSE | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LATENT = _GROUPED | {
    **{"num_key_value_heads": 4, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 16},
    **{"qk_rope_head_dim": 8, "num_experts_per_tok": 2, "routed_scaling_factor": 1.5},
    "max_position_embeddings": 256,
    "rope_parameters": _YARN | {"rope_theta": 1e4, "mscale": 0.7, "mscale_all_dim": 0.7},
}
_LINEAR = {
    **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 32},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"low_freq_factor": 1.0, "original_max_position_embeddings": 8192}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_GEMMA4 = {
    **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY,
    },
}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
_LONGROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}

# A sample's name: its model type, and its settings.
FAMILIES = {
    "llama": ("llama", {"rope_parameters": _LLAMA3, "max_position_embeddings": 2**17}),
    "llama_fused": (
        "llama",
        {
            **{"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
            "rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 64},
        },
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "ministral3": ("ministral3", {}),
    "mixtral": ("mixtral", {}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | {"residual_multiplier": 0.5}),
    "qwen2": (
        "qwen2",
        {"rope_parameters": _YARN | {"rope_theta": 1e6}, "max_position_embeddings": 256},
    ),
    "qwen2moe": ("qwen2_moe", _SHARED),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "head_dim": 16}),
    "qwen3moe": ("qwen3_moe", _SPARSE | {"norm_topk_prob": True}),
    "qwen3next": ("qwen3_next", _SHARED | _LINEAR),
    "qwen35": ("qwen3_5_text", _LINEAR),
    "qwen35moe": ("qwen3_5_moe_text", _SHARED | _LINEAR),
    "qwen35moe_fused": ("qwen3_5_moe_text", _SHARED | _LINEAR),
    "gpt_oss": ("gpt_oss", {}),
    "glm4moe": ("glm4_moe", _GROUPED | {"use_qk_norm": True, "attention_bias": True}),
    "deepseek_v2": (
        "deepseek_v2",
        _LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": ("deepseek_v3", _LATENT | {"q_lora_rank": 32}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 8}),
    "gemma3": (
        "gemma3_text",
        {"query_pre_attn_scalar": 8, "num_hidden_layers": 6, "rope_parameters": _GEMMA3_ROPE},
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | _SPARSE
        | {
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "phi3": (
        "phi3",
        {
            **{"rope_parameters": _LONGROPE, "original_max_position_embeddings": 32},
            **{"max_position_embeddings": 128, "num_key_value_heads": 4},
        },
    ),
    "olmoe": ("olmoe", {}),
    "smollm3": ("smollm3", {}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_positions": 64, "n_ctx": 64}),
}

_MAMBA = {"mamba_n_heads": 1, "mamba_d_head": 64, "mamba_d_state": 8}
_GRANITE4 = {
    **_GRANITE,
    **_MAMBA,
    **{"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    **{"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 32},
}
_DENSE_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32}
_DENSE_LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}

# These have only a float32 sample. Each is opened with its config, and the first also alone.
RELATIVES = {
    "granite4": ("granitemoehybrid", _GRANITE4),
    "granitemoeshared": ("granitemoeshared", _GRANITE | {"shared_intermediate_size": 64}),
    "youtu": ("youtu", _DENSE_LATENT),
}
CONVERTED = {
    **{
        name: (name, {})
        for name in (
            *("arcee", "cohere", "ernie4_5", "glm", "gpt_bigcode", "hunyuan_v1_dense", "jais2"),
            *("olmo", "olmo2", "phi", "seed_oss", "stablelm", "starcoder2"),
        )
    },
    **{name: (name, _WINDOWS) for name in ("exaone4", "granite_swa", "olmo3")},
    "cohere2": ("cohere2", _WINDOWS | {"rotary_pct": 1.0}),
    "cohere2_moe": ("cohere2_moe", _WINDOWS),
    "dots1": (
        "dots1",
        _GROUPED | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    ),
    "exaone_moe": ("exaone_moe", _WINDOWS | _SPARSE),
    "hunyuan_v1_moe": (
        "hunyuan_v1_moe",
        {
            "num_experts": 4,
            "moe_intermediate_size": [32] * 2,
            "moe_topk": [2] * 2,
            "num_shared_expert": [1] * 2,
        },
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
    "mellum": ("mellum", _WINDOWS | _SPARSE),
    "minicpm3": ("minicpm3", _DENSE_LATENT),
    "nemotron": ("nemotron", {"num_key_value_heads": 2}),
}


# What llama.cpp's logits are recorded for: a sample, and changes to its keys.
_UNRECORDED = ("deepseek_v2", "gpt2", "olmoe", "smollm3")
VARIANTS = {name: (name, {}) for name in FAMILIES if name not in _UNRECORDED} | {
    "deepseek_v3": ("deepseek_v3", {"deepseek2.expert_gating_func": 2}),
    "yarn's unread key": ("qwen2", {"qwen2.rope.scaling.yarn_attn_factor": 0.5}),
    "yarn, scaled": ("qwen2", {"qwen2.rope.scaling.attn_factor": 0.5}),
    **{
        kind: (name, {"general.architecture": kind, f"{kind}.rope.dimension_sections": sections})
        for kind, name, sections in (
            ("qwen2vl", "qwen2", [2, 1, 1, 0]),
            ("qwen3vl", "qwen3", [4, 2, 2, 0]),
            ("qwen3vlmoe", "qwen3moe", [2, 1, 1, 0]),
        )
    },
}


def variant(folder, name):
    source, keys = VARIANTS[name]
    path = sample(folder, source)
    return rewrite(path, folder / "variant.gguf", keys=keys) if keys else path


def tiny_model(name, **overrides):
    model_type, settings = (FAMILIES | RELATIVES | CONVERTED)[name]
    known = tiny_config(model_type).to_dict()
    small = {key: value for key, value in _SMALL.items() if key in known}
    config = tiny_config(model_type, **small | settings | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    return with_known_weights(model)


def with_known_weights(model):
    tensors = dict(model.named_parameters())
    tensors |= {
        key: each
        for key, each in model.named_buffers()
        if key.endswith(("score_correction_bias", "scalar"))
    }
    fill_by_name(tensors)
    return model.eval().requires_grad_(False)


def sample(folder, name, kind="F32"):
    path = folder / f"{name}-{kind}.gguf"
    path.write_bytes(lzma.decompress((SAMPLES / f"{path.name}.xz").read_bytes()))
    return path


def rewrite(source, target, change=None, keys=None, **options):
    """With the gguf package. `change` edits the tensors, a dict of (array, type), in place."""
    reader, keys = gguf.GGUFReader(source), keys or {}
    before = reader.fields["general.architecture"].contents()
    keys = dict(keys)
    architecture = keys.pop("general.architecture", before)
    writer = gguf.GGUFWriter(target, architecture, **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in keys:
            key = architecture + key[len(before) :] if key.startswith(f"{before}.") else key
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in keys.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {each.name: (each.data, each.tensor_type) for each in reader.tensors}
    if change:
        change(tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def dequantize(tensors):
    for name, (data, kind) in tensors.items():
        tensors[name] = gguf.dequantize(data, kind), gguf.GGMLQuantizationType.F32


def write_vocabulary(path, splitting, tokens, merges):
    """Its first tokens are the start, the end, and one that is added but not special."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokens)
    writer.add_token_types([3, 3, 4] + [1] * (len(tokens) - 3))
    writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


SENTENCEPIECES = ("mistral", "gemma3", "gemma4", "sarvam-moe", "domyn-small")


def sentencepiece_sample(folder, name):
    if name in FAMILIES:
        return sample(folder, name)
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": name}
    if name == "domyn-small":
        keys["tokenizer.ggml.metaspace.prepend_scheme"] = "first"
    return rewrite(sample(folder, "gemma4"), folder / "relabelled.gguf", keys=keys)
