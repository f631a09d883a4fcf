"""The mixtures of OpenAI, Z.ai and DeepSeek."""

from offload.loading.gguf.families.changes import alternating_by_expert
from offload.loading.gguf.families.family import Family
from offload.loading.gguf.families.settings import (
    EXPERTS,
    GROUPED_EXPERTS,
    PARTLY_ROTARY,
    SIGMOID,
    has,
    windows,
)
from offload.loading.gguf.metadata import Metadata


def _latent_key_size(m: Metadata) -> int:
    return m.get("attention.key_length_mla", m["attention.key_length"]) - m["rope.dimension_count"]


def _deepseek_strength(m: Metadata) -> float | None:
    """The converter stores a tenth of YaRN's `mscale_all_dim`."""
    stored = m.get("rope.scaling.yarn_log_multiplier")
    return None if stored is None else round(stored * 10, 6)


def _has_biased_router(m: Metadata) -> bool:
    return m.has_tensor("exp_probs_b.bias")


FAMILIES = {
    "gpt-oss": Family(
        "gpt_oss",
        EXPERTS | windows(2, 128) | {"intermediate_size": "expert_feed_forward_length"},
        rope={"truncate": lambda m: m.get("rope.scaling.yarn_truncate", False)},
        split={"ffn_gate_up_exps": alternating_by_expert("ffn_gate_exps", "ffn_up_exps")},
    ),
    "glm4moe": Family(
        "glm4_moe",
        GROUPED_EXPERTS | {"use_qk_norm": has("attn_q_norm.weight")},
        rope=PARTLY_ROTARY,
        fixed_keys=SIGMOID,
    ).made_from("glm4_moe", "solar_open"),
    "deepseek2": Family(
        lambda m: "deepseek_v3" if _has_biased_router(m) else "deepseek_v2",
        GROUPED_EXPERTS
        | {
            "num_key_value_heads": "attention.head_count",
            "head_dim": "rope.dimension_count",
            "q_lora_rank": lambda m: m.get("attention.q_lora_rank") or None,
            "kv_lora_rank": "attention.kv_lora_rank",
            "qk_rope_head_dim": "rope.dimension_count",
            "qk_nope_head_dim": _latent_key_size,
            "v_head_dim": lambda m: m.get(
                "attention.value_length_mla", m["attention.value_length"]
            ),
            "topk_method": lambda m: (
                "group_limited_greedy" if m.get("expert_group_count", 1) > 1 else "greedy"
            ),
        },
        rope={"mscale": _deepseek_strength, "mscale_all_dim": _deepseek_strength},
        fixed_keys={
            "expert_gating_func": lambda m: (0, 2) if _has_biased_router(m) else (0, 1),
            "expert_weights_norm": lambda m: (False, True) if _has_biased_router(m) else (False,),
        },
    ).made_from("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2", "youtu"),
}
