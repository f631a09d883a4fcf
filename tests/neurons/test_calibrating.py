"""The command, its file, and what is refused."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.commands import invoke
from support.decoding import decode
from support.gguf_models import rewrite, sample
from support.profiles import mask_llama, write_profile
from support.tiny import relative_error, write_tiny
from transformers.models.llama.modeling_llama import LlamaMLP

import offload
from offload.config import Options
from offload.decoding.calibration import feed_forwards_of
from offload.loading.inspection import inspect_model
from offload.storage import weight_cache


def test_calibrate_and_run(llama, tmp_path):
    path = tmp_path / "tiny.profile"
    outcome = invoke("calibrate", llama, "--output", path, "--tokens", 512, "--json")
    assert outcome.status == 0, outcome.err
    dense, *levels = json.loads(outcome.out)["levels"]
    assert dense["same_tokens"] == 1 > levels[-1]["same_tokens"]
    assert levels[0]["same_tokens"] > levels[-1]["same_tokens"]
    outcome = invoke("run", llama, "Hello", "-n", 12, "--profile", path, "--sparsity", 0.5)
    assert "% active, recall" in outcome.err


def test_a_quantized_gguf(tmp_path):
    """Some of its matrices are too small to be offloaded."""
    model, path = sample(tmp_path, "llama", "Q4_K_M"), tmp_path / "p"
    outcome = invoke("calibrate", model, "-o", path, "--tokens", 512, "--dtype", "float32")
    assert outcome.status == 0, outcome.err
    loaded = offload.load(model, profile=path, sparsity=0.5, dtype=torch.float32)
    expected = [(e.mlp.down_proj.weight + 0).norm(dim=0) for e in loaded.model.layers]
    assert all(torch.allclose(load_file(path)[f"{n}.reach"], e) for n, e in enumerate(expected))
    decode(loaded, batch=1)
    assert offload.stats(loaded).neurons.active_share < 0.8


def test_a_model_that_can_skip_nothing_is_refused_at_once(tmp_path):
    def to_four_bits(tensors):
        kind = gguf.GGMLQuantizationType.Q4_0
        for name in [each for each in tensors if each.endswith("ffn_down.weight")]:
            tensors[name] = gguf.quantize(tensors[name][0], kind), kind

    rewrite(sample(tmp_path, "arcee"), model := tmp_path / "small.gguf", to_four_bits)
    outcome = invoke("calibrate", model, "--output", tmp_path / "p")
    assert (outcome.status, "can skip no neuron" in outcome.err) == (1, True), outcome.err
    assert not (tmp_path / "p").exists()


def test_what_the_command_refuses(llama, mixture, tmp_path):
    (short := tmp_path / "short.txt").write_text("Too short.")
    for arguments, cause in [
        ((llama, "--data", short, "-o", tmp_path / "p"), "has 10 tokens"),
        ((llama, "--data", tmp_path / "none.txt"), "Cannot read"),
        ((llama, "-o", short), "is not a profile"),
        ((llama, "-o", tmp_path / "no/p"), "can be written"),
        ((mixture[0], "-o", tmp_path / "p"), "mixture of experts"),
    ]:
        outcome = invoke("calibrate", *arguments)
        assert (outcome.status, cause in outcome.err) == (1, True), outcome.err
    assert list(tmp_path.iterdir()) == [short]
    assert short.read_text() == "Too short."


@pytest.mark.parametrize("sparsity", [-0.1, 1, 50, float("nan"), "half"])
def test_a_sparsity_out_of_range(llama, profile, sparsity):
    with pytest.raises(offload.OffloadError, match="at least 0 and below 1"):
        offload.load(llama, profile=profile, sparsity=sparsity)


def test_options_that_do_not_go_together(llama, profile):
    with pytest.raises(offload.OffloadError, match="offload calibrate"):
        offload.load(llama, sparsity=0.5)
    for name, value in {"train": True, "draft": "ngram"}.items():
        with pytest.raises(offload.OffloadError, match=f"does not go with {name}"):
            offload.load(llama, profile=profile, sparsity=0.5, **{name: value})


@pytest.mark.parametrize("changed", ["down_proj", "v_proj", "input_layernorm", "activation"])
def test_a_profile_of_another_revision(llama, profile, tmp_path, changed):
    path = shutil.copytree(llama, tmp_path / "moved") / "model.safetensors"
    assert not offload.plan(path.parent, profile=profile, sparsity=0.5).formats
    tensors = {name: each * (1 + (changed in name)) for name, each in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    settings = {"hidden_act": "relu"} if changed == "activation" else {}
    with pytest.raises(offload.OffloadError, match="another model or revision"):
        offload.load(path.parent, profile=profile, **settings)


def test_a_profile_of_version_1(tmp_path):
    """Never make this file again: it stands for those that users have stored."""
    shutil.unpack_archive(Path(__file__).with_name("profile-v1.zip"), tmp_path)
    path = tmp_path / "tiny.profile"
    model = offload.load(tmp_path, profile=path, sparsity=0.5, dtype=torch.float32)
    reference = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    expected = decode(mask_llama(reference, path, 50), batch=1, prompt=12)
    assert relative_error(decode(model, batch=1, prompt=12), expected) < 2e-5
    assert 0.3 < offload.stats(model).neurons.active_share < 0.7


def test_damaged_profiles(llama, profile, tmp_path):
    tensors, path = load_file(profile), tmp_path / "p"
    with safe_open(profile, "pt") as opened:
        metadata = opened.metadata()
    for own, settings, cause in [
        ({"1.reach": -tensors["1.reach"]}, {}, "impossible values"),
        ({"0.thresholds": tensors["0.thresholds"] / 0}, {}, "impossible values"),
        ({"0.gate_reach": tensors["0.gate_reach"][1:]}, {}, "another shape"),
        ({}, {"version": "1"}, "order is missing"),
        ({}, {"version": "3"}, "version '3'"),
        ({}, {"kind": "weights"}, "not a neuron profile"),
    ]:
        save_file(tensors | own, path, metadata | settings)
        with pytest.raises(offload.OffloadError, match=cause):
            offload.load(llama, profile=path)
    path.write_bytes(profile.read_bytes()[:-9])
    with pytest.raises(offload.OffloadError, match="cut short"):
        offload.load(llama, profile=path)


def test_columns_are_made_once_and_not_by_a_plan(tmp_path):
    write_tiny(tmp_path)
    path, name = write_profile(tmp_path, tmp_path / "p"), str(tmp_path)
    assert offload.plan(tmp_path, profile=path, sparsity=0.5).tokens_per_second
    assert not weight_cache.list_entries(name)
    offload.load(tmp_path, profile=path, sparsity=0.3)
    [entry] = weight_cache.list_entries(name)
    made = entry.path.stat().st_mtime_ns
    offload.load(tmp_path, profile=path, sparsity=0.5)
    assert entry.path.stat().st_mtime_ns == made


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x)) * 1.01,
        lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x * 1.01)),
        lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x).flip(-1)),
        lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x)) + x,
    ],
)
def test_a_look_alike_is_not_divided(llama, monkeypatch, forward):
    assert len(feed_forwards_of(inspect_model(llama, Options()))) == 2
    monkeypatch.setattr(LlamaMLP, "forward", forward)
    with pytest.raises(offload.OffloadError, match="no feed-forward block"):
        feed_forwards_of(inspect_model(llama, Options()))
