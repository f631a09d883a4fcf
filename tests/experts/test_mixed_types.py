"""A GGUF file whose experts have a low-bit type for each of their matrices, in each layer."""

import pytest
import torch
from support.mixed_types import with_low_bit_experts
from support.tiny import relative_error, token_ids

import offload
from offload.experts.on_cpu import CpuExperts

FLOAT32 = {"dtype": torch.float32}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return with_low_bit_experts(tmp_path_factory.mktemp("mixed"))


@pytest.fixture(scope="module")
def reference(files):
    return offload.load(files[1], **FLOAT32)


@torch.no_grad()
def test_they_run_in_the_fused_kernel(files, reference, monkeypatch):
    model, ids = offload.load(files[0], **FLOAT32), token_ids(1, 20)
    greedy = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    logits, text = reference(ids).logits, reference.generate(ids, **greedy)
    model(ids)  # This brings the experts into RAM.
    monkeypatch.delattr(CpuExperts, "_run_in_steps")
    assert relative_error(model(ids).logits, logits) < 2e-5
    assert torch.equal(model.generate(ids, **greedy), text)
    assert offload.stats(model).experts


@torch.no_grad()
def test_they_run_in_steps(files, reference, monkeypatch):
    model, ids = offload.load(files[0], **FLOAT32), token_ids(1, 20)
    expected = reference(ids).logits
    monkeypatch.setattr("offload.experts.on_cpu.can_fuse", lambda *_: False)
    assert relative_error(model(ids).logits, expected) < 2e-5


def test_gradients_pass_through_them(files, reference):
    gradients = []
    for model in (offload.load(files[0], **FLOAT32), reference):
        x = model.get_input_embeddings()(token_ids(1, 5)).detach().requires_grad_()
        model(inputs_embeds=x).logits.square().sum().backward()
        gradients.append(x.grad)
    assert relative_error(*gradients) < 1e-4
