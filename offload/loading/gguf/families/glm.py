"""GLM-4 and its mixture. GLM-5 has latent attention, and is described with its kind."""

import torch

from offload.loading.gguf.families.changes import interleaved, only_if, rows_in_runs
from offload.loading.gguf.families.family import Change, Family, Target
from offload.loading.gguf.families.settings import (
    GROUPED_EXPERTS,
    PARTLY_ROTARY,
    SIGMOID,
    has,
    head_size,
)


def _rotary_halves(target: Target) -> torch.Tensor:
    size = head_size(target.metadata)
    rotated = target.metadata.get("rope.dimension_count", size)
    return torch.cat([interleaved(rotated).argsort(), torch.arange(rotated, size, device="cpu")])


def _is_for_vision(target: Target) -> bool:
    return target.metadata.get("rope.dimension_sections") is not None


# A head's rotated rows are pairs. For a vision model, the converter makes them two halves.
_ROTARY_HALVES = only_if(_is_for_vision, rows_in_runs(_rotary_halves))

FAMILIES = {
    "glm4": Family(
        "glm4",
        changes=(Change("attn_[qk]", _ROTARY_HALVES),),
        rope=PARTLY_ROTARY,
        names={
            "post_self_attn_layernorm": "post_attention_norm",
            "post_attention_layernorm": "ffn_norm",
            "post_mlp_layernorm": "post_ffw_norm",
        },
    ),
    "glm4moe": Family(
        "glm4_moe",
        GROUPED_EXPERTS | {"use_qk_norm": has("attn_q_norm.weight")},
        rope=PARTLY_ROTARY,
        fixed_keys=SIGMOID,
    ).made_from("glm4_moe", "solar_open"),
}
