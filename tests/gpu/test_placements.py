"""Wherever the weights are, the answer is the CPU's."""

import itertools
import random

import pytest
import torch
from support.interrupts import interrupt_at
from support.tiny import relative_error, token_ids, write_tiny

import offload
from offload.engine.runtime import runtime_of

GREEDY = {"max_new_tokens": 5, "do_sample": False}
SHARES = [(1, 0), (0, 1), (0, 0), (0, 0.5), (0.5, 0), (0.5, 1), (0.4, 0.5)]


@pytest.mark.parametrize(("resident", "streamed"), SHARES)
@pytest.mark.parametrize("holds_activations", [True, False])
@pytest.mark.parametrize("uses_drive", [pytest.param(False, marks=pytest.mark.slow), True])
def test_every_placement(
    request, force, llama, reference, resident, streamed, holds_activations, uses_drive
):
    if uses_drive:
        request.getfixturevalue("streaming")
    force(resident, streamed, holds_activations)
    model, ids = offload.load(llama, dtype=torch.float32), token_ids(2, 20)
    assert relative_error(model(ids).logits, reference(ids).logits) < 1e-5
    assert torch.equal(model.generate(ids, **GREEDY), reference.generate(ids, **GREEDY))
    stats = offload.stats(model)
    assert (stats.link_bytes > 0) == (resident < 1 and streamed > 0)
    assert (stats.kernel_bytes > 0) == (resident < 1 and streamed < 1)
    assert (stats.vram_bytes > stats.weight_bytes // 8) == (resident > 0)
    assert (stats.hit_rate < 1) == (uses_drive and resident < 1)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_activations_in_the_stored_dtype(tmp_path, force, architecture, stored):
    model_class, ids = write_tiny(tmp_path, architecture, dtype=stored), token_ids(2, 20)
    expected = model_class.from_pretrained(tmp_path, dtype=torch.float32)(ids).logits
    force()
    model = offload.load(tmp_path)
    assert model.dtype is stored
    assert relative_error(model(ids).logits, expected) < 8 * max(torch.finfo(stored).eps, 1e-6)


def resize_vram(parts, allowance):
    parts.gpu.vram.tier.shrink(allowance)
    parts.governor.rebalance()
    parts.gpu.vram.tier.grow(allowance)
    parts.governor.rebalance()


@pytest.mark.parametrize("seed", range(6))
def test_random_schedules_and_budgets(request, gpu, force, llama, reference, seed):
    rng = random.Random(seed)
    if seed % 2:
        request.getfixturevalue("streaming")
    force(seed=seed, holds_activations=seed % 3 > 0)
    model = offload.load(llama, dtype=torch.float32)
    runtime, held = runtime_of(model), set()
    for step in range(12):
        runtime.parts.governor.run(resize_vram, runtime.parts, rng.randrange(250_000))
        runtime.parts.gpu.splitter.scheduler.version += rng.random() < 0.5
        held.add(offload.stats(model).vram_bytes)
        ids = token_ids(rng.randint(1, 3), rng.randint(1, 30), step)
        with torch.inference_mode(rng.random() < 0.5):
            assert relative_error(model(ids).logits, reference(ids).logits) < 1e-5
            layer, x = rng.randrange(2), torch.randn(3, 64)  # out of order
            ours = model.model.layers[layer].mlp(x.to(model.device))
            assert relative_error(ours.cpu(), reference.model.layers[layer].mlp(x)) < 1e-5
    assert len(held) > 2


def test_an_input_that_changes_in_place_is_fetched_again(gpu, force, llama, reference):
    force(0, 0)
    model = offload.load(llama, dtype=torch.float32)
    mlp, expected = model.model.layers[0].mlp, reference.model.layers[0].mlp
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            x = torch.ones(1, 64, device=gpu.device)
            mlp.gate_proj(x)
            x += 1
            assert relative_error(mlp.up_proj(x).cpu(), expected.up_proj(x.cpu())) < 1e-5


def test_ctrl_c_at_any_line_leaves_the_model_whole(standin, force, streaming, llama, reference):
    force(0.3, 0.5)
    model, rng = offload.load(llama, dtype=torch.float32), random.Random(0)
    runtime, x = runtime_of(model), torch.randn(2, 64)
    mlp = model.model.layers[0].mlp
    expected, x, interrupted = reference.model.layers[0].mlp(x), x.to(model.device), 0
    for cap in itertools.islice(itertools.cycle([0, 10**6]), 120):
        try:
            with interrupt_at(rng.randrange(1, 5000)):
                mlp(x)
                runtime.parts.governor.run(resize_vram, runtime.parts, cap)
        except KeyboardInterrupt:
            interrupted += 1
        assert relative_error(mlp(x).cpu(), expected) < 1e-5
    assert interrupted > 40
