"""The generations of Gemma."""

from dataclasses import replace
from statistics import NormalDist

from offload.loading.gguf.families.changes import NORMS_PLUS_ONE
from offload.loading.gguf.families.family import Family, Setting
from offload.loading.gguf.families.layers import per_layer
from offload.loading.gguf.families.settings import (
    has,
    head_size,
    heads,
    unless_zero,
    windowed,
    windows,
)
from offload.loading.gguf.metadata import Metadata


def _query_scalar(layers_of_27b: int) -> Setting:
    """Returns Gemma's query scalar, which no file states: the head size, but for 27B models."""
    return lambda m: (
        m["embedding_length"] // heads(m) if m.layers == layers_of_27b else head_size(m)
    )


def _gemma4_layers(m: Metadata, has_window: bool) -> list[int]:
    return [layer for layer, each in enumerate(windowed(m, 6)) if each is has_window]


def _gemma4_key_heads(has_window: bool) -> Setting:
    return lambda m: m.uniform("attention.head_count_kv", _gemma4_layers(m, has_window))


def _gemma4_widths(m: Metadata) -> list[int]:
    widths = m["feed_forward_length"]
    return widths if isinstance(widths, list) else [widths]


def _per_layer_vocabulary(m: Metadata) -> int:
    name = "per_layer_token_embd.weight"
    return m.shape_of(name if name in m.tensors else "token_embd.weight")[0]


def _gemma3n_sparsity(m: Metadata) -> list[float]:
    """The file has each layer's cut-off in standard deviations, and the config its quantile."""
    cutoffs = per_layer(m, "activation_sparsity_scale")
    return [round(NormalDist().cdf(each), 7) for each in cutoffs]


_GEMMA = Family("gemma", changes=NORMS_PLUS_ONE)

FAMILIES = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA.adding(
        "gemma2",
        **windows(2, 4096),
        attn_logit_softcapping=lambda m: m.get("attn_logit_softcapping", 50.0) or None,
        final_logit_softcapping=lambda m: m.get("final_logit_softcapping", 30.0) or None,
        query_pre_attn_scalar=_query_scalar(46),
    ),
    "gemma3": replace(_GEMMA, local_rope_base=1e4, always_states_window=True).adding(
        "gemma3_text",
        **windows(6),
        final_logit_softcapping=unless_zero("final_logit_softcapping", None),
        query_pre_attn_scalar=_query_scalar(62),
    ),
    "gemma3n": Family(
        "gemma3n_text",
        {
            **windows(5),
            "intermediate_size": lambda m: per_layer(m, "feed_forward_length"),
            "num_kv_shared_layers": lambda m: int(m["attention.shared_kv_layers"]),
            "hidden_size_per_layer_input": "embedding_length_per_layer_input",
            "vocab_size_per_layer_input": _per_layer_vocabulary,
            "final_logit_softcapping": lambda m: m.get("final_logit_softcapping", 30.0) or None,
            "altup_active_idx": "altup.active_idx",
            "altup_num_inputs": "altup.num_inputs",
            "laurel_rank": lambda m: m.shape_of("laurel_l.weight")[0],
            "activation_sparsity_pattern": _gemma3n_sparsity,
        },
        local_rope_base=1e4,
        names={
            "altup_projections.*": "altup_proj",
            "altup_unembed_projections.*": "altup_unembd_proj",
            "altup.correct_output_scale": "altup_correct_scale.weight",
            "altup.correction_coefs": "altup_correct_coef",
            "altup.prediction_coefs": "altup_predict_coef",
            "altup.modality_router": "altup_router",
            "altup.router_norm": "altup_router_norm",
            "laurel.linear_left": "laurel_l",
            "laurel.linear_right": "laurel_r",
            "laurel.post_laurel_norm": "laurel_post_norm",
        },
    ),
    "gemma4": Family(
        "gemma4_text",
        {
            **windows(6),
            "head_dim": "attention.key_length_swa",
            "global_head_dim": "attention.key_length",
            "num_key_value_heads": _gemma4_key_heads(has_window=True),
            "num_global_key_value_heads": _gemma4_key_heads(has_window=False),
            "intermediate_size": lambda m: _gemma4_widths(m)[0],
            "use_double_wide_mlp": lambda m: len(set(_gemma4_widths(m))) > 1,
            "attention_k_eq_v": lambda m: any(
                f"blk.{layer}.attn_v.weight" not in m.tensors
                for layer in _gemma4_layers(m, has_window=False)[:1]
            ),
            "num_kv_shared_layers": "attention.shared_kv_layers",
            "hidden_size_per_layer_input": lambda m: m.get("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": _per_layer_vocabulary,
            "final_logit_softcapping": unless_zero("final_logit_softcapping", None),
            "enable_moe_block": has("ffn_gate_inp.weight"),
            "num_experts": "expert_count",
            "top_k_experts": "expert_used_count",
            "moe_intermediate_size": "expert_feed_forward_length",
        },
        local_rope_base=1e4,
        always_states_window=True,
        unlisted=("global_head_dim", "num_global_key_value_heads"),
    ).made_from("gemma4_text", "gemma4_unified_text"),
}
