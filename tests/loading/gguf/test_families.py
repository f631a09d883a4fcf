"""Files that llama.cpp wrote, against the transformers models that they were made from."""

import numpy
import pytest
import torch
import transformers
from support.gguf_models import (
    CONVERTED,
    FAMILIES,
    RELATIVES,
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


@pytest.mark.parametrize("name", [*RELATIVES, *CONVERTED])
def test_a_conversion_that_is_known_with_its_config(name, tmp_path, caplog):
    reference, path, ids = tiny_model(name), sample(tmp_path, name), token_ids(1, 40)
    reference.config.save_pretrained(tmp_path / "base")
    model = offload.load(path, config=tmp_path / "base", **FLOAT32)
    assert relative_error(model(ids).logits, reference(ids).logits) < 2e-6
    if name in RELATIVES:
        model = offload.load(path, **FLOAT32)
        assert relative_error(model(ids).logits, reference(ids).logits) < 2e-6
    assert not [each for each in caplog.records if each.name == "offload"]


def test_the_padding_tokens_embedding_is_the_files(tmp_path):
    """transformers clears it when it loads Youtu, whose head is tied."""
    reference, keys = tiny_model("youtu"), {"tokenizer.ggml.padding_token_id": 2}
    path = rewrite(sample(tmp_path, "youtu"), tmp_path / "padded.gguf", keys=keys)
    logits = offload.load(path, config=reference.config, **FLOAT32)(token_ids()).logits
    assert relative_error(logits[..., 2], reference(token_ids()).logits[..., 2]) < 2e-6


def test_a_config_does_not_open_an_unknown_conversion(tmp_path):
    keys = {"general.architecture": "novel"}
    path = rewrite(sample(tmp_path, "llama"), tmp_path / "other.gguf", keys=keys)
    with pytest.raises(offload.CheckpointError, match=r"'novel'.*does not know how"):
        offload.plan(path, config=tiny_model("llama").config)
    with pytest.raises(offload.CheckpointError, match=r"only from ernie4_5 models.* a llama model"):
        offload.plan(sample(tmp_path, "ernie4_5"), config=tiny_model("llama").config)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_models_own_config_agrees_with_its_file(name, tmp_path):
    assert offload.plan(sample(tmp_path, name), config=tiny_model(name).config).weight_bytes


@pytest.mark.parametrize("model_type", ["granite", "gemma", "helium", "ernie4_5"])
def test_a_config_of_another_model_type_is_refused(model_type, tmp_path):
    with pytest.raises(offload.CheckpointError, match=f"that of a {model_type} model"):
        offload.plan(sample(tmp_path, "llama"), config=transformers.CONFIG_MAPPING[model_type]())


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "gemma3.attention.sliding_window", None),
        ("gemma3", "gemma3.attention.sliding_window_pattern", 2),
        ("gemma3", "gemma3.rope.scaling.factor", None),
        ("llama", "llama.attention.scale", 0.5),
        ("qwen2", "qwen2.rope.scaling.type", "linear"),
    ],
)
def test_a_config_does_not_overrule_what_a_key_implies(name, key, value, tmp_path):
    path = rewrite(sample(tmp_path, name), tmp_path / "tuned.gguf", keys={key: value})
    with pytest.raises(offload.CheckpointError, match=key):
        offload.plan(path, config=tiny_model(name).config)


def test_a_config_does_not_overrule_the_rotary_factors(tmp_path):
    config = tiny_model("llama", rope_parameters={"rope_type": "default", "rope_theta": 5e5}).config
    with pytest.raises(offload.CheckpointError, match="rope_freqs"):
        offload.plan(sample(tmp_path, "llama"), config=config)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "gemma3.attention.sliding_window", 0),
        ("gemma3", "gemma3.attention.sliding_window", 4),
        ("gemma3", "gemma3.rope.freq_base_swa", 50.0),
        ("gemma3", "gemma3.final_logit_softcapping", 0.5),
        ("granite", "granite.logit_scale", 16.0),
        ("granite", "granite.attention.scale", 2.0),
        ("deepseek_v3", "deepseek2.expert_weights_scale", 9.0),
        ("llama", "llama.rope.scale_linear", 4.0),
        ("cohere2", "cohere2.attention.sliding_window", 4),
        ("cohere2", "cohere2.logit_scale", 0.9),
        ("olmo", "olmo.attention.clamp_kqv", 8.0),
        ("phi", "phi2.rope.dimension_count", 2),
        ("qwen3", "qwen3.rope.freq_base", 5e6),
        ("qwen3", "qwen3.rope.scaling.factor", 4.0),
        ("gemma3", "gemma3.rope.scaling.factor", 4.0),
        ("qwen3moe", "qwen3moe.expert_used_count", 3),
    ],
)
def test_a_related_models_config_does_not_overrule_the_file(name, key, value, tmp_path):
    tiny_model(name).config.save_pretrained(tmp_path / "base")
    offload.plan(path := sample(tmp_path, name), config=tmp_path / "base")
    path = rewrite(path, tmp_path / "tuned.gguf", keys={key: value})
    with pytest.raises(offload.CheckpointError, match=f"{key} = {value}, but the config"):
        offload.plan(path, config=tmp_path / "base")
