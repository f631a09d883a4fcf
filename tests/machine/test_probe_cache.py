"""What is kept of a probe that other programs disturbed. The load and the rates are made up."""

import json
import platform
import shutil
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from support.commands import invoke

import offload
from offload.base.folders import cache_folder
from offload.kernels.isa import choose_isa
from offload.machine.description import read_machine
from offload.machine.probes import cache, cache_file, disturbance, host, nodes
from offload.machine.probes.cache import cached, correct
from offload.machine.probes.disturbance import Conditions, collecting_disturbances

QUIET = {"kernel": 66.0, "step_seconds": 1.0}
BUSY = {"kernel": 2.0, "step_seconds": 9.0}


class Probe:
    """Gives slow rates while other programs run, and counts its measurements."""

    def __init__(self, others):
        self.others, self.count, self.quiet = others, 0, QUIET

    def __call__(self, busy_cores, length=100, refresh=False, burst=0):
        """A `burst` of load comes only while it measures."""

        def measure(_):
            self.count += 1
            self.others.busy_cores += burst
            return dict(BUSY if self.others.busy_cores > 0.25 else self.quiet)

        self.others.busy_cores = busy_cores
        with collecting_disturbances() as self.seen:
            return cached("cpu", length, measure, tuple(QUIET), refresh)


@pytest.fixture
def rates(others):
    return Probe(others)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.time())
    clock.time = clock.monotonic = lambda: clock.now
    monkeypatch.setattr(cache, "time", clock)
    return clock


def write_released(name, rates, sample_bytes=100):
    """An entry as the first release wrote it."""
    cache_folder().mkdir(exist_ok=True)
    entries = {f"{platform.node()}: {name}": rates | {"sample_bytes": sample_bytes}}
    (cache_folder() / "probe.json").write_text(json.dumps({"version": 1, "entries": entries}))


def test_a_disturbed_probe_serves_only_until_the_machine_is_quiet(rates):
    assert (rates(1.5), rates.seen.used) == (BUSY, 1.5)
    assert (rates(0.1), rates.seen.used) == (QUIET, None)
    assert (rates(1.5), rates.seen.used, rates.count) == (QUIET, None, 2)
    assert len(cache_file.read_entries().stored) == 1


def test_a_disturbed_probe_does_not_replace_a_good_one(rates):
    rates(0)
    assert rates(2, refresh=True) == QUIET
    assert (rates.seen.used, rates.seen.discarded) == (None, 2)
    assert rates(2, length=1000) == rates(2, length=1000) == BUSY
    assert (rates(2), rates.seen.used, rates.count) == (QUIET, None, 3)


def test_a_machine_that_is_always_busy_is_probed_once_a_day(rates, others, clock):
    for _ in range(600):
        clock.now += 1
        assert (rates(2), rates.seen.used) == (BUSY, 2)
    assert rates.count == 1
    assert others.readings < 15
    clock.now += 24 * 3600
    rates(2)
    assert rates.count == 2
    clock.now += 301
    assert rates(0) == QUIET


def test_load_that_comes_with_each_probe_costs_ever_fewer(rates, clock):
    for _ in range(360):
        clock.now += 10
        rates(0, burst=1)
    assert 3 < rates.count < 10
    clock.now += 3600
    assert rates(0) == QUIET


def test_a_disturbed_part_makes_the_whole_provisional(others):
    def measure(_):
        others.busy_cores = 1
        rate = Conditions().rate([1, 2, 9])
        others.busy_cores = 0
        return {"read": rate}

    with collecting_disturbances() as seen:
        assert cached("drive", 0, measure, ("read",), False) == {"read": 9}
    assert seen.used == 1


def test_a_little_load_beside_spare_cpus_disturbs_nothing(others, monkeypatch):
    others.busy_cores = 1
    assert Conditions().busy_cores == 1
    monkeypatch.setattr(disturbance, "allowed_cpus", lambda: range(torch.get_num_threads() + 8))
    assert Conditions().busy_cores == 0


def test_a_released_entry_from_a_busy_machine_heals(rates):
    write_released("cpu", BUSY)
    assert rates(0) == rates(0) == QUIET
    assert rates.count == 1


def test_a_good_released_entry_outlasts_a_disturbed_probe(rates):
    write_released("cpu", QUIET)
    assert rates(2) == rates(2) == QUIET
    assert rates.count == 1


@pytest.mark.parametrize("is_released", [False, True])
def test_a_mirror_is_not_compared_again_because_of_load(others, is_released):
    compared, others.busy_cores = [], 2
    if is_released:
        write_released("copies", {"same": 1}, 0)
    for _ in range(2):
        cached("copies", 0, lambda _: compared.append(1) or {"same": 1}, ("same",), False)
        others.busy_cores = 0
    assert len(compared) == (0 if is_released else 1)


@pytest.mark.parametrize(
    "damage",
    [{"kernel": "x"}, {"kernel": 0}, {"kernel": 10**400}, {"disputed": 3}, {"retries": None}],
    ids=lambda damage: next(iter(damage)),
)
def test_a_damaged_entry_is_measured_again(rates, damage):
    write_released("cpu", BUSY | {"busy_cores": 0} | damage)
    correct("cpu", {"kernel": 5}, {})
    assert rates(0) == QUIET


def test_a_cache_that_cannot_be_written_costs_a_process_one_probe(rates):
    cache_folder().write_text("not a folder")
    assert rates(0) == rates(0) == QUIET
    assert rates.count == 1


def test_concurrent_writers_keep_each_others_entries(others, monkeypatch):
    """Threads lock as processes do, each with its own descriptor. All measure before any writes."""
    barrier, write = threading.Barrier(6), cache_file.replace_text
    monkeypatch.setattr(cache_file, "LOCK_SECONDS", 120)
    monkeypatch.setattr(cache_file, "replace_text", lambda *a: (time.sleep(0.02), write(*a)))

    def measure(_):
        barrier.wait(120)
        return {"read": 1}

    arguments = [(f"drive {index}", 0, measure, ("read",), False) for index in range(6)]
    threads = [threading.Thread(target=cached, args=each) for each in arguments]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert len(json.loads((cache_folder() / "probe.json").read_text())["entries"]) == 6


def test_a_faster_run_raises_a_rate_even_on_a_machine_that_stays_busy(rates):
    rates(2)
    correct("cpu", {"kernel": 40}, {})
    assert (rates(2), rates.count) == (BUSY | {"kernel": 40}, 1)


def test_a_far_faster_run_has_the_other_rates_probed_again(rates):
    rates.quiet = BUSY  # slowed by something that the meter does not see
    rates(0)
    rates.quiet = QUIET
    correct("cpu", {"kernel": 60}, {})
    assert rates(0) == QUIET


def test_a_far_slower_run_has_the_probe_repeated_but_not_after_each_run(rates):
    rates(0)
    for _ in range(3):
        correct("cpu", {"kernel": 20}, {"kernel": 20})
        assert rates(0) == QUIET
    assert rates.count == 2
    rates.quiet = BUSY
    correct("cpu", {"kernel": 2}, {"kernel": 2})
    assert rates(0) == BUSY


def test_under_load_the_processor_is_also_timed_with_one_thread(others, monkeypatch):
    """With more, every sample waits for a thread that is not running."""
    others.busy_cores, before = 4, torch.get_num_threads()
    monkeypatch.setattr(host, "PROCESSOR_SECONDS", 0)
    monkeypatch.setattr(disturbance, "best_thread_count", lambda: 2)
    for name in ("kernel_rate", "unpacking_rate"):
        monkeypatch.setattr(
            host.RamSample, name, lambda *_, **__: 1e15 if torch.get_num_threads() == 1 else 1
        )
    try:
        torch.set_num_threads(2)
        found = host.measure_processor(choose_isa(), 2**24)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert found["kernel"] == found["ram"] == 1e15
    assert 1e15 < found["rounded"] == found["unrounded"] == found["flops"] / 64 <= 2e15


@pytest.fixture
def machine(others, monkeypatch):
    """Thirty times slower while other programs run."""

    def processor(*_):
        slowdown = 30 if others.busy_cores else 1
        rates = dict.fromkeys(("ram", "kernel", "flops", "rounded", "unrounded"), 3e10 / slowdown)
        return rates | {"step_seconds": 1e-5 * slowdown}

    drive = {"drive": 2e9, "reading": 1e11, "requests": 1e5, "latency": 1e-4}
    monkeypatch.setattr(host, "measure_processor", processor)
    monkeypatch.setattr(host, "measure_drive", lambda *_: drive)
    monkeypatch.setattr(nodes, "measure_node", lambda *_: nodes.NodeRates(3e10, 1e-7))
    return others


def test_a_plan_says_that_its_probe_was_disturbed_and_then_heals(machine, llama, clock):
    expected = offload.plan(llama)
    shutil.rmtree(cache_folder())
    machine.busy_cores = 1.5
    assert offload.plan(llama).busy_cores == 1.5
    for flags in ((), ("--train",)):
        assert "kept 1.5 cores busy" in invoke("plan", llama, *flags).out
        assert json.loads(invoke("plan", llama, *flags, "--json").out)["busy_cores"] == 1.5
    machine.busy_cores = 0
    clock.now += 10
    healed = offload.plan(llama)
    assert healed.tokens_per_second == expected.tokens_per_second
    assert "busy" not in str(healed)


def test_probe_says_that_the_machine_was_busy_and_so_does_its_file(machine, llama, tmp_path):
    path, machine.busy_cores = tmp_path / "mine.json", 1.5
    outcome = invoke("probe", tmp_path, "--save", path)
    assert "kept 1.5 cores busy, so these rates are rough" in outcome.out
    assert "describes a busy machine" in outcome.err
    assert json.loads(invoke("probe", tmp_path, "--json").out)["is_provisional"]
    machine.busy_cores = 0
    assert "kept 1.5 cores busy" in str(offload.plan(llama, machine=path))
    assert "busy" not in invoke("probe", tmp_path).out.replace(str(tmp_path), "")
    machine.busy_cores = 1.5
    assert "from an earlier, quiet probe" in invoke("probe", tmp_path, "--save", path).out
    assert (read_machine(path).rates.kernel, read_machine(path).rates.busy_cores) == (3e10, None)
