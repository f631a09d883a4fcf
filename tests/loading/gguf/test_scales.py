"""NVFP4 and FP8 weights, whose scales a GGUF file keeps in tensors of their own."""

import re

import gguf
import numpy
import pytest
import torch
from support.gguf_models import dequantize, rewrite, sample
from support.tiny import relative_error, token_ids
from support.versions import require_type

import offload
from benchmarks.models import true_shape

Type, FP8 = gguf.GGMLQuantizationType, 43  # The gguf package has no name for FP8 yet.
FLOAT32 = {"dtype": torch.float32}
MATRICES = r".*(attn_(q|k|v|output)|ffn_(gate|up|down)(_exps)?)|output"


def as_nvfp4(shape, random):
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // 64, 36), numpy.uint8)
    blocks[..., :4] = random.integers(8, 24, (*blocks.shape[:-1], 4))  # their scales are small
    stored = blocks.reshape(*shape[:-1], -1)
    return (stored, Type.NVFP4), gguf.dequantize(stored, Type.NVFP4)


def as_fp8(shape, random):
    codes = torch.tensor(random.standard_normal(shape) / 8).to(torch.float8_e4m3fn)
    return (codes.view(torch.int8).numpy(), FP8), codes.float().numpy()


def as_q8_0(shape, random):
    stored = gguf.quantize(random.standard_normal(shape, numpy.float32) / 8, Type.Q8_0)
    return (stored, Type.Q8_0), gguf.dequantize(stored, Type.Q8_0)


def scaled_and_expanded(source, encode, pattern=MATRICES):
    """Returns a file whose matrices have scales, and one that has their true values in float32."""
    random, values = numpy.random.default_rng(0), {}

    def with_scales(tensors):
        dequantize(tensors)
        for name, (data, _) in list(tensors.items()):
            if not re.fullmatch(pattern, stem := name.removesuffix(".weight")):
                continue
            tensors[name], values[name] = encode(data.shape, random)
            if name == "blk.0.ffn_up_exps.weight":  # The converter leaves out a scale of 1.
                continue
            scale = random.uniform(0.1, 0.9, data.shape[:-2] or 1).astype(numpy.float32)
            tensors[f"{stem}.scale"] = scale, Type.F32
            tensors[f"{stem}.input_scale"] = 3 * scale, Type.F32
            values[name] *= scale.reshape(*data.shape[:-2], 1, 1)

    def with_values(tensors):
        dequantize(tensors)
        tensors |= {name: (data, Type.F32) for name, data in values.items()}

    scaled = rewrite(source, source.with_name("scaled.gguf"), with_scales)
    return scaled, rewrite(source, source.with_name("expanded.gguf"), with_values)


def assert_same_answers(scaled, expanded):
    model, reference = (offload.load(each, **FLOAT32) for each in (scaled, expanded))
    for ids in (token_ids(1, 40), token_ids(1, 1)):
        assert relative_error(model(ids).logits, reference(ids).logits) < 2e-5
    for key, expected in reference.state_dict().items():
        torch.testing.assert_close(model.state_dict()[key] + 0, expected + 0, msg=key)
    return model, reference


@pytest.mark.parametrize(("encode", "share"), [(as_nvfp4, 0.25), (as_fp8, 0.35)])
def test_dense_weights_and_experts_stay_packed(encode, share, tmp_path, streaming):
    true_shape.write_gguf(
        source := tmp_path / "m.gguf", true_shape.shrink(true_shape.SHAPES["qwen3-30b-a3b"])
    )
    model, reference = assert_same_answers(*scaled_and_expanded(source, encode))
    assert offload.stats(model).experts
    assert offload.stats(model).weight_bytes < share * offload.stats(reference).weight_bytes


@pytest.mark.parametrize(
    ("name", "encode"), [("llama", as_fp8), ("llama_fused", as_q8_0), ("gpt_oss", as_fp8)]
)
def test_scales_go_with_rows_that_the_converter_moved(name, encode, tmp_path):
    assert_same_answers(*scaled_and_expanded(sample(tmp_path, name), encode, f"{MATRICES}|.*qkv"))


@pytest.mark.parametrize("encode", [as_fp8, pytest.param(as_q8_0, marks=pytest.mark.slow)])
def test_a_table_of_ngrams_with_a_scale(encode, tmp_path):
    require_type("qwen4_exp_text")
    source = sample(tmp_path, "qwen4exp")
    assert_same_answers(*scaled_and_expanded(source, encode, "per_layer_token_embd"))


def test_a_scale_that_cannot_be_applied_is_refused(tmp_path):
    scaled, _ = scaled_and_expanded(source := sample(tmp_path, "qwen3moe"), as_q8_0)
    with pytest.raises(offload.CheckpointError, match=r"_exps\.scale.*no place"):
        offload.plan(scaled)

    def misfit(tensors):
        name = "blk.0.attn_q.weight"
        tensors[name], _ = as_fp8(tensors[name][0].shape, numpy.random.default_rng(0))
        tensors["blk.0.attn_q.scale"] = numpy.ones(3, numpy.float32), Type.F32

    with pytest.raises(offload.CheckpointError, match=r"attn_q\.scale', which is not a float32"):
        offload.plan(rewrite(source, tmp_path / "misfit.gguf", misfit))
