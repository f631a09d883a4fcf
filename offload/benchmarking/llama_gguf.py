"""Copies a plain Llama checkpoint to GGUF, so that llama.cpp can be timed on the same weights."""

from pathlib import Path
from typing import Any

import torch

from offload.base.errors import UsageError
from offload.base.folders import require_space
from offload.kernels.isa import Isa
from offload.storage.checkpoint import Checkpoint
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.operators import new_context


def require_convertible(config: Any) -> None:
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise UsageError(
            "llama.cpp needs this model as GGUF. Make one with its convert_hf_to_gguf.py, and pass "
            "it with --gguf."
        )


def write_gguf(path: Path, config: Any, checkpoint: Checkpoint, isa: Isa) -> None:
    """The file has no tokenizer: the benchmark passes token ids."""
    import gguf

    needed = sum(file.size for file in checkpoint.files)
    require_space(path.parent, needed, "The GGUF copy", "pass one with --gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    types = gguf.GGMLQuantizationType
    type_of = {torch.bfloat16: types.BF16, torch.float16: types.F16, torch.float32: types.F32}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    context, tensors = new_context(isa), {}
    for key, stored in checkpoint.tensors.items():
        if name := names.get_name(key, try_suffixes=(".weight", ".bias")):
            offloaded = OffloadedTensor.of(context, stored)
            tensors[name] = tensor = offloaded if offloaded.ndim > 1 else offloaded.float()
            writer.add_tensor_info(name, tensor.shape, None, tensor.nbytes, type_of[tensor.dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor in tensors.items():
        values = tensor.clone()
        if ".attn_q." in name or ".attn_k." in name:
            # llama.cpp rotates neighbouring pairs; transformers pairs a head's two halves.
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
        writer.write_tensor_data(values.flatten().view(torch.uint8).numpy())
    writer.close()
