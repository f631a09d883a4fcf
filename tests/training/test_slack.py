"""A budget that a plan accepts lasts, as the process grows and the batches' lengths vary."""

from dataclasses import replace

import pytest
from support.tiny import write_tiny
from support.training import FLOAT32, batch

import offload
from offload.engine.runtime import runtime_of
from offload.training import logits
from offload.training.needs import Batch, TrainingNeeds, UpdateNeeds


@pytest.mark.parametrize("length", [400, 440], ids=["the same batch", "a longer one"])
def test_the_slack_gives_way_once_the_process_has_grown(length, tmp_path, monkeypatch):
    write_tiny(tmp_path, max_position_embeddings=512)
    model = offload.load(tmp_path, train=True, ram="16GB", gpu=0, **FLOAT32)
    parts = runtime_of(model).parts
    governor, slack = parts.governor, lambda: parts.activation_budget._claim.slack
    model(**batch(0, 2, 400)).loss.backward()
    before = slack()
    monkeypatch.setattr(governor, "review", lambda _: None)
    grown = governor.room_for(None) + before // 4
    governor.budget = replace(governor.budget, limit=governor.budget.limit - grown)
    model(**batch(1, 2, length)).loss.backward()
    assert slack() < before
    assert governor.room_for(None) >= 0


def test_a_shorter_batch_never_needs_more_than_the_longest_that_was_planned(llama, monkeypatch):
    monkeypatch.setattr(logits, "SLICE_BYTES", 2**24)
    model = offload.load(llama, train=True)
    footprint = replace(runtime_of(model).parts.footprint, vocabulary=50_000)
    needs = TrainingNeeds.of(model, footprint, 1, UpdateNeeds())
    sizes = [needs.activations(Batch(8, length, 2)) for length in range(1, 600)]
    assert sizes == sorted(sizes)
