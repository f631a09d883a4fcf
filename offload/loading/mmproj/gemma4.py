"""The projector of Gemma 4. Its file may have a tower for sound too, which is left unread."""

from typing import Any

from offload.loading.gguf.metadata import Metadata
from offload.loading.mmproj.files import Mmproj
from offload.loading.mmproj.projector import (
    Projector,
    Settings,
    in_blocks,
    layer_count,
    make_processor,
    mlp_width,
    name_gemma_tokens,
    pil_class,
)

_TOKENS = {
    **{"boi_token_id": ("<|image>",), "eoi_token_id": ("<image|>",)},
    **{"boa_token_id": ("<|audio>",), "eoa_token_index": ("<audio|>",)},
    **{f"{each}_token_id": (f"<|{each}|>",) for each in ("image", "audio", "video")},
}
_MATRICES = {
    **{rf"self_attn\.{each}_proj": f"attn_{each}" for each in "qkv"},
    r"self_attn\.o_proj": "attn_out",
    **{rf"mlp\.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
}
_NORMS = {
    **{rf"self_attn\.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    **{"input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm"},
    **{"pre_feedforward_layernorm": "ln2", "post_feedforward_layernorm": "ffn_post_norm"},
}
_LIMIT = r"\.((?:in|out)put_m(?:in|ax))"  # at which a matrix's inputs or outputs are clipped


def _settings(file: Mmproj) -> Settings:
    file.require("use_gelu", True)
    file.get("vision.image_size")  # The converter writes a constant.
    (size,) = file.shape_of("v.blk.0.attn_q_norm.weight")
    tower = {
        "hidden_size": file["vision.embedding_length"],
        "intermediate_size": mlp_width(file),
        "num_hidden_layers": layer_count(file),
        "num_attention_heads": file["vision.attention.head_count"],
        "num_key_value_heads": file.shape_of("v.blk.0.attn_k.weight")[0] // size,
        "head_dim": size,
        "rms_norm_eps": file["vision.attention.layer_norm_epsilon"],
        "patch_size": file["vision.patch_size"],
        "pooling_kernel_size": file.get("vision.projector.scale_factor", 3),
        "position_embedding_size": file.shape_of("v.position_embd.weight")[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in file.tensors,
        "standardize": "v.std_bias" in file.tensors,
    }
    return {"vision_config": tower}


def _text_settings(metadata: Metadata, file: Mmproj, text: Any) -> Settings:
    """No file states it. The published models with per-layer embeddings are causal within an
    image, and the others are not."""
    return {"use_bidirectional_attention": None if text.hidden_size_per_layer_input else "vision"}


def _processor(file: Mmproj, config: Any, tokenizer: Any) -> Any:
    tower = config.vision_config
    images = pil_class("Gemma4ImageProcessor")(
        patch_size=tower.patch_size, pooling_kernel_size=tower.pooling_kernel_size
    )
    ids = {name.partition("_")[0]: getattr(config, name) for name in _TOKENS}
    name_gemma_tokens(tokenizer, **ids)
    return make_processor("Gemma4Processor", images, tokenizer)


PROJECTORS = {
    "gemma4v": Projector(
        {"gemma4": "gemma4"},
        _TOKENS,
        _settings,
        {
            r"patch_embedder\.input_proj": "v.patch_embd",
            "position_embedding_table": "v.position_embd.weight",
            "std_(bias|scale)": r"v.std_\1",
            r"embed_vision\.embedding_projection": "mm.input_projection",
            **in_blocks("layers", _NORMS),
            **in_blocks("layers", {rf"{ours}\.linear": e for ours, e in _MATRICES.items()}),
            **in_blocks("layers", {ours + _LIMIT: rf"{e}.\2" for ours, e in _MATRICES.items()}),
        },
        _processor,
        _text_settings,
        changes={
            r"v\.patch_embd\.weight": lambda kernel: kernel.permute(0, 2, 3, 1).flatten(1),
            ".*" + _LIMIT: lambda limit: limit.view(()),
        },
        unused=r"(mm\.)?a\..*",
    ),
}
