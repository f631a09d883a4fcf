"""Requests verify chains of draft tokens in the passes that they share, and get the logits that
transformers gives each by itself."""

import random
from types import SimpleNamespace

import pytest
import torch
import transformers
from support.batches import (
    editing,
    error_of,
    finish,
    open_pair,
    price_passes,
    request,
    start,
    tokens,
)
from support.decoding import FAMILIES, write_decoder
from support.heads import write_with_head
from support.hybrids import KNOWN, write_hybrid
from support.versions import skip_unless_recent

import offload
from offload.activations.budget import ActivationBudget
from offload.base.errors import BudgetError
from offload.decoding.batching import batcher as batching
from offload.decoding.batching.stepping import Stepper
from offload.decoding.speculation.checking import Checker
from offload.decoding.speculation.copying import CopyDetector
from offload.engine.packed_batch import PackedCache
from offload.hybrid.planning.pass_seconds import PassSeconds


def quick_or_slow(names, quick):
    return [pytest.param(each, marks=() if each == quick else pytest.mark.slow) for each in names]


@pytest.fixture
def cheap_drafts(monkeypatch):
    price_passes(monkeypatch)


@pytest.fixture
def drafts(monkeypatch):
    """Each pass's chains, by their requests."""
    seen, run = [], Stepper.run

    def record(stepper, parts):
        seen.append({each.request: each.draft for each in parts if each.draft})
        return run(stepper, parts)

    monkeypatch.setattr(Stepper, "run", record)
    return seen


def edit_together_and_alone(reference, batcher, tolerance):
    """Two requests edit beside one that does not, a long prompt joins them, and then one of the
    answers is continued alone."""
    made = [editing(1, 30, (11, 19)), editing(2), request(tokens(9, 3), 20)]
    late = request(tokens(80, 4), 3)
    finish(batcher, *made, between=lambda step: step == 9 and batcher.submit(late))
    assert 20 < batcher.counts.accepted_tokens < batcher.counts.draft_tokens
    accepted, again = batcher.counts.accepted_tokens, request([*made[0].ids, 5], 24)
    again.answerer.script = [*made[0].ids[:9], 3, *made[0].ids[10:24]]
    finish(batcher, again)
    assert batcher.counts.accepted_tokens > accepted + 3
    assert max(error_of(each, reference) for each in (*made, late, again)) < tolerance
    assert again.cached_tokens >= 40


@pytest.mark.parametrize("name", quick_or_slow([*FAMILIES], "gemma2"))
def test_families(tmp_path, name, cheap_drafts, drafts):
    reference, _, batcher = open_pair(tmp_path, name, chunk=64)
    edit_together_and_alone(reference, batcher, 2e-5)
    assert max(map(len, drafts)) == 2


@pytest.mark.parametrize("name", quick_or_slow(KNOWN, "qwen3_5_text"))
def test_hybrids(tmp_path, name, cheap_drafts, caplog):
    skip_unless_recent("recurrent layers forget their states")
    reference = write_hybrid(tmp_path, name)
    edit_together_and_alone(reference, start(tmp_path, chunk=64)[1], 2e-4)
    assert "failed" not in caplog.text


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_lone_requests_short_chains_are_fused(tmp_path, name, monkeypatch):
    skip_unless_recent("recurrent layers forget their states")
    price_passes(monkeypatch, lambda tokens: 1 if tokens <= 4 else 100)
    reference, _, batcher = open_pair(tmp_path, name)
    done, fused = editing(1), []

    def between(_):
        assert not done.lacking
        fused.append(bool(done.rollback and done.rollback.was_fused))

    finish(batcher, done, between=between)
    assert any(fused)
    assert error_of(done, reference) < 1e-4


@pytest.mark.parametrize("options", [{"kv_cache": "inputs"}, {"fuse": False}, {"draft": "ngram"}])
def test_options(tmp_path, options, cheap_drafts):
    kind = write_decoder(tmp_path, "llama", num_key_value_heads=4)
    reference = kind.from_pretrained(tmp_path, dtype=torch.float32)
    edit_together_and_alone(reference, start(tmp_path, chunk=64, **options)[1], 2e-5)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=pytest.mark.slow if seed or name != "qwen3_5_text" else ())
        for name in ("llama", "gemma2", "qwen3_5_text")
        for seed in range(6)
    ],
)
def test_requests_edit_come_and_go(
    tmp_path, name, seed, cheap_drafts, small_kv_blocks, in_kv_blocks, page_room, caplog
):
    skip_unless_recent("recurrent layers forget their states")
    page_room(0)
    in_kv_blocks(60)
    rng, made = random.Random(seed), []
    options = {"chunk": rng.choice([8, 64]), "draft": [None, None, "ngram"][seed % 3]}
    reference, _, batcher = open_pair(tmp_path, name, batch_size=rng.randint(2, 5), **options)

    def between(step):
        if step < 70 and (rng.random() < 0.12 or not batcher.is_busy):
            earlier = rng.choice(made).ids[:60] if made and rng.random() < 0.5 else []
            length = rng.randint(12, 30)
            made.append(editing(step, length, rng.sample(range(length), rng.randint(0, 3))))
            made[-1].ids[:0] = earlier
            batcher.submit(made[-1])
        if made and rng.random() < 0.05:
            rng.choice(made).is_cancelled = True

    finish(batcher, between=between)
    done = [each for each in made if each.answerer.ending.reason != "cancelled"]
    assert max(error_of(each, reference) for each in done) < 1e-4
    assert batcher.counts.accepted_tokens > 10
    assert "failed" not in caplog.text
    assert "forgotten" not in caplog.text


def test_the_counts_are_those_of_the_passes(llama, cheap_drafts, drafts):
    _, batcher = start(llama, chunk=64)
    finish(batcher, editing(1, 20, ()), editing(2, 20, (9,)))
    # Each needs five tokens for a match. After its change, the second needs only one.
    assert [[*map(len, each.values())] for each in drafts if each] == [[14, 14], [8]]
    counts = batcher.counts
    assert (counts.draft_tokens, counts.accepted_tokens, counts.passes) == (36, 14 + 4 + 8, 8)


def test_the_counts_include_a_lone_requests_own_draft(llama, cheap_drafts):
    model, batcher = start(llama, draft="ngram")
    finish(batcher, editing(1))
    counts = batcher.counts
    assert counts.draft_tokens == offload.stats(model).speculation.guesses
    assert counts.passes - 1 == counts.answer_tokens - counts.accepted_tokens < 12


@pytest.mark.parametrize(("draft", "answer"), [("none", 1), (None, 2)])
def test_nothing_is_drafted_if_that_is_off_or_no_text_repeats(llama, cheap_drafts, draft, answer):
    _, batcher = start(llama, draft=draft)
    finish(batcher, *(request(tokens(24, 1), 24, answer) for _ in range(2)))
    assert (batcher.counts.draft_tokens, batcher.counts.answer_tokens) == (0, 48)


def test_the_likeliest_tokens_get_a_small_budget(llama, monkeypatch, drafts):
    price_passes(monkeypatch, lambda tokens: 1 if tokens <= 2 + 3 else 100)
    _, batcher = start(llama, chunk=256)
    sure, unsure = editing(1, 60, ()), editing(2, 60, ())
    sure.ids += sure.answerer.script[:35]
    sure.answerer.script, sure.most_tokens = sure.answerer.script[35:], 25
    finish(batcher, sure, unsure)
    shared = [each for each in drafts[1:7] if each]
    assert [[(key, len(chain)) for key, chain in e.items()] for e in shared] == [[(sure, 3)]] * 6
    assert any(unsure in each for each in drafts)


@pytest.mark.parametrize(
    ("token_seconds", "of_plain"), [pytest.param(0.001, 0.4, marks=pytest.mark.slow), (2, 1.25)]
)
def test_measured_times_overrule_the_cost_model(llama, monkeypatch, token_seconds, of_plain):
    """The cost model says that a draft token costs half a pass. The clock is simulated."""
    clock, run = [0.0], Stepper.run

    def take_time(stepper, parts):
        clock[0] += 1 + token_seconds * sum(len(each.draft) for each in parts)
        return run(stepper, parts)._replace(is_typical=True)  # Setting a step up takes no time.

    monkeypatch.setattr(PassSeconds, "__call__", lambda _, tokens, *rest: tokens / 4 + 0.5)
    monkeypatch.setattr(batching, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(Stepper, "run", take_time)
    _, batcher = start(llama, chunk=512)
    finish(batcher, editing(1, 200, ()), editing(2, 200, ()))
    assert batcher.counts.decode_seconds < of_plain * 199


def test_a_chain_is_cut_where_its_answer_says(llama, reference, cheap_drafts, drafts):
    _, batcher = start(llama, chunk=64)
    strict, broken = editing(1, changes=()), editing(2, changes=())
    strict.answerer.count_allowed = lambda draft: min(2, len(draft))
    broken.answerer.count_allowed = lambda draft: 1 / 0
    assert max(error_of(each, reference) for each in finish(batcher, strict, broken)) < 1e-5
    assert {(key, len(chain)) for each in drafts for key, chain in each.items()} == {(strict, 2)}


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_an_answer_that_ends_within_its_chain_keeps_only_its_own_tokens(
    tmp_path, name, cheap_drafts
):
    skip_unless_recent("recurrent layers forget their states")
    reference, _, batcher = open_pair(tmp_path, name, chunk=128)
    stopping, failing, other = (editing(seed, 40, ()) for seed in range(3))
    stopping.answerer.accept = lambda token: stopping.answered < 10
    del failing.answerer.script[12:]
    finish(batcher, stopping, failing, other)
    assert [e.answerer.ending[:2] for e in (stopping, failing)] == [("stop", 10), ("error", 12)]
    (again,) = finish(batcher, request([*stopping.ids, *tokens(9, 7)]))
    assert 40 < again.cached_tokens < 50
    assert max(error_of(each, reference) for each in (other, again)) < 1e-4


@pytest.mark.parametrize(("draft", "count"), [("ngram", 1), (None, 2)])
def test_draft_tokens_stay_within_the_context(llama, cheap_drafts, draft, count):
    _, batcher = start(llama, chunk=64, ctx_size=44, draft=draft)
    made = [editing(seed) for seed in range(1, 1 + count)]
    for each in made:
        each.most_tokens = None
    finish(batcher, *made)
    assert [each.answerer.ending for each in made] == [("context", 20, 0, None)] * count
    assert batcher.counts.accepted_tokens > 5


def test_chains_shrink_before_any_request_waits_for_memory(
    llama, reference, cheap_drafts, monkeypatch
):
    claim = ActivationBudget.claim_call

    def hold_few_logits(budget, call, *rest):
        if call.logit_rows > 7:
            raise BudgetError("No room.")
        return claim(budget, call, *rest)

    monkeypatch.setattr(ActivationBudget, "claim_call", hold_few_logits)
    _, batcher = start(llama, chunk=64)
    done = finish(batcher, editing(1), editing(2))
    assert max(error_of(each, reference) for each in done) < 1e-5
    assert (batcher.counts.pauses, batcher.counts.prompt_tokens) == (0, 48)
    assert 5 < batcher.counts.accepted_tokens < 24


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_pass_with_chains_that_fails_halfway_is_taken_back(
    tmp_path, name, cheap_drafts, monkeypatch
):
    skip_unless_recent("recurrent layers forget their states")
    reference, _, batcher = open_pair(tmp_path, name, chunk=64)
    attend, failures = PackedCache.attend, []

    def fail_with_chains(cache, *args):
        if all(each.past and each.tokens > 1 for each in cache.sequences):
            failures.append(RuntimeError("a fault"))
            raise failures[-1]
        return attend(cache, *args)

    monkeypatch.setattr(PackedCache, "attend", fail_with_chains)
    done = finish(batcher, editing(1), editing(2))
    assert max(error_of(each, reference) for each in done) < 1e-4
    assert (len(failures), batcher.counts.prompt_tokens) == (1, 48)


def test_a_request_starts_again_if_its_own_draft_cannot_be_taken_back(
    tmp_path, cheap_drafts, monkeypatch
):
    """The second request comes after a rejection, when the first one's states lack tokens."""
    skip_unless_recent("recurrent layers forget their states")
    reference, _, batcher = open_pair(tmp_path, "qwen3_5_text", chunk=64, draft="ngram", fuse=False)
    first, second, failures = editing(1), editing(2), []

    def fail(*_):
        failures.append(BudgetError("No room."))
        raise failures[-1]

    monkeypatch.setattr(Checker, "catch_up", fail)
    finish(batcher, first, between=lambda step: step == 10 and batcher.submit(second))
    assert failures
    assert max(error_of(each, reference) for each in (first, second)) < 1e-4


def test_a_model_with_a_head_copies_by_ngrams(tmp_path, cheap_drafts, monkeypatch):
    """The head is used unasked, and cannot guess these random tokens."""

    def seconds(costs, tokens, *_, **__):
        return 0.001 if costs._needs.name == "mtp" else 1 + tokens / 1000

    for name in ("__call__", "with_experts_cached"):
        monkeypatch.setattr(PassSeconds, name, seconds)
    folder = write_with_head(tmp_path, "qwen3_5_text")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model, batcher = start(folder, chunk=64)
    (alone,) = finish(batcher, editing(1, 50, (25,)))
    own = offload.stats(model).speculation
    assert own.draft == "mtp"
    assert own.tokens - own.passes == batcher.counts.accepted_tokens > 20
    first, second = editing(2, 40), editing(3, 16, ())
    finish(batcher, first, between=lambda step: step == 10 and batcher.submit(second))
    assert max(error_of(each, reference) for each in (alone, first, second)) < 1e-4


@pytest.mark.parametrize("least", [1, 3, 5])
def test_the_detector_finds_what_a_plain_search_does(least):
    rng = random.Random(least)
    text = [rng.randint(1, 3) for _ in range(least)]
    detector, since = CopyDetector(text, least), float("inf")
    for _ in range(200):
        text.append(rng.randint(1, 3))
        detector.append(text[-1])
        is_found = any(text[n : n + least] == text[-least:] for n in range(len(text) - least))
        since = 0 if is_found else since + 1
        assert detector.tokens_since_match == since
