"""The descendants of GPT-2: layer norms, an MLP without a gate, and mostly one matrix for the
queries, keys and values."""

import torch

from offload.loading.gguf.families.changes import rows_from
from offload.loading.gguf.families.family import Change, Family, Setting, Target
from offload.loading.gguf.families.settings import PARTLY_ROTARY, has, head_size, heads
from offload.loading.gguf.metadata import Metadata


def _key_heads(m: Metadata) -> int:
    return m.uniform("attention.head_count_kv") or heads(m)


def _by_key_head(target: Target) -> torch.Tensor:
    """The model has each key head's queries, key and value together. The file has all queries,
    then all keys, then all values."""
    m = target.metadata
    groups, size = _key_heads(m), head_size(m)
    sizes = [heads(m) * size, groups * size, groups * size]
    parts = torch.arange(sum(sizes), device="cpu").split(sizes)
    return torch.cat([each.view(groups, -1) for each in parts], 1).flatten()


def _is_new_falcon(m: Metadata) -> bool:
    return _key_heads(m) > 1 or m.has_tensor("attn_norm_2.weight")


def _neox_names(attention: str) -> dict[str, str]:
    return {
        f"{attention}.query_key_value": "attn_qkv",
        f"{attention}.dense": "attn_output",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
    }


_BY_KEY_HEAD = (Change("attn_qkv", rows_from(_by_key_head)),)
_NORM: dict[str, Setting] = dict.fromkeys(
    ("layer_norm_eps", "layer_norm_epsilon"), "attention.layer_norm_epsilon"
)
_BLOOM_NAMES = {
    **_neox_names("self_attention"),
    "word_embeddings": "token_embd",
    "word_embeddings_layernorm": "token_embd_norm",
    "ln_f": "output_norm",
}
_GPT2 = Family(
    "gpt2",
    _NORM | {"n_inner": "feed_forward_length"},
    names={
        **{"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm"},
        **{"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"},
        **{"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"},
    },
)

FAMILIES = {
    "gpt2": _GPT2,
    "starcoder": _GPT2.adding("gpt_bigcode"),
    "bloom": Family("bloom", _NORM, _BY_KEY_HEAD, names=_BLOOM_NAMES, inert_keys="context_length"),
    "falcon": Family(
        "falcon",
        {
            **_NORM,
            "head_dim": "attention.key_length",  # The config works it out, and no file has it.
            "num_kv_heads": _key_heads,
            "ffn_hidden_size": "feed_forward_length",
            "new_decoder_architecture": _is_new_falcon,
            "num_ln_in_parallel_attn": lambda m: 1 + m.has_tensor("attn_norm_2.weight"),
        },
        _BY_KEY_HEAD,
        names=_BLOOM_NAMES | {"ln_mlp": "attn_norm", "ln_attn": "attn_norm_2"},
    ),
    "gptneox": Family(
        "gpt_neox",
        _NORM | {"use_parallel_residual": lambda m: m["use_parallel_residual"]},
        _BY_KEY_HEAD,
        PARTLY_ROTARY,
        names={
            **_neox_names("attention"),
            **{"embed_in": "token_embd", "final_layer_norm": "output_norm", "embed_out": "output"},
        },
    ),
    "mpt": Family(
        "mpt",
        {
            **_NORM,
            "max_seq_len": "context_length",
            "attn_config": lambda m: {"clip_qkv": m.get("attention.clamp_kqv") or None},
            "use_cache": True,
        },
        uncompared=("use_cache",),
        names={
            **{"wte": "token_embd", "norm_f": "output_norm"},
            **{"norm_1": "attn_norm", "attn.Wqkv": "attn_qkv", "attn.out_proj": "attn_output"},
            **{"norm_2": "ffn_norm", "ffn.up_proj": "ffn_up", "ffn.down_proj": "ffn_down"},
        },
        fixed_keys={"attention.max_alibi_bias": (8,)},
    ),
    "phi2": Family(
        "phi",
        _NORM | {"qk_layernorm": has("attn_q_norm.weight")},
        rope=PARTLY_ROTARY,
        names={
            "final_layernorm": "output_norm",
            **{"self_attn.dense": "attn_output", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"},
        },
    ),
}
