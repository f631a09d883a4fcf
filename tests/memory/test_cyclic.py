import itertools
import random
import time

import pytest
import torch
from support.interrupts import interrupt_at

from offload.base.native import bytes_at
from offload.machine.cgroups import MemoryLimit
from offload.memory import governor as governor_module
from offload.memory.budget import Budget
from offload.memory.client import Client
from offload.memory.cyclic import CyclicStream
from offload.memory.division import HostWeights
from offload.memory.governor import Governor
from offload.memory.residency import State
from offload.memory.resident_sets import Demand, spread
from offload.storage.files import Extent, LocalFile
from offload.storage.reader import Reader
from offload.tensor import weight as weight_module
from offload.tensor.weight import Weight

ROW = 100


class Cycle:
    """Twenty weights of random bytes under a governor."""

    def __init__(self, folder, seed, margin=None):
        self.rng = random.Random(seed)
        sizes = [ROW * self.rng.randint(1, 900) for _ in range(20)]
        self.data = self.rng.randbytes(sum(sizes) + 13)
        (folder / "data").write_bytes(self.data)
        file, starts = LocalFile(folder / "data"), itertools.accumulate([13, *sizes])
        extents = [Extent(file, *pair) for pair in zip(starts, sizes, strict=False)]
        self.weights = [Weight([extent], torch.uint8, ROW) for extent in extents]
        for weight in self.weights:
            weight.divide()
        self.units = [unit for weight in self.weights for unit in weight.units]
        self.stream = CyclicStream([self.units], 10**7, Reader())
        self.governor = Governor(HostWeights(self.stream), Budget(10**7, 10**7, margin=margin), 0)

    def allow(self, length):
        self.governor.claim(self, 10**7 - max(length, self.stream.demand.least), "The test")

    def check(self, weight, start=0, stop=None):
        stop, seen = stop or weight.rows, bytearray()

        def consume(blocks):
            for address, first, rows in blocks:
                assert first * ROW == len(seen)
                seen.extend(bytes_at(address, rows * ROW))

        self.governor.run(self.stream.read, weight.span(start, stop), consume)
        offset = weight.extents[0].offset
        assert seen == self.data[offset + start * ROW : offset + stop * ROW]

    def go_round(self):
        for weight in self.weights:
            self.check(weight)

    def in_memory(self):
        return sum(unit.size for unit in self.units if unit.state is not State.ABSENT)


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(weight_module, "UNIT_BYTES", 20_000)


@pytest.mark.parametrize("seed", range(8))
def test_any_order_and_any_budget_give_the_right_bytes(tmp_path, seed):
    cycle = Cycle(tmp_path, seed)
    rng, position = cycle.rng, 0
    for step in range(500):
        if step % 23 == 0:
            cycle.allow(allowance := rng.randint(cycle.stream.demand.least, 1_300_000))
        position = rng.randrange(20) if rng.random() < 0.2 else (position + 1) % 20
        weight = cycle.weights[position]
        start = rng.randrange(weight.rows) if rng.random() < 0.1 else 0
        cycle.check(weight, start)
        assert cycle.in_memory() <= cycle.stream.held_bytes <= allowance


def test_a_learned_cycle_reads_only_what_is_not_kept_and_runs_across_its_end(tmp_path):
    cycle = Cycle(tmp_path, 0)
    cycle.rng.shuffle(cycle.weights)
    cycle.allow(cycle.stream.demand.total // 2)
    cycle.go_round()
    cycle.go_round()
    reader, submitted = cycle.stream.residency.reader, []
    submit = reader.submit
    reader.submit = lambda extents, *rest: submitted.extend(extents) or submit(extents, *rest)
    cycle.go_round()
    streamed = [
        unit for weight in cycle.weights for unit in weight.units if unit.resident_slot is None
    ]
    assert sorted(submitted) == sorted(unit.extent for unit in streamed)
    assert all(unit.state is State.LOADING for unit in streamed[:2])


@pytest.mark.parametrize("seed", range(4))
def test_holding_in_any_order_gives_the_right_bytes(tmp_path, seed):
    cycle = Cycle(tmp_path, seed)
    rng, governor = cycle.rng, cycle.governor
    governor.weights.room_to_hold = (room := rng.randint(1, 300_000)), 0
    for step in range(400):
        if step % 37 == 0:
            cycle.allow(allowance := rng.randint(cycle.stream.demand.least, 1_100_000))
        if step % 10 == 0:
            governor.run(cycle.stream.hold, rng.random() < 0.8)
        weight = cycle.weights[(step // 10 * 3 + rng.randrange(4)) % 20]
        cycle.check(weight, rng.randrange(weight.rows) if rng.random() < 0.1 else 0)
        assert cycle.in_memory() <= cycle.stream.held_bytes <= allowance + room


def test_a_held_block_is_read_once_and_ahead(tmp_path):
    cycle = Cycle(tmp_path, 0)
    blocks = [cycle.weights[at : at + 4] for at in range(0, 20, 4)]
    room = max(sum(unit.size for each in block for unit in each.units) for block in blocks)
    cycle.governor.weights.room_to_hold = room, 0
    cycle.allow(0)
    reader, submitted = cycle.stream.residency.reader, []
    submit = reader.submit
    reader.submit = lambda extents, *rest: submitted.extend(extents) or submit(extents, *rest)
    for _ in range(3):
        submitted.clear()
        for block in blocks:
            cycle.governor.run(cycle.stream.hold, True)
            for weight in block * 3:
                cycle.check(weight)
    assert sorted(submitted) == sorted(unit.extent for unit in cycle.units)
    cycle.governor.run(cycle.stream.hold, False)
    assert cycle.units[0].state is State.LOADING


def test_what_fits_is_read_once(tmp_path):
    cycle = Cycle(tmp_path, 0)
    cycle.allow(cycle.stream.demand.total)
    for _ in range(3):
        cycle.go_round()
    assert cycle.stream.residency.ring_bytes == 0
    assert cycle.stream.residency.reader.bytes_read <= cycle.stream.demand.total


@pytest.mark.parametrize("kept", [10, 300, 900, 990])
def test_what_is_kept_and_what_streams_are_spread_evenly(kept):
    order = spread(range(1000))
    for part in (order[:kept], order[kept:]):
        gaps = [b - a for a, b in itertools.pairwise(sorted(part))]
        assert max(gaps) <= 3 * 1000 / len(part)


def test_ctrl_c_at_any_line_leaves_the_stream_whole(tmp_path):
    cycle = Cycle(tmp_path, 0)
    del cycle.weights[6:]
    interrupted = 0
    for _ in range(400):
        try:
            with interrupt_at(cycle.rng.randrange(1, 2500)):
                cycle.allow(cycle.rng.randrange(1_000_000))
                cycle.go_round()
        except KeyboardInterrupt:
            interrupted += 1
        if cycle.rng.random() < 0.7:
            cycle.go_round()
            assert cycle.in_memory() <= cycle.stream.held_bytes
    assert interrupted > 100


@pytest.mark.parametrize(("taken", "fits"), [(0.9, True), (0.97, False)])
def test_a_model_that_just_fits_once_memory_returns_is_kept(tmp_path, monkeypatch, taken, fits):
    free = [0]
    monkeypatch.setattr(governor_module, "system_memory", lambda: MemoryLimit(10**8, free[0]))
    monkeypatch.setattr(governor_module, "WATCH_SECONDS", 1000)
    monkeypatch.setattr("offload.memory.budget.LEAST_MARGIN", 0)
    cycle = Cycle(tmp_path, 0, margin=400_000)
    cycle.governor.relieve_pressure()
    free[0] = int(cycle.stream.demand.total / taken)
    cycle.governor.review(0)
    cycle.governor.claim(cycle, 0, "The test")
    assert cycle.stream.keeps_everything is fits


def test_an_automatic_budget_gives_way_and_comes_back(tmp_path, monkeypatch):
    free = [10**7]
    monkeypatch.setattr(governor_module, "system_memory", lambda: MemoryLimit(10**8, free[0]))
    monkeypatch.setattr(governor_module, "WATCH_SECONDS", 0.01)
    cycle = Cycle(tmp_path, 0, margin=400_000)
    cycle.governor.claim(cycle, 0, "The test")
    cycle.go_round()
    assert cycle.stream.keeps_everything

    free[0] = 0  # nothing calls the model now: the watcher must act by itself
    while cycle.stream.kept_bytes:
        time.sleep(0.01)
    cycle.go_round()
    assert cycle.in_memory() <= cycle.stream.demand.least

    free[0] = 100_000
    cycle.governor.claim(cycle, 40_000, "The cache")  # grows although no weight is left to evict

    free[0] = 10**7
    time.sleep(0.05)
    cycle.governor.review(0)
    cycle.governor.claim(cycle, 0, "The test")
    cycle.go_round()
    assert cycle.stream.keeps_everything


@pytest.mark.parametrize(("streamed", "ring"), [(100, 64), (1200, 64), (1300, 128), (10**5, 128)])
def test_the_ring_is_larger_where_much_streams(streamed, ring):
    total = (2000 + streamed) * 2**20
    assert Demand(total, total, 4 * 2**20).ring_within(2000 * 2**20) == ring * 2**20


class Recorder(Client):
    """Takes a fixed number of bytes, and notes what the governor does to it."""

    held_bytes = 300_000

    def __init__(self):
        self.calls = []

    def resize(self, near, far=0, spare=0):
        self.calls.append((near, far, spare))

    def recover(self):
        self.calls.append("recover")

    def close(self):
        self.calls.append("close")


def test_an_added_client_is_served_before_the_weights_and_recovers_and_closes(tmp_path):
    cycle, client = Cycle(tmp_path, 0), Recorder()
    stream, governor = cycle.stream, cycle.governor
    governor.add(client)
    cycle.allow(700_000)
    assert client.calls == [(700_000 - stream.least, 0, 700_000 - stream.total)]
    assert 350_000 < stream.held_bytes <= 400_000
    with pytest.raises(ZeroDivisionError):
        governor.run(divmod, 1, 0)
    cycle.go_round()
    governor.close()
    assert [call for call in client.calls if isinstance(call, str)] == ["recover", "close"]
