"""Cases for Llama, Gemma, Qwen and the other dense models. Where the converter drops a setting, a
case has the value of the published models."""

import re

import torch
from safetensors.torch import load_file
from support.gguf_cases import Case, rotary, sections, windows, yarn
from support.gguf_cases.publishing import edit_tensors, edited, renamed

_ALL_HEADS = {"num_key_value_heads": 4}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 8192}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
_GRANITE |= {"residual_multiplier": 0.5}
_GRANITE_SWA = _GRANITE | windows("fssf") | {"layer_rope_theta": [0, 700.0, 700.0, 0]}
_QWEN35 = rotary(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True)
_NO_PREDICTOR = ("--no-mtp",)
_GEMMA4 = windows("sfsf") | {"num_kv_shared_layers": 2, "global_head_dim": 32}
_FACTORS = {"short_factor": [1.0 + n / 8 for n in range(8)], "long_factor": [2.0] * 8}
_HUNYUAN = {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0, "rope_theta": 1e4}


def _ternary(model):
    """The converter rounds BitNet's matrices to three values, and leaves such ones as they are."""
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            weight.copy_(torch.where(weight < 0, -0.125, 0.125))


def _same_for_each_head(model):
    for name, weight in model.named_parameters():
        if ".q_norm." in name or ".k_norm." in name:
            weight.copy_(weight[0].clone())


def _damped(model):
    """Through 25 layers at full strength, rounding errors would grow to near the tolerance."""
    for name, weight in model.named_parameters():
        if ".post_" in name or "_coefs" in name:
            weight.mul_(0.25)


def _with_unused_keys(name, tensor):
    """The published Gemma 3n has key and value weights even in the layers that share others'."""
    yield name, tensor
    if re.search(r"layers\.0\.self_attn\.[kv]_", name):
        yield from ((name.replace(".0.", f".{layer}."), tensor) for layer in range(20, 25))


def _transposed_experts(name, tensor):
    yield name, tensor.mT if ".experts." in name else tensor


def _stack_norms(folder):
    """The converter used to stack the norms of StableLM's heads, and now takes only a stack."""
    tensors = load_file(folder / "model.safetensors")

    def stack(name, tensor):
        owner, _, head = name.partition(".norms.")
        if not head:
            yield name, tensor
        elif head == "0.weight":
            heads = [each for key, each in sorted(tensors.items()) if key.startswith(owner)]
            yield f"{owner}.weight", torch.stack(heads)

    edit_tensors(folder, stack)


CASES = {
    "apertus": Case(rotary(**_LLAMA3, rope_theta=5e5)),
    "arcee": Case(yarn()),
    "bitnet": Case(
        {"hidden_act": "silu", "tie_word_embeddings": True},
        adjust=_ternary,
        publish=renamed({"attn_sub_norm": "inner_attn_ln", "ffn_sub_norm": "ffn_layernorm"}),
    ),
    "chameleon": Case(_ALL_HEADS | {"vocabulary_map": {"<image>": 3}}, adjust=_same_for_each_head),
    "cohere": Case({"logit_scale": 0.4}),
    "cohere_normed": Case({"use_qk_norm": True}, "cohere"),
    "cohere2": Case(windows("sssf"), published={"rotary_pct": 1.0}),
    "exaone4": Case(windows("sssf") | rotary(**_LLAMA3, rope_theta=1e6)),
    "exaone4_small": Case(windows("ffff") | {"sliding_window": None}, "exaone4"),
    "gemma": Case(rotary(rope_theta=1e4)),
    "gemma2": Case(windows("sfsf") | rotary(rope_theta=1e4) | {"query_pre_attn_scalar": 16}),
    "gemma3_text": Case(windows("sssssf") | {"query_pre_attn_scalar": 16}),
    "gemma3n_text": Case(
        {
            # llama.cpp has constants for these sizes, and for the layers that have their own keys.
            **windows("ssssf" * 5),
            **{"num_kv_shared_layers": 5, "hidden_size_per_layer_input": 256, "laurel_rank": 64},
            "intermediate_size": [32] * 25,
            "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 15,
        },
        publish=edited(_with_unused_keys),
        adjust=_damped,
    ),
    "gemma4_text": Case(_GEMMA4),
    "gemma4_unified": Case({"text_config": _GEMMA4}),
    "glm": Case(
        rotary(rope_theta=1e4, partial_rotary_factor=0.5), published={"layernorm_epsilon": 2e-3}
    ),
    "granite": Case(_GRANITE),
    "granitemoe": Case(_GRANITE),
    "granite_swa": Case(_GRANITE_SWA, published={"no_rope_layers": [0, 1, 1, 0]}),
    "granitemoe_swa": Case(_GRANITE_SWA, published={"no_rope_layers": [0, 1, 1, 0]}),
    "granite4_vision": Case(
        {
            "text_config": _GRANITE,
            **{"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
            "spatial_target_layers": [],
        }
    ),
    "hunyuan_v1_dense": Case(rotary(**_HUNYUAN) | {"max_position_embeddings": 2**15}),
    "hunyuan_vl": Case({"text_config": rotary(**_HUNYUAN, mrope_section=[2, 2, 2, 2])}),
    "minicpm3": Case(rotary(rope_theta=1e4)),
    "minicpm3_long": Case(
        rotary(
            rope_theta=1e4, rope_type="longrope", **_FACTORS, original_max_position_embeddings=64
        )
        | {"max_position_embeddings": 64},
        "minicpm3",
    ),
    "mistral": Case({"sliding_window": None}),
    "olmo": Case({"clip_qkv": 1.0}),
    "olmo3": Case(
        {
            **windows("sssf"),
            "max_position_embeddings": 256,
            "rope_parameters": {
                "full_attention": yarn(attention_factor=1.3)["rope_parameters"],
                "sliding_attention": rotary()["rope_parameters"],
            },
        }
    ),
    "paddleocr_vl": Case(sections()),
    "qwen2_vl": Case(sections()),
    "qwen2_5_vl": Case(sections()),
    "qwen3_vl": Case(sections()),
    "qwen3_vl_moe": Case(sections(), publish=edited(_transposed_experts)),
    "qwen3_moe": Case({"norm_topk_prob": True}),
    "qwen3_next": Case(flags=_NO_PREDICTOR),
    "qwen3_5_text": Case(_QWEN35, flags=_NO_PREDICTOR),
    "qwen3_5_moe_text": Case(_QWEN35, flags=_NO_PREDICTOR),
    "smollm3": Case(windows("ffff") | {"no_rope_layers": [1, 1, 1, 0], "sliding_window": None}),
    "stablelm": Case(rotary(rope_theta=1e4, partial_rotary_factor=0.25) | {"use_qkv_bias": True}),
    "stablelm_parallel": Case(
        rotary(rope_theta=1e4, partial_rotary_factor=0.25)
        | {"qk_layernorm": True, "use_parallel_residual": True},
        "stablelm",
        publish=_stack_norms,
    ),
    # The descendants of GPT-2.
    "falcon": Case(rotary(rope_theta=1e4) | {"num_kv_heads": 1, "ffn_hidden_size": 256}),
    "falcon_large": Case(
        rotary(rope_theta=1e4)
        | {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": 256},
        "falcon",
    ),
    "gpt2": Case({"n_positions": 64}, published={"n_ctx": 64}),
    "gpt_bigcode": Case({"n_positions": 64}),
    "gpt_neox": Case(
        rotary(rope_theta=1e4, partial_rotary_factor=0.25), published={"rotary_pct": 0.25}
    ),
    "mpt": Case({"layer_norm_epsilon": 1e-5, "attn_config": {"clip_qkv": 2.0}}),
    "phi": Case(
        rotary(rope_theta=1e4, partial_rotary_factor=0.5) | _ALL_HEADS | {"intermediate_size": 256}
    ),
}
