"""The cache and the prefetcher, on a model and on recorded routing."""

import copy
import gc
import random
import runpy
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.commands import invoke
from support.interrupts import interrupt_at
from support.mixtures import write_mixture
from support.pressure import prefetch_from
from support.tiny import relative_error, token_ids
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import offload
from offload.base.sizes import MB
from offload.engine.runtime import runtime_of
from offload.layers.early_router import EarlyRouter

FLOAT32 = {"dtype": torch.float32}
GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}


def route(model, layer, *rows):
    """Runs one layer's experts, for a token in each row."""
    chosen = torch.tensor(rows)
    experts = model.model.layers[layer].mlp.experts
    return experts(torch.ones(len(rows), 64), chosen, torch.full(chosen.shape, 0.5))


def misses(model):
    experts = offload.stats(model).experts
    return experts.uses - experts.ram_hits


def test_it_misses_less_than_lru_on_a_trained_models_routing(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    replay = runpy.run_module("benchmarks.experts.replay")
    calls = replay["load"](Path(__file__).with_name("granite-routing.npz"))
    for size in (154, 576):  # a fifth, and three quarters
        lru, ours, best = (
            replay["miss_rate"](calls, replay[name](calls, size))
            for name in ("least_recently_used", "ours", "optimum")
        )
        assert best < ours <= 0.8 * lru


def test_a_long_prompt_leaves_what_decoding_uses(slots, mixture):
    slots(10)
    model = offload.load(mixture[0], **FLOAT32)
    for layer in [0, 1, 2] * 30:
        route(model, layer, [5, 6])
    before = offload.stats(model).bytes_read
    for layer in range(3):
        route(model, layer, *([index % 8, (index + 1) % 8] for index in range(4000)))
    each = model.model.layers[0].mlp.experts.down_proj[0].numel() * 3 * 2
    assert offload.stats(model).bytes_read - before < 18 * each * 2.1  # once, with its padding
    before = misses(model)
    for layer in range(3):
        route(model, layer, [5, 6])
    assert misses(model) == before


@pytest.mark.parametrize("seed", range(4))
def test_any_routing_under_a_changing_budget(slots, mixture, seed):
    rng, (folder, reference) = random.Random(seed), mixture
    slots(24)
    model = offload.load(folder, **FLOAT32)
    runtime = runtime_of(model)
    prefetch_from(model, 0.3)
    for step in range(40):
        if rng.random() < 0.4:
            slots(count := rng.choice([0, 2, 3, 4, 9, 24]))
            runtime.parts.governor.run(runtime.parts.governor.rebalance)
            assert runtime.parts.mixture.ram.slot_count == count
        ids = token_ids(1, rng.choice([1, 1, 1, 9]), step)
        assert relative_error(model(ids).logits, reference(ids).logits) < 1e-5
    assert offload.stats(model).experts.prefetches > 0


@pytest.mark.parametrize("seed", range(3))
def test_experts_of_several_sizes_take_only_their_own_room(slots, mixture, tmp_path, seed):
    rng, (folder, reference) = random.Random(seed), mixture
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    wide = f"layers.{seed}.mlp.experts"
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {k: v.float() if wide in k else v for k, v in tensors.items()},
        tmp_path / "model.safetensors",
    )
    slots(24)
    model = offload.load(tmp_path, **FLOAT32)
    runtime = runtime_of(model)
    experts = [expert for layer in runtime.parts.expert_layers for expert in layer.experts]
    assert all(map(runtime.parts.mixture.ram.is_ready, experts))
    assert runtime.parts.mixture.held_bytes < 0.75 * 24 * max(expert.size for expert in experts)
    for step in range(25):
        if rng.random() < 0.4:
            slots(rng.choice([0, 2, 3, 4, 9, 24]))
            runtime.parts.governor.run(runtime.parts.governor.rebalance)
        ids = token_ids(1, rng.choice([1, 1, 1, 9]), step)
        assert relative_error(model(ids).logits, reference(ids).logits) < 1e-5


def test_wrong_predictions_change_nothing_and_soon_stop(monkeypatch, slots, mixture):
    slots(8)
    rng, (folder, reference) = random.Random(0), mixture
    model, ids = offload.load(folder, fuse=False, **FLOAT32), token_ids()
    prefetch_from(model, 0.5)
    runtime_of(model).parts.mixture.ram.native.mechanisms.most_depth = 1
    monkeypatch.setattr(EarlyRouter, "predict", lambda *_: torch.tensor([rng.randrange(8)]))
    options = GREEDY | {"max_new_tokens": 60, "min_new_tokens": 60}
    assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))
    experts = offload.stats(model).experts
    assert 0 < experts.prefetches - experts.prefetch_hits < 30  # of 180 layers


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "deepseek_v3", "minimax_m2", "phimoe", "llama4_text"]
)
def test_a_later_router_is_asked_as_its_own_layer_would_ask_it(tmp_path, slots, name):
    """With layers that add nothing, all see one residual, each through a norm of its own."""
    top_k = {"num_experts_per_tok": 1} if name == "llama4_text" else {}
    reference = write_mixture(tmp_path, name, layers=4, **top_k).from_pretrained(
        tmp_path, **FLOAT32
    )
    for key, parameter in reference.requires_grad_(False).named_parameters():
        if "o_proj" in key or "down_proj" in key:
            parameter.zero_()
        elif "post_attention_layernorm.weight" in key:
            parameter.uniform_(0.2, 2)
    reference.save_pretrained(tmp_path)
    slots(8)
    model = offload.load(tmp_path)
    for step in range(30):
        model(token_ids(1, 1, step))
    experts = offload.stats(model).experts
    assert experts.prefetches > 20
    assert experts.prefetch_precision > 0.9


def test_ctrl_c_at_any_line_leaves_the_cache_whole(slots, mixture):
    rng, (folder, reference) = random.Random(0), mixture
    slots(5)
    model, interrupted = offload.load(folder, **FLOAT32), 0
    for _ in range(150):
        rows = [rng.sample(range(8), 2) for _ in range(rng.choice([1, 3]))]
        try:
            with interrupt_at(rng.randrange(1, 2500)):
                route(model, rng.randrange(3), rng.sample(range(8), 2))
                slots(rng.choice([0, 3, 5]))
                (governor := runtime_of(model).parts.governor).run(governor.rebalance)
        except KeyboardInterrupt:
            interrupted += 1
        assert relative_error(route(model, 1, *rows), route(reference, 1, *rows)) < 1e-5
    assert interrupted > 40


def test_gradients_writes_copies_and_saving(tmp_path, slots, mixture):
    slots(5)
    folder, reference = mixture
    model, theirs, ids = offload.load(folder, **FLOAT32), copy.deepcopy(reference), token_ids()
    gradients = []
    for each in (model, theirs):
        x = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
        each(inputs_embeds=x).logits.square().sum().backward()
        gradients.append(x.grad)
    assert relative_error(*gradients) < 1e-4
    twin = copy.deepcopy(model)
    for each in (model, theirs):
        each.model.layers[1].mlp.experts.down_proj.data.mul_(3)
    assert relative_error(model(ids).logits, theirs(ids).logits) < 1e-5
    assert relative_error(twin(ids).logits, reference(ids).logits) < 1e-5
    assert len(twin(ids, output_router_logits=True).router_logits) == 3
    assert relative_error(twin.double()(ids).logits, reference(ids).logits) < 1e-5
    model.save_pretrained(tmp_path)
    assert (
        relative_error(type(theirs).from_pretrained(tmp_path)(ids).logits, theirs(ids).logits)
        < 1e-5
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda experts: setattr(experts, "act_fn", torch.nn.ReLU()),
        lambda experts: experts.act_fn.register_forward_hook(lambda *call: call[2] * 2),
        lambda experts: setattr(experts.config, "_experts_implementation", "doubling"),
    ],
)
def test_a_gate_that_is_changed_after_loading_is_obeyed(monkeypatch, mixture, change):
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "doubling", lambda _, x, *__: 2 * x)
    model, theirs = offload.load(mixture[0], **FLOAT32), copy.deepcopy(mixture[1])
    for each in (model, theirs):
        change(each.model.layers[1].mlp.experts)
    assert relative_error(route(model, 1, [2, 3]), route(theirs, 1, [2, 3])) < 1e-5


def test_wrap_and_collection(tmp_path, slots, mixture):
    slots(5)
    model = offload.wrap(copy.deepcopy(mixture[1]), scratch=tmp_path)
    assert torch.equal(
        model.generate(token_ids(), **GREEDY), mixture[1].generate(token_ids(), **GREEDY)
    )
    assert offload.stats(model).experts.uses > 0
    runtime = weakref.ref(runtime_of(model))
    del model
    gc.collect()
    assert runtime() is None


def test_the_budget_is_divided_as_planned(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 512, "vocab_size": 8000}
    reference = write_mixture(tmp_path, "qwen3_moe", 16, **sizes).from_pretrained(
        tmp_path, **FLOAT32
    )
    ids, least = token_ids(1, 30), offload.plan(tmp_path, **FLOAT32).least_budget_bytes
    speeds = []
    for extra in (0, 20 * MB, 60 * MB):
        plan, model = (
            use(tmp_path, ram=least + extra, **FLOAT32) for use in (offload.plan, offload.load)
        )
        assert torch.equal(model.generate(ids, **GREEDY), reference.generate(ids, **GREEDY))
        stats = offload.stats(model)
        assert stats.peak_bytes <= stats.budget_bytes
        assert runtime_of(model).parts.mixture.ram.slot_count == pytest.approx(
            plan.experts_in_ram, abs=3
        )
        speeds.append(plan.tokens_per_second)
    assert (plan.experts, plan.experts_in_ram, stats.hit_rate) == (48, 48, 1)
    assert plan.expert_bytes == 3 * 2 * 3 * 256 * 512 * 2
    assert speeds == sorted(speeds)
    assert "in VRAM and" in str(offload.plan(tmp_path, machine="rtx3060"))


def test_run_says_where_the_experts_were(tmp_path, slots, mixture):
    slots(8)
    outcome = invoke("run", mixture[0], "Hello", "-n", 6, "--expert-profile", tmp_path / "p.json")
    assert "% in RAM" in outcome.err
    assert "stalled" in outcome.err
