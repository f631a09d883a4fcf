"""The models that put Mamba-2 or short convolutions between their layers of attention."""

from offload.loading.gguf.families.changes import RESHAPED, ROTARY_PAIRS
from offload.loading.gguf.families.family import Change, Family
from offload.loading.gguf.families.layers import kinds
from offload.loading.gguf.families.llama import FAMILIES as LLAMAS
from offload.loading.gguf.families.settings import GROUPED_EXPERTS, SIGMOID, has, head_size
from offload.loading.gguf.metadata import Metadata


def mamba_names(module: str) -> dict[str, str]:
    return {
        f"{module}.in_proj": "ssm_in",
        f"{module}.conv1d": "ssm_conv1d",
        f"{module}.dt_bias": "ssm_dt.bias",
        f"{module}.A_log": "ssm_a",
        f"{module}.D": "ssm_d",
        f"{module}.norm": "ssm_norm",
        f"{module}.out_proj": "ssm_out",
    }


def mamba_head_size(m: Metadata) -> int:
    return m["ssm.inner_size"] // m["ssm.time_step_rank"]  # The rank holds the number of heads.


def _is_bamba(m: Metadata) -> bool:
    """Granite 4 has multipliers, and no rotary embedding, for which this key is the switch."""
    return m.get("rope.scaling.finetuned", True) and not m.get("logit_scale")


def _granite_shared_width(m: Metadata) -> int:
    has_experts = m.has_tensor("ffn_gate_inp.weight")
    return m.shape_of("ffn_down_shexp.weight" if has_experts else "ffn_down.weight")[1]


_MAMBA_CHANGES = (*ROTARY_PAIRS, Change("ssm_norm", RESHAPED))  # The norm has a row for each group.
_GRANITE_KINDS = kinds("full_attention", ssm_in="linear_attention")

_NEMOTRON_H = Family(
    "nemotron_h",
    {
        **GROUPED_EXPERTS,
        "layers_block_type": kinds(
            "mlp", ssm_in="linear_attention", attn_output="full_attention", ffn_gate_inp="moe"
        ),
        "layer_norm_epsilon": lambda m: (
            m.get("attention.layer_norm_epsilon") or m["attention.layer_norm_rms_epsilon"]
        ),
        "intermediate_size": lambda m: (
            m.shape_of("ffn_up.weight")[0] if m.has_tensor("ffn_up.weight") else 0
        ),
        "mlp_bias": has("ffn_down.bias"),
        "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        "moe_latent_size": lambda m: m.get("moe_latent_size") or None,
        "mamba_num_heads": "ssm.time_step_rank",
        "mamba_head_dim": mamba_head_size,
        "ssm_state_size": "ssm.state_size",
        "n_groups": "ssm.group_count",
        "conv_kernel": "ssm.conv_kernel",
        "use_conv_bias": has("ssm_conv1d.bias"),
    },
    _MAMBA_CHANGES,
    names={
        **mamba_names("mixer"),
        "embeddings": "token_embd",
        "norm_f": "output_norm",
        "norm": "attn_norm",
        **{f"mixer.{each}_proj": f"attn_{each}" for each in "qkv"},
        "mixer.o_proj": "attn_output",
        **{f"mixer.{each}_proj": f"ffn_{each}" for each in ("up", "down")},
        **{f"mixer.experts.{each}_proj": f"ffn_{each}_exps.weight" for each in ("up", "down")},
        **{f"mixer.shared_experts.{each}_proj": f"ffn_{each}_shexp" for each in ("up", "down")},
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
    },
    fixed_keys=SIGMOID,
    # It has no rotary embedding, and transformers takes only one of a config's two epsilons.
    inert_keys=r"rope\.(freq_base|dimension_count)|attention\.layer_norm_rms_epsilon",
)

LFM2_NAMES = {
    "embedding_norm": ("token_embd_norm", "output_norm"),
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    **{f"conv.{each}": f"shortconv.{each}" for each in ("conv", "in_proj", "out_proj")},
    **{f"self_attn.{each}_layernorm": f"attn_{each}_norm" for each in "qk"},
    "self_attn.out_proj": "attn_output",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "feed_forward.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "feed_forward.experts.down_proj": "ffn_down_exps.weight",
}

FAMILIES = {
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "granitehybrid": Family(
        lambda m: "bamba" if _is_bamba(m) else "granitemoehybrid",
        {
            **LLAMAS["granite"].settings,
            "layers_block_type": _GRANITE_KINDS,
            "attn_layer_indices": lambda m: [
                layer for layer, kind in enumerate(_GRANITE_KINDS(m)) if kind == "full_attention"
            ],
            "position_embedding_type": lambda m: (
                "rope" if m.get("rope.scaling.finetuned", True) else "nope"
            ),
            "num_local_experts": lambda m: m.get("expert_count", 0),
            "num_experts_per_tok": lambda m: m.get("expert_used_count", 0),
            "shared_intermediate_size": _granite_shared_width,
            "mlp_bias": has("ffn_down.bias"),
            "mamba_n_heads": "ssm.time_step_rank",
            "mamba_d_head": mamba_head_size,
            "mamba_d_state": "ssm.state_size",
            "mamba_n_groups": "ssm.group_count",
            "mamba_d_conv": "ssm.conv_kernel",
            "mamba_expand": lambda m: m["ssm.inner_size"] // m["embedding_length"],
            "mamba_conv_bias": has("ssm_conv1d.bias"),
        },
        _MAMBA_CHANGES,
        names={
            **mamba_names("mamba"),
            "pre_ff_layernorm": "ffn_norm",
            "final_layernorm": "output_norm",
            **{f"feed_forward.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
        },
        # Bamba rotates half of a head. The converter writes the whole unless its config says so.
        fixed_keys={
            "rope.dimension_count": lambda m: (head_size(m), head_size(m) // (1 + _is_bamba(m)))
        },
    ).made_from("granitemoehybrid", "bamba"),
    "lfm2moe": Family(
        "lfm2_moe",
        {
            "layer_types": kinds("conv", attn_output="full_attention"),
            "norm_eps": "attention.layer_norm_rms_epsilon",
            "conv_L_cache": "shortconv.l_cache",
            "num_dense_layers": lambda m: m.get("leading_dense_block_count", 0),
            "num_experts": "expert_count",
            "num_experts_per_tok": "expert_used_count",
            "moe_intermediate_size": "expert_feed_forward_length",
            "use_expert_bias": has("exp_probs_b.bias"),
        },
        names=LFM2_NAMES,
        fixed_keys=SIGMOID | {"expert_weights_norm": (True,)},
    ),
}
