"""A tiny model of any architecture in any format, beside transformers' model of the same values."""

import torch
import transformers
from safetensors.torch import load_file
from support import gguf_models, quantized
from support.combinations import GGUFS, SCALED
from support.decoding import write_decoder
from support.tiny import tiny_config

import offload

_BNB, _GPTQ = {"quant_method": "bitsandbytes"}, {"quant_method": "gptq", "bits": 4}
_AWQ = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
_METHODS = {
    "fp8": lambda: (
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
        quantized.fp8([32, 32]),
    ),
    "nf4": lambda: (_BNB, quantized.four_bit(quant_type="nf4")),
    "int8": lambda: (_BNB, quantized.eight_bit),
    "gptq": lambda: (_GPTQ | {"group_size": 32}, quantized.grouped("gptq", 32)),
    "gptq reordered": lambda: (
        _GPTQ | {"group_size": 32, "desc_act": True},
        quantized.grouped("gptq", 32, reorders=True),
    ),
    "awq": lambda: (_AWQ | {"group_size": 32}, quantized.grouped("awq", 32)),
}


def write_checkpoint(folder, architecture, stored, has_own_keys=False):
    """Gives the path and the reference. With `has_own_keys` no heads share theirs."""
    if stored in GGUFS:
        return _write_gguf(folder, architecture, is_packed=stored != "gguf")
    known, path = tiny_config(architecture).to_dict(), folder / "model"
    settings = {"num_key_value_heads": 4} if has_own_keys and "num_key_value_heads" in known else {}
    dtype = getattr(torch, stored if "float" in stored else "bfloat16")
    model_class = write_decoder(path, architecture, dtype=dtype, **settings)
    if stored in SCALED:
        return folder / "packed", _pack(path, folder / "packed", stored)
    reference = model_class.from_pretrained(path, dtype=torch.float32).requires_grad_(False)
    if stored == "shards":
        reference.save_pretrained(path := folder / "shards", max_shard_size="100kB")
    elif stored == "pickle":
        torch.save(load_file(path / "model.safetensors"), path / "pytorch_model.bin")
        (path / "model.safetensors").unlink()
    return path, reference


def take_values(reference, path, **options):
    """Gives the reference the weights that offload decodes."""
    model = offload.load(path, dtype=torch.float32, gpu=0, **options)
    reference.load_state_dict({name: each + 0 for name, each in model.state_dict().items()})
    offload.close(model)


def _pack(source, target, method):
    stored = load_file(source / "model.safetensors")

    def is_packable(key):
        shape = stored[key].shape
        is_matrix = key.endswith("proj.weight") and len(shape) == 2
        return is_matrix and not (shape[0] % 8 or shape[1] % 32)

    return quantized.quantize_folder(source, target, *_METHODS[method](), is_packable)


def _write_gguf(folder, name, is_packed):
    reference = gguf_models.tiny_model(name)
    reference.generation_config = transformers.GenerationConfig()
    if not is_packed:
        return gguf_models.sample(folder, name), reference
    path = gguf_models.sample(folder, name, "MXFP4_MOE" if name == "gpt_oss" else "Q4_K_M")
    take_values(reference, gguf_models.rewrite(path, folder / "plain.gguf", gguf_models.dequantize))
    return path, reference
