"""Packed batches in one fused step give each sequence the logits that transformers gives it."""

import random

import pytest
import torch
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
from support.decoding import FAMILIES, HYBRIDS
from support.versions import skip_unless_recent

import offload
from offload.base.errors import BudgetError
from offload.engine.packed_batch import PackedCache
from offload.graph import cpu_packs, packs
from offload.graph.recorder import Recorder

QUICK = ("gemma2", "deepseek_v3", "qwen3_next", "granitemoehybrid")
OWN_CODE = ("jamba", "falcon_h1")


@pytest.fixture
def fused(monkeypatch):
    """The tokens of each sequence, in each packed batch that ran fused."""
    seen, run = [], packs.PackRunner.run

    def record(runner, forward, given, members):
        if result := run(runner, forward, given, members):
            seen.append(tuple(each.tokens for each in members))
        return result

    monkeypatch.setattr(packs.PackRunner, "run", record)
    price_passes(monkeypatch, lambda tokens: 1 + tokens / 100 if tokens <= 12 else 100)
    return seen


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


def three_requests():
    return editing(1, 30, (11, 19)), editing(2), request(tokens(9, 3), 20)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name in (*FAMILIES, *HYBRIDS, "gpt2")
        if name not in OWN_CODE
    ],
)
def test_steps_and_chains_share_a_fused_pass(tmp_path, name, fused):
    skip_unless_recent("recurrent layers forget their states")
    reference, model, batcher = open_pair(tmp_path, name, chunk=64)

    def nothing_is_read_again(_):
        assert not any(each.lacking for each in batcher.active)

    done = finish(batcher, *three_requests(), between=nothing_is_read_again)
    assert max(error_of(each, reference) for each in done) < 1e-4
    if batcher._stepper.can_pack:
        assert (1, 1, 1) in fused, offload.stats(model).fusion
        assert any(min(each) == 1 < max(each) for each in fused)
        assert 10 < batcher.counts.accepted_tokens < batcher.counts.draft_tokens


def test_in_16_bits_with_states_that_count_as_large(tmp_path, fused, monkeypatch):
    skip_unless_recent("recurrent layers forget their states")
    monkeypatch.setattr("offload.graph.cache_states._SHARED_BYTES", 0)
    reference, _, batcher = open_pair(tmp_path, "qwen3_5_text", chunk=64, dtype=torch.bfloat16)
    assert max(error_of(each, reference) for each in finish(batcher, *three_requests())) < 0.1
    assert (1, 1, 1) in fused


def test_with_weights_and_experts_on_the_drive(streaming, slots, mixture, fused):
    slots(5)
    model, batcher = start(mixture[0], chunk=64)
    assert max(error_of(each, mixture[1]) for each in finish(batcher, *three_requests())) < 1e-4
    assert len(fused) > 5
    assert offload.stats(model).bytes_read


def test_requests_come_and_go_with_one_program_for_each_size(tmp_path, fused, monkeypatch):
    skip_unless_recent("recurrent layers forget their states")
    reference, _, batcher = open_pair(tmp_path, "qwen3_5_text", chunk=64, draft="none")
    recordings = count_calls(monkeypatch, Recorder, "record")
    programs = count_calls(monkeypatch, packs.PackRunner, "_make_pack")
    rng, made = random.Random(0), []

    def between(step):
        if step < 40 and (len(batcher.active) < 2 or rng.random() < 0.2):
            made.append(request(tokens(rng.randint(3, 12), step), rng.randint(3, 12), step))
            batcher.submit(made[-1])

    finish(batcher, between=between)
    assert max(error_of(each, reference) for each in made) < 1e-4
    assert len(made) > 8
    assert len(recordings) == 1
    assert len(programs) == len({*map(sum, fused)}) > 1


def swap_caches(monkeypatch):
    divide = cpu_packs.PackExecutor.divide

    def swapped(executor, members, first_row=0):
        pairs = zip(members, reversed(members), strict=True)
        divide(executor, [one._replace(cache=other.cache) for one, other in pairs], first_row)

    monkeypatch.setattr(cpu_packs.PackExecutor, "divide", swapped)


def advance_by_the_wrong_rows(monkeypatch):
    advance = packs.Pack.advance
    monkeypatch.setattr(packs.Pack, "advance", lambda e, cache, _, n: advance(e, cache, 0, n))


@pytest.mark.parametrize("spoil", [swap_caches, advance_by_the_wrong_rows])
def test_a_program_that_mixes_sequences_up_is_not_used(tmp_path, spoil, fused, monkeypatch):
    skip_unless_recent("recurrent layers forget their states")
    spoil(monkeypatch)
    reference, model, batcher = open_pair(tmp_path, "qwen3_5_text", chunk=64)
    done = finish(batcher, request(tokens(5, 1)), request(tokens(9, 2)))
    assert max(error_of(each, reference) for each in done) < 1e-4
    assert not fused
    assert "other values" in offload.stats(model).fusion.unfused["the packed batch"]


def test_the_programs_make_way_before_any_request_waits(llama, reference, fused, monkeypatch):
    _, batcher = start(llama, chunk=64, draft="none")
    run, late = PackedCache.run, request(tokens(9, 3), 3)

    def need_their_room(cache, *args):
        if any(len(each._packs._packs) for each in batcher._runner.fusers._all):
            raise BudgetError("No room.")
        return run(cache, *args)

    monkeypatch.setattr(PackedCache, "run", need_their_room)
    made = request(tokens(5, 1), 12), request(tokens(7, 2), 12)
    finish(batcher, *made, between=lambda step: step == 3 and batcher.submit(late))
    assert max(error_of(each, reference) for each in (*made, late)) < 1e-4
    assert batcher.counts.pauses == 0
    assert 2 < len(fused) < 11
    assert (1, 1, 1) not in fused
