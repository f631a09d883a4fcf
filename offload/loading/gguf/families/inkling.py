"""Inkling: relative positions, short convolutions around attention, and attention over the
residual stream's earlier states. One kind runs its middle layers several times."""

from dataclasses import replace

import torch

from offload.base.errors import CheckpointError
from offload.loading.gguf.families.changes import TRANSPOSED, only_if
from offload.loading.gguf.families.family import Change, Family, Setting, Step, Target
from offload.loading.gguf.families.settings import GROUPED_EXPERTS, SIGMOID, unless_zero
from offload.loading.gguf.families.windows import layer_kinds, where
from offload.storage.assembly import read_extent


def _in_layers(key: str, is_sliding: bool) -> Setting:
    return lambda m: where(m, key, is_sliding)


# A filter that also depends on the token lists its taps from the newest token back.
_STATIC_FILTER = only_if(
    lambda target: target.name.endswith("static_weight"),
    Step(lambda tensor, _: tensor.t().flip(0), lambda tensor, _: tensor.flip(0).t()),
)


def _message_queries(target: Target) -> torch.Tensor:
    """The model has one table of them, and the file has each looping layer's part."""
    m = target.metadata
    parts = []
    for layer in range(m["loop.start"], m["loop.end"]):
        stored = m.tensors.get(name := f"blk.{layer}.loop_msg_query.weight")
        if not stored or stored.encoding is not torch.float32 or stored.shape != target.shape[1:]:
            raise CheckpointError(f"{m.name} needs a float32 {name} of {list(target.shape[1:])}.")
        parts.append(torch.tensor(read_extent(stored.extent).view("f4"), device="cpu"))
    return torch.cat(parts).view(target.shape)


_INKLING = Family(
    "inkling2_text",
    {
        **GROUPED_EXPERTS,
        "layer_types": layer_kinds(sliding="hybrid_sliding", full="hybrid"),
        "num_attention_heads": _in_layers("attention.head_count", is_sliding=False),
        "num_key_value_heads": _in_layers("attention.head_count_kv", is_sliding=False),
        "swa_num_attention_heads": _in_layers("attention.head_count", is_sliding=True),
        "swa_num_key_value_heads": _in_layers("attention.head_count_kv", is_sliding=True),
        "swa_head_dim": "attention.key_length_swa",
        "sliding_window_size": "attention.sliding_window",
        "unpadded_vocab_size": "vocab_size_unpadded",
        "conv_kernel_size": "shortconv.l_cache",
        "d_rel": "attention.relative_length",
        "rel_extent": "attention.relative_extent",
        "qk_l2_clip_threshold": "attention.qk_clip",
        "rel_l2_clip_threshold": "attention.relative_clip",
        "log_scaling_n_floor": "attention.log_scale_floor",
        "log_scaling_alpha": "attention.log_scale_alpha",
        "n_layers_per_attn_res_block": "attn_res.block_size",
        "mlp_gate_softcap": "activation.situ_beta",
        "mlp_up_softcap": "activation.situ_linear_beta",
        "final_logit_softcapping": unless_zero("final_logit_softcapping", None),
        "intermediate_size": "expert_feed_forward_length",
    },
    (Change("attn_[kv]_conv", _STATIC_FILTER), Change("attn_rel_bias", TRANSPOSED)),
    names={
        "embed_norm": "token_embd_norm",
        "final_input.query": "output_res_query.weight",
        "attention_input.query": "attn_res_query.weight",
        "mlp_input.query": "ffn_res_query.weight",
        **{f"{each}_input_layernorm": f"attn_{each}_inp_norm" for each in "qkv"},
        **{f"self_attn.{each}_proj.linear": f"attn_{each}" for each in "qkv"},
        **{f"self_attn.{e}_proj.sconv.conv1d": f"attn_{e}_conv" for e in "kv"},
        **{f"self_attn.{e}_proj.sconv.static_weight": f"attn_{e}_conv.weight" for e in "kv"},
        **{f"self_attn.{e}_proj.sconv.weight_proj": f"attn_{e}_conv_proj" for e in "kv"},
        "self_attn.q_proj.norm.scale": "attn_q_clip.weight",
        "self_attn.o_proj.linear": "attn_output",
        "self_attn.o_proj.gate_proj": "attn_gate",
        "self_attn.sink_proj": "attn_sink_proj",
        "self_attn.relative_position_bias.proj": "attn_rel_bias.weight",
        "self_attn.relative_position_bias.linear": "attn_rel",
        "self_attn.relative_position_bias.norm.scale": "attn_rel_clip.weight",
        "post_attention_convolution.conv1d": "attn_post_conv",
        "post_mlp_convolution.conv1d": "ffn_post_conv",
    },
    fixed_keys=SIGMOID | {"rope.dimension_count": (0,)},
)
_GATE_NAMES = {
    f"{ours}_message_gate.{projection}_proj": f"loop_{theirs}_ctrl_{role}"
    for ours, theirs in (("q", "q"), ("k", "k"), ("v", "v"), ("mlp", "ffn"))
    for projection, role in (("down", "down"), ("message_gate", "gain"), ("forget_gate", "forget"))
}

FAMILIES = {
    "inkling2": _INKLING,
    "inkling2_loop": replace(
        _INKLING,
        names={**_INKLING.names, **_GATE_NAMES},
        constants={"message_input.query": _message_queries},
        unused="loop_msg_query",  # The constant is made from them.
        inert_keys=r"loop\.varying",  # It only allows a count of one.
    ).adding(
        "inkling2_loop_text",
        loop_layer_index_start="loop.start",
        loop_layer_index_end="loop.end",
        loop_num_passes="loop.count",
        loop_gate_rank="loop.gate_rank",
    ),
}
