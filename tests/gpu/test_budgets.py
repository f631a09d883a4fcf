"""Real budgets on a model that they divide, with the planner's own placements."""

import gc
import logging
from contextlib import contextmanager

import pytest
import torch
from support.standin.card import Card
from support.tiny import relative_error, token_ids
from support.vram import vram_within

import offload
from offload.base.sizes import MB
from offload.engine.runtime import runtime_of
from offload.kv_cache import layers as kv_layers
from offload.memory import budget as budget_module

FLOAT32 = {"dtype": torch.float32}
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}


@pytest.fixture(scope="module")
def expected(medium):
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(medium, **FLOAT32).requires_grad_(False)
    return lambda ids: model(ids, logits_to_keep=1).logits


def error(model, expected, ids):
    return relative_error(model(ids, logits_to_keep=1).logits, expected(ids))


def with_room_for(medium, weights, **options):
    """A budget that holds the activations and about this many bytes of weights."""
    plan = offload.plan(medium, device="cuda", **FLOAT32, **options)
    return plan.least_gpu_budget_bytes + weights


@pytest.mark.parametrize(("weights", "ram"), [(0, 0), (40 * MB, 0), (40 * MB, None)])
def test_both_budgets_hold(gpu, medium, expected, weights, ram):
    limit = with_room_for(medium, weights)
    plan = offload.plan(medium, gpu=limit, **FLOAT32)
    ram = ram if ram is None else plan.least_budget_bytes
    with vram_within(gpu, limit):
        model = offload.load(medium, gpu=limit, ram=ram, **FLOAT32)
        assert error(model, expected, token_ids(1, 256)) < 1e-4
        model.generate(token_ids(1, 40), **GREEDY)
    stats = offload.stats(model)
    assert model.device == gpu.device
    assert stats.gpu_peak_bytes <= limit
    assert stats.peak_bytes <= stats.budget_bytes
    assert (stats.hit_rate < 1) == (ram is not None)
    if isinstance(gpu, Card):
        assert sum(end - start for start, end in gpu.pinned.items()) <= stats.peak_bytes


def test_a_weight_is_read_once_and_held_in_one_place(gpu, medium):
    limit = with_room_for(medium, 40 * MB)
    plan, model = (use(medium, gpu=limit, **FLOAT32) for use in (offload.plan, offload.load))
    stats, stream = offload.stats(model), runtime_of(model).parts.stream
    assert stats.vram_bytes == pytest.approx(plan.vram_bytes, rel=0.15)
    assert stats.vram_bytes > 30 * MB
    assert stream.held_bytes == pytest.approx(stats.weight_bytes - stats.vram_bytes, rel=0.01)
    assert stats.bytes_read == pytest.approx(stats.weight_bytes, rel=0.01)


def test_weights_make_way_for_a_long_prompt_and_come_back(gpu, medium, expected):
    limit = with_room_for(medium, 40 * MB)
    with vram_within(gpu, limit):
        model = offload.load(medium, gpu=limit, **FLOAT32)
        before = offload.stats(model)
        assert error(model, expected, token_ids(1, 900)) < 1e-4
        during = offload.stats(model)
        assert error(model, expected, token_ids()) < 1e-4
    assert during.vram_bytes < before.vram_bytes - 15 * MB
    assert during.resident_bytes > before.resident_bytes + 15 * MB
    assert offload.stats(model).vram_bytes == pytest.approx(before.vram_bytes, rel=0.1)
    with pytest.raises(offload.BudgetError, match=r"of VRAM.*ctx_size") as refusal:
        model(token_ids(1, 20_000), logits_to_keep=1)
    assert refusal.value.least_bytes > limit
    assert error(model, expected, token_ids()) < 1e-4


def test_a_context_that_vram_cannot_hold_stays_in_ram(gpu, medium, expected):
    limit = with_room_for(medium, 20 * MB)
    with vram_within(gpu, limit):
        model = offload.load(medium, gpu=limit, ctx_size=8192, **FLOAT32)
        assert error(model, expected, token_ids(1, 300)) < 1e-4
        ids = model.generate(token_ids().to(gpu.device), **GREEDY)
    assert (model.device.type, ids.device) == ("cpu", gpu.device)
    assert offload.stats(model).gpu_kernel_bytes > 0
    with pytest.raises(offload.BudgetError, match="8192 tokens"):
        offload.load(medium, gpu=limit, ctx_size=8192, device="cuda")


def test_a_matmul_too_large_for_the_gpu_runs_on_the_cpu(gpu, medium, expected):
    least = offload.plan(medium, **FLOAT32, ctx_size=8192).least_gpu_budget_bytes
    with pytest.raises(offload.BudgetError) as refusal:
        offload.load(medium, gpu=1000, **FLOAT32)
    limit = refusal.value.least_bytes
    assert limit < least
    with vram_within(gpu, limit):
        assert error(offload.load(medium, gpu=limit, **FLOAT32), expected, token_ids(8, 60)) < 1e-4


def test_the_cache_grows_in_steps_and_keeps_its_contents(gpu, force, monkeypatch, llama, reference):
    monkeypatch.setattr(kv_layers, "PAGE_TOKENS", 8)
    monkeypatch.setattr(kv_layers, "LEAST_PAGE_TOKENS", 8)
    force(0.5, 0.5)
    model, ids = offload.load(llama, **FLOAT32), token_ids(1, 6)
    for options in ({"max_new_tokens": 20}, {"max_new_tokens": 5, "num_beams": 3}):
        assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))


@pytest.mark.parametrize("streamed", [0, 0.5, 1])
def test_decoding_allocates_no_weight_and_waits_only_for_cpu_shares(
    standin, force, llama, streamed
):
    force(0.25, streamed)
    model, seen = offload.load(llama, **FLOAT32), []

    class Watcher:
        def put(self, _):
            stats = offload.stats(model)
            seen.append((standin.device_waits, standin.host_waits, stats.syncs))
            largest.append(standin.largest_allocation)
            standin.largest_allocation = 0

        def end(self):
            pass

    largest = []
    model.generate(token_ids(), max_new_tokens=70, min_new_tokens=70, streamer=Watcher())
    device_waits, host_waits, syncs = (
        last - first for first, last in zip(seen[3], seen[-1], strict=True)
    )
    tokens, layers = len(seen) - 4, model.config.num_hidden_layers
    assert device_waits == 0
    # Query, key and value share an input, as do gate and up; then the two outputs, and the head.
    assert syncs == (0 if streamed == 1 else tokens * (4 * layers + 1))
    assert host_waits - syncs <= 6 * tokens  # transformers' own, and the embedding's row
    # Attention's copies of the keys are the largest, and smaller than a matrix.
    assert max(largest[4:40]) < 64 * 64 * 4


def test_a_model_that_fits_never_makes_the_host_wait(gpu, llama):
    model, ids = offload.load(llama), token_ids().to(gpu.device)
    model.generate(ids, **GREEDY)
    stats = offload.stats(model)
    assert (stats.syncs, stats.link_bytes, stats.resident_bytes) == (0, 0, 0)
    assert stats.fusion.graphs == 1


def test_refused_pinning_is_a_warning(gpu, force, streaming, monkeypatch, caplog, llama, reference):
    monkeypatch.setattr(type(gpu), "pin", lambda *_: False)
    force(0.3, 0.5)
    model, ids = offload.load(llama, **FLOAT32), token_ids()
    assert torch.equal(model.generate(ids, **GREEDY), reference.generate(ids, **GREEDY))
    assert not offload.stats(model).pinned
    assert sum("refused to pin" in each.message for each in caplog.records) == 1


def test_pinning_that_is_refused_part_way(standin, medium, expected):
    standin.pin_limit = 68 * MB
    model = offload.load(medium, gpu=with_room_for(medium, 0), **FLOAT32)
    for length in (1, 1, 80):
        assert error(model, expected, token_ids(1, length)) < 1e-4
    assert standin.pinned
    assert not offload.stats(model).pinned


def test_vram_that_is_taken_in_plain_sight(standin, medium, expected):
    standin.capacity = 400 * MB
    model = offload.load(medium, **FLOAT32)
    whole = offload.stats(model).vram_bytes
    standin.taken = standin.memory()[1] - 50 * MB
    assert error(model, expected, token_ids()) < 1e-4
    assert 0 < offload.stats(model).vram_bytes < whole
    standin.taken = 0
    assert error(model, expected, token_ids(1, 9)) < 1e-4
    assert offload.stats(model).vram_bytes == whole


@contextmanager
def memory_taken_unseen(gpu, left):
    """Only this much more can be allocated, though the card's free memory does not show it."""
    if isinstance(gpu, Card):
        gpu.allocator.release()
        gpu.taken_unseen = gpu.memory()[1] - gpu.cached_bytes() - left
    else:
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + left
        torch.cuda.set_per_process_memory_fraction(allowed / gpu.memory()[0])
    try:
        yield
    finally:
        if isinstance(gpu, Card):
            gpu.taken_unseen = 0
        else:
            torch.cuda.set_per_process_memory_fraction(1.0)


def test_vram_that_is_taken_while_loading(gpu, caplog, medium, expected):
    with memory_taken_unseen(gpu, 90 * MB):
        model = offload.load(medium, gpu=with_room_for(medium, 150 * MB), **FLOAT32)
        assert error(model, expected, token_ids()) < 1e-4
    assert offload.stats(model).vram_bytes < 90 * MB
    assert "ran out of memory" in caplog.text


def test_vram_that_is_taken_in_a_pass(gpu, caplog, medium, expected):
    model, ids = (
        offload.load(medium, gpu=with_room_for(medium, 150 * MB), **FLOAT32),
        token_ids(1, 700),
    )
    first = model(ids[:, :20])
    name = "cache" if "cache" in first else "past_key_values"
    with caplog.at_level(logging.WARNING), memory_taken_unseen(gpu, 15 * MB):
        logits = model(ids[:, 20:], logits_to_keep=1, **{name: first[name]}).logits
    assert relative_error(logits, expected(ids)) < 1e-4
    assert first[name].get_seq_length() == 700
    assert "ran out of memory" in caplog.text

    with (
        memory_taken_unseen(gpu, -(10**6 * 50)),
        pytest.raises(offload.BudgetError, match="usable"),
    ):
        model(token_ids(4, 500), logits_to_keep=1)
    assert error(model, expected, token_ids()) < 1e-4


def test_vram_that_is_taken_before_the_inputs_have_moved(standin, medium):
    model = offload.load(medium, gpu=with_room_for(medium, 150 * MB), **FLOAT32)
    expected = model.generate(token_ids(), **GREEDY)
    with memory_taken_unseen(standin, 0):
        assert torch.equal(model.generate(token_ids(), **GREEDY), expected)


def test_a_library_that_finds_no_memory_counts_as_out_of_memory(gpu, medium, expected):
    model = offload.load(medium, gpu=with_room_for(medium, 150 * MB), **FLOAT32)
    whole, failures = offload.stats(model).vram_bytes, ["CUBLAS_STATUS_ALLOC_FAILED"]

    def fail_once(*_):
        if failures:
            raise RuntimeError(f"CUDA error: {failures.pop()} when calling `cublasCreate(handle)`")

    model.model.norm.register_forward_hook(fail_once)
    assert error(model, expected, token_ids()) < 1e-4
    assert offload.stats(model).vram_bytes < whole


def test_wsl_gets_more_headroom(standin, monkeypatch, llama):
    usual = offload.plan(llama).gpu_budget_bytes
    monkeypatch.setattr(budget_module, "is_wsl", lambda: True)
    assert offload.plan(llama).gpu_budget_bytes <= usual - 500 * MB


def test_a_budget_that_the_card_lacks_is_lowered(standin, caplog, medium):
    standin.capacity = 160 * MB
    assert offload.stats(offload.load(medium, gpu="8GB")).gpu_budget_bytes < 160 * MB
    assert "the card has only" in caplog.text


def test_a_full_card_that_was_not_asked_for_is_left_out(standin, caplog, llama):
    standin.taken = standin.capacity - 1000
    assert offload.load(llama).device.type == "cpu"
    assert "runs on the CPU" in caplog.text
    with pytest.raises(offload.BudgetError, match="Close other programs"):
        offload.load(llama, gpu="1GB")


def test_closing_or_dropping_a_model_frees_its_vram(standin, medium, request):
    gc.disable()  # A collection that happens to come would hide a cycle.
    request.addfinalizer(gc.enable)
    for close in (offload.close, None):
        model = offload.load(medium, gpu=with_room_for(medium, 40 * MB), **FLOAT32)
        model.generate(token_ids(), **GREEDY)
        assert standin.allocated > 30 * MB
        if close:
            close(model)
            with pytest.raises(offload.OffloadError, match="closed"):
                model(token_ids())
        else:
            del model
            gc.collect()
        assert standin.allocated < MB
        assert not standin.pinned
