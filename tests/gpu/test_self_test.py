"""A fast path is tested once on a card, and its failure leads to a slower path and one notice."""

import json
import os
import time

import pytest
import torch
from support.decoding import decode
from support.standin import mishaps
from support.standin.card import Card
from support.tiny import relative_error

import offload
from offload.devices import self_test
from offload.devices.self_test import FastPath
from offload.formats.encodings import QUANT_TYPES
from offload.kernels.cuda import matvec
from offload.memory.self_tests import COMMON_PATHS

FLOAT32 = {"dtype": torch.float32}


@pytest.fixture
def cache(tested_card, tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path))
    return tmp_path / "self_test.json"


def paths_of(*checks):
    return [FastPath(each.__name__, each, "It is slower.") for each in checks]


def test_an_outcome_is_kept_for_its_setup(standin, cache, monkeypatch):
    runs = []

    def good(gpu):
        runs.append("good")

    def bad(gpu):
        runs.append("bad")
        raise ArithmeticError("wrong values")

    def in_a_new_process(**options):
        standin.tested.clear()
        runs.clear()
        self_test.run_tests(standin, paths_of(good, bad), **options)
        assert standin.tested == {"good": None, "bad": "wrong values"}
        return runs

    assert in_a_new_process() == ["good", "bad"]
    assert json.loads(cache.read_text())["version"] == 1
    assert in_a_new_process() == []
    assert in_a_new_process(refresh=True) == ["good", "bad"]
    standin.identity = "another driver"
    assert in_a_new_process() == ["good", "bad"]
    monkeypatch.setattr(self_test.platform, "python_version", lambda: "4.0.0")
    assert in_a_new_process() == ["good", "bad"]
    in_two_days = time.time() + 2 * 86400
    monkeypatch.setattr(self_test.time, "time", lambda: in_two_days)
    assert in_a_new_process() == ["bad"]
    for text in ("{", "[]", '{"version": 2}', '{"version": 1, "setups": {"a": {"b": 1}}}'):
        cache.write_text(text)
        assert in_a_new_process() == ["good", "bad"]


def test_a_full_card_is_not_held_against_it(standin, cache):
    (path,), standin.taken = paths_of(mishaps.passes), standin.capacity
    assert "no room" in self_test.failure_of(standin, path)
    standin.tested.clear()
    standin.taken = 0
    assert self_test.failure_of(standin, path) is None


def test_a_crash_or_a_sticky_error_stays_in_the_child(standin, cache, monkeypatch, caplog):
    monkeypatch.setattr(standin, "opener", lambda: Card)
    checks = mishaps.raises, mishaps.faults, mishaps.passes, mishaps.crashes
    self_test.run_tests(standin, paths_of(*checks))
    assert standin.tested["passes"] is None
    assert "Segmentation fault" in standin.tested["crashes"]
    assert "illegal memory access" in standin.tested["faults"]
    assert int(standin.tested["raises"].split()[-1]) != os.getpid()
    assert len(caplog.records) == 3
    mishaps.passes(standin)


def test_a_healthy_card_passes_every_test_in_the_child(standin, cache, monkeypatch):
    monkeypatch.setattr(standin, "opener", lambda: mishaps.open_healthy)
    paths = [
        *COMMON_PATHS,
        matvec.path_of(QUANT_TYPES["Q4_K"]),
        matvec.path_of(torch.float32),
    ]
    standin.tested.clear()
    standin.sticky_error = "Nothing may fall back on this process."
    self_test.run_tests(standin, paths)
    standin.sticky_error = None
    assert standin.tested == dict.fromkeys(each.name for each in paths)


@pytest.mark.slow
def test_a_hang_is_a_failure(standin, cache, monkeypatch):
    monkeypatch.setattr(standin, "opener", lambda: Card)
    monkeypatch.setattr(self_test, "SECONDS_FOR_A_STEP", 60)
    assert "did not end" in self_test.failure_of(standin, *paths_of(mishaps.hangs))


@pytest.mark.slow
def test_a_card_that_takes_one_process_is_tested_in_this_one(standin, cache, monkeypatch):
    monkeypatch.setattr(standin, "opener", lambda: mishaps.cannot_open)
    assert self_test.failure_of(standin, *paths_of(mishaps.raises)).endswith(str(os.getpid()))


def break_graphs(card, patch):
    patch.setattr(card, "make_graph", lambda launches: lambda: None)


def break_mapping(card, patch):
    """The kernels get other memory than the host."""
    real = card.map
    patch.setattr(card, "map", lambda length: (real(length)[0], card.allocate(length)))


def break_pinning(card, patch):
    """Asynchronous copies to the GPU carry nothing."""
    real = card.copy

    def copy(stream, targets, sources, is_pinned):
        if not (is_pinned and sources[0].is_cpu):
            real(stream, targets, sources, is_pinned)

    patch.setattr(card, "copy", copy)


@pytest.mark.parametrize(
    ("harm", "name"),
    [(break_graphs, "CUDA graphs"), (break_mapping, "mapped"), (break_pinning, "copies from")],
)
def test_a_broken_path_is_left_out(
    standin, cache, force, monkeypatch, caplog, llama, reference, harm, name
):
    harm(standin, monkeypatch)
    force(0.3, 0.5)
    for _ in range(2):
        found = decode(offload.load(llama, **FLOAT32), steps=3)
        assert relative_error(found, decode(reference, steps=3)) < 1e-4
    (notice,) = caplog.records
    assert f"self-test of {name}" in notice.message


def test_a_format_may_fail_after_its_self_test(standin, monkeypatch, caplog, llama):
    options = {"quantize": "q8_0", "fuse": False, **FLOAT32}
    model, on_cpu = (offload.load(llama, gpu=each, **options) for each in (None, 0))

    def fail(*_, **__):
        raise RuntimeError("NVRTC refused matvec")

    monkeypatch.setattr(matvec, "multiply", fail)
    assert relative_error(decode(model, steps=3), decode(on_cpu, steps=3)) < 1e-4
    assert sum("the Q8_0 kernels failed" in each.message for each in caplog.records) == 1


def test_a_load_runs_all_its_self_tests_at_once(standin, cache, monkeypatch, llama):
    batches, run = [], self_test._test
    monkeypatch.setattr(self_test, "_test", lambda *each: batches.append(each[1]) or run(*each))
    decode(offload.load(llama, quantize="q8_0", **FLOAT32), steps=3)
    assert len(batches) == 1
    assert "the Q8_0 kernels" in [each.name for each in batches[0]]


def test_a_path_shares_the_failure_of_one_that_it_needs(standin, cache, caplog):
    first, second = paths_of(mishaps.raises, mishaps.faults)
    self_test.run_tests(standin, [first, second._replace(needs=(first.name,))])
    assert standin.tested[second.name] == standin.tested[first.name]
    assert not standin.sticky_error
    assert len(caplog.records) == 1
