"""Further mixtures with latent attention and an indexer that picks the keys to attend to."""

import math
from typing import Any

from offload.loading.gguf.families.changes import multiplied_by
from offload.loading.gguf.families.family import Change, Family, Setting, Step, Target
from offload.loading.gguf.families.latent import (
    HYPER_CONNECTION_NAMES,
    HYPER_CONNECTIONS,
    INDEXER,
    INDEXER_NAMES,
    LATENT,
    SHARED_INDEXERS,
    indexer_kinds,
)
from offload.loading.gguf.families.layers import MLP_KINDS, ONE_SWIGLU_LIMIT, per_layer
from offload.loading.gguf.families.settings import SIGMOID, SOFTMAX, shared_expert_width
from offload.loading.gguf.families.windows import has_window, layer_kinds, rotary_base, where
from offload.loading.gguf.metadata import Metadata

_HEADS = "attention.head_count"


def _latent_scale(target: Target) -> float:
    """The model scales a latent state after its norm. The converter works that into the norm."""
    return math.sqrt(target.metadata["embedding_length"] / target.shape[0])


def _dots_rotation(m: Metadata) -> dict[str, Any]:
    bases = {"indexed_attention": rotary_base(m), "sliding_attention": m["rope.freq_base_swa"]}
    return {kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()}


def _mistral_rotation(m: Metadata) -> dict[str, Any]:
    """Its rope_freqs are a learned weight of the model, which acts on top of YaRN."""
    return {
        "rope_type": "yarn",
        "rope_theta": rotary_base(m),
        "factor": m["rope.scaling.factor"],
        "original_max_position_embeddings": m["rope.scaling.original_context_length"],
        "beta_fast": m.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": m.get("rope.scaling.yarn_beta_slow", 1.0),
        "attention_factor": 1.0,
    }


_DOTS_SLIDING: dict[str, Setting] = {
    "swa_num_attention_heads": lambda m: where(m, _HEADS, is_sliding=True),
    "swa_num_key_value_heads": lambda m: where(m, _HEADS, is_sliding=True),
    "swa_q_lora_rank": "attention.q_lora_rank",
    "swa_kv_lora_rank": "attention.kv_lora_rank_swa",
    "swa_head_dim": "attention.key_length_mla_swa",
    "swa_qk_nope_head_dim": lambda m: m["attention.key_length_mla_swa"] - m["rope.dimension_count"],
    "swa_v_head_dim": "attention.value_length_mla_swa",
}
# They repeat the size of the latent state, which is what llama.cpp caches.
_CACHED_SIZES = r"attention\.(key|value)_length(_swa)?"

_LEARNED_FREQUENCIES = Step(
    lambda factors, _: factors.log().neg(), lambda alpha, _: alpha.neg().exp()
)

FAMILIES = {
    "dots3note": Family(
        "dots3_note_text",
        {
            **LATENT,
            **INDEXER,
            **MLP_KINDS,
            **_DOTS_SLIDING,
            "layer_types": layer_kinds(full="indexed_attention"),
            "sliding_window": "attention.sliding_window",
            "num_attention_heads": lambda m: where(m, _HEADS, is_sliding=False),
            "num_key_value_heads": lambda m: where(m, _HEADS, is_sliding=False),
            "head_dim": "attention.key_length_mla",
            "shared_experts_intermediate_size": shared_expert_width,
            "rope_parameters": _dots_rotation,
        },
        (Change("attn_(q|kv)_a_norm", multiplied_by(_latent_scale)),),
        unlisted=tuple(_DOTS_SLIDING),
        names={
            **INDEXER_NAMES,
            "self_attn.k_rope_only_layernorm": "attn_k_norm",
            "self_attn.g_proj": "attn_gate",
        },
        fixed_keys=SIGMOID
        | {"attention.indexer.types": lambda m: ([not each for each in has_window(m)],)},
        inert_keys=_CACHED_SIZES,
    ),
    "mistral-large4": Family(
        "mistral_large4_text",
        {
            **LATENT,
            **INDEXER,
            **MLP_KINDS,
            "indexer_types": indexer_kinds(lambda *_: True),
            "no_rope_layers": lambda m: [*map(int, per_layer(m, "attention.rope_pattern", True))],
            "kv_source_layers": lambda m: per_layer(
                m, "attention.kv_source_map", [*range(m.layers)]
            ),
            "final_logit_softcapping": lambda m: m["final_logit_softcapping"],
            "rope_parameters": _mistral_rotation,
        },
        (Change("rope_freqs", _LEARNED_FREQUENCIES),),
        names={
            **INDEXER_NAMES,
            "rotary_emb.alpha": "rope_freqs.weight",
            "self_attn.softmax_scaling.scale": "attn_ssmax.weight",
            "self_attn.softmax_scaling.bias": "attn_ssmax.bias",
            "self_attn.indexer.softmax_scaling.scale": "indexer.ssmax.weight",
            "self_attn.indexer.softmax_scaling.bias": "indexer.ssmax.bias",
            "self_attn.indexer.q_input_norm": "indexer.q_norm",
        },
        unused=SHARED_INDEXERS,
        fixed_keys={
            **SOFTMAX,
            "expert_weights_norm": (True,),
            "attention.layer_norm_epsilon": (1e-6,),  # of the indexer's norms
            "rope.scaling.type": ("yarn",),
            "rope.scaling.yarn_log_multiplier": (1,),  # It cancels YaRN's own scale.
        },
    ),
    "hy_v4": Family(
        "hy_v4",
        {
            **LATENT,
            **INDEXER,
            **HYPER_CONNECTIONS,
            **MLP_KINDS,
            **ONE_SWIGLU_LIMIT,
            "index_topk": lambda m: m["attention.indexer.top_k"],  # The model always has one.
            "indexer_types": indexer_kinds(lambda *_: True),
            "hc_magnitude": "hyper_connection.magnitude",
        },
        names={
            **INDEXER_NAMES,
            **HYPER_CONNECTION_NAMES,
            **{f"hc_head.hc_{e}": f"output_hc_{e}.weight" for e in ("fn", "base", "scale")},
            "self_attn.gate_proj": "attn_gate",
        },
        unused=SHARED_INDEXERS,
        fixed_keys=SIGMOID,
    ),
}
