"""A checkpoint of random weights, for measuring a machine with no network."""

import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedConfig

from offload.base.folders import require_space
from offload.engine.saving import slices_of
from offload.storage.safetensors_format import encode_header

_HEAD_SIZE = 64
_POOL_ELEMENTS = 2**23
_PURPOSE, _HINT = "The synthetic model", "set OFFLOAD_CACHE to another drive"
_WIDTH_PER_LAYER = 96  # roughly the proportions of published models


def write_synthetic(folder: Path, size: int) -> None:
    """Writes a Llama of about `size` bytes, in bfloat16."""
    require_space(folder, 2 * size, _PURPOSE, _HINT)  # llama.cpp may need a copy
    # A layer holds 16 squares of the width, in two bytes each.
    heads = max(1, round((size * _WIDTH_PER_LAYER / 32) ** (1 / 3) / _HEAD_SIZE))
    width = heads * _HEAD_SIZE
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype=torch.bfloat16,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_hidden_layers=max(1, round(size / (32 * width**2)) - 1),
        vocab_size=8 * width,
        max_position_embeddings=32768,
    )
    write_random(folder, config)


def write_random(folder: Path, config: PreTrainedConfig, table_scale: float = 1) -> None:
    """Matrices are cut from one pool of random numbers, since drawing billions takes minutes.

    With a large `table_scale` for the embeddings, each token routes by itself. Otherwise all tokens
    soon look alike, and choose the same few experts.
    """
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).to(torch.bfloat16).state_dict()
    require_space(folder, sum(meta.nbytes for meta in shapes.values()), _PURPOSE, _HINT)
    config.save_pretrained(folder)
    pool, starts = torch.empty(_POOL_ELEMENTS, dtype=torch.bfloat16), random.Random(0)
    pool.uniform_(-0.03, 0.03, generator=torch.Generator().manual_seed(0))
    with (folder / "model.safetensors").open("wb") as output:
        output.write(encode_header(shapes))
        for name, meta in shapes.items():
            if meta.ndim == 1:
                output.writelines(slices_of(torch.ones(meta.shape, dtype=meta.dtype)))
                continue
            step = _POOL_ELEMENTS // 8
            for done in range(0, meta.numel(), step):
                start = starts.randrange(_POOL_ELEMENTS - step)
                values = pool[start : start + min(step, meta.numel() - done)]
                output.writelines(slices_of(values * table_scale if "embed" in name else values))
