"""Draft tokens for models with recurrent layers, whose states must go back after a rejection."""

import sys
from contextlib import suppress

import pytest
import torch
from support.causal_lms import write_causal_lm
from support.decoding import write_decoder
from support.drafts import GREEDY, copying, price_passes, require_the_same, write_blurred
from support.hybrids import CASES, write_hybrid
from support.interrupts import interrupt_at
from support.peaks import PAGED_IN_BYTES, with_added_peak, write_with_real_states
from support.tiny import relative_error, token_ids
from support.versions import CACHE, require_type, skip_unless_recent

import offload
from offload.config import Options
from offload.decoding.speculation.small_hybrid import HybridDrafter
from offload.engine.runtime import runtime_of
from offload.kv_cache.caches import new_cache
from offload.kv_cache.layers import EMPTY_LAYER
from offload.kv_cache.recurrent import has_states, is_half_updated, states_of
from offload.kv_cache.snapshot import Snapshot
from offload.loading.inspection import inspect_model
from offload.loading.planning import plan_load

IDS = token_ids(1, 20) % 190 + 4


@pytest.fixture(scope="module", params=CASES)
def hybrid(request, tmp_path_factory):
    skip_unless_recent("recurrent layers forget their states")
    folder = tmp_path_factory.mktemp("hybrid") / "model"
    return folder, write_hybrid(folder, request.param)


@torch.no_grad()
def require_a_right_cache(model, reference, text, cache):
    """The cache must hold a start of the text, and give the reference's logits for the rest."""
    held = max(int(each.get_seq_length()) for each in cache.layers if type(each) is not EMPTY_LAYER)
    given = {"position_ids": torch.arange(text.shape[1])[None]}
    expected = reference(text, **given).logits[:, held:]
    given = {"position_ids": given["position_ids"][:, held:], CACHE: cache}
    assert relative_error(model(text[:, held:], **given).logits, expected) < 1e-4
    return held


def trust_the_draft(monkeypatch):
    """Has a small model's first choice count as sure, though random weights give flat logits."""
    monkeypatch.setattr("offload.decoding.speculation.proposing.GREEDY_TEMPERATURE", 1e-6)
    monkeypatch.setattr("offload.decoding.speculation.tree.Odds.learn", lambda *_: None)


def test_ngrams(hybrid, monkeypatch):
    price_passes(monkeypatch)
    folder, reference = hybrid
    model = offload.load(folder, draft="ngram", dtype=torch.float32)
    found = require_the_same(
        model, reference, IDS, max_new_tokens=23, min_new_tokens=0, **copying()
    )
    stats = offload.stats(model).speculation
    assert stats.shape == "chain"
    assert stats.guesses > stats.tokens - stats.passes > 8
    assert require_a_right_cache(model, reference, found.sequences, found[CACHE]) == 20 + 22


@pytest.mark.slow
def test_a_small_hybrid_as_the_draft(hybrid, tmp_path, monkeypatch):
    price_passes(monkeypatch)
    folder, reference = hybrid
    draft = write_blurred(folder, tmp_path / "draft", noise=0.1)
    model = offload.load(folder, draft=draft, dtype=torch.float32)
    require_the_same(model, reference, IDS)
    samples = []
    for each in (model, reference):
        torch.manual_seed(0)
        samples.append(each.generate(IDS, max_new_tokens=20, do_sample=True, top_k=2))
    assert torch.equal(*samples)
    stats = offload.stats(model).speculation
    assert stats.tokens - stats.passes > 2
    # A tiny Zamba's text is so plain that its draft is never wrong.
    assert stats.guesses > stats.tokens - stats.passes or reference.config.model_type == "zamba"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    skip_unless_recent("recurrent layers forget their states")
    folder = tmp_path_factory.mktemp("qwen")
    return folder, write_decoder(folder, "qwen3_5_text").from_pretrained(
        folder, dtype=torch.float32
    )


def test_a_hybrid_draft_is_still_right_after_rejections(qwen, tmp_path, monkeypatch):
    require_right_drafts(qwen[1], tmp_path, monkeypatch)


@pytest.mark.slow
def test_every_hybrid_draft_is_still_right_after_rejections(hybrid, tmp_path, monkeypatch):
    require_right_drafts(hybrid[1], tmp_path, monkeypatch)


@torch.no_grad()
def require_right_drafts(reference, folder, monkeypatch):
    """The model drafts for itself, and the text leaves its line at every fifth token. The logits
    with which it starts each line must be those of the text."""
    price_passes(monkeypatch, target=lambda size: 10 + size / 100 if size <= 4 else 100)
    trust_the_draft(monkeypatch)
    reference.save_pretrained(folder)  # A draft runs as it is stored, and so this is in float32.
    model, errors = offload.load(folder, draft=folder, dtype=torch.float32), []
    catch_up = HybridDrafter._catch_up

    def catch_up_and_compare(drafter):
        found, text = catch_up(drafter), torch.tensor([drafter._text])
        errors.append(relative_error(found[0], reference(text, use_cache=True).logits[0, -1]))
        return found

    def astray(text, scores):
        return scores if text.shape[1] % 5 else -scores

    monkeypatch.setattr(HybridDrafter, "_catch_up", catch_up_and_compare)
    options = {"max_new_tokens": 18, "min_new_tokens": 0, "eos_token_id": None}
    require_the_same(model, reference, IDS, logits_processor=[astray], **options)
    assert len(errors) > 3
    assert max(errors) < 1e-3


@pytest.mark.parametrize("fuse", [True, False])
def test_a_snapshot_is_claimed_unless_the_chain_is_fused(qwen, monkeypatch, fuse):
    price_passes(monkeypatch, target=lambda size: 10 + size / 100 if size <= 4 else 100)
    folder, reference = qwen
    model = offload.load(folder, draft="ngram", dtype=torch.float32, fuse=fuse)
    ledger, take, claims = runtime_of(model).parts.governor, Snapshot.take, []

    def take_and_note(snapshot, cache):
        before = ledger.needed_with(None, 0)
        take(snapshot, cache)
        states = [*cache.layers[0].conv_states.values(), *cache.layers[0].recurrent_states.values()]
        claims.append(ledger.needed_with(None, 0) - before >= sum(e.nbytes for e in states))

    monkeypatch.setattr(Snapshot, "take", take_and_note)
    require_the_same(model, reference, IDS, min_new_tokens=0, **copying())
    assert claims[:1] == ([] if fuse else [True])
    assert offload.stats(model).speculation.tokens_per_pass > 1.5


def test_the_plan_counts_the_snapshots(tmp_path, llama):
    skip_unless_recent("recurrent layers forget their states")
    reference = write_with_real_states(tmp_path, "qwen3_5_text").from_pretrained(tmp_path)
    layers = filter(has_states, reference(IDS, use_cache=True)[CACHE].layers)
    states = pytest.approx(
        sum(e.nbytes for layer in layers for *_, e in states_of(layer)), rel=0.05
    )
    plain, drafted = (offload.plan(tmp_path, draft=each, gpu=0) for each in ("none", "ngram"))
    assert drafted.other_bytes - plain.other_bytes == states
    assert drafted.least_budget_bytes > plain.least_budget_bytes
    alone, beside = (
        plan_load(inspect_model(tmp_path, Options(gpu=0, draft=e))) for e in ("none", tmp_path)
    )
    assert beside.draft.needs.most - alone.needs.most == states
    assert len({offload.plan(llama, draft=e, gpu=0).other_bytes for e in ("none", "ngram")}) == 1


def test_with_no_room_for_a_snapshot_the_answer_goes_on(qwen, monkeypatch):
    price_passes(monkeypatch)
    folder, reference = qwen
    model = offload.load(folder, draft="ngram", dtype=torch.float32, fuse=False)
    ledger = runtime_of(model).parts.governor
    claim = ledger.claim

    def claim_more(owner, nbytes, purpose, *hint):
        claim(owner, 10**15 if "snapshot" in purpose else nbytes, purpose, *hint)

    monkeypatch.setattr(ledger, "claim", claim_more)
    require_the_same(model, reference, IDS, min_new_tokens=0, **copying())
    assert not offload.stats(model).speculation.guesses


def test_a_callback_may_call_the_model_in_the_middle_of_a_chain(qwen, monkeypatch):
    price_passes(monkeypatch, target=lambda size: 10 + size / 100 if size <= 4 else 100)
    folder, reference = qwen
    model = offload.load(folder, draft="ngram", dtype=torch.float32)
    require_the_same(model, reference, IDS, min_new_tokens=0, guidance_scale=1.5, **copying())
    assert offload.stats(model).speculation.tokens_per_pass > 1.5


@pytest.mark.slow
def test_a_limit_on_the_time_step_does_not_reach_draft_tokens(tmp_path, monkeypatch):
    skip_unless_recent("recurrent layers forget their states")
    price_passes(monkeypatch)
    kind = write_causal_lm(tmp_path, "nemotron_h", lambda _: {"time_step_limit": (0.0, 0.01)})
    model = offload.load(tmp_path, draft="ngram", dtype=torch.float32)
    reference = kind.from_pretrained(tmp_path, dtype=torch.float32)
    require_the_same(model, reference, IDS, min_new_tokens=0, **copying())
    assert offload.stats(model).speculation.tokens_per_pass > 1.5


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [True, False])
def test_after_ctrl_c_at_any_line_the_cache_is_right_or_marked(qwen, monkeypatch, fuse):
    price_passes(monkeypatch, target=lambda size: 10 + size / 100 if size <= 8 else 100)
    folder, reference = qwen
    model = offload.load(folder, draft="ngram", dtype=torch.float32, fuse=fuse)
    options = GREEDY | copying() | {"max_new_tokens": 9, "min_new_tokens": 0}
    text = reference.generate(IDS, **options)
    for _ in range(2):
        with interrupt_at(0) as lines:
            model.generate(IDS, **options)
    right = 0
    for line in range(1, len(lines), len(lines) // 150):
        cache = new_cache(model.config)
        with suppress(KeyboardInterrupt), interrupt_at(line):
            model.generate(IDS, **options, **{CACHE: cache})
        if not is_half_updated(cache):
            right += require_a_right_cache(model, reference, text, cache) >= 20
    assert right > 50
    require_the_same(model, reference, IDS)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux resets the peak RSS.")
@pytest.mark.parametrize("draft", ["ngram", "itself"])
@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen4_text", "nemotron_h", "falcon_h1", "mamba"])
def test_the_budget_holds_with_states_of_real_size(tmp_path, monkeypatch, name, draft):
    skip_unless_recent("recurrent layers forget their states")
    require_type(name)
    price_passes(monkeypatch)
    trust_the_draft(monkeypatch)
    write_with_real_states(tmp_path, name)
    options = {"draft": tmp_path if draft == "itself" else draft, "gpu": 0}
    budget = int(1.3 * offload.plan(tmp_path, **options).least_budget_bytes)

    def count_guesses():
        model = offload.load(tmp_path, ram=budget, **options)
        model.generate(IDS, max_new_tokens=16, do_sample=False, **copying())
        guesses = offload.stats(model).speculation.guesses
        offload.close(model)
        return guesses

    count_guesses()  # This brings its code into memory.
    guesses, added = with_added_peak(count_guesses)
    assert guesses
    assert added <= budget - PAGED_IN_BYTES
