"""The text models of Muse."""

from dataclasses import replace

from offload.base.errors import CheckpointError
from offload.loading.gguf.families.changes import PLUS_ONE, ROTARY_PAIRS, multiplied_by
from offload.loading.gguf.families.family import Change, Family, Step
from offload.loading.gguf.families.settings import EXPERTS, SIGMOID, unless_zero
from offload.loading.gguf.families.windows import (
    ONLY_WINDOWS_ROTATE,
    ROTATING_WINDOWS,
    has_window,
    rotary_base,
)
from offload.loading.gguf.metadata import Metadata


def _query_scale(m: Metadata) -> float:
    """The converter makes up norms for the queries and keys, which hold only this number and 1."""
    queries, keys = (
        {value for n in range(m.layers) for value in m.factors(f"blk.{n}.{leaf}.weight") or ()}
        for leaf in ("attn_q_norm", "attn_k_norm")
    )
    if len(queries) != 1 or keys != {1}:
        raise CheckpointError(
            f"{m.name} has weights of its own in attn_q_norm or attn_k_norm, for which "
            "transformers' Muse has no place. Use another GGUF of the model."
        )
    return queries.pop()


def _rotary_bases(m: Metadata) -> list[float]:
    return [rotary_base(m) if each else 0 for each in has_window(m)]


# The file has the share that the gate lets in. The share that it keeps follows from that.
_RESIDUAL_GATE = Step(
    lambda share, target: share.logit() * target.config.residual_gate_temperature,
    lambda gate, target: (gate / target.config.residual_gate_temperature).sigmoid(),
)
_GLIMMER = Family(
    "muse_glimmer_text",
    {
        **ROTATING_WINDOWS,
        "layer_rope_theta": _rotary_bases,
        "qk_scale_factor": _query_scale,
        "output_multiplier": "logit_scale",
        "final_logit_softcapping": lambda m: m.get("final_logit_softcapping", 30.0),
        "post_norm_eps": "post_norm_epsilon",
    },
    (*ROTARY_PAIRS, Change("(?!output_norm).*norm", PLUS_ONE)),
    names={"self_attn.gate_proj": "attn_gate"},
    unused="attn_[qk]_norm",
    fixed_keys=ONLY_WINDOWS_ROTATE,
)

FAMILIES = {
    "muse-glimmer": _GLIMMER,
    "muse-spark": replace(
        _GLIMMER,
        changes=(
            *_GLIMMER.changes,
            Change("ffn_gate_inp", multiplied_by(lambda target: target.config.output_multiplier)),
            Change(".*_resid_beta", _RESIDUAL_GATE),
        ),
        names={
            **_GLIMMER.names,
            "mlp.pre_expert_proj": "ffn_latent_down",
            "mlp.pre_expert_norm": "ffn_pre_exp_norm",
            "mlp.experts.post_expert_norm": "ffn_post_exp_norm",
            "mlp.post_expert_proj": "ffn_latent_up",
            "post_attention_residual_gate.gate": "attn_resid_beta.weight",
            "post_feedforward_residual_gate.gate": "ffn_resid_beta.weight",
        },
        unused="attn_[qk]_norm|.*_resid_alpha",
        fixed_keys=ONLY_WINDOWS_ROTATE | SIGMOID | {"expert_weights_norm": (True,)},
    ).adding(
        "muse_spark_text",
        **EXPERTS,
        moe_hidden_size="moe_latent_size",
        moe_intermediate_size="expert_feed_forward_length",
        routed_scaling_factor=unless_zero("expert_weights_scale", 1.0),
    ),
}
