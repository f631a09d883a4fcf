"""Runs the quantizers that patch transformers for good, each in a process of its own."""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.tiny import token_ids

_DECODED = "decoded.safetensors"


def run_apart(library, quantize, source, work, *arguments):
    """Returns the quantized model's folder, and the library's decoding of each module."""
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.qwen3_moe.modeling_qwen3_moe"])
    with ProcessPoolExecutor(1, context, os.chdir, (work,)) as pool:  # they write logs there
        folder = pool.submit(quantize, source, work, *arguments).result()
    return folder, load_file(work / _DECODED)


def _save_decoded(model, work, decode):
    decoded = {}
    for name, layer in model.named_modules():
        if any("scale" in key and "." not in key for key in layer.state_dict()):
            decoded[name] = decode(layer).detach().float().contiguous()
    save_file(decoded, work / _DECODED)


def auto_round(source, work, scheme, layout, options):
    from auto_round import AutoRound

    load = transformers.AutoModelForCausalLM.from_pretrained
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    text = {"dataset": list(token_ids(8, 32)[:, None]), "nsamples": 8, "seqlen": 32}
    quantizer = AutoRound(
        load(source), tokenizer, scheme=scheme, iters=0, disable_opt_rtn=True, **text, **options
    )
    quantizer.quantize_and_save(str(work), format=layout)
    folder = next(work.rglob("config.json")).parent
    backend = "torch" if scheme.startswith("W") else "auto"
    model = load(folder, quantization_config=transformers.AutoRoundConfig(backend=backend))

    def decode(layer):
        if hasattr(layer, "dequant_weight_online"):
            return layer.dequant_weight_online()
        inputs = getattr(layer, "infeatures", None) or layer.in_features
        return layer(torch.eye(inputs, dtype=layer.scales.dtype)).t()

    _save_decoded(model, work, decode)
    return folder


def gptqmodel(source, work, options):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # it cannot be imported with fewer
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    settings = QuantizeConfig(
        group_size=128, act_group_aware=False, offload_to_disk=False, **options
    )
    model = GPTQModel.load(str(source), settings, device="cpu")
    rows = [{"input_ids": e, "attention_mask": torch.ones_like(e)} for e in token_ids(16, 64)]
    model.quantize(rows, backend=BACKEND.TORCH)
    model.save(str(folder := work / "packed"))
    model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH).model
    _save_decoded(model, work, lambda layer: layer.dequantize_weight().t())
    return folder
