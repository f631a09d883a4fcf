"""A sequence gets the same logits in a batch as transformers gives it alone."""

import gc
import random
import weakref

import pytest
import torch
from support.batches import cases, error_of, finish, open_pair, request, start, tokens
from support.decoding import FAMILIES, HYBRIDS, write_decoder
from support.versions import skip_unless_recent

import offload
from offload.activations.budget import ActivationBudget
from offload.base.errors import BudgetError
from offload.decoding.batching.stepping import Stepper
from offload.engine.packed_batch import PackedCache
from offload.hybrid.planning.pass_seconds import PassSeconds

TAKING_TURNS = ("bloom", "mamba", "llama4_text", "openai-gpt", "opt")


def mixed():
    return [request(tokens(length, length), steps) for length, steps in ((30, 6), (1, 9), (11, 4))]


@pytest.mark.parametrize(
    "name", cases([*FAMILIES, *HYBRIDS, "gpt2", "phi3", "granite", "gpt_neox"])
)
def test_families_share_their_passes(tmp_path, name):
    reference, _, batcher = open_pair(tmp_path, name)
    assert all(error_of(each, reference) < 2e-5 for each in finish(batcher, *mixed()))
    assert batcher.counts.passes <= 13  # of 19 answers


@pytest.mark.parametrize("name", TAKING_TURNS)
def test_other_models_take_turns(tmp_path, name):
    reference, _, batcher = open_pair(tmp_path, name)
    assert all(error_of(each, reference) < 2e-5 for each in finish(batcher, *mixed()))


def test_keys_are_made_again_where_longrope_switches(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    kind = write_decoder(
        tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32
    )
    reference = kind.from_pretrained(tmp_path, dtype=torch.float32)
    done, _ = finish(start(tmp_path)[1], request(tokens(28, 0), 10), request(tokens(5, 1), 10))
    expected = reference(torch.tensor([done.ids[:-1]])).logits[0, -1]
    assert torch.allclose(done.answerer.logits[-1], expected, atol=1e-4)


def test_layers_that_use_the_keys_of_others(tmp_path, small_kv_blocks, in_kv_blocks):
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "vocab_size_per_layer_input": 200}
    kind = write_decoder(tmp_path, "gemma4_text", hidden_size_per_layer_input=8, **kinds | sizes)
    reference = kind.from_pretrained(tmp_path, dtype=torch.float32)
    in_kv_blocks(25)
    _, batcher = start(tmp_path)
    done = [*finish(batcher, *mixed()), *finish(batcher, request(tokens(30, 30) + tokens(9, 99)))]
    assert all(error_of(each, reference) < 1e-4 for each in done)
    skip_unless_recent("such requests take turns")
    assert (batcher.counts.passes < 20, batcher.counts.cached_tokens) == (True, 35)


@pytest.mark.parametrize("seed", range(4))
def test_requests_come_and_go(
    llama, reference, streaming, small_kv_blocks, page_room, seed, caplog
):
    page_room(0)
    rng = random.Random(seed)
    options = [{}, {"draft": "ngram"}, {"fuse": False}, {}][seed]
    _, batcher = start(llama, chunk=rng.choice([8, 64]), batch_size=rng.randint(2, 6), **options)
    common, made = tokens(90, 0), []

    def between(step):
        if step < 25 and (rng.random() < 0.4 or not batcher.is_busy):
            prompt = common[: rng.choice([0, 40, 90])] + tokens(rng.randint(1, 20), step)
            made.append(request(prompt, rng.randint(1, 12), step))
            batcher.submit(made[-1])
        if made and rng.random() < 0.1:
            rng.choice(made).is_cancelled = True

    finish(batcher, between=between)
    done = [each for each in made if each.answerer.ending.reason != "cancelled"]
    assert len(done) > 3
    assert all(error_of(each, reference) < 1e-5 for each in done)
    assert batcher.counts.cached_tokens
    assert ("take turns" in caplog.text) == ("fuse" in options)
    assert "failed" not in caplog.text


@pytest.mark.parametrize("kv_cache", ["int8", "inputs"])
def test_smaller_caches(tmp_path, small_kv_blocks, kv_cache):
    kind = write_decoder(tmp_path, "llama", num_key_value_heads=4)
    reference = kind.from_pretrained(tmp_path, dtype=torch.float32)
    _, batcher = start(tmp_path, kv_cache=kv_cache)
    done = [*finish(batcher, *mixed()), *finish(batcher, request(tokens(30, 30) + tokens(9, 99)))]
    assert max(error_of(e, reference) for e in done) < (0.02 if kv_cache == "int8" else 1e-5)
    assert batcher.counts.passes < 20


def test_one_read_of_the_weights_serves_all(llama, streaming):
    def bytes_for(count):
        model, batcher = start(llama, chunk=64)
        before = offload.stats(model).bytes_read
        finish(batcher, *(request(tokens(4, seed), 10) for seed in range(count)))
        return offload.stats(model).bytes_read - before

    assert 0 < bytes_for(8) < 1.3 * bytes_for(1)


def test_a_lone_request_is_fused_and_drafted(llama, reference):
    model, batcher = start(llama)
    finish(batcher, request(tokens(5, 0), 20))
    assert offload.stats(model).fusion.fused == ("LlamaForCausalLM",)
    model, batcher = start(llama, draft="ngram")
    (done := request(tokens(6, 1) * 3, 24)).answerer.script = tokens(6, 1) * 4
    assert error_of(*finish(batcher, done), reference) < 1e-5
    assert offload.stats(model).speculation.tokens > 20


def test_a_cancelled_request_frees_its_cache_in_the_next_step(llama):
    _, batcher = start(llama)
    leaving, caches = request(tokens(40, 0), 50), []

    def between(step):
        if step == 5:
            caches.append(weakref.ref(leaving.cache))
            leaving.is_cancelled = True
        if step == 6:
            assert caches[0]() is None

    gc.disable()
    try:
        finish(batcher, leaving, request(tokens(3, 1), 9), between=between)
    finally:
        gc.enable()
    assert (leaving.answerer.ending.reason, leaving.cache) == ("cancelled", None)


def test_a_request_that_fails_leaves_the_others_alone(llama, reference):
    _, batcher = start(llama)
    good, bad_token, bad_choice = mixed(), request([5, 10**6]), request(tokens(4, 0))
    bad_choice.answerer.script = [7]
    finish(batcher, good[0], bad_token, bad_choice, *good[1:])
    assert [each.answerer.ending.reason for each in (bad_token, bad_choice)] == ["error"] * 2
    assert all(error_of(each, reference) < 1e-5 for each in good)
    passes = batcher.counts.passes
    finish(batcher, *mixed())
    assert batcher.counts.passes - passes <= 13


def test_a_pass_that_fails_halfway_is_done_again(llama, reference, monkeypatch):
    _, batcher = start(llama)
    update, calls = PackedCache.update, iter(range(1000))

    def fail_once(*args, **kwargs):
        if next(calls) == 7:
            raise RuntimeError("a fault")
        return update(*args, **kwargs)

    monkeypatch.setattr(PackedCache, "update", fail_once)
    assert all(error_of(each, reference) < 1e-5 for each in finish(batcher, *mixed()))


def test_the_youngest_waits_when_memory_runs_out(llama, reference, monkeypatch):
    _, batcher = start(llama, chunk=64)
    cover = ActivationBudget.claim_call

    def hold_few_tokens(activation_budget, *args):
        if sum(each.get_seq_length() for each in activation_budget.others) > 110:
            raise BudgetError("No room.")
        return cover(activation_budget, *args)

    monkeypatch.setattr(ActivationBudget, "claim_call", hold_few_tokens)
    done = finish(batcher, *(request(tokens(33, seed), 20) for seed in range(3)))
    assert all(error_of(each, reference) < 1e-5 for each in done)
    assert batcher.counts.pauses
    assert batcher.counts.prompt_tokens == 99  # its keys came back
    (long,) = finish(batcher, request(tokens(100, 5), 50))
    assert long.answerer.ending[:2] == ("budget", 12)


def test_the_cost_model_stops_where_keys_cost_more_than_they_bring(llama, monkeypatch):
    _, batcher = start(llama, chunk=256, batch_size=None)
    sizes, run = [], Stepper.run
    monkeypatch.setattr(PassSeconds, "__call__", lambda _, count, nbytes: 101 if count > 6 else 1)
    monkeypatch.setattr(Stepper, "run", lambda s, parts: sizes.append(len(parts)) or run(s, parts))
    finish(batcher, *(request(tokens(3, seed)) for seed in range(20)))
    assert max(sizes) == 6
