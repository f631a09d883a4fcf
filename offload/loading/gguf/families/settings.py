"""Settings of a config that several families read from their files in the same way."""

from offload.loading.gguf.families.family import Allowed, Setting
from offload.loading.gguf.metadata import Metadata


def heads(m: Metadata) -> int:
    return m.uniform("attention.head_count") or m["attention.head_count"]


def head_size(m: Metadata) -> int:
    return m.get("attention.key_length") or m["embedding_length"] // heads(m)


def rotary_share(m: Metadata) -> float:
    return m.get("rope.dimension_count", head_size(m)) / head_size(m)


def rotary_sections(m: Metadata) -> list[int]:
    sections = m["rope.dimension_sections"]
    if any(sections[3:]):
        raise m.refusal(f"{m.architecture}.rope.dimension_sections")
    return sections[:3]


def has(leaf: str) -> Setting:
    return lambda m: m.has_tensor(leaf)


def dense_layers(m: Metadata) -> list[int]:
    return [n for n in range(m.layers) if f"blk.{n}.ffn_gate_inp.weight" not in m.tensors]


def shared_expert_width(m: Metadata) -> int:
    return m.shape_of("ffn_down_shexp.weight")[1]


def unless_zero(key: str, otherwise: float | None) -> Setting:
    """Reads a scale or a cap, for which llama.cpp takes 0 to mean that it is turned off."""
    return lambda m: m.get(key) or otherwise


def windowed(m: Metadata, period: int, window: int | None = None) -> list[bool]:
    """Whether each layer has a sliding window. The arguments are the architecture's defaults."""
    key = "attention.sliding_window_pattern"
    pattern = m.get(key, period)
    if not m.get("attention.sliding_window", window):
        return [False] * m.layers
    if not isinstance(pattern, list):  # the last layer of each period sees everything
        return [pattern == 0 or (layer + 1) % pattern != 0 for layer in range(m.layers)]
    if len(pattern) < m.layers:
        raise m.refusal(f"{m.architecture}.{key}")
    return [bool(each) for each in pattern[: m.layers]]


def windows(period: int, window: int | None = None) -> dict[str, Setting]:
    return {
        "layer_types": lambda m: [
            "sliding_attention" if each else "full_attention"
            for each in windowed(m, period, window)
        ],
        "sliding_window": lambda m: (
            m.get("attention.sliding_window", window) or m["context_length"]
        ),
    }


COMMON: dict[str, Setting] = {
    "hidden_size": lambda m: m["embedding_length"],
    "num_hidden_layers": lambda m: m.layers,
    "num_attention_heads": heads,
    "num_key_value_heads": lambda m: m.uniform("attention.head_count_kv") or heads(m),
    "head_dim": head_size,
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": lambda m: m["context_length"],
    "rms_norm_eps": lambda m: m["attention.layer_norm_rms_epsilon"],
    "attention_bias": lambda m: m.has_tensor("attn_q.bias") or m.has_tensor("attn_qkv.bias"),
}

EXPERTS: dict[str, Setting] = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}
SHARED_EXPERT: dict[str, Setting] = {"shared_expert_intermediate_size": shared_expert_width}
GROUPED_EXPERTS: dict[str, Setting] = {
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": lambda m: m.get("leading_dense_block_count", 0),
    "routed_scaling_factor": unless_zero("expert_weights_scale", 1.0),
    "norm_topk_prob": lambda m: m.get("expert_weights_norm", False),
    "n_group": lambda m: m.get("expert_group_count") or 1,
    "topk_group": lambda m: m.get("expert_group_used_count") or 1,
}
PARTLY_ROTARY: dict[str, Setting] = {"partial_rotary_factor": rotary_share}

# Fixed keys, by the kind of router. A gating function of 0 is one that the file does not state.
SOFTMAX: dict[str, Allowed] = {"expert_gating_func": (0, 1)}
SIGMOID: dict[str, Allowed] = {"expert_gating_func": (0, 2)}
UNNORMALIZED: dict[str, Allowed] = {**SOFTMAX, "expert_weights_norm": (False,)}
NORMALIZED: dict[str, Allowed] = {**SOFTMAX, "expert_weights_norm": (True,)}
