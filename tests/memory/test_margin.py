"""What an automatic budget leaves free."""

import random

import pytest
from support.tiny import write_tiny

import offload
from offload.base.sizes import MB
from offload.machine.cgroups import MemoryLimit
from offload.memory import budget
from offload.memory.budget import margin_for


@pytest.mark.parametrize(
    ("available", "enough", "margin"),
    [
        (20_000, 10_000, 3000),
        (20_000, 17_000, 3000),
        (20_000, 17_001, 1500),
        (20_000, 18_500, 1500),
        (20_000, 18_501, 3000),
        (3000, 2600, 300),
        (3000, 2750, 450),
        (100_000, 97_000, 2000),
        (400, 100, 200),
    ],
)
def test_the_margin_is_halved_only_where_the_model_then_fits(available, enough, margin):
    assert margin_for(available * MB, enough * MB) == margin * MB


def test_more_free_memory_never_gives_a_smaller_share_of_the_model():
    rng = random.Random(0)
    for _ in range(2000):
        enough = rng.randrange(100 * MB, 50_000 * MB)
        less, more = sorted(int(enough * rng.uniform(0.9, 1.4)) for _ in range(2))
        held = [min(enough, each - margin_for(each, enough)) for each in (less, more)]
        assert held[0] <= held[1]


@pytest.mark.parametrize(("taken", "streams"), [(0.8, False), (0.9, False), (0.95, True)])
def test_a_model_that_just_fits_is_planned_without_the_drive(tmp_path, monkeypatch, taken, streams):
    write_tiny(tmp_path, hidden_size=512, intermediate_size=2048, num_hidden_layers=8)
    roomy = offload.plan(tmp_path, gpu=0)
    needed = roomy.resident_bytes + roomy.kv_cache_bytes + roomy.other_bytes
    monkeypatch.setattr(budget, "LEAST_MARGIN", 0)
    monkeypatch.setattr(budget, "system_memory", lambda: MemoryLimit(10**11, int(needed / taken)))
    assert bool(offload.plan(tmp_path, gpu=0).streamed_bytes) is streams
