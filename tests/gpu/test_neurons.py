"""Blocks that skip neurons on a GPU, whole in VRAM or not."""

import copy
from functools import partial

import pytest
import torch
from support.decoding import decode
from support.profiles import mask_llama, write_profile
from support.tiny import relative_error, token_ids, write_tiny

import offload
from offload.engine.runtime import runtime_of
from offload.kernels.cuda import neurons_check
from offload.loading import model_spec

FLOAT32 = {"dtype": torch.float32}


@pytest.mark.parametrize("holds_activations", [True, False])
@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_the_split_loses_nothing(gpu, force, streaming, tmp_path, activation, holds_activations):
    model_class = write_tiny(tmp_path, hidden_act=activation, mlp_bias=True)
    profile = write_profile(tmp_path, tmp_path / "p")
    force(resident=0.4, streamed=0.3, holds_activations=holds_activations)
    model = offload.load(tmp_path, profile=profile, **FLOAT32)
    expected = decode(model_class.from_pretrained(tmp_path, **FLOAT32), batch=1, steps=4)
    assert relative_error(decode(model, batch=1, steps=4), expected) < 1e-4
    stats = offload.stats(model)
    assert stats.gpu_kernel_bytes
    assert stats.kernel_bytes


@pytest.fixture
def without_copies(monkeypatch):
    """A tiny model's copies fit in any budget that holds its activations."""
    monkeypatch.setattr(model_spec, "_gains_by_copies", lambda *_: False)


def load_sparse(llama, profile, **options):
    return offload.load(llama, profile=profile, sparsity=0.5, **FLOAT32, **options)


def costs_of_a_token(model, card):
    """Returns the stand-in's launches and waits, and the bytes of weights over the link."""
    marks = []

    def mark(step):
        sent = offload.stats(model).link_bytes
        marks.append(torch.tensor([card.launches, card.host_waits, sent]))

    decode(model, batch=1, steps=6, between=mark)
    before = card.launches, card.host_waits
    offload.stats(model)
    of_stats = torch.tensor([card.launches - before[0], card.host_waits - before[1], 0])
    return (marks[-1] - marks[-2] - of_stats).tolist()


@pytest.mark.parametrize("has_copies", [True, False])
@pytest.mark.parametrize("resident", [0, 0.4, 1])
def test_the_answer_and_the_counts_are_the_cpus(
    request, gpu, force, streaming, llama, reference, profile, resident, has_copies
):
    if not has_copies:
        request.getfixturevalue("without_copies")
    force(resident=resident, streamed=0)
    model, on_cpu = load_sparse(llama, profile), load_sparse(llama, profile, gpu=0)
    expected = decode(mask_llama(copy.deepcopy(reference), profile, 50), batch=1, steps=4)
    for each in (model, on_cpu):
        assert relative_error(decode(each, batch=1, steps=4), expected) < 1e-4
    stats = offload.stats(model)
    assert stats.neurons.active_share == pytest.approx(
        offload.stats(on_cpu).neurons.active_share, abs=0.02
    )
    assert (stats.neurons.used_bytes < stats.neurons.dense_bytes) == (resident != 0.4)
    assert min(stats.kernel_bytes, stats.gpu_kernel_bytes) >= 0


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_blocks_in_vram_skip_within_one_graph(standin, llama, profile, quantize):
    model = load_sparse(llama, profile, quantize=quantize)
    expected = decode(load_sparse(llama, profile, quantize=quantize, fuse=False), batch=1)
    assert relative_error(decode(model, batch=1), expected) < (0.03 if quantize else 1e-4)
    assert offload.stats(model).fusion.graphs == 1
    assert standin.kernels["wanted_up_rows"] == standin.kernels["add_active_rows"] > 8


@pytest.mark.parametrize(("resident", "streamed"), [(1, 0), (0.4, 0.3), (0, 1), (0, 0)])
def test_a_token_costs_the_host_no_more_than_without_sparsity(
    standin, force, streaming, without_copies, llama, profile, resident, streamed
):
    force(resident=resident, streamed=streamed)
    dense = costs_of_a_token(offload.load(llama, **FLOAT32), standin)
    sparse = costs_of_a_token(load_sparse(llama, profile), standin)
    assert all(ours <= theirs for ours, theirs in zip(sparse, dense, strict=True)), (sparse, dense)


@pytest.mark.parametrize(
    "failing", [neurons_check.ACTIVATION, neurons_check.path_of(torch.bfloat16)]
)
def test_a_failed_self_test_leaves_the_answer(standin, force, llama, reference, profile, failing):
    standin.tested[failing.name] = "it gives wrong values"
    force(resident=0.4 if failing is neurons_check.ACTIVATION else 1)
    model = load_sparse(llama, profile)
    expected = decode(mask_llama(copy.deepcopy(reference), profile, 50), batch=1, steps=4)
    assert relative_error(decode(model, batch=1, steps=4), expected) < 1e-4
    assert 0.2 < offload.stats(model).neurons.active_share < 0.8


@torch.no_grad()
def test_a_perplexity_drops_the_same_neurons_as_on_the_cpu(gpu, llama, profile):
    found = []
    for model in (load_sparse(llama, profile), load_sparse(llama, profile, gpu=0)):
        decode(model, batch=1)  # A prompt then runs by the token's steps.
        runtime_of(model).parts.neurons.skip_in_prompts()
        found.append(model((token_ids(1, 20) % 190 + 4).to(model.device)).logits.cpu())
    assert relative_error(*found) < 1e-4


def test_a_plan_makes_copies_and_counts_a_saving_only_if_vram_holds_all(tmp_path):
    write_tiny(tmp_path, hidden_size=256, intermediate_size=2048)
    skipping = {"profile": write_profile(tmp_path, tmp_path / "p"), "sparsity": 0.5}

    def plans(**options):
        plan = partial(offload.plan, tmp_path, machine="rtx4090", **options)
        return plan(), plan(**skipping)

    dense, sparse = plans()
    assert sparse.vram_bytes > 1.2 * dense.vram_bytes
    assert sparse.tokens_per_second > dense.tokens_per_second
    dense, sparse = plans(gpu=sparse.least_gpu_budget_bytes)
    assert sparse.weight_bytes == dense.weight_bytes


@pytest.mark.parametrize("name", ["gpt2", "phi3"])
def test_blocks_without_up_or_with_one_matrix_for_gate_and_up(standin, tmp_path, name):
    write_tiny(tmp_path, name)
    profile = write_profile(tmp_path, tmp_path / "p")
    found, expected = (decode(load_sparse(tmp_path, profile, gpu=e), batch=1) for e in (None, 0))
    assert relative_error(found, expected) < 1e-4
    assert standin.kernels["add_active_rows"] > 8
