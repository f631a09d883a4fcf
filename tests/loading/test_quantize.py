"""Quantizing on load, and its cache."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from support.commands import invoke, python
from support.mixtures import write_mixture
from support.tiny import relative_error, token_ids, write_tiny

import offload
from offload.engine.runtime import runtime_of
from offload.loading import quantizer
from offload.storage import weight_cache

FLOAT32 = {"dtype": torch.float32}


@pytest.fixture(autouse=True)
def cache():
    weight_cache.clear()
    return Path(os.environ["OFFLOAD_CACHE"], "quantized")


def forbid_packing(monkeypatch):
    monkeypatch.setattr(quantizer, "pack", lambda *_: pytest.fail("it was quantized again"))


def check(model, reference, most):
    """Its weights are near the original's, and it computes with exactly those."""
    own = {key: value + 0 for key, value in model.state_dict().items()}
    errors = [
        (own[key] - each).norm() / each.norm()
        for key, each in reference.state_dict().items()
        if each.any()
    ]
    assert most / 4 < max(errors) < most
    reference.load_state_dict(own)
    ids = token_ids(2, 20)
    assert relative_error(model(ids).logits, reference(ids).logits) < 2e-5


def load_reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **FLOAT32).requires_grad_(
        False
    )


@pytest.mark.parametrize(
    ("method", "most"), [("q8_0", 0.007), ("q4_k", 0.085), ("q2_k", 0.33), ("nf4", 0.1)]
)
def test_each_method(method, most, tmp_path, streaming):
    write_tiny(tmp_path, hidden_size=256, tie_word_embeddings=True)
    plan = offload.plan(tmp_path, quantize=method)
    assert not weight_cache.list_entries()
    model = offload.load(tmp_path, quantize=method.upper(), **FLOAT32)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (
        plan.weight_bytes == offload.stats(model).weight_bytes < offload.plan(tmp_path).weight_bytes
    )
    check(model, load_reference(tmp_path), most)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_fp12_keeps_the_answers_of_bfloat16(name, tmp_path, streaming):
    write_tiny(tmp_path, name, hidden_size=128, intermediate_size=192)
    load_reference(tmp_path).bfloat16().save_pretrained(tmp_path)
    model, reference = offload.load(tmp_path, quantize="fp12", **FLOAT32), load_reference(tmp_path)
    assert offload.stats(model).weight_bytes < 0.8 * offload.plan(tmp_path).weight_bytes
    ids, options = token_ids(2, 20), {"max_new_tokens": 6, "do_sample": False}
    assert relative_error(model(ids).logits, reference(ids).logits) < 2e-6
    assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text", "mixtral", "gpt2"])
def test_weights_that_are_stored_in_other_ways(name, tmp_path, slots, monkeypatch):
    slots(3)
    monkeypatch.setattr(quantizer, "BAND_ELEMENTS", 2000)
    write_mixture(tmp_path, name, 4, 2)
    model = offload.load(tmp_path, quantize="q8_0", **FLOAT32)
    check(model, load_reference(tmp_path), 0.007)
    assert offload.stats(model).weight_bytes < 0.6 * offload.plan(tmp_path).weight_bytes
    assert bool(offload.stats(model).experts) == (name != "gpt2")


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        {"load_in_4bit": True, "llm_int8_skip_modules": ["q_proj", "lm_head"]},
        {"load_in_8bit": True},
    ],
)
def test_a_bitsandbytes_config_gives_its_weights(settings, tmp_path):
    write_tiny(tmp_path, intermediate_size=192)
    options = {"quantization_config": transformers.BitsAndBytesConfig(**settings), **FLOAT32}
    ours = offload.load(tmp_path, **options).state_dict()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map="cpu", **options
    )
    for key, expected in theirs.dequantize().state_dict().items():
        # It rounds to float16 on its way to 8 bits, and ties go either way.
        is_same = torch.isclose(ours[key] + 0, expected.float(), rtol=2e-3, atol=0)
        assert is_same.float().mean() > 0.98, key


def test_rarely_used_experts_get_fewer_bits(tmp_path, slots, monkeypatch):
    write_mixture(folder := tmp_path / "model", "qwen3_moe", 8, 2)
    options = {"quantize": "q8_0+q4_k", "expert_profile": tmp_path / "profile", **FLOAT32}
    with pytest.raises(offload.OffloadError, match="needs an expert profile"):
        offload.load(folder, **options)
    whole = offload.load(folder, **options | {"quantize": "q8_0"})
    whole(token_ids(1, 30))
    offload.close(whole)
    uses = json.loads((tmp_path / "profile").read_text())["uses"]

    for held in (100, 3, 0):
        slots(held)
        check(model := offload.load(folder, **options), load_reference(folder), 0.09)
        forbid_packing(monkeypatch)
    experts = [each for layer in runtime_of(model).parts.expert_layers for each in layer.experts]
    by_name = {"Q8_0": [], "Q4_1": []}
    for expert, count in zip(experts, [n for row in uses for n in row], strict=True):
        by_name[expert.shape.up.encoding.name].append(count)
    assert max(by_name["Q4_1"]) <= min(by_name["Q8_0"])
    assert 0.1 < sum(by_name["Q4_1"]) / sum(map(sum, uses)) <= 0.2
    assert offload.stats(model).weight_bytes < offload.stats(whole).weight_bytes


def test_the_cache_is_used_until_the_model_changes(llama, tmp_path, monkeypatch):
    shutil.copytree(llama, folder := tmp_path / "model")
    first = offload.load(folder, quantize="q8_0")(token_ids()).logits
    with monkeypatch.context() as patch:
        forbid_packing(patch)
        assert torch.equal(offload.load(folder, quantize="q8_0")(token_ids()).logits, first)
    write_tiny(folder, dtype=torch.float16, tie_word_embeddings=True, max_position_embeddings=1024)
    assert not torch.equal(offload.load(folder, quantize="q8_0")(token_ids()).logits, first)
    assert len(weight_cache.list_entries()) == 1


def test_listing_and_clearing(llama, cache):
    assert "no converted weights" in invoke("cache").err
    for method in ("q8_0", "nf4"):
        assert invoke("run", llama, "Hi", "-n", 1, "--quantize", method).status == 0
    entries = json.loads(invoke("cache", "--json").out)["entries"]
    assert {(each["model"], each["method"]) for each in entries} == {
        (str(llama), "q8_0"),
        (str(llama), "nf4"),
    }
    assert invoke("cache", "other", "--clear").status == 1
    invoke("cache", Path(entries[0]["path"]).stem, "--clear")
    assert len(invoke("cache", llama).out.splitlines()) == 1
    invoke("cache", "--clear")
    assert [each.name for each in cache.iterdir()] == ["lock"]


def test_a_full_disk_leaves_nothing(llama, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(offload.OffloadError, match="No space left"):
        offload.load(llama, quantize="q8_0")
    assert not weight_cache.list_entries()


@pytest.mark.slow
def test_nothing_is_trusted_after_a_kill_or_damage(llama):
    program = "import os, sys, offload; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    outcome = python("-c", program + "offload.load(sys.argv[1], quantize='q8_0')", llama)
    assert outcome.status == -signal.SIGKILL
    assert [each.path.suffix for each in weight_cache.list_entries()] == [".unfinished"]
    expected = offload.load(llama, quantize="q8_0")(token_ids()).logits
    (entry,) = weight_cache.list_entries()
    os.truncate(entry.path, entry.size - 1)
    assert torch.equal(offload.load(llama, quantize="q8_0")(token_ids()).logits, expected)


def test_an_entry_of_version_1_opens(cache):
    entry = weight_cache.Entry("model", "q8_0", "identity", "state")
    assert entry.path.name == "2a800e51bea3c0b4ce912f4d.safetensors"
    shutil.copy(Path(__file__).with_name("quantized-version-1.safetensors"), entry.path)
    file, tensors = entry.open()
    assert (tensors["weight"].encoding.name, tensors["weight"].shape) == ("Q8_0", (2, 32))
    assert file.read(*tensors["weight"].extent[1:]) == bytes(range(68))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantize": "q3"}, "not one of fp12, q8_0"),
        ({"quantize": True}, "not one of fp12, q8_0"),
        ({"quantize": "q4_k+q8_0"}, "fewer bits"),
        ({"quantize": "q8_0+q4_k"}, "has no experts"),
        ({"quantize": "nf4", "load_in_4bit": True}, "not both"),
        ({"quantization_config": {"quant_method": "hqq"}}, "BitsAndBytesConfig"),
        ({"quantize": "nf4", "ram": "1MB"}, "needs"),
    ],
)
def test_bad_requests_write_nothing(llama, options, cause):
    with pytest.raises(offload.OffloadError, match=cause):
        offload.load(llama, **options)
    assert not weight_cache.list_entries()
