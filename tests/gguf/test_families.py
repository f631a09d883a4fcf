"""Files that llama.cpp wrote, against the transformers models that they were made from."""

import numpy
import pytest
import torch
from support.gguf_models import (
    FAMILIES,
    NEED_CONFIG,
    SAMPLES,
    VARIANTS,
    dequantize,
    rewrite,
    sample,
    tiny_model,
    variant,
)
from support.tiny import relative_error, token_ids

import offload

FLOAT32 = {"dtype": torch.float32}
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "eos_token_id": 2}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(name, tmp_path, streaming, slots, caplog):
    slots(3)
    reference, options, ids = tiny_model(name), dict(FLOAT32), token_ids(1, 40)
    if name in NEED_CONFIG:
        reference.config.save_pretrained(tmp_path / "base")
        options["config"] = tmp_path / "base"
    model = offload.load(sample(tmp_path, name), **options)
    assert relative_error(model(ids).logits, reference(ids).logits) < 2e-5
    assert torch.equal(
        model.generate(ids[:, :5], **GREEDY), reference.generate(ids[:, :5], **GREEDY)
    )
    for key, expected in reference.state_dict().items():
        torch.testing.assert_close(model.state_dict()[key] + 0, expected, msg=key)

    path = sample(tmp_path, name, "MXFP4_MOE" if name == "gpt_oss" else "Q4_K_M")
    packed = offload.load(path, **options)
    expanded = offload.load(rewrite(path, tmp_path / "expanded.gguf", dequantize), **options)
    for tokens in (ids, ids[:, :1]):
        assert relative_error(packed(tokens).logits, expanded(tokens).logits) < 2e-5
    assert offload.stats(packed).weight_bytes < offload.stats(expanded).weight_bytes
    has_experts = any("experts.down_proj" in key for key in reference.state_dict())
    assert bool(offload.stats(packed).experts) == has_experts
    assert not [each for each in caplog.records if each.name == "offload"]


@pytest.mark.parametrize("name", VARIANTS)
def test_the_logits_are_llama_cpps(name, tmp_path):
    recorded = torch.from_numpy(numpy.load(SAMPLES / "logits.npz")[name])
    logits = offload.load(variant(tmp_path, name), **FLOAT32)(token_ids(1, 40)).logits
    # llama.cpp takes GELU from a float16 table, and rounds the ends of gpt-oss's YaRN ramp.
    assert relative_error(logits[0, -1], recorded) < (2e-2 if name == "gpt_oss" else 5e-3)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v2", "deepseek2.expert_weights_norm", True),
        ("deepseek_v2", "deepseek2.expert_gating_func", 2),
        ("deepseek_v3", "deepseek2.attention.temperature_scale", 0.1),
        ("granite", "granite.rope.scaling.finetuned", False),
    ],
)
def test_a_setting_that_transformers_lacks_is_refused(name, key, value, tmp_path):
    path = rewrite(sample(tmp_path, name), tmp_path / "other.gguf", keys={key: value})
    with pytest.raises(offload.CheckpointError, match=f"cannot follow its {key.partition('.')[2]}"):
        offload.plan(path)
