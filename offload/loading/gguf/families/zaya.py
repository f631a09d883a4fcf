"""ZAYA: convolutions over the queries and keys, a router that is an MLP, and scaled residuals."""

from collections.abc import Callable
from typing import Any

import torch

from offload.loading.gguf.families.family import Change, Family, Step, Target
from offload.loading.gguf.families.settings import rotary_share
from offload.loading.gguf.families.windows import rotary_base
from offload.loading.gguf.metadata import Metadata

_SUMS = {"post_attention_residual_scale": "attn", "post_mlp_residual_scale": "ffn"}
_SCALES = {"hidden_states": "res_scale_hs", "residual": "resid_scale"}


def _rotation(m: Metadata) -> dict[str, Any]:
    rope = {"rope_theta": rotary_base(m), "partial_rotary_factor": rotary_share(m)}
    return {"hybrid": {"rope_type": "default", **rope}}


def _by_output(tensor: Any, _: Target) -> torch.Tensor:
    return tensor.permute(1, 2, 3, 0).flatten(0, 1) if tensor.ndim == 4 else tensor


def _by_tap(tensor: torch.Tensor, target: Target) -> torch.Tensor:
    """The file has a grouped filter's taps first, and an axis for the groups."""
    is_grouped = tensor.ndim == 3 and len(target.metadata.shape_of("cca_conv_grp.weight")) == 4
    return tensor.permute(2, 0, 1) if is_grouped else tensor


def _bias(part: str, term: str) -> Callable[[Target], torch.Tensor]:
    """The model gives each of two terms a bias and then a scale. The file has only the biases' sum
    after scaling, so each channel's goes to the term that has the larger scale there."""

    def make(target: Target) -> torch.Tensor:
        def read(leaf: str) -> torch.Tensor:
            values = target.metadata.factors(f"blk.{target.layer}.{part}_{leaf}")
            return torch.tensor(values, device="cpu")

        scales = torch.stack([read(f"{each}.weight") for each in _SCALES.values()])
        index = list(_SCALES).index(term)
        is_larger = (scales.abs().argmax(0) == index) & (scales[index] != 0)
        return torch.where(is_larger, read("resid_scale.bias") / scales[index], 0)

    return make


FAMILIES = {
    "zaya1": Family(
        "zaya",
        {
            "rope_parameters": _rotation,
            "num_experts": "expert_count",
            "num_experts_per_tok": "expert_used_count",
            "moe_intermediate_size": "expert_feed_forward_length",
            "router_hidden_size": "router_hidden_size",
            "cca_time0": "ssm.conv_kernel",
            "cca_time1": lambda m: m.shape_of("cca_conv_grp.weight")[0],
        },
        (Change("cca_conv_grp", Step(_by_output, _by_tap)),),
        names={
            "input_hidden_states_scale": "res_scale_in.weight",
            "input_hidden_states_bias": "res_scale_in.bias",
            **{f"self_attn.qkv_proj.{each}_proj": f"attn_{each}" for each in "qk"},
            **{f"self_attn.qkv_proj.v_proj_{e}": f"attn_v_{e}" for e in ("current", "delayed")},
            "self_attn.qkv_proj.conv_qk_depthwise": "ssm_conv1d",
            "self_attn.qkv_proj.conv_qk_grouped": "cca_conv_grp",
            "self_attn.qk_norm.temp": "cca_temp.weight",
            "mlp.gate.balancing_biases": "exp_probs_b.bias",
            "mlp.gate.down_proj": "ffn_gate_inp",
            "mlp.gate.router_states_scale": "ffn_router_eda.weight",
            **{f"mlp.gate.router_mlp.{e}": f"ffn_router_{e}" for e in ("norm", "fc1", "fc2")},
            "mlp.gate.router_mlp.out_proj": "ffn_router_out",
            **{
                f"{module}.{term}_scale": f"{part}_{leaf}.weight"
                for module, part in _SUMS.items()
                for term, leaf in _SCALES.items()
            },
        },
        joined={"attn_v": ("attn_v_current", "attn_v_delayed")},
        constants={
            f"{module}.{term}_bias": _bias(part, term)
            for module, part in _SUMS.items()
            for term in _SCALES
        },
        unused=r".*_resid_scale\.bias",  # The constants are made from them.
    ),
}
