"""Qwen4: Qwen 3.5's mixture with hyper-connections, sparse attention and a table of n-grams."""

from collections.abc import Callable
from typing import Any

import torch

from offload.base.errors import CheckpointError
from offload.loading.gguf.families.changes import NORMS_PLUS_ONE, PLUS_ONE, by_rows
from offload.loading.gguf.families.family import Change, Family, Setting, Target
from offload.loading.gguf.families.qwen import QWEN35, QWEN_EXPERTS, TILED_VALUE_HEADS
from offload.loading.gguf.families.settings import SHARED_EXPERT
from offload.loading.gguf.metadata import Metadata
from offload.storage.gguf_files import TABLE

_USUAL_PADDING = 128  # the table's rows are a multiple of this


def _has_attention(m: Metadata) -> list[bool]:
    return [f"blk.{layer}.attn_output.weight" in m.tensors for layer in range(m.layers)]


def _compress_ratio(m: Metadata) -> int:
    """Returns how many keys the indexer pools, of which a model has one number.

    If the config names its layers as transformers now does, the converter writes 0 for all of
    them, and the number only for a layer that predicts further tokens.
    """
    key = "attention.compress_ratios"
    found = set(m[key] if isinstance(m[key], list) else [m[key]]) - {0}
    if not found:
        raise CheckpointError(
            f"{m.name} has only zeros in {m.architecture}.{key}, so it does not say how its sparse "
            "attention pools keys. Name the model that it was made from with config= (--config)."
        )
    if len(found) > 1:
        raise m.refusal(f"{m.architecture}.{key}")
    return int(found.pop())


def _table_layers(m: Metadata) -> list[int]:
    """Returns the layers that read the table, counted from 1. A file has one set of hashes."""
    if len(layers := m.get("ple.layers", [])) > 1:
        raise m.refusal(f"{m.architecture}.ple.layers")
    return [layer + 1 for layer in layers]


def _ngram_heads(m: Metadata) -> int:
    return int((m["ple.ngram_size"] - 1) * m["ple.heads_per_ngram"])


def _buckets(m: Metadata) -> list[int]:
    """Returns the number of rows that each head has in the table."""
    sizes, offsets = m["ple.head_vocab_sizes"], m["ple.head_offsets"]
    if len(sizes) != _ngram_heads(m) or min(sizes) < 1:
        raise m.refusal(f"{m.architecture}.ple.head_vocab_sizes")
    rows = m.shape_of(TABLE)[0]
    if len(offsets) != len(sizes) or min(offsets) < 0:
        raise m.refusal(f"{m.architecture}.ple.head_offsets")
    if (needed := max(map(sum, zip(offsets, sizes, strict=True)))) > rows:
        raise ValueError(f"its n-grams need {needed} rows of {TABLE}, which has {rows}")
    return list(sizes)


def _padding(m: Metadata) -> int:
    """Returns a number to whose multiple the heads' rows round up to those of the table."""
    rows = m.shape_of(TABLE)[0]
    is_usual = rows == -(-sum(_buckets(m)) // _USUAL_PADDING) * _USUAL_PADDING
    return _USUAL_PADDING if is_usual else rows


def _of_table(setting: Callable[[Metadata], Any], otherwise: int | None) -> Setting:
    return lambda m: setting(m) if m.get("ple.layers") else otherwise


def _hashes(key: str) -> Callable[[Target], torch.Tensor]:
    """The integers of the n-grams' hash are keys, because a float would round them."""
    return lambda target: torch.tensor(target.metadata[key], dtype=torch.int64, device="cpu")


def _hyper_connection(module: str, stem: str) -> dict[str, str]:
    return {
        f"{module}.hc_norm": f"{stem}_norm",
        f"{module}.input_mix_weight_down": f"{stem}_down",
        f"{module}.input_mix_weight_up": f"{stem}_up",
        f"{module}.block_inject_weight": f"{stem}_inject",
    }


_SETTINGS: dict[str, Setting] = {
    **QWEN35.settings,
    **QWEN_EXPERTS,
    **SHARED_EXPERT,
    "layer_types": lambda m: [
        "indexed_attention" if each else "linear_attention" for each in _has_attention(m)
    ],
    "norm_topk_prob": True,
    "output_gate_type": lambda _: "sigmoid",  # No file states it, and llama.cpp always takes this.
    "hc_count": lambda m: m["hyper_connection.count"],
    "hc_lowrank": lambda m: m["hyper_connection.low_rank"],
    "indexer_n_heads": lambda m: m["attention.indexer.head_count"],
    "indexer_kv_heads": 1,
    "indexer_head_dim": lambda m: m["attention.indexer.key_length"],
    "indexer_budget": lambda m: m["attention.indexer.top_k"],
    "indexer_compress_ratio": _compress_ratio,
    "ple_layer_ids": _table_layers,
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "ple_embed_dim": _of_table(lambda m: _ngram_heads(m) * m.shape_of(TABLE)[1], None),
    "ngram_vocab_size_base": _of_table(lambda m: _buckets(m)[0], 1),
    "make_ngram_vocab_size_divisible_by": _of_table(_padding, _USUAL_PADDING),
    "eos_token_id": "ple.eos_token_id",  # An n-gram does not reach back past this token.
}

FAMILIES = {
    "qwen4exp": Family(
        "qwen4_exp_text",
        _SETTINGS,
        (*NORMS_PLUS_ONE, Change("ple_norm_(key|query|conv)", PLUS_ONE), *TILED_VALUE_HEADS),
        QWEN35.rope,
        configs=("qwen4_exp_text", "qwen4_moe_text"),
        names={
            **_hyper_connection("attn_hyper_connection", "hc_attn"),
            **_hyper_connection("mlp_hyper_connection", "hc_ffn"),
            **_hyper_connection("hyper_connection_mixer", "output_hc"),
            "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
            **{f"self_attn.indexer.{each}_layernorm": f"indexer.{each}_norm" for each in "qk"},
            **{f"ple.{each}_proj": f"ple_{each}" for each in ("key", "value")},
            **{f"ple.norm_{each}": f"ple_norm_{each}" for each in ("key", "query", "conv")},
            "ple.conv1d": "ple_conv1d",
            "ple.ple_embedding.ngram_embedding.weight": TABLE,
        },
        split={"indexer.qk_proj": by_rows("indexer.q_proj", "indexer.k_proj")},
        joined={
            f"hc_{each}_down_inject": (f"hc_{each}_down", f"hc_{each}_inject")
            for each in ("attn", "ffn")
        },
        constants={
            "ple_embedding.layer_multipliers": _hashes("ple.layer_multipliers"),
            "ple_embedding.ngram_heads_offsets": _hashes("ple.head_offsets"),
            "ple_embedding.ngram_heads_vocab_sizes": _hashes("ple.head_vocab_sizes"),
        },
        fixed_keys=QWEN35.fixed_keys,
        # The hashes become tensors, the table's shape gives its width, and the last is for images.
        inert_keys=r"ple\.(layer_multipliers|head_offsets|head_vocab_sizes|image_token_id)"
        r"|embedding_length_per_layer_input",
    )
}
