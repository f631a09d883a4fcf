"""The mixtures with DeepSeek's latent attention, whose keys and values share a low-rank state."""

import math
from collections.abc import Callable
from typing import Any

import torch

from offload.loading.gguf.families.family import Allowed, Family, Setting, Shapes, Split, Target
from offload.loading.gguf.families.layers import (
    MLP_KINDS,
    ONE_SWIGLU_LIMIT,
    indexed_attention,
    kinds,
    per_layer,
)
from offload.loading.gguf.families.settings import GROUPED_EXPERTS, SIGMOID, SOFTMAX
from offload.loading.gguf.metadata import Metadata

_GLM_5_2_CONTEXT = 2**20
_MISTRAL_GROWTH = 0.1  # Mistral 4's own. The converter loses it unless it reads Mistral's format.
_DEEPSEEK_V3 = {"embedding_length": 7168, "expert_count": 256, "vocab_size": 129280}


def _unrotated_size(m: Metadata) -> int:
    return m.get("attention.key_length_mla", m["attention.key_length"]) - m["rope.dimension_count"]


def _yarn_strength(m: Metadata) -> float | None:
    """The converter stores a tenth of YaRN's `mscale_all_dim`."""
    stored = m.get("rope.scaling.yarn_log_multiplier")
    return None if stored is None else round(stored * 10, 6)


def _original_context(m: Metadata) -> int:
    return m.get("rope.scaling.original_context_length") or m["context_length"]


def _deepseek2_type(m: Metadata) -> str:
    """Mistral's mixtures have this architecture if they were converted from Mistral's format."""
    if m.has_tensor("exp_probs_b.bias"):
        return "deepseek_v3"
    return "mistral4" if m.get("attention.temperature_scale") else "deepseek_v2"


def _grouping(key: str, of_deepseek_v3: int) -> Setting:
    """Files from before late 2025 state no groups of experts. Those of DeepSeek-V3 and R1, which
    choose among the best groups only, are known by their sizes."""

    def read(m: Metadata) -> int:
        is_v3 = all(m.get(name) == size for name, size in _DEEPSEEK_V3.items())
        return m.get(key, of_deepseek_v3 if is_v3 else 1) or 1

    return read


def _if_mistral(setting: Callable[[Metadata], Any]) -> Setting:
    return lambda m: setting(m) if _deepseek2_type(m) == "mistral4" else None


def indexer_kinds(has_own: Callable[[Metadata, int], bool]) -> Setting:
    """A layer runs its own indexer, or shares the choice of the last one that did. `has_own` is
    llama.cpp's rule for a file that does not say."""

    def read(m: Metadata) -> list[str]:
        usual = [has_own(m, layer) for layer in range(m.layers)]
        stated = per_layer(m, "attention.indexer.types", usual)
        return ["full" if each else "shared" for each in stated]

    return read


def _glm_has_indexer(m: Metadata, layer: int) -> bool:
    return m["context_length"] < _GLM_5_2_CONTEXT or layer < 2 or layer % 4 == 2


def _joined_filters(tensors: list[Any], target: Target) -> torch.Tensor | None:
    width = target.shape[-1]
    if any(each.shape[-1] != width for each in tensors):
        return None
    return torch.cat([each.view(-1, width) for each in tensors])


def _cut_filters(tensor: torch.Tensor, _: Target, shapes: Shapes | None) -> list[Any] | None:
    return [*tensor.flatten().split([*map(math.prod, shapes)])] if shapes else None


LATENT: dict[str, Setting] = {
    **GROUPED_EXPERTS,
    "num_key_value_heads": "attention.head_count",
    "head_dim": "rope.dimension_count",
    "q_lora_rank": lambda m: m.get("attention.q_lora_rank") or None,
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "qk_nope_head_dim": _unrotated_size,
    "v_head_dim": lambda m: m.get("attention.value_length_mla", m.get("attention.value_length")),
}
_YARN: dict[str, Setting] = {"mscale": _yarn_strength, "mscale_all_dim": _yarn_strength}
_MISTRAL_ROPE: dict[str, Callable[[Metadata], Any]] = {
    "partial_rotary_factor": lambda _: 1.0,  # of `head_dim`, which is the rotated part alone
    # The queries grow by a step each time that the position passes the original context.
    "llama_4_scaling_beta": lambda m: m.get("attention.temperature_scale", _MISTRAL_GROWTH),
    "original_max_position_embeddings": _original_context,
}
_GROWTH_STEP: dict[str, Allowed] = {
    "attention.temperature_length": lambda m: (_original_context(m),)
}

INDEXER: dict[str, Setting] = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
INDEXER_NAMES = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
}
SHARED_INDEXERS = r"indexer[._].*"  # A layer that shares another's choice may still store its own.

HYPER_CONNECTIONS: dict[str, Setting] = {
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
}
HYPER_CONNECTION_NAMES = {
    f"{part}_hc.{each}": f"hc_{part}_{each}.weight"
    for part in ("attn", "ffn")
    for each in ("fn", "base", "scale")
}

# Kimi's delta attention, which is the gated delta rule with a gate for each channel.
_DELTA: dict[str, Setting] = {
    "linear_head_dim": "kda.head_dim",
    "linear_num_heads": lambda m: m.shape_of("ssm_beta.weight")[0],
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}
_DELTA_NAMES = {
    "self_attn.conv1d": "ssm_conv1d",
    "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
    "self_attn.forget_gate.A_log": "ssm_a",
    **{f"self_attn.forget_gate.f_{each}_proj": f"ssm_f_{each}" for each in "ab"},
    **{f"self_attn.g_{each}_proj": f"ssm_g_{each}" for each in "ab"},
    "self_attn.b_proj": "ssm_beta",
    "self_attn.o_norm": "ssm_norm",
}
_DELTA_FILTERS = {
    "ssm_conv1d": Split(tuple(f"ssm_conv1d_{e}" for e in "qkv"), _joined_filters, _cut_filters)
}
_NO_ROTATION = r"rope\.freq_base"

FAMILIES = {
    "deepseek2": Family(
        _deepseek2_type,
        LATENT
        | {
            "n_group": _grouping("expert_group_count", 8),
            "topk_group": _grouping("expert_group_used_count", 4),
            "topk_method": lambda m: (
                "group_limited_greedy" if m.get("expert_group_count", 1) > 1 else "greedy"
            ),
        },
        rope=_YARN | {name: _if_mistral(each) for name, each in _MISTRAL_ROPE.items()},
        fixed_keys={
            **_GROWTH_STEP,
            "expert_gating_func": lambda m: (0, 2 if _deepseek2_type(m) == "deepseek_v3" else 1),
            "expert_weights_norm": lambda m: (False, _deepseek2_type(m) != "deepseek_v2"),
        },
    ).made_from("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2", "mistral4", "youtu"),
    "mistral4": Family(
        "mistral4", LATENT, rope={**_YARN, **_MISTRAL_ROPE}, fixed_keys=SOFTMAX | _GROWTH_STEP
    ),
    "deepseek32": Family(
        "deepseek_v32", LATENT | INDEXER, rope=_YARN, names=INDEXER_NAMES, fixed_keys=SIGMOID
    ),
    "glm-dsa": Family(
        "glm_moe_dsa",
        LATENT | INDEXER | {"indexer_types": indexer_kinds(_glm_has_indexer)},
        rope=_YARN,
        names=INDEXER_NAMES,
        unused=SHARED_INDEXERS,
        fixed_keys=SIGMOID,
    ),
    "kimi-linear": Family(
        "kimi_linear",
        {
            **LATENT,
            **_DELTA,
            **MLP_KINDS,
            "layer_types": kinds("full_attention", ssm_beta="linear_attention"),
            "num_local_experts": "expert_count",
            "norm_topk_prob": True,
        },
        names=_DELTA_NAMES,
        split=_DELTA_FILTERS,
        fixed_keys=SIGMOID | {"expert_weights_norm": (True,)},
        inert_keys=_NO_ROTATION,
    ),
    "glm5-next": Family(
        "glm5_next_text",
        {
            **LATENT,
            **_DELTA,
            **INDEXER,
            **HYPER_CONNECTIONS,
            **MLP_KINDS,
            **ONE_SWIGLU_LIMIT,
            "layer_types": kinds(
                indexed_attention("deepseek_sparse_attention"), ssm_beta="linear_attention"
            ),
            "linear_lower_bound": lambda m: m.get("kda.gate_lower_bound"),
            "indexer_types": indexer_kinds(lambda *_: True),
            "index_kpool": "attention.indexer.kpool",
            "index_kpool_always_select_tail": "attention.indexer.kpool_select_tail",
        },
        names={
            **_DELTA_NAMES,
            **INDEXER_NAMES,
            **HYPER_CONNECTION_NAMES,
            "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
            "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
        },
        split=_DELTA_FILTERS,
        unused=SHARED_INDEXERS,
        fixed_keys=SIGMOID,
        inert_keys=_NO_ROTATION,
    ),
}
