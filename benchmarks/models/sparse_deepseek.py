"""Writes DeepSeek-V3's checkpoint with file holes for weights: 689 GB that take 20 MB."""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from offload.storage.safetensors_format import encode_header

SHARDS = 163
TILE = 128
CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [TILE, TILE],
    },
}

Tensors = Iterator[tuple[str, tuple[int, ...], torch.dtype]]


def write_sparse(folder: Path, config: dict[str, Any] = CONFIG, shards: int = SHARDS) -> int:
    """Writes the checkpoint, and returns the number of its tensors."""
    tensors = {
        name: torch.empty(shape, dtype=dtype, device="meta")
        for name, shape, dtype in _tensors(config)
    }
    total = sum(each.nbytes for each in tensors.values())
    starts = itertools.accumulate((each.nbytes for each in tensors.values()), initial=0)
    shard_of = {
        name: f"model-{start * shards // total + 1:05}-of-{shards:06}.safetensors"
        for name, start in zip(tensors, starts, strict=False)
    }
    for filename, names in itertools.groupby(tensors, shard_of.__getitem__):
        own = {name: tensors[name] for name in names}
        with (folder / filename).open("wb") as file:
            header_bytes = file.write(encode_header(own))
            file.truncate(header_bytes + sum(each.nbytes for each in own.values()))
    index = {"metadata": {"total_size": total}, "weight_map": shard_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(config))
    return len(tensors)


def _tensors(config: dict[str, Any]) -> Tensors:
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    table = config["vocab_size"], hidden
    yield _plain("model.embed_tokens", *table)
    for index in range(layers):
        yield from _layer(config, index)
    yield _plain("model.norm", hidden)
    yield _plain("lm_head", *table)
    # These predict further tokens. transformers does not use them.
    for index in range(layers, layers + config["num_nextn_predict_layers"]):
        yield from _layer(config, index)
        for name in ("enorm", "hnorm", "shared_head.norm"):
            yield _plain(f"model.layers.{index}.{name}", hidden)
        for name in ("embed_tokens", "shared_head.head"):
            yield _plain(f"model.layers.{index}.{name}", *table)
        yield _plain(f"model.layers.{index}.eh_proj", hidden, 2 * hidden)


def _layer(config: dict[str, Any], index: int) -> Tensors:
    path, hidden = f"model.layers.{index}", config["hidden_size"]
    yield from _attention(config, f"{path}.self_attn")
    if index < config["first_k_dense_replace"]:
        yield from _feed_forward(f"{path}.mlp", hidden, config["intermediate_size"])
    else:
        count, width = config["n_routed_experts"], config["moe_intermediate_size"]
        yield _plain(f"{path}.mlp.gate", count, hidden)
        yield f"{path}.mlp.gate.e_score_correction_bias", (count,), torch.float32
        shared_width = width * config["n_shared_experts"]
        yield from _feed_forward(f"{path}.mlp.shared_experts", hidden, shared_width)
        for expert in range(count):
            yield from _feed_forward(f"{path}.mlp.experts.{expert}", hidden, width)
    yield _plain(f"{path}.input_layernorm", hidden)
    yield _plain(f"{path}.post_attention_layernorm", hidden)


def _attention(config: dict[str, Any], path: str) -> Tensors:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    query_rank, rank = config["q_lora_rank"], config["kv_lora_rank"]
    key, rotated, value = (config[f"{name}_head_dim"] for name in ("qk_nope", "qk_rope", "v"))
    yield from _scaled(f"{path}.q_a_proj", query_rank, hidden)
    yield _plain(f"{path}.q_a_layernorm", query_rank)
    yield from _scaled(f"{path}.q_b_proj", heads * (key + rotated), query_rank)
    yield from _scaled(f"{path}.kv_a_proj_with_mqa", rank + rotated, hidden)
    yield _plain(f"{path}.kv_a_layernorm", rank)
    yield from _scaled(f"{path}.kv_b_proj", heads * (key + value), rank)
    yield from _scaled(f"{path}.o_proj", hidden, heads * value)


def _feed_forward(path: str, hidden: int, width: int) -> Tensors:
    yield from _scaled(f"{path}.gate_proj", width, hidden)
    yield from _scaled(f"{path}.up_proj", width, hidden)
    yield from _scaled(f"{path}.down_proj", hidden, width)


def _scaled(path: str, rows: int, columns: int) -> Tensors:
    yield f"{path}.weight", (rows, columns), torch.float8_e4m3fn
    yield f"{path}.weight_scale_inv", (-(-rows // TILE), -(-columns // TILE)), torch.float32


def _plain(path: str, *shape: int) -> tuple[str, tuple[int, ...], torch.dtype]:
    return f"{path}.weight", shape, torch.bfloat16


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    print(write_sparse(parser.parse_args().folder))
