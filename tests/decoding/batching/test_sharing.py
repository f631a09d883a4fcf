"""How requests share the passes, the prefixes and the budget."""

import pytest
from support.batches import error_of, finish, open_pair, request, start, tokens
from support.versions import skip_unless_recent

from offload.base.errors import BudgetError
from offload.base.sizes import MB
from offload.decoding.batching.reservations import CrowdedError, Reservation
from offload.decoding.batching.stepping import Stepper
from offload.engine.kv_tiers import KvTiers
from offload.engine.runtime import runtime_of


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5_text"])
def test_short_requests_overtake_a_long_prompt_and_do_not_starve_it(tmp_path, name):
    if name == "qwen3_5_text":
        skip_unless_recent("a state cannot be continued by several tokens")
    reference, _, batcher = open_pair(tmp_path, name)
    long, other_long, shorts = request(tokens(100, 0), 1), request(tokens(100, 1), 1), []

    def between(step):
        if step in (3, 4):
            assert shorts[step - 2].answerer.ending
        if step and not long.answerer.ending:
            assert step < 15  # It has at least half of each chunk of 16.
            shorts.append(request(tokens(7, step + 1), 1))
            batcher.submit(shorts[-1])

    finish(batcher, long, other_long, between=between)
    assert all(error_of(each, reference) < 2e-5 for each in (long, other_long, *shorts))


def test_no_request_waits_for_or_takes_the_prefix_of_another_scope(llama):
    _, batcher = start(llama, chunk=256)
    made = [request(tokens(70, 0) + tokens(4, seed)) for seed in range(1, 5)]
    for each, scope in zip(made, "abab", strict=True):
        each.scope = scope

    def between(step):
        if step == 1:
            assert batcher.active == made[:2]

    finish(batcher, *made, between=between)
    assert [each.answerer.ending.cached_tokens for each in made] == [0, 0, 70, 70]


def test_a_budget_that_is_spent_when_the_batch_empties_ends_nothing(llama, monkeypatch):
    def refuse(_):
        raise BudgetError("No room.")

    _, batcher = start(llama)
    monkeypatch.setattr(KvTiers, "release_room", refuse)
    assert finish(batcher, request(tokens(5, 0)))[0].answerer.ending.reason == "length"


def test_reservations_are_claimed_and_a_refusal_names_a_budget_that_works(llama):
    model, batcher = start(llama, ram="200MB")
    governor, first = (
        runtime_of(model).parts.activation_budget.governor,
        Reservation(batcher.memory),
    )
    first.grow(100 * MB, "One")
    assert governor.claim_of(batcher.memory) >= 100 * MB
    with pytest.raises(CrowdedError):
        Reservation(batcher.memory).grow(100 * MB, "Two")
    with pytest.raises(BudgetError, match="Three needs at least") as refusal:
        Reservation(batcher.memory).grow(300 * MB, "Three")
    del first
    batcher.step()
    assert governor.claim_of(batcher.memory) < 20 * MB
    _, batcher = start(llama, ram=refusal.value.least_bytes)
    (held := Reservation(batcher.memory)).grow(300 * MB, "Three")
    assert finish(batcher, request(tokens(5, 0)))[0].answerer.ending.reason == "length"
    del held


def test_an_answer_ends_where_it_outgrows_the_budget(llama):
    _, batcher = start(llama, ram="200MB")
    done = request(tokens(5, 0), 50)
    done.memory = memory = Reservation(batcher.memory)
    finish(batcher, done, between=lambda _: memory.charge(40 * MB))
    assert done.answerer.ending.reason == "budget"
    assert 0 < done.answerer.ending.tokens < 5


@pytest.mark.parametrize(("needed", "is_crowded"), [(120 * MB, True), (300 * MB, False)])
def test_a_pass_that_lacks_room_is_refused_for_good_only_if_it_would_alone(
    llama, monkeypatch, needed, is_crowded
):
    model, batcher = start(llama, ram="200MB")
    governor = runtime_of(model).parts.activation_budget.governor
    (of_queued := Reservation(batcher.memory)).grow(100 * MB, "Another request")
    monkeypatch.setattr(Stepper, "run", lambda self, _: governor.claim(self, needed, "A pass"))
    (done,) = finish(batcher, request(tokens(5, 0)))
    assert isinstance(done.answerer.ending.error, BudgetError)
    assert isinstance(done.answerer.ending.error, CrowdedError) == is_crowded
    del of_queued
