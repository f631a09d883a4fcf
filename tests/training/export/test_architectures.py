"""Exports each architecture, against the file that llama.cpp's converter made of the same model."""

import gguf
import numpy
import pytest
import torch
from support.exports import (
    adaptable,
    export_model,
    open_lora,
    opened_case,
    random_lora,
    tensors_in,
    with_adapter_added,
)
from support.gguf_cases import CASE_SAMPLES, case_model
from support.gguf_models import rewrite

from offload.base.errors import UsageError
from offload.config import Options
from offload.loading.inspection import inspect_model
from offload.training.export import adapter, model, tuned
from offload.training.export.adapter import AdapterExport

# Their safetensors are refused. Their GGUFs are tuned and exported like any other.
REFUSED = (
    *("exaone", "falcon_h1", "glm4v", "glm4v_moe", "glm_ocr", "granite4_vision", "hunyuan_vl"),
    *("paddleocr_vl", "sarvam_mla", "zaya"),
)
# The converter quantizes the first one's experts, and transformers clears a row of the second's.
INEXACT = ("deepseek_v4", "youtu")
NAMES = sorted(
    {path.name.removesuffix(".gguf.xz") for path in CASE_SAMPLES.iterdir()} - {*REFUSED, *INEXACT}
)
# Between them, these have most of the ways in which the converter changes a matrix.
QUICK = ("gpt2", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text")
WITHOUT_A_FILE = ("llama", "mistral", "gemma3_text", "qwen3", "qwen3_5_moe_text", "qwen3_next")
every_architecture = pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[] if each in QUICK else pytest.mark.slow) for each in NAMES]
)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    for module in (model, tuned):
        monkeypatch.setattr(module, "SLICE_ELEMENTS", 900)


def architecture_of(path):
    return gguf.GGUFReader(path).fields["general.architecture"].contents()


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        torch.testing.assert_close(found[name], values, msg=name, atol=1e-5, rtol=1e-5)


@every_architecture
def test_a_model_gets_the_converters_tensors(name, tmp_path):
    converted, folder = opened_case(tmp_path, name), tmp_path / "model"
    (original := case_model(name)).save_pretrained(folder)
    inspection = inspect_model(converted, Options(gpu=0))
    inspection.build()
    used = {part.name for each in inspection.source._wanted for part in each.parts}

    def shuffle(tensors):
        for key, (values, kind) in tensors.items():
            if key in used and not key.endswith(("_scale.weight", "rope_freqs.weight")):
                tensors[key] = numpy.roll(values, 1) + (values.dtype.kind == "f"), kind

    like = rewrite(converted, tmp_path / "other.gguf", shuffle)
    export_model(folder, like, output := tmp_path / "out.gguf", model_class=type(original))
    assert_same(tensors_in(output), tensors_in(converted))


@every_architecture
def test_an_adapter_and_its_merge_give_the_weights_that_peft_does(name, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter, "is_adapted_by_llama_cpp", lambda *_: True)
    converted, folder, lora = opened_case(tmp_path, name), tmp_path / "model", tmp_path / "lora"
    (original := case_model(name)).save_pretrained(folder)
    kind = {"model_class": type(original)}
    if not (targets := adaptable(original))[0]:
        pytest.skip("its linear modules have code of their own")
    random_lora(original, lora, *targets).merge_and_unload().save_pretrained(tmp_path / "merged")
    export_model(tmp_path / "merged", converted, merged := tmp_path / "merged.gguf", **kind)
    expected = tensors_in(merged)

    export = AdapterExport(*open_lora(folder, lora, converted, **kind)[1:])
    export.write(path := tmp_path / "lora.gguf", torch.float32, False)
    assert_same(with_adapter_added(converted, path), expected)
    try:
        export = AdapterExport(*open_lora(folder, lora, **kind)[1:])
    except UsageError as error:
        assert "--like" in str(error)  # noqa: PT017
        assert name not in WITHOUT_A_FILE
    else:
        export.write(usual := tmp_path / "usual.gguf", torch.float32, False)
        assert_same(tensors_in(usual), tensors_in(path))
        assert architecture_of(usual) == architecture_of(converted)


@pytest.mark.parametrize(
    "name", [pytest.param(e, marks=[] if e == "falcon_h1" else pytest.mark.slow) for e in REFUSED]
)
def test_a_conversion_that_offload_cannot_repeat_is_refused(name, tmp_path):
    converted, original = opened_case(tmp_path, name), case_model(name)
    original.save_pretrained(folder := tmp_path / "model")
    with pytest.raises(UsageError, match="convert_hf_to_gguf"):
        export_model(folder, converted, tmp_path / "out.gguf", model_class=type(original))
