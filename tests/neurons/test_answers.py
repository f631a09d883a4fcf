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
from offload.machine.rates import Rates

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
def test_sparsity_drops_the_predicted_neurons(llama, reference, profile, monkeypatch, isa):
    monkeypatch.setenv("OFFLOAD_ISA", isa)
    model = offload.load(llama, profile=profile, sparsity=0.5, **FLOAT32)
    expected = decode(mask_llama(copy.deepcopy(reference), profile, 50), prompt=12)
    assert relative_error(decode(model, prompt=12), expected) < 2e-5
    assert relative_error(expected, decode(reference, prompt=12)) > 1e-3


@pytest.mark.parametrize("length", [1, 3])
def test_a_short_prompt_uses_every_neuron(llama, reference, profile, length):
    model, ids = offload.load(llama, profile=profile, sparsity=0.5, **FLOAT32), token_ids(1, length)
    with torch.no_grad():
        assert relative_error(model(ids).logits, reference(ids).logits) < 2e-5


def test_the_budget_does_not_change_a_sparse_answer(llama, reference, profile, streaming):
    model = offload.load(llama, profile=profile, sparsity=0.7, **FLOAT32)
    expected = decode(mask_llama(copy.deepcopy(reference), profile, 70), batch=1, steps=40)
    assert relative_error(decode(model, batch=1, steps=40), expected) < 2e-5
    neurons = offload.stats(model).neurons
    assert 0.2 < neurons.active_share < 0.4
    assert 0.6 < neurons.recall <= 1
    assert runtime_of(model).parts.neurons.gatherer.recent.fetched


def test_where_requests_are_dear_gaps_are_read_and_run(
    llama, reference, profile, streaming, monkeypatch, caplog
):
    found, expected = [], decode(reference, batch=1, steps=10)
    for request_bytes in (0, 1000):
        monkeypatch.setattr(Rates, "request_bytes", request_bytes)
        model = offload.load(llama, profile=profile, sparsity=0.7, **FLOAT32)
        error = relative_error(decode(model, batch=1, steps=10), expected)
        assert ("slow at small reads" in caplog.text) == bool(request_bytes)
        found.append((error, offload.stats(model).neurons.active_share))
    (error, share), (bridged_error, bridged_share) = found
    assert bridged_error < error
    assert share + 0.1 < bridged_share < 0.9


def test_biases_that_change(tmp_path):
    reference = write_tiny(tmp_path, mlp_bias=True).from_pretrained(tmp_path, **FLOAT32)
    profile = write_profile(tmp_path, tmp_path / "p")
    with torch.inference_mode():
        pair = offload.load(tmp_path, profile=profile, **FLOAT32), reference
        for _ in range(2):
            assert relative_error(*map(decode, pair)) < 2e-5
            for each in pair:
                each.model.layers[0].mlp.gate_proj.bias.data.add_(1)


def test_bfloat16(llama, reference, profile):
    model = offload.load(llama, profile=profile, dtype=torch.bfloat16)
    assert relative_error(decode(model, prompt=12), decode(reference, prompt=12)) < 0.03


def test_a_draft_goes_with_a_profile(llama, reference, profile, monkeypatch):
    price_passes(monkeypatch)
    model = offload.load(llama, profile=profile, draft=llama, **FLOAT32)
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
    pair = offload.load(llama, profile=profile, **FLOAT32), copy.deepcopy(reference)
    decode(pair[0])
    for each in pair:
        change(each.model.layers[1].mlp)
    assert relative_error(*map(decode, pair)) < 2e-5
    assert "runs its own code" in caplog.text


def test_the_checkpoint_is_saved_as_it_was(llama, reference, profile, tmp_path):
    offload.load(llama, profile=profile, sparsity=0.5).save_pretrained(tmp_path)
    saved = type(reference).from_pretrained(tmp_path, **FLOAT32).state_dict()
    assert all(torch.equal(saved[name], each) for name, each in reference.state_dict().items())
