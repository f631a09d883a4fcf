"""The projectors behind a SigLIP tower: Gemma 3's, and Idefics3's, which SmolVLM has too."""

import re
from typing import Any

from offload.loading.mmproj.files import Mmproj
from offload.loading.mmproj.projector import (
    Projector,
    Settings,
    in_blocks,
    layer_count,
    make_processor,
    mlp_width,
    name_gemma_tokens,
    normalizing,
    pil_class,
)

_NAMES = {
    r"embeddings\.patch_embedding": "v.patch_embd",
    r"embeddings\.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    **in_blocks("layers", {rf"self_attn\.{e}_proj": f"attn_{e}" for e in ("q", "k", "v", "out")}),
    **in_blocks("layers", {"layer_norm1": "ln1", "layer_norm2": "ln2"}),
    **in_blocks("layers", {r"mlp\.fc1": "ffn_up", r"mlp\.fc2": "ffn_down"}),
}
_OTHER_WAY = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}


def _tower(file: Mmproj) -> Settings:
    file.require("use_gelu", True)
    return {
        "hidden_size": file["vision.embedding_length"],
        "intermediate_size": mlp_width(file),
        "num_hidden_layers": layer_count(file),
        "num_attention_heads": file["vision.attention.head_count"],
        "image_size": file["vision.image_size"],
        "patch_size": file["vision.patch_size"],
        "layer_norm_eps": file["vision.attention.layer_norm_epsilon"],
        "hidden_act": "gelu_pytorch_tanh",
    }


def _unswapped(name: str, file: Mmproj) -> str:
    """The converter at first gave the two matrices of the MLP each other's names."""
    rows, columns = file.shape_of("v.blk.0.ffn_up.weight")
    return re.sub("ffn_(up|down)", lambda e: _OTHER_WAY[e[0]], name) if rows < columns else name


def _tokens_of_tile(file: Mmproj, usual_scale: int) -> int:
    scale = file.get("vision.projector.scale_factor", usual_scale)
    return int(file["vision.image_size"] // file["vision.patch_size"] // scale) ** 2


def _gemma3_processor(file: Mmproj, config: Any, tokenizer: Any) -> Any:
    side = config.vision_config.image_size
    images = pil_class("Gemma3ImageProcessor")(
        size={"height": side, "width": side}, **normalizing(file)
    )
    ids = {name: getattr(config, f"{name}_token_index") for name in ("boi", "eoi", "image")}
    name_gemma_tokens(tokenizer, **ids)
    length = config.mm_tokens_per_image
    return make_processor("Gemma3Processor", images, tokenizer, image_seq_length=length)


def _idefics3_settings(file: Mmproj) -> Settings:
    file.get("vision.preproc_image_size")
    return {"vision_config": _tower(file), "scale_factor": file["vision.projector.scale_factor"]}


def _idefics3_processor(file: Mmproj, config: Any, tokenizer: Any) -> Any:
    side = config.vision_config.image_size
    images = pil_class("Idefics3ImageProcessor")(
        size={"longest_edge": file.get("vision.preproc_image_size", side)},
        max_image_size={"longest_edge": side},
        **normalizing(file),
    )
    length = _tokens_of_tile(file, config.scale_factor)
    return make_processor("Idefics3Processor", images, tokenizer, image_seq_len=length)


PROJECTORS = {
    "gemma3": Projector(
        {"gemma3": "gemma3"},
        {
            "boi_token_index": ("<start_of_image>",),
            "eoi_token_index": ("<end_of_image>",),
            # Some files end before the placeholder. Its embedding is never used, so any will do.
            "image_token_index": ("<image_soft_token>", "<unused99>"),
        },
        lambda file: {
            "vision_config": _tower(file) | {"vision_use_head": False},
            "mm_tokens_per_image": _tokens_of_tile(file, 4),
        },
        _NAMES
        | {
            "mm_input_projection_weight": "mm.input_projection.weight",
            "mm_soft_emb_norm": "mm.soft_emb_norm",
        },
        _gemma3_processor,
        changes={r"mm\.soft_emb_norm\.weight": lambda tensor: tensor.float() - 1},
        renamed=_unswapped,
    ),
    "idefics3": Projector(
        {"llama": "idefics3"},
        {"image_token_id": ("<image>",)},
        _idefics3_settings,
        _NAMES | {r"modality_projection\.proj": "mm.model.fc"},
        _idefics3_processor,
        renamed=_unswapped,
    ),
}
