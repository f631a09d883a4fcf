"""The count of decoding threads follows the free cores, and whichever count is faster."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support.tiny import token_ids

import offload
from offload.base import native
from offload.machine.load import SHORTEST_SECONDS, LoadMeter, allowed_cpus
from offload.machine.threads import ThreadChoice


def share_of_best(choice, free, seconds_by_count, rng, duration=60):
    """Of the tokens that the best fixed count would decode in that time."""
    elapsed = passes = 0
    while elapsed < duration:
        choice.note_free_cores(free)
        seconds = seconds_by_count[choice.count] * rng.uniform(0.9, 1.1)
        choice.note_pass(seconds, barriers=1)
        elapsed, passes = elapsed + seconds, passes + 1
    return passes * min(seconds_by_count.values()) / elapsed


@pytest.mark.parametrize("seed", range(20))
def test_it_keeps_up_with_the_faster_count_as_the_load_changes(seed):
    rng, choice = random.Random(seed), ThreadChoice(8)
    for free in (rng.randint(1, 7), 8, rng.randint(1, 7)):
        fitting = 10 ** rng.uniform(-2.2, -1)
        seconds = {free: fitting} | {8: fitting * rng.choice((0.5, 0.7, 2, 10))}
        assert share_of_best(choice, free, seconds, rng) > 0.93


def test_an_idle_machine_never_tries_fewer():
    choice = ThreadChoice(8)
    for _ in range(100):
        choice.note_free_cores(16)
        choice.note_pass(0.1, barriers=1)
        assert choice.count == 8


def test_a_pass_of_many_barriers_never_tries_the_whole_pool():
    choice = ThreadChoice(8)
    choice.note_free_cores(3)
    for _ in range(100):
        choice.note_pass(0.1, barriers=200)
        assert choice.count == 3


@pytest.mark.parametrize(("fuses", "expected"), [(True, range(1, 4)), (False, range(14, 60))])
def test_a_fused_step_has_few_barriers(fuses, expected, llama):
    model, counts = offload.load(llama, dtype=torch.float32, fuse=fuses), []

    def note(ids, scores):
        counts.append(native.core.team_counts().barriers)
        return scores

    model.generate(token_ids(), logits_processor=[note], min_new_tokens=4, max_new_tokens=4)
    assert counts[-1] - counts[-2] in expected


@pytest.mark.parametrize(("niceness", "share"), [(0, 0.6), (5, 0.9)])
def test_the_meter_counts_only_other_programs_that_compete(niceness, share, monkeypatch):
    def cpu_times(percpu):
        times = SimpleNamespace(user=0.6 * clock, nice=0.3 * clock, system=0.1 * clock)
        return [times] * (allowed_cpus()[-1] + 1)

    clock = 0
    monkeypatch.setattr("psutil.cpu_times", cpu_times)
    monkeypatch.setattr("os.times", lambda: SimpleNamespace(user=clock / 4, children_user=1))
    monkeypatch.setattr("os.nice", lambda _: niceness)
    monkeypatch.setattr(time, "monotonic", lambda: clock)
    meter, clock = LoadMeter(), 10
    assert meter.busy_cores() == pytest.approx(share * len(allowed_cpus()) - 0.25)


@pytest.mark.parametrize("asked", [None, 2])
def test_only_decoding_gives_up_threads_and_only_by_default(asked, llama, reference, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(LoadMeter, "seconds", SHORTEST_SECONDS)
    monkeypatch.setattr(ThreadChoice, "note_pass", lambda *_: None)
    model, counts = offload.load(llama, dtype=torch.float32, threads=asked), []
    monkeypatch.setattr(LoadMeter, "busy_cores", lambda _: len(allowed_cpus()))
    torch.set_num_threads(2)

    def note(ids, scores):
        counts.append(torch.get_num_threads())
        return scores

    options = {"min_new_tokens": 4, "max_new_tokens": 4}

    def generate():
        torch.set_num_threads(2)
        ours = model.generate(token_ids(1, 40), logits_processor=[note], **options)
        return ours, torch.get_num_threads()

    with ThreadPoolExecutor(1) as pool:  # A new thread starts with no choice of its own.
        ours, threads_after = pool.submit(generate).result()
    assert torch.equal(ours, reference.generate(token_ids(1, 40), **options))
    assert (counts, threads_after) == ([2, *[asked or 1] * 3], 2)
