"""A hybrid's unfused packed batches, whose parts are unusual or which fail in mid-pass."""

import pytest
from support.batches import error_of, finish, open_pair, request, tokens
from support.versions import skip_unless_recent

from offload.activations.budget import ActivationBudget
from offload.base.errors import BudgetError
from offload.engine.packed_batch import PackedCache, UnpackableError


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.setattr("offload.graph.packs.FUSED_PACK_TOKENS", 0)
    skip_unless_recent("recurrent layers forget their states")
    return open_pair(tmp_path, "qwen3_5_text", chunk=64)


def test_a_part_of_one_token_that_ends_no_prompt_takes_no_logits(pair):
    """Prompts pause eight tokens before their end, and here that is one after the first chunk."""
    reference, _, batcher = pair
    prefix = tokens(40, 0)
    finish(batcher, request(prefix, 1))
    long, repeated = request(tokens(73, 1)), request([*prefix, 5])
    finish(batcher, long, between=lambda step: step == 1 and batcher.submit(repeated))
    assert repeated.cached_tokens == 40
    assert max(error_of(each, reference) for each in (long, repeated)) < 1e-4


def test_a_step_that_follows_a_prompt_survives_a_failure(pair, monkeypatch):
    """The pass fails after a recurrent layer, and before any layer has new keys."""
    reference, _, batcher = pair
    prefix, update = tokens(40, 0), PackedCache.update

    def fail_once(*_, **__):
        monkeypatch.setattr(PackedCache, "update", update)
        raise RuntimeError("a read failed")

    finish(batcher, request(prefix, 1))
    monkeypatch.setattr(PackedCache, "update", fail_once)
    done = finish(batcher, request(tokens(9, 1)), request([*prefix, 5]))
    assert PackedCache.update is update
    assert max(error_of(each, reference) for each in done) < 1e-4


def test_steps_that_spoil_their_caches_are_not_packed_again(pair, monkeypatch):
    reference, _, batcher = pair
    failures = []

    def refuse(*_):
        failures.append(UnpackableError("its attention does more than offload's"))
        raise failures[-1]

    monkeypatch.setattr(PackedCache, "attend", refuse)
    done = finish(batcher, request(tokens(9, 1), 8), request(tokens(12, 2), 8))
    assert max(error_of(each, reference) for each in done) < 1e-4
    assert len(failures) == 2  # one batch of prompts, and one of steps


def test_a_claim_that_is_refused_costs_no_prompt_its_progress(pair, monkeypatch):
    reference, _, batcher = pair
    claim, calls = ActivationBudget.claim_call, iter(range(1000))

    def refuse_once(*args):
        if next(calls) == 2:
            raise BudgetError("No room.")
        return claim(*args)

    monkeypatch.setattr(ActivationBudget, "claim_call", refuse_once)
    done = finish(batcher, request(tokens(3, 1), 9), request(tokens(200, 2)))
    assert max(error_of(each, reference) for each in done) < 1e-4
    assert batcher.counts.prompt_tokens == 203


def test_a_prompt_that_fails_after_a_recurrent_layer_starts_again(pair, monkeypatch):
    """No layer has new keys by then, so the cache's length does not show it."""
    reference, _, batcher = pair
    update, calls = PackedCache.update, iter(range(1000))

    def fail_once(*args, **kwargs):
        if next(calls) == 1:
            raise BudgetError("No room.")
        return update(*args, **kwargs)

    monkeypatch.setattr(PackedCache, "update", fail_once)
    done = finish(batcher, request(tokens(3, 1), 9), request(tokens(200, 2)))
    assert max(error_of(each, reference) for each in done) < 1e-4
    assert batcher.counts.prompt_tokens == 64 + 200
