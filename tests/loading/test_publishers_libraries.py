"""Checkpoints that the publishers' libraries write, against those libraries' own decoding.

None of them is a dependency, so each test runs only where its library is installed.
"""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import publishers
from support.mixtures import write_mixture
from support.quantized import compare, edit_config
from support.tiny import relative_error, token_ids, write_tiny, write_tokenizer

import offload

pytestmark = pytest.mark.slow

FLOAT32 = {"dtype": torch.float32}
UNQUANTIZED = ["lm_head", "re:.*mlp.gate$"]
HALF_ROUNDING = 2**-7  # where a library decodes only to bfloat16 or float16


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """It has attention, a dense feed-forward layer and a layer of experts."""
    folder = tmp_path_factory.mktemp("source")
    sizes = {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 128}
    write_mixture(folder, "qwen3_moe", 4, 2, mlp_only_layers=[0], head_dim=64, **sizes)
    write_tokenizer(folder)
    return folder


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def decoded_model(folder, source, decode):
    """`decode` takes a quantized module's name and tensors, and returns its weight."""
    stored, original = {}, load_file(source / "model.safetensors")
    for path in folder.glob("model*.safetensors"):
        stored |= load_file(path)
    tensors, count = {}, 0
    for key, weight in original.items():
        module = key.removesuffix("weight")
        own = {k.removeprefix(module): v for k, v in stored.items() if k.startswith(module)}
        if any("scale" in name for name in own):
            tensors[key], count = decode(module[:-1], own).float().contiguous(), count + 1
            assert torch.cosine_similarity(tensors[key].flatten(), weight.flatten(), 0) > 0.7
        else:
            tensors[key] = stored[key]
    assert count > 10
    (plain := folder / "decoded").mkdir()
    save_file(tensors, plain / "model.safetensors")
    (plain / "config.json").write_text((source / "config.json").read_text())
    return load(plain, **FLOAT32).requires_grad_(False)


def check(folder, reference, caplog, rtol=3e-7):
    assert offload.stats(compare(folder, reference, rtol)).experts.uses
    assert "does not use" not in caplog.text


def preset(name, *targets):
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme(name, list(targets))


def int4(**settings):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32} | settings
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


PRESETS = """W4A16 W4A16_ASYM W2A16 W3A16 W6A16 W8A16 W8A8 W4A8 FP8 FP8_DYNAMIC FP8_BLOCK NVFP4
    NVFP4A16 MXFP4 MXFP8"""
RECIPES = {
    **{name: lambda name=name: {"scheme": name, "targets": "Linear"} for name in PRESETS.split()},
    "as Kimi": int4,
    "3 bits with zeros": lambda: int4(num_bits=3, symmetric=False),
    "rounded KV cache": lambda: int4() | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}},
    "mixed": lambda: {
        "config_groups": {
            "attention": preset("FP8_BLOCK", r"re:.*self_attn\..*_proj"),
            "experts": preset("NVFP4", r"re:.*experts\..*_proj"),
            "dense": preset("W8A16", r"re:.*mlp\.\w*_proj"),
        }
    },
}


def run_llm_compressor(model, modifier):
    from llmcompressor import oneshot

    rows = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in token_ids(4, 32)]
    oneshot(model, recipe=modifier, dataset=torch.utils.data.DataLoader(rows), pipeline="basic")
    return model


@pytest.mark.parametrize("recipe", RECIPES)
def test_llm_compressor(recipe, source, tmp_path, caplog):
    modifiers = pytest.importorskip("llmcompressor.modifiers.quantization")
    from compressed_tensors.compressors import BaseCompressor

    modifier = modifiers.QuantizationModifier(ignore=UNQUANTIZED, **RECIPES[recipe]())
    model = run_llm_compressor(load(source), modifier)
    schemes = {name: getattr(e, "quantization_scheme", None) for name, e in model.named_modules()}
    model.save_pretrained(tmp_path)

    def decode(module, own):
        if own["weight_scale"].dtype is torch.bfloat16:  # the result takes the scales' dtype
            own["weight_scale"] = own["weight_scale"].float()
        name = getattr(schemes[module].format, "value", schemes[module].format)
        compressor = BaseCompressor.get_value_from_registry(name)
        return compressor.decompress(own, schemes[module])["weight"]

    rtol = HALF_ROUNDING if "NVFP4" in recipe or recipe == "mixed" else 3e-7
    check(tmp_path, decoded_model(tmp_path, source, decode), caplog, rtol)


@pytest.mark.parametrize("rotations", [["R1", "R2"], ["R1", "R4"]])
def test_llm_compressors_rotations(rotations, tmp_path):
    """R1 and R2 are folded into the weights, and R4 must run with the model."""
    transform = pytest.importorskip("llmcompressor.modifiers.transform")
    dense = tmp_path / "dense"
    write_tiny(dense, hidden_size=128, intermediate_size=256, tie_word_embeddings=False)
    write_tokenizer(dense)
    modifier = transform.SpinQuantModifier(rotations=rotations)
    model = run_llm_compressor(load(dense, **FLOAT32), modifier)
    model.save_pretrained(tmp_path)
    if "R4" in rotations:
        with pytest.raises(offload.CheckpointError, match="transform 'R4', which runs at 'input'"):
            offload.plan(tmp_path)
    else:
        logits = offload.load(tmp_path, **FLOAT32)(ids := token_ids()).logits
        assert relative_error(logits, model(ids).logits) < 2e-5


def test_compressed_tensors_with_an_order_of_inputs(source, tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    try:
        weights = library.QuantizationArgs(
            num_bits=4, group_size=32, symmetric=False, actorder="group"
        )
    except ValueError:
        pytest.skip("this release of compressed-tensors no longer writes weight_g_idx")
    scheme = library.QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = PackedQuantizationCompressor()
    tensors = load_file(source / "model.safetensors")
    for key in [key for key in tensors if "_proj" in key]:
        if "experts" in key:
            continue
        weight = tensors.pop(key).float()
        groups = (torch.randperm(weight.shape[1]) // 32).int()
        low, high = weight[:, groups.argsort()].unflatten(1, (-1, 32)).aminmax(dim=2)
        scale, zero = calculate_qparams(low, high, weights)
        scale = scale.bfloat16().float()  # as a model in bfloat16 has them
        own = {"weight_scale": scale, "weight_g_idx": groups}
        own |= compressor.compress_weight(weight, scale, weights, zero, groups)
        tensors |= {key.removesuffix("weight") + k: v.contiguous() for k, v in own.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((source / "config.json").read_text())
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    edit_config(tmp_path, config.model_dump(mode="json"))
    decode = lambda _, own: compressor.decompress_weight(own, weights)  # noqa: E731
    compare(tmp_path, decoded_model(tmp_path, source, decode))


def decode_modelopt(module, own):
    from modelopt.torch.quantization import qtensor

    codes, scale = own["weight"], own["weight_scale"]
    rows, length = len(codes), codes.shape[1] * (2 if codes.dtype is torch.uint8 else 1)
    options = {"scale": scale, "block_sizes": {-1: length * rows // scale.numel()}}
    if "weight_scale_2" in own:
        kind, options["double_scale"] = qtensor.NVFP4QTensor, own["weight_scale_2"]
    elif codes.dtype is torch.uint8:
        kind, options["scale"] = qtensor.MXFP4QTensor, scale.reshape(-1, 1)
    elif scale.dtype is torch.uint8:
        kind = qtensor.MXFP8QTensor
    else:
        kind = qtensor.INT8QTensor if codes.dtype is torch.int8 else qtensor.FP8QTensor
        if scale.numel() in (1, rows):
            options = {"scale": scale.reshape(-1, 1)}
        else:
            options = {"scale": scale.reshape(rows // 128, -1), "block_sizes": {-1: 128, -2: 128}}
    return kind(torch.Size([rows, length]), torch.float32, codes).dequantize(**options)


MODELOPT_RECIPES = """FP8_DEFAULT FP8_PER_CHANNEL_PER_TOKEN FP8_2D_BLOCKWISE_WEIGHT_ONLY
    INT8_WEIGHT_ONLY NVFP4_DEFAULT W4A16_NVFP4 W4A8_NVFP4_FP8 MXFP4_DEFAULT MXFP8_DEFAULT mixed"""


@pytest.mark.parametrize("recipe", MODELOPT_RECIPES.split())
def test_modelopt(recipe, source, tmp_path, caplog):
    library = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(library, f"{recipe}_CFG", library.NVFP4_MLP_ONLY_CFG))
    if recipe == "mixed":
        fp8 = {"quantizer_name": "*self_attn.*_proj.[wi]*_quantizer", "cfg": {"num_bits": (4, 3)}}
        config["quant_cfg"] += [fp8, *library.FP8_AFFINE_KV_CFG["quant_cfg"]]
    model = library.quantize(load(source), config, lambda model: model(token_ids(4, 32)))
    export_hf_checkpoint(model, export_dir=tmp_path)
    own = json.loads((tmp_path / "hf_quant_config.json").read_text())["quantization"]
    assert (own["quant_algo"] == "MIXED_PRECISION") == (recipe == "mixed")
    check(tmp_path, reference := decoded_model(tmp_path, source, decode_modelopt), caplog)
    edit_config(tmp_path, None)
    check(tmp_path, reference, caplog)


@pytest.mark.parametrize("model_type", ["llama4_text", "gpt_oss"])
@pytest.mark.parametrize("recipe", ["FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4_DEFAULT"])
def test_modelopts_stacks_of_experts(model_type, recipe, tmp_path, caplog):
    library = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    write_mixture(tmp_path / "plain", model_type, 4, 2)
    config = getattr(library, f"{recipe}_CFG")
    model = library.quantize(load(tmp_path / "plain"), config, lambda e: e(token_ids(4, 32)))
    export_hf_checkpoint(model, export_dir=tmp_path / "packed")
    stored = load_file(tmp_path / "packed/model.safetensors")
    ours = offload.load(tmp_path / "packed", **FLOAT32).state_dict()
    assert "does not use" not in caplog.text
    for name in ("gate_up_proj", "down_proj"):
        key = next(key for key in stored if key.endswith(f"experts.{name}"))
        for expert, codes in enumerate(stored[key]):
            own = {"weight": codes.t().contiguous()}
            for part in ("weight_scale", "weight_scale_2"):
                if (scale := stored.get(f"{key}_{part}")) is not None:
                    own[part] = scale[expert].t().contiguous() if scale.ndim else scale
            expected = decode_modelopt(key, own).t()
            torch.testing.assert_close(ours[key][expert] + 0, expected, rtol=3e-7, atol=0)


LAYERS = {
    "o_proj": {"bits": 8},
    "v_proj": {"bits": 16},
    "model.layers.1.self_attn.q_proj": {"bits": 2, "group_size": 32},
    "down_proj": {"bits": 3, "group_size": 64},
}


@pytest.mark.parametrize(
    ("scheme", "layout", "options"),
    [
        ("W4A16", "auto_round", {"layer_config": LAYERS}),
        ("W4A16", "auto_round", {"layer_config": LAYERS, "sym": False}),
        ("W4A16", "auto_round:gptqmodel", {"sym": False}),
        ("W4A16", "auto_round:auto_awq", {"sym": False}),
        ("W4A16", "auto_gptq", {"layer_config": LAYERS}),
        ("MXFP4", "auto_round", {"layer_config": {"self_attn": "MXFP8"}}),
        ("NVFP4", "auto_round", {}),
        ("FP8_STATIC", "auto_round", {}),
    ],
)
def test_auto_round(scheme, layout, options, source, tmp_path, caplog):
    arguments = source, tmp_path, scheme, layout, options
    folder, decoded = publishers.run_apart("auto_round", publishers.auto_round, *arguments)
    check(
        folder, decoded_model(folder, source, lambda name, _: decoded[name]), caplog, HALF_ROUNDING
    )


DYNAMIC = {
    r"-:.*\.v_proj": {},
    r".*\.q_proj": {"bits": 2, "group_size": 32},
    r".*\.o_proj": {"bits": 3, "group_size": 64, "desc_act": True},
    r".*\.down_proj": {"bits": 4},
}


@pytest.mark.parametrize(
    "options",
    [{}, {"dynamic": DYNAMIC, "sym": False}, {"dynamic": DYNAMIC, "format": "gptq_v2"}],
    ids=["8 bits", "mixed", "mixed in the second layout"],
)
def test_gptqmodel(options, tmp_path, caplog):
    """GPTQModel takes no dense layer in this architecture."""
    source = tmp_path / "source"
    write_mixture(
        source, "qwen3_moe", 4, 2, hidden_size=256, moe_intermediate_size=128, head_dim=64
    )
    write_tokenizer(source)
    arguments = source, tmp_path, {"bits": 8} | options
    folder, decoded = publishers.run_apart("gptqmodel", publishers.gptqmodel, *arguments)
    check(
        folder, decoded_model(folder, source, lambda name, _: decoded[name]), caplog, HALF_ROUNDING
    )
