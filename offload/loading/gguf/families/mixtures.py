"""The mixtures with grouped-query attention of OpenAI, Meta, MiniMax and StepFun."""

from typing import Any

from offload.loading.gguf.families.changes import NORMS_PLUS_ONE, TRANSPOSED, alternating_by_expert
from offload.loading.gguf.families.family import Allowed, Change, Family, Setting
from offload.loading.gguf.families.layers import MLP_KINDS, indexed_attention, per_layer
from offload.loading.gguf.families.llama3_rope import llama3_rope
from offload.loading.gguf.families.settings import (
    EXPERTS,
    PARTLY_ROTARY,
    SIGMOID,
    dense_layers,
    head_size,
    shared_expert_width,
    unless_zero,
    windowed,
    windows,
)
from offload.loading.gguf.metadata import Metadata

_LLAMA4_CHUNK = 8192
_MAVERICKS_EXPERTS = 128


def _has_chunks(m: Metadata) -> bool:
    """MobileLLM has Llama 4's architecture without chunks, which its file says by a window of 0."""
    return m.get("attention.sliding_window") != 0


def _llama4_rotating_layers(m: Metadata) -> list[int]:
    usual = [(layer + 1) % 4 != 0 or not _has_chunks(m) for layer in range(m.layers)]
    return [int(each) for each in per_layer(m, "attention.rope_pattern", usual)]


def _minimax_attention_kinds(m: Metadata) -> list[str]:
    usual = [layer >= m.get("leading_dense_block_count", 0) for layer in range(m.layers)]
    is_indexed = per_layer(m, "attention.indexer.types", usual)
    indexed = indexed_attention("minimax_m3_sparse")
    return [indexed if each else "full_attention" for each in is_indexed]


def _step_heads(has_window: bool) -> Setting:
    def read(m: Metadata) -> int:
        layers = [layer for layer, each in enumerate(windowed(m, 0)) if each is has_window]
        return m.uniform("attention.head_count", layers)

    return read


def _step_rope(m: Metadata) -> dict[str, Any]:
    """Its layers without a window rotate half of a head. The factors are those of that half,
    padded with 1, or the same rule's for a whole head."""
    base, local_base = (float(m.get(f"rope.freq_base{each}", 1e4)) for each in ("", "_swa"))
    full = {"rope_type": "default", "rope_theta": base, "partial_rotary_factor": 0.5}
    factors, count = m.factors("rope_freqs.weight") or [], head_size(m) // 4
    if set(factors[count:]) == {1}:
        factors = factors[:count]
    if set(factors) - {1}:
        if (scaling := llama3_rope(factors, base, m["context_length"] // 2)) is None:
            raise ValueError("its rope_freqs do not follow Llama 3's rule")
        full |= scaling
    local = {"rope_type": "default", "rope_theta": local_base}
    return {"full_attention": full, "sliding_attention": local}


_EXPERTS: dict[str, Setting] = EXPERTS | {"intermediate_size": "expert_feed_forward_length"}
_NORMALIZED_SIGMOID: dict[str, Allowed] = SIGMOID | {"expert_weights_norm": (True,)}

FAMILIES = {
    "gpt-oss": Family(
        "gpt_oss",
        _EXPERTS | windows(2, 128),
        rope={"truncate": lambda m: m.get("rope.scaling.yarn_truncate", False)},
        split={"ffn_gate_up_exps": alternating_by_expert("ffn_gate_exps", "ffn_up_exps")},
    ),
    "llama4": Family(
        "llama4_text",
        {
            **_EXPERTS,
            "intermediate_size_mlp": "feed_forward_length",
            "interleave_moe_layer_step": "interleave_moe_layer_step",
            "moe_layers": lambda m: sorted(set(range(m.layers)) - set(dense_layers(m))),
            "no_rope_layers": _llama4_rotating_layers,
            # No file states these, so they are llama.cpp's.
            "attention_chunk_size": lambda m: _LLAMA4_CHUNK if _has_chunks(m) else None,
            "attn_temperature_tuning": _has_chunks,
            "use_qk_norm": lambda m: m.get("expert_count") != _MAVERICKS_EXPERTS,
        },
        (Change("ffn_(gate_up|down)_exps", TRANSPOSED),),
        names={
            **{f"feed_forward.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
            **{
                f"feed_forward.shared_expert.{each}_proj": f"ffn_{each}_shexp"
                for each in ("gate", "up", "down")
            },
            "feed_forward.router": "ffn_gate_inp",
            "feed_forward.experts.gate_up_proj": "ffn_gate_up_exps.weight",
            "feed_forward.experts.down_proj": "ffn_down_exps.weight",
        },
        fixed_keys={"attention.sliding_window": (0, _LLAMA4_CHUNK)},
    ),
    "minimax-m2": Family(
        "minimax_m2",
        _EXPERTS,
        rope=PARTLY_ROTARY,
        names={"mlp.e_score_correction_bias": "exp_probs_b.bias"},
        fixed_keys=_NORMALIZED_SIGMOID,
    ),
    "minimax-m3": Family(
        "minimax_m3_vl_text",
        {
            **_EXPERTS,
            **MLP_KINDS,
            "dense_intermediate_size": "feed_forward_length",
            "shared_intermediate_size": shared_expert_width,
            "routed_scaling_factor": unless_zero("expert_weights_scale", 1.0),
            "rotary_dim": "rope.dimension_count",
            "layer_types": _minimax_attention_kinds,
            "index_n_heads": "attention.indexer.head_count",
            "index_head_dim": "attention.indexer.key_length",
            "index_topk_blocks": "attention.indexer.top_k",
            "index_block_size": "attention.indexer.block_size",
            "index_local_blocks": "attention.indexer.local_blocks",
        },
        NORMS_PLUS_ONE,
        PARTLY_ROTARY,
        names={
            "mlp.gate_up_proj": "ffn_gate_up",
            "mlp.shared_experts.gate_up_proj": "ffn_gate_up_shexp",
            **{
                f"self_attn.indexer.{each}": f"indexer.{each}"
                for each in ("q_proj", "k_proj", "q_norm", "k_norm")
            },
        },
        fixed_keys=_NORMALIZED_SIGMOID,
    ),
    "step35": Family(
        "step3p5",
        {
            **windows(0),
            **MLP_KINDS,
            "num_attention_heads": _step_heads(has_window=False),
            "num_sliding_attention_heads": _step_heads(has_window=True),
            "n_routed_experts": "expert_count",
            "num_experts_per_tok": "expert_used_count",
            "moe_intermediate_size": "expert_feed_forward_length",
            "share_expert_dim": shared_expert_width,
            "moe_router_scaling_factor": unless_zero("expert_weights_scale", 1.0),
            "swiglu_limits": lambda m: per_layer(m, "swiglu_clamp_exp", 0),
            "swiglu_limits_shared": lambda m: per_layer(m, "swiglu_clamp_shexp", 0),
            "rope_parameters": _step_rope,
            "pad_token_id": lambda m: m.get("tokenizer.ggml.padding_token_id", 1),  # it needs one
        },
        NORMS_PLUS_ONE,
        names={"self_attn.g_proj": "attn_gate"},
        fixed_keys=_NORMALIZED_SIGMOID,
        inert_keys="moe_every_n_layers",  # The layers that have a router say the same.
    ),
}
