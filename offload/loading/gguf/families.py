"""What differs between GGUF architectures: the keys that make up the config, and what llama.cpp's
converter did to the tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any

from offload.base.errors import CheckpointError
from offload.loading.gguf.metadata import Metadata

# A setting of the config is a constant, a key of the metadata that may be absent, or a function.
Setting = Callable[[Metadata], Any] | str | bool | int | None


class Change(Flag):
    """What llama.cpp's converter does to a model's tensors, which loading must undo."""

    NONE = 0
    ROTARY_PAIRS = auto()  # each head's query and key rows alternate between its two halves
    NORMS_PLUS_ONE = auto()
    TILED_VALUE_HEADS = auto()  # of linear attention: by their place in a group, then by group
    SPLIT_GATED_EXPERTS = auto()  # the model's gate and up rows alternate; the file's lie apart


@dataclass(frozen=True)
class Family:
    """How to rebuild the config and the tensors of one GGUF architecture."""

    model_type: str | Callable[[Metadata], str] | None  # None if the user must name a config
    settings: Mapping[str, Setting] = field(default_factory=dict)
    changes: Change = Change.NONE
    rope: Mapping[str, Setting] = field(default_factory=dict)
    local_rope_base: float | None = None  # the default base of sliding-window layers, if separate
    configs: tuple[str, ...] = ()  # the model types that are converted so, if not just `model_type`
    always_states_window: bool = False  # so a file that states none has none

    @property
    def model_types(self) -> tuple[str, ...]:
        """The model types that a config which the user names may have."""
        return self.configs or (str(self.model_type),)

    def made_from(self, *configs: str) -> "Family":
        return replace(self, configs=configs)

    def adding(self, model_type: str | Callable[[Metadata], str], **settings: Setting) -> "Family":
        return replace(self, model_type=model_type, settings={**self.settings, **settings})


def _converted(*configs: str, changes: Change = Change.NONE) -> Family:
    return Family(None, changes=changes, configs=configs)


def _heads(m: Metadata) -> int:
    return m.uniform("attention.head_count") or m["attention.head_count"]


def head_size(m: Metadata) -> int:
    return m.get("attention.key_length") or m["embedding_length"] // _heads(m)


def _rotary_share(m: Metadata) -> float:
    return m.get("rope.dimension_count", head_size(m)) / head_size(m)


def _rotary_sections(m: Metadata) -> list[int]:
    sections = m["rope.dimension_sections"]
    if any(sections[3:]):
        raise m.refusal(f"{m.architecture}.rope.dimension_sections")
    return sections[:3]


def _has(leaf: str) -> Setting:
    return lambda m: m.has_tensor(leaf)


def _query_scalar(layers_of_27b: int) -> Setting:
    """Returns Gemma's query scalar, which no file states: the head size, but for 27B models."""
    return lambda m: (
        m["embedding_length"] // _heads(m) if m.layers == layers_of_27b else head_size(m)
    )


def _linear_layers(m: Metadata) -> list[str]:
    is_linear = (f"blk.{layer}.ssm_out.weight" in m.tensors for layer in range(m.layers))
    return ["linear_attention" if each else "full_attention" for each in is_linear]


def _dense_layers(m: Metadata) -> list[int]:
    return [n for n in range(m.layers) if f"blk.{n}.ffn_gate_inp.weight" not in m.tensors]


def _shared_expert_width(m: Metadata) -> int:
    return m.shape_of("ffn_down_shexp.weight")[1]


def _unless_zero(key: str, otherwise: float | None) -> Setting:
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


def _windows(period: int, window: int | None = None) -> dict[str, Setting]:
    return {
        "layer_types": lambda m: [
            "sliding_attention" if each else "full_attention"
            for each in windowed(m, period, window)
        ],
        "sliding_window": lambda m: (
            m.get("attention.sliding_window", window) or m["context_length"]
        ),
    }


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


def _latent_key_size(m: Metadata) -> int:
    return m.get("attention.key_length_mla", m["attention.key_length"]) - m["rope.dimension_count"]


def _deepseek_strength(m: Metadata) -> float | None:
    """The converter stores a tenth of YaRN's `mscale_all_dim`."""
    stored = m.get("rope.scaling.yarn_log_multiplier")
    return None if stored is None else round(stored * 10, 6)


def _temperature_length(m: Metadata) -> int | None:
    """Ministral's queries grow by a step each time that the position passes this many tokens."""
    if not m.get("attention.temperature_scale"):
        return None
    return m.get("rope.scaling.original_context_length") or m["context_length"]


COMMON: dict[str, Setting] = {
    "hidden_size": lambda m: m["embedding_length"],
    "num_hidden_layers": lambda m: m.layers,
    "num_attention_heads": _heads,
    "num_key_value_heads": lambda m: m.uniform("attention.head_count_kv") or _heads(m),
    "head_dim": head_size,
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": lambda m: m["context_length"],
    "rms_norm_eps": lambda m: m["attention.layer_norm_rms_epsilon"],
    "attention_bias": lambda m: m.has_tensor("attn_q.bias") or m.has_tensor("attn_qkv.bias"),
}

_EXPERTS: dict[str, Setting] = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
}
_QWEN_EXPERTS: dict[str, Setting] = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": lambda m: m.shape_of("ffn_down_exps.weight")[2],
}
_SHARED_EXPERT: dict[str, Setting] = {"shared_expert_intermediate_size": _shared_expert_width}
_GROUPED_EXPERTS: dict[str, Setting] = {
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": lambda m: m.get("leading_dense_block_count", 0),
    "routed_scaling_factor": _unless_zero("expert_weights_scale", 1.0),
    "norm_topk_prob": lambda m: m.get("expert_weights_norm", False),
    "n_group": lambda m: m.get("expert_group_count") or 1,
    "topk_group": lambda m: m.get("expert_group_used_count") or 1,
}
_PARTLY_ROTARY: dict[str, Setting] = {"partial_rotary_factor": _rotary_share}

_GRANITE = Family(
    "granite",
    {
        "attention_multiplier": lambda m: m.get("attention.scale") or head_size(m) ** -0.5,
        "embedding_multiplier": _unless_zero("embedding_scale", 1.0),
        "residual_multiplier": _unless_zero("residual_scale", 1.0),
        "logits_scaling": "logit_scale",
    },
    Change.ROTARY_PAIRS,
)
_GEMMA = Family("gemma", changes=Change.NORMS_PLUS_ONE)
_QWEN3_MOE = Family(
    "qwen3_moe", _QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": _dense_layers}
)
_QWEN35 = Family(
    "qwen3_5_text",
    {
        "layer_types": _linear_layers,
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
        "linear_value_head_dim": lambda m: m["ssm.inner_size"] // m["ssm.time_step_rank"],
    },
    Change.NORMS_PLUS_ONE | Change.TILED_VALUE_HEADS,
    _PARTLY_ROTARY | {"mrope_section": _rotary_sections, "mrope_interleaved": True},
)

FAMILIES = {
    "llama": Family(
        lambda m: "mixtral" if m.get("expert_count") else "llama",
        _EXPERTS | {"mlp_bias": _has("ffn_down.bias")},
        Change.ROTARY_PAIRS,
    ).made_from("llama", "mistral", "mixtral", "internlm3", "iquestcoder"),
    "mistral3": Family(
        lambda m: "ministral3" if m.get("attention.temperature_scale") else "mistral",
        {"sliding_window": None},
        Change.ROTARY_PAIRS,
        {
            "mscale": lambda m: m.get("rope.scaling.yarn_log_multiplier") and 1.0,
            "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "llama_4_scaling_beta": "attention.temperature_scale",
            "original_max_position_embeddings": _temperature_length,
        },
    ).made_from("mistral", "ministral3"),
    "granite": _GRANITE.made_from("granite", "granitemoehybrid"),
    "granitemoe": _GRANITE.adding(
        lambda m: "granitemoeshared" if m.has_tensor("ffn_down_shexp.weight") else "granitemoe",
        **_EXPERTS,
        shared_intermediate_size=_shared_expert_width,
    ).made_from("granitemoe", "granitemoeshared", "granitemoehybrid"),
    "qwen2": Family("qwen2"),
    "qwen2moe": Family(
        "qwen2_moe",
        _QWEN_EXPERTS
        | _SHARED_EXPERT
        | {"norm_topk_prob": False, "mlp_only_layers": _dense_layers},
    ),
    # On text alone, the vision models' three rotary axes are one.
    "qwen2vl": Family("qwen2").made_from("qwen2", "qwen2_vl_text", "qwen2_5_vl_text"),
    "qwen3vl": Family("qwen3").made_from("qwen3", "qwen3_vl_text"),
    "qwen3vlmoe": _QWEN3_MOE.made_from("qwen3_moe", "qwen3_vl_moe_text"),
    "qwen3": Family("qwen3"),
    "qwen3moe": _QWEN3_MOE,
    "qwen3next": Family(
        "qwen3_next",
        {**_QWEN35.settings, **_QWEN_EXPERTS, **_SHARED_EXPERT, "norm_topk_prob": True},
        Change.NORMS_PLUS_ONE,
        _PARTLY_ROTARY,
    ),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35.adding("qwen3_5_moe_text", **_QWEN_EXPERTS, **_SHARED_EXPERT),
    "gpt-oss": Family(
        "gpt_oss",
        _EXPERTS | _windows(2, 128) | {"intermediate_size": "expert_feed_forward_length"},
        Change.SPLIT_GATED_EXPERTS,
        {"truncate": lambda m: m.get("rope.scaling.yarn_truncate", False)},
    ),
    "glm4moe": Family(
        "glm4_moe",
        _GROUPED_EXPERTS | {"use_qk_norm": _has("attn_q_norm.weight")},
        rope=_PARTLY_ROTARY,
    ).made_from("glm4_moe", "solar_open"),
    "deepseek2": Family(
        lambda m: "deepseek_v3" if m.has_tensor("exp_probs_b.bias") else "deepseek_v2",
        _GROUPED_EXPERTS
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
    ).made_from("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2", "youtu"),
    "gemma": _GEMMA,
    "gemma2": _GEMMA.adding(
        "gemma2",
        **_windows(2, 4096),
        attn_logit_softcapping=lambda m: m.get("attn_logit_softcapping", 50.0) or None,
        final_logit_softcapping=lambda m: m.get("final_logit_softcapping", 30.0) or None,
        query_pre_attn_scalar=_query_scalar(46),
    ),
    "gemma3": replace(_GEMMA, local_rope_base=1e4, always_states_window=True).adding(
        "gemma3_text",
        **_windows(6),
        final_logit_softcapping=_unless_zero("final_logit_softcapping", None),
        query_pre_attn_scalar=_query_scalar(62),
    ),
    "gemma4": Family(
        "gemma4_text",
        {
            **_windows(6),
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
            "final_logit_softcapping": _unless_zero("final_logit_softcapping", None),
            "enable_moe_block": _has("ffn_gate_inp.weight"),
            "num_experts": "expert_count",
            "top_k_experts": "expert_used_count",
            "moe_intermediate_size": "expert_feed_forward_length",
        },
        local_rope_base=1e4,
        always_states_window=True,
    ).made_from("gemma4_text", "gemma4_unified_text"),
    "phi3": Family(
        "phi3",
        {
            "sliding_window": lambda m: m.get("attention.sliding_window") or None,
            "original_max_position_embeddings": "rope.scaling.original_context_length",
        },
        rope=_PARTLY_ROTARY,
    ),
    # Of these, only what the converter changes is known, so the user must name a config.
    "arcee": _converted("arcee", changes=Change.ROTARY_PAIRS),
    "chatglm": _converted("glm"),
    "cohere2": _converted("cohere2"),
    "cohere2moe": _converted("cohere2_moe"),
    "command-r": _converted("cohere"),
    "dots1": _converted("dots1"),
    "ernie4_5": _converted("ernie4_5"),
    "exaone4": _converted("exaone4"),
    "exaone-moe": _converted("exaone_moe"),
    "gpt2": _converted("gpt2"),
    "granite_swa": _converted("granite_swa", changes=Change.ROTARY_PAIRS),
    "hunyuan-dense": _converted("hunyuan_v1_dense"),
    "hunyuan-moe": _converted("hunyuan_v1_moe"),
    "jais2": _converted("jais2"),
    "lfm2": _converted("lfm2"),
    "mellum": _converted("mellum"),
    "minicpm3": _converted("minicpm3"),
    "nemotron": _converted("nemotron", changes=Change.NORMS_PLUS_ONE),
    "olmo": _converted("olmo", changes=Change.ROTARY_PAIRS),
    "olmo2": _converted("olmo2", "olmo3"),
    "olmoe": _converted("olmoe"),
    "phi2": _converted("phi"),
    "seed_oss": _converted("seed_oss"),
    "smollm3": _converted("smollm3", changes=Change.ROTARY_PAIRS),
    "stablelm": _converted("stablelm"),
    "starcoder": _converted("gpt_bigcode"),
    "starcoder2": _converted("starcoder2"),
}


def family_of(metadata: Metadata) -> Family:
    if (family := FAMILIES.get(metadata.architecture)) is None:
        raise CheckpointError(
            f"{metadata.name} has the architecture {metadata.architecture!r}, and offload does not "
            "know how llama.cpp's converter reorders or shifts its tensors, so config= (--config) "
            "cannot help. Use the model's safetensors, with quantize= (--quantize) if need be. The "
            f"known architectures are {', '.join(sorted(FAMILIES))}."
        )
    return family


# By model type: keys that change llama.cpp's answers, and the values that transformers can follow.
# A gating function of 0 is one that the file does not state.
_SOFTMAX, _SIGMOID = {"expert_gating_func": (0, 1)}, {"expert_gating_func": (0, 2)}
_UNNORMALIZED = {**_SOFTMAX, "expert_weights_norm": (False,)}
_NORMALIZED = {**_SOFTMAX, "expert_weights_norm": (True,)}
_ROTATING = {"rope.scaling.finetuned": (True,)}  # Granite's switch for the rotary embedding
FIXED_KEYS: dict[str, Mapping[str, tuple[object, ...]]] = {
    **dict.fromkeys(("deepseek_v2", "qwen2_moe"), _UNNORMALIZED),
    **dict.fromkeys(("mixtral", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text"), _NORMALIZED),
    **dict.fromkeys(("deepseek_v3", "glm4_moe"), _SIGMOID),
    **dict.fromkeys(("granite", "granitemoe", "granitemoeshared"), _ROTATING),
}

# Config classes take these without listing them.
UNLISTED_SETTINGS = ("head_dim", "global_head_dim", "num_global_key_value_heads")
