"""Quantized safetensors checkpoints."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import quantized
from support.mixtures import write_mixture
from support.quantized import (
    add_tensors,
    by_name,
    compare,
    edit_config,
    four_bit,
    fp8,
    grouped,
    quantize_folder,
)
from support.tiny import relative_error, token_ids, write_tiny

import offload
from offload.storage.scaled import settings as scaled_settings
from offload.storage.scaled.methods import method_of

FLOAT32 = {"dtype": torch.float32}
BNB, GPTQ = {"quant_method": "bitsandbytes"}, {"quant_method": "gptq", "bits": 4}
AWQ = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
FP8 = {"quant_method": "fp8"}


def tiled(tile):
    return {"quant_method": "fp8", "weight_block_size": tile}, fp8(tile)


DYNAMIC = {
    r"-:.*\.q_proj": {},
    r"+:.*\.1\.mlp\.up_proj": {"desc_act": True},  # the first match alone counts
    r".*\.mlp\.": {"group_size": 32, "mse": 2.4},
    "self_attn": {"bits": 8},  # no name starts so
}
MIXED_BITS = {
    ".*q_proj": {"bits": 2, "group_size": 32},
    ".*o_proj": {"bits": 3},
    ".*up_proj": {"group_size": 32, "desc_act": True},
    ".*down_proj": {"bits": 3, "group_size": 32, "desc_act": True},
}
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
    "awq, symmetric": lambda: (AWQ | {"zero_point": False}, grouped("awq", 128)),
    "fp8 in tiles that are not named": lambda: (FP8, fp8([128, 128])),
    "fp8 with divisors": lambda: (
        FP8 | {"weight_scale_method": "row", "weight_scale_semantics": "inverse"},
        quantized.fp8_with_divisors,
    ),
    "fp8 with exponents": lambda: (FP8 | {"scale_fmt": "ue8m0"}, quantized.fp8_with_exponents),
    "fp8 by tile and by tensor": lambda: (
        FP8 | {"weight_block_size": [32, 64]},
        by_name(fp8([32, 64]), {"o_proj": fp8(None, "_scale")}),
    ),
    "gptq, reordered in some modules without saying so": lambda: (
        GPTQ | {"group_size": 32},
        by_name(grouped("gptq", 32), {"up_proj": grouped("gptq", 32, True)}),
    ),
    "gptq, dynamic": lambda: (
        GPTQ | {"group_size": 128, "dynamic": DYNAMIC},
        by_name(
            grouped("gptq", 128),
            {
                "q_proj": lambda key, weight: ({key: weight}, weight),
                "1.mlp.up_proj": grouped("gptq", 128, True),
                "mlp": grouped("gptq", 32),
            },
        ),
    ),
    "gptq, mixed bits": lambda: (
        GPTQ | {"bits": 8, "dynamic": MIXED_BITS},
        by_name(
            grouped("gptq", 128, bits=8),
            {
                "q_proj": grouped("gptq", 32, bits=2),
                "o_proj": grouped("gptq", 128, bits=3),
                "up_proj": grouped("gptq", 32, True, bits=8),
                "down_proj": grouped("gptq", 32, True, bits=3),
            },
        ),
    ),
    "awq, dynamic": lambda: (
        AWQ | {"dynamic": {".*mlp": {"group_size": 32}}},
        by_name(grouped("awq", 128), {"mlp": grouped("awq", 32)}),
    ),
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


@pytest.mark.parametrize("method", METHODS)
def test_a_dense_model(method, dense, tmp_path, streaming):
    reference = quantize_folder(dense, tmp_path / "packed", *METHODS[method]())
    compare(tmp_path / "packed", reference)
    assert offload.plan(tmp_path / "packed").formats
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


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("gptq", "model.layers.0.mlp.up_proj.rotation.weight"),
        ("awq", "model.layers.0.mlp.up_proj.pre_quant_scale"),
        ("awq", "model.layers.0.mlp.up_proj.g_idx"),
        ("fp8", "model.layers.0.mlp.up_proj.weight_zero_point"),
        ("fp8", "lm_head.weight_scale_inv"),
        ("nf4", "model.layers.0.mlp.up_proj.lora_A"),
        ("int8", "model.layers.0.mlp.down_proj.weight_format"),
    ],
)
def test_a_tensor_that_changes_a_weight_is_not_skipped(method, name, dense, tmp_path):
    quantize_folder(dense, folder := tmp_path / "packed", *METHODS[method]())
    add_tensors(folder, {name: torch.tensor([2]).byte()})
    with pytest.raises(offload.CheckpointError, match=f"{name}.*does not read"):
        offload.plan(folder)


def test_scales_that_only_round_activations_are_skipped(dense, tmp_path, caplog):
    reference = quantize_folder(dense, folder := tmp_path / "packed", *METHODS["fp8"]())
    names = ("input_scale", "activation_scale", "k_scale")
    add_tensors(folder, {f"model.layers.0.self_attn.k_proj.{e}": torch.tensor(3.0) for e in names})
    compare(folder, reference)
    assert "does not use" not in caplog.text


def test_scales_in_a_transposed_grid_are_refused(dense, tmp_path):
    quantize_folder(dense, folder := tmp_path / "packed", *METHODS["fp8"]())
    add_tensors(folder, {"model.layers.0.mlp.up_proj.weight_scale_inv": torch.rand(2, 4)})
    with pytest.raises(offload.CheckpointError, match=r"the shape \[2, 4\]"):
        offload.plan(folder)


def test_one_reordered_layer_that_the_config_hides_is_refused(dense, tmp_path):
    convert = by_name(grouped("gptq", 32), {"1.mlp.up_proj": grouped("gptq", 32, True)})
    quantize_folder(dense, folder := tmp_path / "packed", GPTQ | {"group_size": 32}, convert)
    with pytest.raises(offload.CheckpointError, match=r"out of order in .*1.mlp.up_proj.g_idx"):
        offload.load(folder)(token_ids())


def test_a_pattern_cannot_hang_the_load(monkeypatch):
    monkeypatch.setattr(scaled_settings, "MATCH_SECONDS", 0.01)
    given = GPTQ | {"dynamic": {r"(.|..|...)*\1\d": {}}}
    with pytest.raises(offload.CheckpointError, match="too slow"):
        scaled_settings.Settings("model", given).of("model.layers." * 9)


def test_experts_may_differ_in_their_groups(sparse, tmp_path):
    settings = GPTQ | {"dynamic": {r".*experts\.1\.": {"group_size": 32}}}
    convert = by_name(grouped("gptq", 128), {"experts.1.": grouped("gptq", 32)})
    compare(tmp_path / "packed", quantize_folder(sparse, tmp_path / "packed", settings, convert))


@pytest.mark.parametrize(
    "settings",
    [
        transformers.GPTQConfig(4, dataset="c4").to_dict(),
        transformers.AwqConfig(modules_to_not_convert=["gate"]).to_dict(),
        transformers.BitsAndBytesConfig(load_in_8bit=True).to_dict(),
        transformers.FineGrainedFP8Config().to_dict(),
        transformers.Mxfp4Config().to_dict(),
        GPTQ | {"use_exllama": True, "exllama_config": {"version": 1}, "use_cuda_fp16": False},
        GPTQ | {"static_groups": False, "model_file_base_name": "model", "is_marlin_format": False},
        GPTQ | {"method": "gptq", "lm_head": False, "pack_dtype": "int32", "meta": {"mse": 0}},
        GPTQ | {"autoround_version": "0.5.1", "data_type": "int", "iters": 0, "super_bits": None},
        AWQ | {"backend": "autoawq", "do_fuse": False, "version": "GEMM"},
        FP8 | {"fmt": "e4m3", "weight_per_tensor": False, "ignored_layers": ["lm_head"]},
    ],
)
def test_the_settings_that_makers_write_are_understood(settings):
    assert method_of("model", settings) == settings["quant_method"]


def test_scales_of_activations_are_not_dropped(dense, tmp_path):
    quantize_folder(dense, folder := tmp_path / "packed", *METHODS["awq"]())
    add_tensors(folder, {"model.layers.0.mlp.act.scales": torch.rand(416)})
    with pytest.raises(offload.CheckpointError, match="also scales activations"):
        offload.plan(folder)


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
        (GPTQ | {"bits": 5}, "5-bit GPTQ"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"group_size": 16}, "groups of 16"),
        (GPTQ | {"desc_act": True}, "inputs of experts"),
        (AWQ | {"version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "FP8 in blocks"),
        (GPTQ | {"rotation": "hadamard"}, "rotation=hadamard"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype=int16"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"data_type": "mx_fp"}, "data_type"),
        (GPTQ | {"dynamic": {".*o_proj": {"bits": 6}}}, "6-bit GPTQ for .*o_proj"),
        (GPTQ | {"dynamic": {".*o_proj": {"novel": 1}}}, "novel=1 for .*o_proj"),
        (GPTQ | {"dynamic": {"(": {}}}, "dynamic"),
        (GPTQ | {"dynamic": {".*": 8}}, "dynamic"),
        (GPTQ | {"dynamic": True}, "dynamic"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "8-bit AWQ"),
        (FP8 | {"fmt": "e5m2"}, "fmt=e5m2"),
        (FP8 | {"expert_dtype": "fp6"}, "expert_dtype=fp6"),
        *[
            (e | {"novel": False}, "novel")
            for e in (GPTQ, AWQ, FP8, BNB, {"quant_method": "mxfp4"})
        ],
    ],
)
def test_what_is_not_read_is_named(settings, cause, sparse, tmp_path):
    quantize_folder(sparse, folder := tmp_path / "packed", settings, grouped("gptq", 128))
    with pytest.raises(offload.CheckpointError, match=f"{cause}.*does not read"):
        offload.plan(folder)
