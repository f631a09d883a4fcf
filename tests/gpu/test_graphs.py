"""Fused steps on the GPU, captured as graphs."""

import gc
import logging
from functools import partial

import pytest
import torch
from support.decoding import FAMILIES, decode, write_decoder
from support.indexers import write_indexed
from support.standin.card import Card
from support.standin.order import UnorderedError
from support.tiny import relative_error, token_ids
from support.versions import CACHE

import offload
from offload.base.sizes import MB
from offload.engine.runtime import runtime_of
from offload.graph.on_gpu import GpuExecutor
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.kv_cache import layers as kv_layers

FLOAT32 = {"dtype": torch.float32}
QUICK = ("llama", "gemma2", "gpt_oss", "deepseek_v3", "qwen3_next")


@pytest.fixture
def small_pages(monkeypatch):
    """So that the cache moves, and its graphs must follow."""
    monkeypatch.setattr(kv_layers, "PAGE_TOKENS", 4)
    monkeypatch.setattr(kv_layers, "LEAST_PAGE_TOKENS", 4)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name in (*FAMILIES, "gpt2", "cohere", "qwen3_next")
    ],
)
def test_same_answer_in_graphs(tmp_path, gpu, small_pages, name):
    reference = write_decoder(tmp_path, name).from_pretrained(tmp_path, **FLOAT32)
    model = offload.load(tmp_path, **FLOAT32)
    assert relative_error(decode(model, steps=10), decode(reference, steps=10)) < 1e-4
    fusion = offload.stats(model).fusion
    assert fusion.graphs
    assert "CUDA graphs" not in fusion.unfused
    assert fusion.fused == (type(model).__name__,)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen4_moe_text", "nemotron_h", "kimi_linear"])
@torch.no_grad()
def test_recurrent_states_that_move_between_graphs(tmp_path, gpu, name):
    reference, model = write_indexed(tmp_path, name), offload.load(tmp_path, **FLOAT32)
    found = []
    for each in (model, reference):
        ids = (token_ids(2, 14) % 190 + 4).to(each.device)
        cache, logits = each(ids[:, :6])[CACHE], []
        for place in range(6, 14):
            if place % 3 == 0:
                cache.reorder_cache(torch.tensor([1, 0]).to(each.device))
            logits.append(each(ids[:, place, None], **{CACHE: cache}).logits.cpu())
        found.append(torch.cat(logits))
    assert relative_error(*found) < 1e-4
    assert offload.stats(model).fusion.graphs
    assert "CUDA graphs" not in offload.stats(model).fusion.unfused


@pytest.mark.parametrize(
    ("name", "dtype"), [("gemma2", torch.float16), ("gpt_oss", torch.bfloat16)]
)
def test_16_bits(tmp_path, gpu, name, dtype):
    write_decoder(tmp_path, name, **{"num_experts_per_tok": 8} if name == "gpt_oss" else {})
    fused, plain = (offload.load(tmp_path, dtype=dtype, fuse=fuse) for fuse in (True, False))
    assert relative_error(decode(fused, steps=4), decode(plain, steps=4)) < 0.03
    assert not offload.stats(fused).fusion.unfused


@pytest.mark.parametrize("seed", range(2))
def test_weights_in_every_place(gpu, force, streaming, llama, reference, seed):
    force(seed=seed)
    model = offload.load(llama, **FLOAT32)
    assert relative_error(decode(model), decode(reference)) < 1e-4
    assert offload.stats(model).fusion.graphs > 1


def test_weights_that_leave_take_their_graphs_along(gpu, llama, reference):
    model = offload.load(llama, **FLOAT32)
    vram = runtime_of(model).parts.activation_budget.vram
    found = decode(model, between=lambda step: step == 3 and vram.retreat())
    assert relative_error(found, decode(reference)) < 1e-4
    assert offload.stats(model).vram_bytes < offload.stats(model).weight_bytes / 2


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_five_times_fewer_launches(tmp_path, monkeypatch, standin, name):
    """The mixture's experts are all on the CPU."""
    write_decoder(tmp_path, name, num_hidden_layers=6)
    monkeypatch.setattr(ExpertNeeds, "slabs", lambda *_: 0)
    launches = {}
    for fuse in (True, False):
        model, counts = offload.load(tmp_path, fuse=fuse), []

        def count(ids, scores, counts=counts):
            counts.append(standin.launches)
            return scores

        ids = token_ids().to(standin.device)
        model.generate(ids, min_new_tokens=4, max_new_tokens=4, logits_processor=[count])
        launches[fuse] = counts[-1] - counts[-2]
    assert launches[False] >= 5 * launches[True], launches


def test_caches_that_take_turns_are_not_captured_for_each_token(
    monkeypatch, standin, llama, reference
):
    capture, captures, found = standin.capture, [], []
    monkeypatch.setattr(standin, "capture", lambda launch: captures.append(1) or capture(launch))
    for model in (offload.load(llama, **FLOAT32), reference):
        with torch.no_grad():
            caches = [model(token_ids(seed=seed))[CACHE] for seed in range(2)]
            steps = [model(token_ids(1, 1, n), **{CACHE: caches[n % 2]}).logits for n in range(10)]
        found.append(torch.cat(steps).cpu())
    assert relative_error(*found) < 1e-4
    assert len(captures) <= 2


def waits(launch, gpu):
    launch()
    torch.ones(1, device=gpu.device).item()


def does_nothing(launch, gpu):
    pass


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("fault", [waits, does_nothing])
def test_a_bad_capture_falls_back(gpu, monkeypatch, caplog, llama, reference, fault):
    capture = type(gpu).capture
    with monkeypatch.context() as patch, caplog.at_level(logging.INFO, "offload"):
        patch.setattr(
            type(gpu), "capture", lambda self, launch: capture(self, partial(fault, launch, self))
        )
        model = offload.load(llama, **FLOAT32)
        assert relative_error(decode(model), decode(reference)) < 1e-4
    fusion = offload.stats(model).fusion
    assert (fusion.fused, fusion.graphs, list(fusion.unfused)) == (
        ("LlamaForCausalLM",),
        0,
        ["CUDA graphs"],
    )
    assert "without CUDA graphs" in caplog.text
    # Neither sampling nor another model is the worse for it.
    model.generate(token_ids(), max_new_tokens=2, do_sample=True)
    assert relative_error(decode(other := offload.load(llama, **FLOAT32)), decode(reference)) < 1e-4
    assert offload.stats(other).fusion.graphs == 1


def test_the_stand_in_captures_strictly(standin):
    x, out = torch.ones(4, device=standin.device), torch.zeros(4, device=standin.device)
    for forbidden in (x.neg, x.cpu, x.sum().item, standin.drain):
        with pytest.raises(RuntimeError, match="while a graph is captured"):
            standin.capture(forbidden)
    replay = standin.capture(partial(out.add_, x))
    assert out.sum() == 0
    replay()
    assert out.sum() == 4
    del x, forbidden
    with pytest.raises(UnorderedError, match="freed"):
        replay()


def test_a_graph_that_outlived_its_cache_would_be_caught(standin, small_pages, monkeypatch, llama):
    monkeypatch.setattr(GpuExecutor, "_release_slots", lambda executor: executor.slots.release())
    with pytest.raises(UnorderedError, match="freed"):
        decode(offload.load(llama, **FLOAT32))


@pytest.mark.parametrize("torch_cleans_up", [False, True])
def test_an_invalidated_capture_leaves_nothing_behind(gpu, torch_cleans_up):
    if isinstance(gpu, Card):
        gpu.capturing.cleans_up = torch_cleans_up
    x = torch.zeros(4, device=gpu.device)
    first = gpu.capture(partial(x.add_, 1))
    with pytest.raises(RuntimeError):
        gpu.capture(x.cpu)
    gc.collect(1)
    torch.empty(30 * MB, dtype=torch.uint8, device=gpu.device)
    gpu.release_cached()
    assert gpu.cached_bytes() < 30 * MB
    second = gpu.capture(partial(x.add_, 2))
    first(), second()
    assert x.tolist() == [3] * 4
    if isinstance(gpu, Card):
        gpu.capturing.require_no_dangling_graph()
        assert not gpu.capturing.generator_is_capturing
