import time

import pytest

from offload.base.sizes import MIB
from offload.machine import prefault
from offload.machine.arena import Arena
from offload.machine.cgroups import MemoryLimit
from offload.machine.system import process_bytes

SLACK = 8 * MIB


@pytest.fixture
def grown():
    """Returns how much the process has grown since the test began."""
    before = process_bytes()
    yield lambda: process_bytes() - before
    prefault.stop_prefaulting()


def wait_until(is_so):
    deadline = time.monotonic() + 30
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_it_keeps_the_process_within_the_limit_and_then_frees_all(grown):
    prefault.start_prefaulting(1024 * MIB, process_bytes() + 100 * MIB, 0)
    wait_until(lambda: grown() > 96 * MIB - SLACK)
    time.sleep(0.05)
    assert grown() <= 100 * MIB
    other = Arena(60 * MIB)
    other.commit(60 * MIB)
    wait_until(lambda: grown() <= 100 * MIB)
    prefault.stop_prefaulting()
    other.release()
    assert grown() < SLACK


def test_it_gives_way_when_other_programs_take_the_free_memory(grown, monkeypatch):
    free = 1024 * MIB
    monkeypatch.setattr(prefault, "system_memory", lambda: MemoryLimit(2**40, free - grown()))
    monkeypatch.setattr(prefault, "_SYSTEM_SECONDS", 0)
    prefault.start_prefaulting(96 * MIB, 2**40, least_free_bytes=256 * MIB)
    wait_until(lambda: grown() > 96 * MIB - SLACK)
    free = 200 * MIB
    wait_until(lambda: grown() < SLACK)


@pytest.mark.parametrize(
    ("order", "expected"), [("9\n", True), ("4294967295\n", False), ("-1\n", False), (None, False)]
)
def test_only_a_guest_that_reports_free_pages_needs_it(tmp_path, monkeypatch, order, expected):
    monkeypatch.setattr(prefault, "_REPORTED_ORDER", tmp_path / "order")
    if order:
        (tmp_path / "order").write_text(order)
    assert prefault.gives_idle_pages_back() is expected
