"""The same answer as transformers, whether the experts fit, are cached, or stream."""

import copy

import pytest
import torch
from support.architectures import pair
from support.mixtures import MIXTURES, write_mixture
from support.tiny import relative_error, token_ids
from support.versions import skip_unless_recent
from torch import nn

import offload
from offload.experts.on_cpu import CpuExperts

GREEDY = {"max_new_tokens": 3, "do_sample": False}


@pytest.mark.parametrize("name", MIXTURES)
@torch.no_grad()
def test_same_answer(tmp_path, monkeypatch, caplog, slots, name):
    reference = write_mixture(tmp_path, name).from_pretrained(tmp_path, dtype=torch.float32)
    ids = token_ids(2, 20)
    logits, text = reference(ids).logits, reference.generate(ids[:1], **GREEDY)
    for count in (0, 5):
        slots(count)
        model = offload.load(tmp_path, dtype=torch.float32)
        assert relative_error(model(ids).logits, logits) < 1e-4
        assert torch.equal(model.generate(ids[:1], **GREEDY), text)
        experts = offload.stats(model).experts
        if name == "aria_text":
            skip_unless_recent("its experts run as dense weights")
        assert experts.ram_hits < experts.uses
        if not count:  # With a cache, the experts must run in one native call.
            monkeypatch.delattr(CpuExperts, "_run_in_steps")
    assert "run as dense" not in caplog.text


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("switch_transformers", {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}),
        ("nllb-moe", {"encoder_sparse_step": 1, "decoder_sparse_step": 1}),
    ],
)
@torch.no_grad()
def test_a_module_for_each_expert(tmp_path, slots, name, settings):
    model_class = write_mixture(tmp_path, name, layers=2, auto="Seq2SeqLM", **settings)
    inputs = pair()
    expected = model_class.from_pretrained(tmp_path, dtype=torch.float32)(**inputs).logits
    for count in (0, 3, 100):
        slots(count)
        model = offload.load(tmp_path, dtype=torch.float32)
        assert relative_error(model(**inputs).logits, expected) < 1e-4
        experts = offload.stats(model).experts
        assert (experts.ram_hits == experts.uses > 0) == (count == 100)


@pytest.mark.parametrize("activation", ["gelu_pytorch_tanh", "relu2", "gelu", "mish"])
@pytest.mark.parametrize("one_tensor_each", [True, False])
def test_any_activation_from_either_kind_of_checkpoint(tmp_path, activation, one_tensor_each):
    model_class = write_mixture(tmp_path / "first", "mixtral", hidden_act=activation)
    reference = model_class.from_pretrained(tmp_path / "first", dtype=torch.float32)
    reference.save_pretrained(tmp_path, save_original_format=one_tensor_each)
    model = offload.load(tmp_path)
    assert relative_error(model(token_ids()).logits, reference(token_ids()).logits) < 1e-5
    assert offload.stats(model).experts.uses > 0


def test_an_unknown_layout_runs_as_dense_and_says_so(tmp_path, caplog):
    reference = write_mixture(tmp_path, "jetmoe").from_pretrained(tmp_path, dtype=torch.float32)
    model = offload.load(tmp_path, dtype=torch.float32)
    assert relative_error(model(token_ids()).logits, reference(token_ids()).logits) < 1e-5
    assert "JetMoeParallelExperts, so its experts run as dense" in caplog.text
    assert offload.stats(model).experts is None


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)) for _ in range(4)
        )

    def forward(self, x):
        return sum(expert(x) for expert in self.experts)


@pytest.mark.parametrize(
    ("ties", "has_experts"),
    [
        ({"0.experts.1.0": "0.experts.0.0"}, True),
        ({"0.experts.1.1": "0.experts.1.0"}, True),
        ({"1.experts.0.0": "0.experts.0.0"}, False),
        ({f"1.experts.{e}.{m}": f"0.experts.{e}.{m}" for e in range(4) for m in range(2)}, True),
    ],
    ids=["two experts", "within one", "two layers in part", "two layers wholly"],
)
@pytest.mark.parametrize("count", [3, 100])
@torch.no_grad()
def test_experts_with_tied_weights(tmp_path, slots, count, ties, has_experts):
    slots(count)
    reference, x = nn.Sequential(Layer(), Layer()), torch.randn(2, 64)
    for tied, source in ties.items():
        reference.get_submodule(tied).weight = reference.get_submodule(source).weight
    model = offload.wrap(copy.deepcopy(reference), scratch=tmp_path)
    for _ in range(2):
        assert relative_error(model(x), reference(x)) < 1e-5
    assert (offload.stats(model).experts is not None) is has_experts


def test_layers_that_share_one_stack(tmp_path, slots, mixture):
    slots(5)
    reference = copy.deepcopy(mixture[1])
    first, second = (layer.mlp.experts for layer in reference.model.layers[:2])
    second.gate_up_proj = first.gate_up_proj
    model = offload.wrap(copy.deepcopy(reference), scratch=tmp_path)
    assert relative_error(model(token_ids()).logits, reference(token_ids()).logits) < 1e-5
