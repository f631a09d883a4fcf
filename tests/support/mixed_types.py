"""A GGUF file whose experts have another low-bit type for each matrix, in each layer."""

import gguf
import numpy
from support.blocks import random_rows
from support.gguf_models import dequantize, rewrite, sample

from offload.formats.encodings import QUANT_TYPES

_WIDTH, _EXPERTS = 256, 4
_TYPES = {
    "blk.0.ffn_gate_exps.weight": "IQ1_S",
    "blk.0.ffn_up_exps.weight": "IQ2_XS",
    "blk.0.ffn_down_exps.weight": "IQ3_XXS",
    "blk.1.ffn_gate_exps.weight": "IQ2_XXS",
    "blk.1.ffn_up_exps.weight": "IQ2_XXS",
    "blk.1.ffn_down_exps.weight": "IQ1_M",
}


def with_low_bit_experts(folder):
    """Returns the file, and a copy of it that gguf has dequantized."""
    rng = numpy.random.default_rng(0)

    def widen(tensors):
        for seed, (name, (data, kind)) in enumerate(tensors.items()):
            if quant_type := QUANT_TYPES.get(_TYPES.get(name)):
                rows = random_rows(quant_type, _EXPERTS * _WIDTH, _WIDTH, seed)
                kind = gguf.GGMLQuantizationType(quant_type.ggml_type)
                tensors[name] = rows.view(_EXPERTS, _WIDTH, -1).numpy(), kind
            elif not name.endswith(("q_norm.weight", "k_norm.weight")):
                shape = [*data.shape]
                shape[0 if "attn_output" in name else -1] = _WIDTH
                tensors[name] = rng.normal(0, 0.1, shape).astype(numpy.float32), kind

    sizes = {"embedding_length": _WIDTH, "expert_feed_forward_length": _WIDTH}
    sizes |= {"attention.key_length": 8, "attention.value_length": 8}
    keys = {f"qwen3moe.{key}": size for key, size in sizes.items()}
    mixed = rewrite(sample(folder, "qwen3moe"), folder / "mixed.gguf", widen, keys)
    return mixed, rewrite(mixed, folder / "plain.gguf", dequantize)
