"""compressed-tensors, ModelOpt, AutoRound, MXFP8 and DeepSeek-V4, written from their definitions.

test_publishers_libraries.py has files that the libraries themselves wrote.
"""

import json
from contextlib import closing

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from support.mixtures import write_mixture
from support.mock_hub import MockHub
from support.quantized import (
    add_tensors,
    by_name,
    compare,
    edit_config,
    fp4,
    fp8_by,
    grouped,
    integers,
    quantize_folder,
)
from support.qwen4 import tiny_qwen4
from support.tiny import relative_error, token_ids, write_tiny

import offload
from offload.formats.encodings import QUANT_TYPES
from offload.storage.assembly import read_extent
from offload.storage.checkpoint import read_checkpoint
from offload.storage.folder import Folder
from offload.storage.scaled.methods import with_scales

ROW, WHOLE = (1, None), (None, None)
INT4 = {"num_bits": 4, "group_size": 32}
FLOAT4 = {"num_bits": 4, "type": "float"}
FLOAT8 = {"type": "float"}
UNEVEN = {"symmetric": False}
NVFP4 = fp4("weight", "weight_scale_2")
# The settings of the weights, their tensors, and the quant type that holds them.
SCHEMES = {
    "int4": (INT4, integers(4, (1, 32)), "INT4/bf16"),
    "int4 in half": (INT4, integers(4, (1, 32), dtype=torch.float16), "INT4/32"),
    "int4 with zeros": (
        INT4 | UNEVEN | {"group_size": 128},
        integers(4, (1, 128), has_zeros=True),
        "INT4/128",
    ),
    "int4 reordered": (
        INT4 | UNEVEN | {"actorder": "group"},
        integers(4, (1, 32), has_zeros=True, reorders=True),
        "INT4/32",
    ),
    "int3": (INT4 | UNEVEN | {"num_bits": 3}, integers(3, (1, 32), has_zeros=True), "INT4/32"),
    "int6": ({"num_bits": 6, "group_size": 64}, integers(6, (1, 64)), "UINT8/32"),
    "int8 packed": ({"group_size": -1}, integers(8, ROW), "UINT8/128"),
    "int8": ({"strategy": "channel"}, integers(8, ROW, is_packed=False), "INT8"),
    "int8 with a zero": (UNEVEN, integers(8, WHOLE, False, has_zeros=True), "UINT8/128"),
    "fp8": (FLOAT8, fp8_by(WHOLE), "FP8/128"),
    "fp8 by row": (FLOAT8 | {"strategy": "channel"}, fp8_by(ROW), "FP8/128"),
    "fp8 by tile": (
        FLOAT8 | {"strategy": "block", "block_structure": "48x64"},
        fp8_by((48, 64)),
        "FP8/32",
    ),
    "mxfp8": (FLOAT8 | {"group_size": 32}, fp8_by((1, 32), has_exponents=True), "MXFP8"),
    "mxfp4": (FLOAT4 | {"group_size": 32}, fp4("weight_packed"), "MXFP4/paired"),
    "nvfp4": (
        FLOAT4 | {"group_size": 16, "strategy": "tensor_group"},
        fp4("weight_packed", "weight_global_scale"),
        "NVFP4/paired",
    ),
}


def compressed(*groups, **settings):
    """Each group is its targets and the settings of its weights."""
    named = {f"group_{n}": {"targets": t, "weights": w} for n, (t, w) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **settings}


def of_linears(weights, **settings):
    return compressed((["Linear"], weights), **settings)


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


def auto_round(packing, **settings):
    return {"quant_method": "auto-round", "packing_format": packing, "bits": 4, **settings}


def transformed(*places):
    steps = [{"targets": ["Linear"], "location": place} for place in places]
    return {"config_groups": {"R1": {"type": "hadamard", "apply": steps}}}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Its down projections' rows fill neither a tile nor a block."""
    folder = tmp_path_factory.mktemp("dense")
    write_tiny(folder, "qwen2", hidden_size=128, intermediate_size=288)
    return folder


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    write_mixture(folder, "mixtral", 4, 2, intermediate_size=160)
    return folder


@pytest.fixture
def packed(tmp_path):
    return tmp_path / "packed"


def is_linear(key):
    return "proj" in key or "experts" in key


def joined(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    checkpoint = read_checkpoint(Folder("model", folder), ["model.safetensors"])
    return with_scales(checkpoint, settings).tensors


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(name, dense, packed, streaming):
    weights, convert, quant_type = SCHEMES[name]
    compare(packed, quantize_folder(dense, packed, of_linears(weights), convert))
    stored = joined(packed)["model.layers.0.mlp.down_proj.weight"]
    assert stored.encoding.name == quant_type

    # Any run of rows is the same by itself, whichever tile or word of zero points it starts in.
    whole = read_extent(stored.extent).reshape(stored.shape[0], -1)
    for first, last in ((0, 1), (5, 6), (31, 33), (43, 101), (127, 128)):
        size = whole.shape[1]
        part = read_extent(
            stored.extent._replace(offset=first * size, length=(last - first) * size)
        )
        assert (part.reshape(-1, size) == whole[first:last]).all()


@pytest.mark.parametrize(
    ("name", "held"), [("int4", 0), ("int4 with zeros", 3), ("nvfp4", 3), ("mxfp8", 100)]
)
def test_experts_run_packed(name, held, sparse, packed, slots):
    slots(held)
    weights, convert, _ = SCHEMES[name]
    reference = quantize_folder(sparse, packed, of_linears(weights), convert, is_linear)
    assert offload.stats(compare(packed, reference)).experts.uses
    ids = token_ids(1, 1)
    assert relative_error(offload.load(packed)(ids).logits, reference(ids).logits) < 0.1


@pytest.mark.parametrize("model_type", ["minimax_m2", "llama4_text", "granitemoe"])
def test_experts_that_were_saved_as_linear_layers(model_type, tmp_path, packed):
    """transformers has other names for these experts, or only stacks."""
    write_mixture(tmp_path / "plain", model_type, 4, 2)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain").float()
    tensors = {}
    for key, weight in reference.requires_grad_(False).state_dict().items():
        layer, _, name = key.partition(".experts.")
        if not name:
            tensors[key] = weight.clone()
            continue
        roles = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
        for expert, matrix in enumerate(weight.mT if model_type == "llama4_text" else weight):
            for role, part in zip(roles, matrix.chunk(len(roles)), strict=True):
                own, decoded = integers(4, (1, 32))(f"{layer}.experts.{expert}.{role}.weight", part)
                tensors |= own
                part.copy_(decoded)
    reference.config.save_pretrained(packed)
    save_file(tensors, packed / "model.safetensors")
    edit_config(packed, of_linears(INT4))
    assert offload.stats(compare(packed, reference)).experts.uses


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8"])
def test_modelopts_stacks_that_are_stored_by_input(algorithm, tmp_path, packed, slots):
    def convert(key, stack):
        experts, inputs, outputs = stack.shape
        rows = torch.empty(experts * outputs, inputs)
        parts, decoded = (NVFP4 if algorithm == "NVFP4" else fp8_by(WHOLE))("weight", rows)
        by_input = {
            key if name == "weight" else f"{key}_{name}": (
                part.view(experts, outputs, -1).mT if part.numel() > 1 else part.squeeze()
            )
            for name, part in parts.items()
        }
        by_input[f"{key}_input_scale"] = torch.tensor(2.0)
        return by_input, decoded.view(experts, outputs, inputs).mT

    slots(3)
    write_mixture(plain := tmp_path / "plain", "llama4_text", 4, 2)
    settings = modelopt(algorithm)
    reference = quantize_folder(plain, packed, settings, convert, lambda key: ".experts." in key)
    assert offload.stats(compare(packed, reference)).experts.uses


def test_groups_are_found_by_name_by_pattern_and_by_their_tensors(sparse, packed):
    """The config has transformers' names for Mixtral's experts, and the checkpoint has others."""
    chosen = {
        "0.self_attn.q_proj": ("model.layers.0.self_attn.q_proj", "int4"),
        "q_proj": ("re:.*q_proj$", "int8 packed"),
        "experts": (r"re:.*mlp\.experts", "nvfp4"),
        "": ("Linear", "fp8 by row"),
    }
    groups = [([target], SCHEMES[name][0]) for target, name in reversed(chosen.values())]
    others = {part: SCHEMES[name][1] for part, (_, name) in chosen.items()}
    settings = compressed(*groups, format="mixed-precision", ignore=["lm_head", "re:.*gate$"])
    compare(packed, quantize_folder(sparse, packed, settings, by_name(None, others), is_linear))


def test_the_stored_shape_tells_the_bits_of_groups_that_target_classes(dense, packed):
    by_row = {"strategy": "channel"}
    settings = compressed((["Linear"], by_row | {"num_bits": 4}), (["Embedding"], by_row))
    convert = by_name(integers(4, ROW), {"embed": integers(8, ROW)})
    compare(packed, quantize_folder(dense, packed, settings, convert, lambda key: True))


def test_zero_points_are_not_dropped_for_another_groups_sake(dense, packed):
    settings = compressed((["re:.*q_proj$"], INT4), (["Linear"], INT4 | UNEVEN))
    convert = by_name(integers(4, (1, 32), has_zeros=True), {"q_proj": integers(4, (1, 32))})
    compare(packed, quantize_folder(dense, packed, settings, convert))


def test_what_leaves_the_weights_as_they_are_is_understood(dense, packed, caplog):
    settings = of_linears(
        INT4 | {"actorder": "weight", "observer": "mse"},
        kv_cache_scheme={"num_bits": 8, "type": "float"},
        attention_input_activations={"num_bits": 8, "type": "float"},
        sparsity_config={"format": "dense", "sparsity_structure": "2:4"},
        transform_config=transformed("weight_input", "weight_output"),
    )
    reference = quantize_folder(dense, packed, settings, integers(4, (1, 32)))
    names = "k_scale v_zero_point q_proj.input_global_scale q_proj.input_zero_point k_proj.k_bias"
    add_tensors(packed, {f"model.layers.0.self_attn.{e}": torch.ones(1) for e in names.split()})
    compare(packed, reference)
    assert "does not use" not in caplog.text


def test_modelopt_with_only_its_own_file(sparse, packed):
    layers = {f"model.layers.{n}.block_sparse_moe.experts": {"quant_algo": "NVFP4"} for n in (0, 1)}
    layers["model.layers.0.self_attn.q_proj"] = {"quant_algo": "FP8_PB_WO", "group_size": 32}
    layers["renamed.k_proj"] = {"quant_algo": "FP8"}
    convert = by_name(fp8_by(WHOLE), {"experts": NVFP4, "0.self_attn.q": fp8_by((32, 32))})
    reference = quantize_folder(sparse, packed, None, convert, is_linear)
    with pytest.raises(offload.CheckpointError, match="needs the quantization_config"):
        offload.plan(packed)
    own = {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
        "kv_cache_quant_algo": "FP8",
    }
    text = json.dumps({"producer": {"name": "modelopt"}, "quantization": own})
    (path := packed / "hf_quant_config.json").write_text(text)
    compare(packed, reference)
    edit_config(packed, {"quant_algo": "MIXED_PRECISION", "ignore": ["lm_head"]})
    assert len({each.encoding for each in joined(packed).values()}) == 4
    path.write_text(text[:-5])
    with pytest.raises(offload.CheckpointError, match=r"Cannot read .*hf_quant_config\.json"):
        offload.plan(packed)


@pytest.mark.slow
def test_modelopts_file_is_fetched_from_the_hub_and_kept(dense, packed, tmp_path, monkeypatch):
    reference = quantize_folder(dense, packed, None, NVFP4)
    (packed / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with closing(MockHub(packed, tmp_path / "cache")) as hub:
        hub.install(monkeypatch)
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
        assert offload.plan("test/model").formats == ("NVFP4",)
        compare("test/model", reference)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        compare("test/model", reference)


EXTRA = {
    ".*o_proj.*": {"bits": 8},
    r".*mlp\.gate.*": {"bits": 16, "data_type": "float"},  # it was not meant for gate_proj
    "model.layers.1.self_attn.o_proj": {"bits": 2, "group_size": 32, "super_bits": None},
}
OTHERS = {
    "modelopt's nvfp4": (modelopt("NVFP4", group_size=16), NVFP4),
    "mxfp8": ({"quant_method": "mxfp8"}, fp8_by((1, 32), True, "weight_scale_inv")),
    "auto-round as gptq": (
        auto_round("auto_round:auto_gptq", group_size=128, extra_config=EXTRA),
        by_name(
            grouped("gptq", 128),
            {"1.self_attn.o": grouped("gptq", 32, bits=2), "o_proj": grouped("gptq", 128, bits=8)},
        ),
    ),
    "auto-round's own": (auto_round("auto_round", group_size=32), grouped("gptq", 32, version=2)),
    "auto-round as awq": (auto_round("auto_round:auto_awq", group_size=32), grouped("awq", 32)),
    "auto-round's mxfp4": (
        auto_round("auto_round:llm_compressor", group_size=32, data_type="mx_fp"),
        fp4("weight_packed"),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_publishers(name, dense, packed):
    compare(packed, quantize_folder(dense, packed, *OTHERS[name]))


NVFP4_EXPERTS = {
    "nvidia's": (
        {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}
        | {"quant_algo": "MIXED_PRECISION", "expert_dtype": "fp4", "producer": {"name": "modelopt"}}
        | {"quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}}},
        fp8_by((32, 32), True, "scale"),
        NVFP4,
    ),
    "minimax's": (
        {"quant_method": "mxfp8", "moe_quant_format": "nvfp4-pack-quantized"},
        fp8_by((1, 32), True, "weight_scale_inv"),
        fp4("weight_packed", "weight_global_scale"),
    ),
}


@pytest.mark.parametrize("name", NVFP4_EXPERTS)
def test_nvfp4_experts_among_fp8_weights(name, sparse, packed):
    settings, usual, experts = NVFP4_EXPERTS[name]
    settings = settings | {"moe_quant_algo": "NVFP4", "group_size": 16}
    convert = by_name(usual, {"experts": experts})
    compare(packed, quantize_folder(sparse, packed, settings, convert, is_linear))
    edit_config(packed, settings | {"moe_quant_algo": "NVFP4_AWQ"})
    with pytest.raises(offload.CheckpointError, match="moe_quant_algo=NVFP4_AWQ"):
        offload.plan(packed)


def test_the_shards_of_qwen4s_table_share_one_scale(tmp_path, packed):
    tiny_qwen4().save_pretrained(plain := tmp_path / "plain")

    def convert(key, weight):
        codes, scale = (64 * weight).to(torch.float8_e4m3fn), torch.tensor([1 / 64]).bfloat16()
        return {key: codes, key.split(".shard_")[0] + ".weight_scale": scale}, codes.float() / 64

    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    reference = quantize_folder(plain, packed, settings, convert, lambda key: ".shard_" in key)
    assert sum(each.encoding == QUANT_TYPES["FP8/128"] for each in joined(packed).values()) == 2
    compare(packed, reference)
    layers = {"mtp.layers.0.mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}}
    edit_config(packed, modelopt("MIXED_PRECISION", quantized_layers=layers))
    compare(packed, reference)


def test_deepseek_v4_as_transformers_decodes_it(tmp_path, packed, slots):
    if not hasattr(transformers.FineGrainedFP8Config(), "expert_dtype"):
        pytest.skip("this transformers does not decode FP4 experts")
    slots(3)
    write_mixture(tmp_path / "plain", "deepseek_v4", 4, 2, moe_intermediate_size=64)

    def convert(key, weight):
        is_expert = ".experts." in key
        parts, decoded = (fp4("weight") if is_expert else fp8_by((32, 32), True))(key, weight)
        codes, scale = parts[key], parts[f"{key}_scale"].view(torch.float8_e8m0fnu)
        codes = codes.view(torch.int8) if is_expert else codes
        return {key: codes, key.removesuffix("weight") + "scale": scale}, decoded

    def is_quantized(key):
        return any(name in key for name in ("experts.", "attn.wq_", "attn.wo_"))

    tile = {"scale_fmt": "ue8m0", "weight_block_size": [32, 32], "expert_dtype": "fp4"}
    settings = {"quant_method": "fp8", "fmt": "e4m3"} | tile
    quantize_folder(tmp_path / "plain", packed, settings, convert, is_quantized)
    assert {"MXFP4/paired", "MXFP8"} < {str(each.encoding) for each in joined(packed).values()}
    config = transformers.FineGrainedFP8Config(dequantize=True, **tile)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        packed, quantization_config=config, dtype=torch.float32
    )
    assert offload.stats(compare(packed, reference.cpu().requires_grad_(False))).experts.uses
    edit_config(packed, settings | {"expert_dtype": "fp8"})
    with pytest.raises(offload.CheckpointError, match=r"int8 in .*experts"):
        offload.plan(packed)


@pytest.fixture(scope="module")
def int4(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4") / "packed"
    quantize_folder(dense, folder, None, integers(4, (1, 32)))
    return folder


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (None, "needs the quantization_config"),
        (of_linears(INT4, format="marlin-24"), "format=marlin-24"),
        (of_linears(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (of_linears(INT4, moe_sparsity_config={"method": "novice"}), "moe_sparsity_config"),
        (of_linears(INT4, transform_config=transformed("weight_input", "input")), "'R1'.*'input'"),
        (of_linears(INT4, transform_config=[1]), "transform_config"),
        (of_linears(INT4 | {"type": "codebook"}), "type=codebook"),
        (of_linears(INT4 | {"dynamic": True}), "dynamic=True"),
        (of_linears(INT4 | {"novel": 1}), "novel=1 for the weights of group_0"),
        (of_linears(INT4 | {"group_size": "32"}), "group_size='32'"),
        (of_linears(INT4 | {"group_size": 16}), "groups of 16"),
        (of_linears(INT4 | {"group_size": 64}), r"the shape \[.*weight_scale"),
        (of_linears(INT4 | {"num_bits": 8}), r"the shape \[.*weight_scale"),
        (of_linears(INT4 | UNEVEN), "lacks .*weight_zero_point"),
        (of_linears(INT4 | {"actorder": True}), "lacks .*weight_g_idx"),
        (of_linears(FLOAT8 | {"num_bits": 6}), "floats of 6 bits"),
        (of_linears(FLOAT8 | {"strategy": "block", "block_structure": [1]}), "block_structure"),
        (compressed(("Linear", INT4)), "targets=Linear"),
        (compressed((["re:("], INT4), (["Linear"], FLOAT8)), r"the target '\('"),
        (compressed(), "scales in model"),
        (modelopt("W4A16_AWQ"), "ModelOpt's W4A16_AWQ"),
        (modelopt("NVFP4", pre_quant_scale=True), "pre_quant_scale"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "IQ1_S"}}), "1_S for a"),
        (auto_round(None), "no packing_format"),
        (auto_round("auto_round:mlx"), "auto_round:mlx"),
        (auto_round("auto_round", rotation_config={"type": "hadamard"}), "rotation_config"),
        (auto_round("auto_round", extra_config={"proj": {"super_bits": 6}}), "super_bits=6 for"),
        (auto_round("auto_round:llm_compressor", data_type="mx_fp8e5m2"), "mx_fp8e5m2"),
    ],
)
def test_what_is_not_read_is_named(settings, cause, int4):
    edit_config(int4, settings)
    with pytest.raises(offload.CheckpointError, match=cause):
        offload.plan(int4)


@pytest.mark.parametrize(
    ("name", "lost", "added", "cause"),
    [
        ("nvfp4", "weight_global_scale", {}, "lacks .*weight_global_scale"),
        ("nvfp4", "", {"weight_global_scale": torch.ones(2)}, "weight_global_scale"),
        ("int4", "weight_scale", {}, "weight_packed"),
        ("int8", "weight_scale", {}, "as torch.int8"),
        ("int4", "", {"weight_g_idx": torch.zeros(128).int()}, "the tensor .*weight_g_idx"),
        ("int4", "", {"R4_input.weight": torch.ones(2)}, "the tensor .*R4_input"),
        ("int4 with zeros", "", {"weight_zero_point": torch.ones(288, 1).int()}, "zero_point"),
        ("fp8", "", {"weight": torch.ones(288, 128)}, "saved uncompressed"),
    ],
)
def test_a_module_with_a_tensor_too_few_or_too_many(name, lost, added, cause, dense, packed):
    weights, convert, _ = SCHEMES[name]
    module = "model.layers.0.mlp.up_proj."
    quantize_folder(dense, packed, of_linears(weights), convert, lambda key: module in key)
    tensors = load_file(path := packed / "model.safetensors")
    tensors.pop(module + lost, None)
    path.unlink()
    save_file(tensors | {module + key: each for key, each in added.items()}, path)
    with pytest.raises(offload.CheckpointError, match=cause):
        offload.plan(packed)
