"""Quantized safetensors checkpoints."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import quantized
from support.mixtures import write_mixture
from support.quantized import four_bit, fp8, grouped, quantize_folder
from support.tiny import relative_error, token_ids, write_tiny

import offload

FLOAT32 = {"dtype": torch.float32}
BNB, GPTQ = {"quant_method": "bitsandbytes"}, {"quant_method": "gptq", "bits": 4}
AWQ = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}


def tiled(tile):
    return {"quant_method": "fp8", "weight_block_size": tile}, fp8(tile)


METHODS = {
    "fp8": lambda: tiled([128, 128]),
    "fp8 in small tiles": lambda: tiled([32, 64]),
    "fp8 by tensor": lambda: tiled(None),
    "nf4": lambda: (BNB, four_bit(quant_type="nf4")),
    "nf4, nested": lambda: (BNB, four_bit(quant_type="nf4", compress_statistics=True)),
    "fp4 in bf16": lambda: (
        BNB,
        four_bit(quant_type="fp4", blocksize=128, quant_storage=torch.bfloat16),
    ),
    "int8": lambda: (BNB, quantized.eight_bit),
    "gptq": lambda: (GPTQ | {"group_size": 128}, grouped("gptq", 128)),
    "gptq v2": lambda: (
        GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2"},
        grouped("gptq", -1, version=2),
    ),
    "gptq, reordered": lambda: (
        GPTQ | {"group_size": 32, "desc_act": True},
        grouped("gptq", 32, True),
    ),
    "gptq, reordered without saying so": lambda: (
        GPTQ | {"group_size": 32},
        grouped("gptq", 32, True),
    ),
    "awq": lambda: (AWQ | {"group_size": 64}, grouped("awq", 64)),
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Its down projections' rows fill neither a tile nor a block."""
    write_tiny(
        folder := tmp_path_factory.mktemp("dense"), "qwen2", hidden_size=192, intermediate_size=416
    )
    return folder


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    write_mixture(
        folder := tmp_path_factory.mktemp("sparse"), "qwen3_moe", 4, 2, moe_intermediate_size=128
    )
    return folder


def compare(folder, reference):
    model, ids = offload.load(folder, **FLOAT32), token_ids(2, 20)
    assert not hasattr(model.config, "quantization_config")
    for key, expected in reference.state_dict().items():
        torch.testing.assert_close(
            model.state_dict()[key] + 0, expected, rtol=3e-7, atol=0, msg=key
        )
    for tokens in (ids, ids[:1, :1]):
        assert relative_error(model(tokens).logits, reference(tokens).logits) < 2e-5
    assert offload.plan(folder).formats
    return model


@pytest.mark.parametrize("method", METHODS)
def test_a_dense_model(method, dense, tmp_path, streaming):
    reference = quantize_folder(dense, tmp_path / "packed", *METHODS[method]())
    compare(tmp_path / "packed", reference)
    ids = token_ids(1, 20)
    assert (
        relative_error(offload.load(tmp_path / "packed")(ids).logits, reference(ids).logits) < 0.1
    )


@pytest.mark.parametrize("method", ["fp8", "nf4, nested", "int8", "gptq", "awq"])
@pytest.mark.parametrize("held", [0, 3])
def test_scales_travel_with_experts(method, held, sparse, tmp_path, slots):
    slots(held)
    reference = quantize_folder(sparse, tmp_path / "packed", *METHODS[method]())
    assert offload.stats(compare(tmp_path / "packed", reference)).experts.uses


@pytest.mark.parametrize("held", [0, 3, 100])
def test_gpt_oss_in_mxfp4(held, tmp_path, slots):
    slots(held)
    write_mixture(tmp_path / "plain", "gpt_oss", 4, 2)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    reference = quantize_folder(
        tmp_path / "plain",
        tmp_path / "packed",
        settings,
        quantized.mxfp4,
        lambda key: "experts" in key,
    )
    assert offload.stats(compare(tmp_path / "packed", reference)).experts.uses


def test_fp8_as_transformers_decodes_it(sparse, tmp_path):
    quantize_folder(sparse, tmp_path / "packed", *tiled([32, 32]))
    config = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(32, 32))
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "packed", quantization_config=config, **FLOAT32
    )
    compare(tmp_path / "packed", reference.cpu().requires_grad_(False))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_checkpoint_that_transformers_and_bitsandbytes_saved(model_type, tmp_path):
    write_tiny(
        tmp_path / "plain",
        model_type,
        **{"intermediate_size": 128} if model_type == "llama" else {},
    )
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=config, device_map="cpu", **FLOAT32
    )
    theirs.save_pretrained(tmp_path)
    theirs.config.dtype = torch.float32  # saving has made it a string
    reference, ids = theirs.dequantize().requires_grad_(False), token_ids()
    if model_type == "llama":
        compare(tmp_path, reference)
    assert (
        relative_error(offload.load(tmp_path, **FLOAT32)(ids).logits, reference(ids).logits) < 2e-5
    )


def test_saving_writes_plain_weights(dense, tmp_path):
    reference = quantize_folder(dense, tmp_path / "packed", *METHODS["gptq, reordered"]())
    offload.load(tmp_path / "packed", **FLOAT32).save_pretrained(tmp_path / "saved")
    saved, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), token_ids()
    assert relative_error(saved(ids).logits, reference(ids).logits) < 1e-6


def test_scales_of_activations_are_not_dropped(dense, tmp_path):
    quantize_folder(dense, folder := tmp_path / "packed", *METHODS["awq"]())
    tensors = load_file(path := folder / "model.safetensors")
    path.unlink()
    save_file(tensors | {"model.layers.0.mlp.act.scales": torch.rand(416)}, path)
    with pytest.raises(offload.CheckpointError, match="also scales activations"):
        offload.plan(folder)


def edit_config(folder, settings):
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": settings}))


@pytest.mark.parametrize("method", ["fp8", "nf4", "int8", "gptq", "awq"])
def test_packed_bytes_are_never_read_as_plain_weights(method, dense, tmp_path):
    quantize_folder(dense, folder := tmp_path / "packed", *METHODS[method]())
    tensors = load_file(path := folder / "model.safetensors")
    scale = next(key for key in tensors if key.endswith(("_inv", ".absmax", ".SCB", ".scales")))
    for damaged in (
        tensors | {scale: tensors[scale].flatten()[:1].clone()},
        tensors.keys() - {scale},
    ):
        path.unlink()
        save_file(damaged if isinstance(damaged, dict) else {k: tensors[k] for k in damaged}, path)
        with pytest.raises(offload.CheckpointError, match="quantiz"):
            offload.load(folder)
    path.unlink()
    save_file(tensors, path)
    edit_config(folder, None)
    with pytest.raises(offload.CheckpointError, match="needs the quantization_config"):
        offload.load(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"bits": 4}, "an unnamed method"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        (GPTQ | {"desc_act": True}, "inputs of experts"),
        (AWQ | {"version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "FP8 in blocks"),
    ],
)
def test_what_is_not_read_is_named(settings, cause, sparse, tmp_path):
    quantize_folder(sparse, folder := tmp_path / "packed", settings, grouped("gptq", 128))
    with pytest.raises(offload.CheckpointError, match=f"{cause}.*does not read"):
        offload.plan(folder)
