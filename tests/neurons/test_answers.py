"""Models with a profile, beside transformers."""

import copy

import pytest
import torch
from support.decoding import decode
from support.drafts import GREEDY, price_passes
from support.profiles import mask_llama, write_profile
from support.tiny import relative_error, token_ids, write_tiny

import offload
from offload.engine.runtime import runtime_of
from offload.kernels.isa import available_isas
from offload.tensor.matmul import WeightMatmul

FLOAT32 = {"dtype": torch.float32}
BLOCKS = {
    "gated": ("llama", {"mlp_bias": True}),
    "gated ReLU": ("llama", {"hidden_act": "relu"}),
    "one matrix for gate and up": ("phi3", {}),
    "stored by input": ("gpt2", {"n_inner": 96}),
    "squared ReLU": ("nemotron", {"num_key_value_heads": 2}),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_profile_alone_loses_nothing(tmp_path, streaming, kind):
    name, settings = BLOCKS[kind]
    reference = write_tiny(tmp_path, name, **settings).from_pretrained(tmp_path, **FLOAT32)
    model = offload.load(tmp_path, profile=write_profile(tmp_path, tmp_path / "p"), **FLOAT32)
    for batch in (1, 3):
        assert relative_error(decode(model, batch), decode(reference, batch)) < 2e-5
    stats = offload.stats(model)
    assert stats.fusion.fused == (type(model).__name__,)
    assert stats.hit_rate < 0.9
    assert (stats.neurons is not None) == ("ReLU" in kind)
    assert not stats.neurons or 0.3 < stats.neurons.active_share < 0.8


@pytest.mark.parametrize("isa", available_isas())
def test_sparsity_drops_the_neurons_below_the_threshold(
    llama, reference, profile, monkeypatch, isa
):
    monkeypatch.setenv("OFFLOAD_ISA", isa)
    model = offload.load(llama, profile=profile, sparsity=0.5, **FLOAT32)
    expected = decode(mask_llama(copy.deepcopy(reference), profile, 50), batch=1, prompt=12)
    assert relative_error(decode(model, batch=1, prompt=12), expected) < 2e-5
    assert relative_error(expected, decode(reference, batch=1, prompt=12)) > 1e-3


@pytest.mark.parametrize("length", [1, 3])
def test_a_short_prompt_uses_every_neuron(llama, reference, profile, length):
    model, ids = offload.load(llama, profile=profile, sparsity=0.5, **FLOAT32), token_ids(1, length)
    with torch.no_grad():
        assert relative_error(model(ids).logits, reference(ids).logits) < 2e-5


@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.parametrize("kind", BLOCKS)
def test_the_budget_does_not_change_a_bit_of_a_sparse_answer(tmp_path, request, kind, quantize):
    name, settings = BLOCKS[kind]
    write_tiny(tmp_path, name, **settings)
    options = {"profile": write_profile(tmp_path, tmp_path / "p"), "sparsity": 0.7, **FLOAT32}
    resident = offload.load(tmp_path, quantize=quantize, **options)
    expected = decode(resident, batch=1, steps=20)
    request.getfixturevalue("streaming")
    streamed = offload.load(tmp_path, quantize=quantize, **options)
    assert torch.equal(decode(streamed, batch=1, steps=20), expected)
    stats = offload.stats(streamed)
    assert stats.hit_rate < 0.9
    assert stats.neurons == offload.stats(resident).neurons
    assert 0.2 < stats.neurons.active_share < 0.4
    assert 0.6 < stats.neurons.recall <= 1
    assert stats.neurons.used_bytes < 0.72 * stats.neurons.dense_bytes


@pytest.mark.parametrize("streams", [False, True])
def test_a_sparse_token_never_returns_to_python(llama, profile, request, monkeypatch, streams):
    if streams:
        request.getfixturevalue("streaming")
    model = offload.load(llama, profile=profile, sparsity=0.5, **FLOAT32)
    unfused = offload.load(llama, profile=profile, sparsity=0.5, fuse=False, **FLOAT32)
    expected = decode(unfused, batch=1)
    monkeypatch.delattr(WeightMatmul, "multiply_neurons")
    assert relative_error(decode(model, batch=1), expected) < 2e-5
    assert offload.stats(model).neurons == offload.stats(unfused).neurons


@pytest.mark.parametrize(("method", "most_error"), [("q8_0", 0.02), ("q4_k", 1e-4)])
def test_quantized_weights(llama, profile, method, most_error):
    """Eight bits are copied by neuron, which rounds them again. Four bits skip only up rows."""
    dense = offload.load(llama, quantize=method, **FLOAT32)
    reference = type(dense).from_pretrained(llama, **FLOAT32)
    reference.load_state_dict({name: each + 0 for name, each in dense.state_dict().items()})
    model = offload.load(llama, quantize=method, profile=profile, sparsity=0.5, **FLOAT32)
    unmasked = decode(reference, batch=1)
    expected = decode(mask_llama(reference, profile, 50, method == "q8_0"), batch=1)
    error = relative_error(decode(model, batch=1), expected)
    assert error < min(most_error, relative_error(unmasked, expected) / 3)


def test_a_batch_uses_every_neuron_and_is_fused_as_usual(llama, reference, profile, monkeypatch):
    model = offload.load(llama, profile=profile, sparsity=0.5, **FLOAT32)
    expected = decode(reference, batch=2)

    def between(step):
        if not step:
            monkeypatch.delattr(WeightMatmul, "multiply")

    assert relative_error(decode(model, batch=2, between=between), expected) < 2e-5


def test_a_perplexity_drops_what_decoding_does(llama, profile):
    model, ids = offload.load(llama, profile=profile, sparsity=0.5, **FLOAT32), token_ids(1, 9)
    expected = decode(model, batch=1, prompt=1, steps=8)[:, 0]
    runtime_of(model).parts.neurons.skip_in_prompts()
    with torch.no_grad():
        assert relative_error(model(ids % 190 + 4).logits[0], expected) < 2e-5


def test_biases_that_change(tmp_path):
    model_class = write_tiny(tmp_path, mlp_bias=True, hidden_act="relu")
    reference = model_class.from_pretrained(tmp_path, **FLOAT32)
    profile = write_profile(tmp_path, tmp_path / "p")
    with torch.inference_mode():
        pair = offload.load(tmp_path, profile=profile, **FLOAT32), reference
        for _ in range(2):
            assert relative_error(*(decode(each, batch=1) for each in pair)) < 2e-5
            for each in pair:
                each.model.layers[0].mlp.gate_proj.bias.data.add_(1)


def test_bfloat16(llama, reference, profile):
    model = offload.load(llama, profile=profile, sparsity=0.3, dtype=torch.bfloat16)
    expected = decode(mask_llama(copy.deepcopy(reference), profile, 30), batch=1, prompt=12)
    assert relative_error(decode(model, batch=1, prompt=12), expected) < 0.03
    assert offload.stats(model).neurons.active_share < 0.8


def test_a_draft_goes_with_a_profile(tmp_path, monkeypatch):
    price_passes(monkeypatch)
    reference = write_tiny(tmp_path, hidden_act="relu").from_pretrained(tmp_path, **FLOAT32)
    profile = write_profile(tmp_path, tmp_path / "p")
    model = offload.load(tmp_path, profile=profile, draft=tmp_path, **FLOAT32)
    assert torch.equal(*(each.generate(token_ids(), **GREEDY) for each in (model, reference)))


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.up_proj.weight.data.mul_(2),
        lambda mlp: setattr(mlp, "act_fn", torch.nn.Tanh()),
        lambda mlp: mlp.down_proj.register_forward_hook(lambda *a: a[2] * 3),
    ],
)
def test_a_block_that_was_changed_runs_its_own_code(llama, reference, profile, caplog, change):
    pair = offload.load(llama, profile=profile, sparsity=1e-9, **FLOAT32), copy.deepcopy(reference)
    decode(pair[0], batch=1)
    for each in pair:
        change(each.model.layers[1].mlp)
    assert relative_error(*(decode(each, batch=1) for each in pair)) < 2e-5
    assert "runs its own code" in caplog.text


def test_the_checkpoint_is_saved_as_it_was(llama, reference, profile, tmp_path):
    offload.load(llama, profile=profile, sparsity=0.5).save_pretrained(tmp_path)
    saved = type(reference).from_pretrained(tmp_path, **FLOAT32).state_dict()
    assert all(torch.equal(saved[name], each) for name, each in reference.state_dict().items())
