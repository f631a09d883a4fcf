"""The projector of Qwen3-VL, which Qwen3.5 and Qwen4 have too."""

import re
from typing import Any

import torch

from offload.loading.gguf.families.settings import rotary_sections
from offload.loading.gguf.metadata import Metadata
from offload.loading.mmproj.files import Mmproj
from offload.loading.mmproj.projector import (
    Projector,
    Settings,
    in_blocks,
    layer_count,
    make_processor,
    mlp_width,
    normalizing,
    pil_class,
)

# The published processors' limits, which a file need not state.
_LEAST_PIXELS, _MOST_PIXELS = 256 * 256, 4096 * 4096
_FRAMES = 2  # in a patch. A still image is taken twice.
_DEEPSTACK = re.compile(r"(?<=^v\.deepstack\.)\d+")


def _deepstack_layers(file: Mmproj) -> list[int]:
    return [n for n, is_on in enumerate(file.get("vision.is_deepstack_layers", ())) if is_on]


def _by_layer(name: str, file: Mmproj) -> str:
    """The model counts its deepstack mergers, and the file names each after its layer."""
    return _DEEPSTACK.sub(lambda found: str(_deepstack_layers(file)[int(found[0])]), name)


def _pixel_limits(file: Mmproj) -> dict[str, int]:
    return {
        "shortest_edge": file.get("vision.image_min_pixels", _LEAST_PIXELS),
        "longest_edge": file.get("vision.image_max_pixels", _MOST_PIXELS),
    }


def _settings(file: Mmproj) -> Settings:
    file.require("use_gelu", True)
    _pixel_limits(file)
    # The converter derives the first from the table of positions, and takes the second from the
    # text model, though the tower's own is fixed.
    file.get("vision.image_size")
    file.get("vision.attention.layer_norm_epsilon")
    tower = {
        "depth": layer_count(file),
        "hidden_size": file["vision.embedding_length"],
        "intermediate_size": mlp_width(file),
        "num_heads": file["vision.attention.head_count"],
        "patch_size": file["vision.patch_size"],
        "spatial_merge_size": file.get("vision.spatial_merge_size", 2),
        "temporal_patch_size": _FRAMES,
        "out_hidden_size": file["vision.projection_dim"],
        "num_position_embeddings": file.shape_of("v.position_embd.weight")[0],
        "deepstack_visual_indexes": _deepstack_layers(file),
        "hidden_act": "gelu_pytorch_tanh",
    }
    return {"vision_config": tower}


def _text_settings(metadata: Metadata, file: Mmproj, text: Any) -> Settings:
    axes = {"mrope_section": rotary_sections(metadata), "mrope_interleaved": True}
    return {"rope_parameters": text.rope_parameters | axes}


def _processor(file: Mmproj, config: Any, tokenizer: Any) -> Any:
    tower = config.vision_config
    images = pil_class("Qwen2VLImageProcessor")(
        size=_pixel_limits(file),
        patch_size=tower.patch_size,
        temporal_patch_size=_FRAMES,
        merge_size=tower.spatial_merge_size,
        **normalizing(file),
    )
    return make_processor("Qwen3VLProcessor", images, tokenizer)


PROJECTORS = {
    "qwen3vl_merger": Projector(
        {
            **{"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe"},
            **{"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe", "qwen4exp": "qwen4_exp"},
        },
        {
            "image_token_id": ("<|image_pad|>",),
            "video_token_id": ("<|video_pad|>",),
            "vision_start_token_id": ("<|vision_start|>",),
            "vision_end_token_id": ("<|vision_end|>",),
        },
        _settings,
        {
            r"patch_embed\.proj": "v.patch_embd",
            "pos_embed": "v.position_embd",
            **in_blocks("blocks", {r"attn\.qkv": "attn_qkv", r"attn\.proj": "attn_out"}),
            **in_blocks("blocks", {"norm1": "ln1", "norm2": "ln2"}),
            **in_blocks("blocks", {r"mlp\.linear_fc1": "ffn_up", r"mlp\.linear_fc2": "ffn_down"}),
            r"merger\.norm": "v.post_ln",
            r"merger\.linear_fc1": "mm.0",
            r"merger\.linear_fc2": "mm.2",
            r"deepstack_merger_list\.(\d+)\.(?:linear_)?(norm|fc1|fc2)": r"v.deepstack.\1.\2",
        },
        _processor,
        _text_settings,
        changes={r"v\.patch_embd\.weight": lambda *frames: torch.stack(frames, 2)},
        renamed=_by_layer,
    ),
}
