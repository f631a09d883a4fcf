"""The generations of Qwen, up to 3.5."""

from functools import partial

import torch

from offload.loading.gguf.families.changes import (
    NORMS_PLUS_ONE,
    by_rows,
    columns_from,
    only_if,
    rows_from,
)
from offload.loading.gguf.families.family import Change, Family, Setting, Step, Target
from offload.loading.gguf.families.settings import (
    NORMALIZED,
    PARTLY_ROTARY,
    SHARED_EXPERT,
    UNNORMALIZED,
    dense_layers,
    rotary_sections,
)
from offload.loading.gguf.metadata import Metadata


def _linear_layers(m: Metadata) -> list[str]:
    is_linear = (f"blk.{layer}.ssm_out.weight" in m.tensors for layer in range(m.layers))
    return ["linear_attention" if each else "full_attention" for each in is_linear]


def _value_heads(size_of_head: str | None, axis: int, target: Target) -> torch.Tensor:
    """Returns the places of linear attention's rows or columns. The value heads come last, and the
    file has them by their place in a group, and then by group."""
    config = target.config
    size = getattr(config, size_of_head) if size_of_head else 1
    keys, count = config.linear_num_key_heads, config.linear_num_value_heads * size
    others, own = torch.arange(target.shape[axis], device="cpu").split(
        [target.shape[axis] - count, count]
    )
    return torch.cat([others, own.view(-1, keys, size).transpose(0, 1).flatten()])


def _has_groups(target: Target) -> bool:
    return bool(target.config.linear_num_key_heads != target.config.linear_num_value_heads)


def _tiled(size_of_head: str | None, axis: int) -> Step:
    step = (columns_from if axis else rows_from)(partial(_value_heads, size_of_head, axis))
    return only_if(_has_groups, step)


def _input_sizes(target: Target) -> list[int]:
    """Returns the numbers of linear attention's query, key, value and gate rows."""
    config = target.config
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    return [keys, keys, values, values]


def _by_key_head(target: Target) -> torch.Tensor:
    """Returns the order that puts each key head's query, key, value and gate rows together."""
    sizes, groups = _input_sizes(target), target.config.linear_num_key_heads
    runs = torch.arange(sum(sizes), device="cpu").split(sizes)
    return torch.cat([run.view(groups, -1) for run in runs], 1).flatten()


def _inputs_and_gate(target: Target) -> list[int]:
    *others, gate = _input_sizes(target)
    return [sum(others), gate]


_INPUTS = by_rows("attn_qkv", "attn_gate", places=_by_key_head, lengths=_inputs_and_gate)
TILED_VALUE_HEADS = (
    Change("ssm_(a|dt|alpha|beta)", _tiled(None, axis=0)),
    Change("attn_qkv|attn_gate|ssm_conv1d", _tiled("linear_value_head_dim", axis=0)),
    Change("ssm_out", _tiled("linear_value_head_dim", axis=1)),
)
QWEN_EXPERTS: dict[str, Setting] = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": lambda m: m.shape_of("ffn_down_exps.weight")[2],
}
_QWEN3_MOE = Family(
    "qwen3_moe",
    QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": dense_layers},
    fixed_keys=NORMALIZED,
)
QWEN35 = Family(
    "qwen3_5_text",
    {
        "layer_types": _linear_layers,
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
        "linear_value_head_dim": lambda m: m["ssm.inner_size"] // m["ssm.time_step_rank"],
    },
    NORMS_PLUS_ONE + TILED_VALUE_HEADS,
    PARTLY_ROTARY | {"mrope_section": rotary_sections, "mrope_interleaved": True},
    fixed_keys=NORMALIZED | {"ssm.v_head_reordered": (True,)},
)

FAMILIES = {
    "qwen2": Family("qwen2"),
    "qwen2moe": Family(
        "qwen2_moe",
        QWEN_EXPERTS | SHARED_EXPERT | {"norm_topk_prob": False, "mlp_only_layers": dense_layers},
        fixed_keys=UNNORMALIZED,
    ),
    # On text alone, the vision models' three rotary axes are one.
    "qwen2vl": Family("qwen2").made_from("qwen2", "qwen2_vl_text", "qwen2_5_vl_text"),
    "qwen3vl": Family("qwen3").made_from("qwen3", "qwen3_vl_text"),
    "qwen3vlmoe": _QWEN3_MOE.made_from("qwen3_moe", "qwen3_vl_moe_text"),
    "qwen3": Family("qwen3"),
    "qwen3moe": _QWEN3_MOE,
    "qwen3next": Family(
        "qwen3_next",
        {**QWEN35.settings, **QWEN_EXPERTS, **SHARED_EXPERT, "norm_topk_prob": True},
        NORMS_PLUS_ONE,
        PARTLY_ROTARY,
        split={"ssm_in": _INPUTS},
        fixed_keys=NORMALIZED | {"ssm.v_head_reordered": (False,)},
    ),
    "qwen35": QWEN35,
    "qwen35moe": QWEN35.adding("qwen3_5_moe_text", **QWEN_EXPERTS, **SHARED_EXPERT),
}
