"""Dense models with a rotary embedding, whose layers are much like Llama's."""

import math
from collections.abc import Callable

import torch

from offload.loading.gguf.families.changes import NORMS_PLUS_ONE, ROTARY_PAIRS
from offload.loading.gguf.families.family import Family, Setting, Target
from offload.loading.gguf.families.layers import per_layer
from offload.loading.gguf.families.settings import PARTLY_ROTARY, has, head_size, windows
from offload.loading.gguf.families.windows import (
    ONLY_WINDOWS_ROTATE,
    ROTATING_WINDOWS,
    STATED_YARN_SCALE,
    layer_kinds,
    rotary_base,
)
from offload.loading.gguf.metadata import Metadata

_EPSILON = "attention.layer_norm_epsilon"
_MLP_BIAS: dict[str, Setting] = {"mlp_bias": has("ffn_down.bias")}

HUNYUAN_NAMES = {
    "self_attn.query_layernorm": "attn_q_norm",
    "self_attn.key_layernorm": "attn_k_norm",
}
COHERE: dict[str, Setting] = {
    "layer_norm_eps": _EPSILON,
    "logit_scale": lambda m: m.get("logit_scale") or 1.0,
}


def _xielu(name: str) -> Callable[[Target], torch.Tensor]:
    """The file has the parameters of Apertus's activation among its keys."""

    def make(target: Target) -> torch.Tensor:
        assert target.layer is not None
        value = per_layer(target.metadata, f"xielu.{name}")[target.layer]
        return torch.full(target.shape, value, device="cpu")

    return make


def _hunyuan_base(m: Metadata) -> float:
    size = head_size(m)
    return rotary_base(m) * (m.get("rope.scaling.alpha") or 1) ** (size / (size - 2))


def _is_olmo3(m: Metadata) -> bool:
    return bool(m.get("attention.sliding_window"))


def _olmo3_yarn_scales(m: Metadata) -> tuple[float, ...]:
    """Older converters stored YaRN's whole scale under the key for an extra one."""
    stated = m.get("rope.scaling.attn_factor", 1)
    usual = 1 + 0.1 * math.log(max(1, m.get("rope.scaling.factor", 1)))
    return (stated,) if _is_olmo3(m) and math.isclose(stated, usual, rel_tol=1e-5) else (1,)


def _smollm3_rotations(m: Metadata) -> list[int]:
    usual = [(layer + 1) % 4 != 0 for layer in range(m.layers)]
    return list(map(int, per_layer(m, "attention.rope_pattern", usual)))


def _hrm_block(name: str, layer: int, m: Metadata) -> int:
    """The file has the low-level stack's layers, and then the high-level stack's."""
    return layer + (m["hrm.layers_per_stack"] if ".H_module." in name else 0)


FAMILIES = {
    "apertus": Family(
        "apertus",
        names={"attention_layernorm": "attn_norm", "feedforward_layernorm": "ffn_norm"},
        constants={f"act_fn.{e}": _xielu(e) for e in ("alpha_n", "alpha_p", "beta", "eps")},
        inert_keys=r"xielu\..*",  # The constants follow them.
    ),
    "arcee": Family("arcee", _MLP_BIAS, ROTARY_PAIRS),
    "bitnet": Family(
        "bitnet",
        {"hidden_act": lambda _: "silu"},
        names={"self_attn.attn_sub_norm": "attn_sub_norm", "mlp.ffn_sub_norm": "ffn_sub_norm"},
    ),
    "chatglm": Family("glm", rope=PARTLY_ROTARY),
    "command-r": Family("cohere", COHERE | {"use_qk_norm": has("attn_q_norm.weight")}),
    "cohere2": Family("cohere2", COHERE | ROTATING_WINDOWS, fixed_keys=ONLY_WINDOWS_ROTATE),
    "ernie4_5": Family("ernie4_5", {"use_bias": has("attn_q.bias")}),
    # Its text model is ERNIE's with Llama's rotation, and on text its three rotary axes are one.
    "paddleocr": Family("llama", _MLP_BIAS),
    "exaone4": Family(
        "exaone4",
        {
            "layer_types": layer_kinds(),
            # Without a window every layer rotates, and with one only those that have it.
            "sliding_window": lambda m: m.get("attention.sliding_window") or None,
        },
    ),
    "hrm_text": Family(
        "hrm_text",
        {
            "num_layers_per_stack": "hrm.layers_per_stack",
            "H_cycles": "hrm.h_cycles",
            "L_cycles": "hrm.l_cycles",
            "prefix_lm": lambda m: m.get("hrm.prefix_lm", False),
            "embedding_scale": lambda m: m.get("embedding_scale") or 1.0,
        },
        names={"z_L_init": "hrm.z_l_init", "self_attn.gate_proj": "attn_gate"},
        block=_hrm_block,
    ),
    "hunyuan-dense": Family("hunyuan_v1_dense", names=HUNYUAN_NAMES),
    "hunyuan_vl": Family(
        "hunyuan_v1_dense",
        rope={"rope_theta": _hunyuan_base},
        names=HUNYUAN_NAMES,
        inert_keys=r"rope\.dimension_sections",  # On text, all four of its axes hold the position.
    ),
    "jais2": Family("jais2", _MLP_BIAS | {"layer_norm_eps": _EPSILON}),
    "minicpm3": Family(
        "minicpm3",
        {
            "q_lora_rank": "attention.q_lora_rank",
            "kv_lora_rank": "attention.kv_lora_rank",
            "qk_rope_head_dim": "rope.dimension_count",
            "qk_nope_head_dim": lambda m: head_size(m) - m["rope.dimension_count"],
            "v_head_dim": lambda m: (
                m.shape_of("attn_output.weight")[1] // m["attention.head_count"]
            ),
            # No file states these, and llama.cpp has the same constants.
            **{"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 256},
        },
    ),
    "nemotron": Family(
        "nemotron",
        _MLP_BIAS | {"norm_eps": _EPSILON},
        NORMS_PLUS_ONE,
        PARTLY_ROTARY,
        # The converter writes the one epsilon under both keys.
        fixed_keys={"attention.layer_norm_rms_epsilon": lambda m: (m[_EPSILON],)},
    ),
    "olmo": Family(
        "olmo", {"clip_qkv": lambda m: m.get("attention.clamp_kqv") or None}, ROTARY_PAIRS
    ),
    "olmo2": Family(
        lambda m: "olmo3" if _is_olmo3(m) else "olmo2",
        windows(4),
        rope=STATED_YARN_SCALE,
        local_rope_base=lambda m: rotary_base(m) if _is_olmo3(m) else None,
        fixed_keys={"rope.scaling.attn_factor": _olmo3_yarn_scales},
    ).made_from("olmo2", "olmo3"),
    "seed_oss": Family("seed_oss", _MLP_BIAS | {"attention_out_bias": has("attn_output.bias")}),
    "smollm3": Family("smollm3", _MLP_BIAS | {"no_rope_layers": _smollm3_rotations}, ROTARY_PAIRS),
    "stablelm": Family(
        "stablelm",
        {
            "layer_norm_eps": _EPSILON,
            "use_qkv_bias": has("attn_q.bias"),
            "qk_layernorm": has("attn_q_norm.weight"),
            # Its key is wrong in older files, so llama.cpp goes by the tensors too.
            "use_parallel_residual": lambda m: not m.has_tensor("ffn_norm.weight"),
        },
        rope=PARTLY_ROTARY,
        names={f"self_attn.{each}_layernorm.norms.*": f"attn_{each}_norm" for each in "qk"},
    ),
    "starcoder2": Family(
        "starcoder2",
        {"norm_epsilon": _EPSILON, "use_bias": has("attn_q.bias")},
        names={"mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"},
    ),
}
