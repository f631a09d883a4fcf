"""Mamba and its relatives, and Liquid's models with short convolutions."""

from collections.abc import Callable
from dataclasses import replace

from offload.loading.gguf.families.changes import RESHAPED
from offload.loading.gguf.families.family import Change, Family, Setting
from offload.loading.gguf.families.hybrids import LFM2_NAMES, mamba_head_size, mamba_names
from offload.loading.gguf.families.layers import kinds
from offload.loading.gguf.families.settings import has
from offload.loading.gguf.families.windows import has_window
from offload.loading.gguf.metadata import Metadata

_EPSILON = "attention.layer_norm_rms_epsilon"
_GROUPED_NORM = (Change("ssm_norm", RESHAPED),)  # It has a row for each group.


def _expansion(m: Metadata) -> int:
    return m["ssm.inner_size"] // m["embedding_length"]


def _selective_names(module: str) -> dict[str, str]:
    """The first Mamba makes its step size and its input and output matrices from each token."""
    return mamba_names(module) | {f"{module}.x_proj": "ssm_x", f"{module}.dt_proj": "ssm_dt"}


def _periodic(prefix: str, leaf: str) -> dict[str, Setting]:
    """Returns the offset and the period of the layers that have this tensor."""

    def layers(m: Metadata) -> list[int]:
        found = [n for n in range(m.layers) if f"blk.{n}.{leaf}.weight" in m.tensors] or [0]
        return [*found, found[0] + m.layers]

    return {
        f"{prefix}_layer_offset": lambda m: layers(m)[0],
        f"{prefix}_layer_period": lambda m: layers(m)[1] - layers(m)[0],
    }


def _lfm3_kinds(m: Metadata) -> list[str]:
    both = zip(_LFM2_KINDS(m), has_window(m), strict=True)
    return ["sliding_attention" if slides and kind != "conv" else kind for kind, slides in both]


_MAMBA = Family(
    lambda m: "falcon_mamba" if m.get("ssm.dt_b_c_rms") else "mamba",
    {
        "head_dim": None,
        "layer_norm_epsilon": _EPSILON,
        "state_size": "ssm.state_size",
        "conv_kernel": "ssm.conv_kernel",
        "expand": _expansion,
        "time_step_rank": "ssm.time_step_rank",
        "use_bias": has("ssm_in.bias"),
        "use_conv_bias": has("ssm_conv1d.bias"),
    },
    names={
        **_selective_names("mixer"),
        **{"embeddings": "token_embd", "norm": "attn_norm", "norm_f": "output_norm"},
    },
    inert_keys=r"context_length|attention\.head_count",  # It has no limit, and no attention.
)
# Of the models in which Mamba's layers alternate with attention, or run beside it.
_MIXED: dict[str, Setting] = {
    "mamba_d_state": "ssm.state_size",
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_conv_bias": has("ssm_conv1d.bias"),
    "mamba_proj_bias": has("ssm_in.bias"),
}
_MIXED_NAMES: dict[str, str | tuple[str, ...]] = {
    **_selective_names("mamba"),
    **{f"feed_forward.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    "pre_ff_layernorm.weight": ("ffn_norm.weight", "ffn_norm"),
    "final_layernorm": "output_norm",
}
_LFM2_KINDS: Callable[[Metadata], list[str]] = kinds("conv", attn_output="full_attention")
_LFM2: dict[str, Setting] = {"norm_eps": _EPSILON, "conv_L_cache": "shortconv.l_cache"}

FAMILIES = {
    "mamba": _MAMBA.made_from("mamba", "falcon_mamba"),
    "mamba2": replace(_MAMBA, changes=_GROUPED_NORM).adding(
        "mamba2",
        num_heads="ssm.time_step_rank",
        head_dim=mamba_head_size,
        n_groups="ssm.group_count",
    ),
    "falcon-h1": Family(
        "falcon_h1",
        {
            **_MIXED,
            "mamba_d_ssm": "ssm.inner_size",
            "mamba_n_heads": "ssm.time_step_rank",
            "mamba_d_head": mamba_head_size,
            "mamba_n_groups": "ssm.group_count",
            "mamba_rms_norm": has("ssm_norm.weight"),
            "mamba_norm_before_gate": False,
            "mlp_bias": has("ffn_down.bias"),
        },
        _GROUPED_NORM,
        folded=".*_multipliers?",
        names=_MIXED_NAMES,
    ),
    "jamba": Family(
        "jamba",
        {
            **_MIXED,
            **_periodic("attn", "attn_output"),
            **_periodic("expert", "ffn_gate_inp"),
            "mamba_expand": _expansion,
            "mamba_dt_rank": "ssm.time_step_rank",
            "num_experts": lambda m: m.get("expert_count") or 1,
            "num_experts_per_tok": lambda m: m.get("expert_used_count") or 1,
        },
        names={
            **_MIXED_NAMES,
            **{f"mamba.{each}_layernorm": f"ssm_{each}_norm" for each in ("dt", "b", "c")},
            "feed_forward.router": "ffn_gate_inp",
            "feed_forward.experts.gate_up_proj": "ffn_gate_up_exps.weight",
            "feed_forward.experts.down_proj": "ffn_down_exps.weight",
        },
    ),
    "lfm2": Family(
        "lfm2",
        _LFM2 | {"layer_types": _LFM2_KINDS, "block_auto_adjust_ff_dim": False},
        names=LFM2_NAMES,
    ),
    "lfm3": Family(
        "lfm3",
        {
            **_LFM2,
            "layer_types": _lfm3_kinds,
            "sliding_window": "attention.sliding_window",
            "use_sandwich_norm": has("post_ffw_norm.weight"),
            "use_attention_gate": has("attn_gate.weight"),
        },
        local_rope_base=1e4,
        names={
            **LFM2_NAMES,
            "post_operator_norm": "post_attention_norm",
            "post_ffn_norm": "post_ffw_norm",
            "self_attn.g_proj": "attn_gate",
        },
    ),
}
