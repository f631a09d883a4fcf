"""These tests run on CUDA where there is one, and otherwise on the strict stand-in."""

import gc
import random
from dataclasses import replace

import pytest
import torch
from support.standin.card import Card, watch

from offload.devices import registry, self_test
from offload.devices.cuda import CUDA
from offload.engine.runtime import open_runtimes
from offload.graph.gpu.shared import FUSED_PATHS
from offload.hybrid.planning import gpu_use
from offload.hybrid.planning.gpu_use import GpuUse
from offload.hybrid.planning.placement import Placement
from offload.hybrid.planning.scheduler import Scheduler
from offload.kernels.cuda import recurrent, recurrent_backward, trust
from offload.loading import hardware
from offload.machine.description import read_machine
from offload.memory.gpu.staging_ring import RingShape
from offload.memory.paging.pager import Pager
from offload.memory.self_tests import COMMON_PATHS
from offload.tensor import weight


@pytest.fixture(scope="session")
def tested_card():
    """Later cards find these outcomes in the cache, whatever a test breaks on purpose."""
    card = registry.open_gpu(CUDA, 0) if torch.cuda.is_available() else Card()
    self_test.run_tests(card, COMMON_PATHS)
    trust.failure_of(card, *FUSED_PATHS, recurrent.PATH, recurrent_backward.PATH)


@pytest.fixture
def gpu(monkeypatch, without_gpu, tested_card):
    """The rates are a described machine's, so that placements do not depend on timing."""
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        card = registry.open_gpu(CUDA, 0)
    else:
        card = registry.open_gpu(Card().kind, 0)
        watch(card, monkeypatch)
    rates = read_machine("rtx4090").rates
    monkeypatch.setattr(hardware, "probe", lambda *_: replace(rates, gpu=None))
    monkeypatch.setattr(hardware, "probe_gpu", lambda *_: rates.gpu)
    with registry.registered(card.kind):
        yield card
        for runtime in open_runtimes():
            runtime.close()
    if isinstance(card, Card):
        if card.pinned:  # a model that was dropped may be only half collected
            gc.collect()
        assert not card.faults
        assert not card.pinned
    else:
        gc.collect(1)
        torch.cuda.synchronize()


@pytest.fixture
def standin(gpu):
    if not isinstance(gpu, Card):
        pytest.skip("only the stand-in can show this")
    return gpu


@pytest.fixture
def vram_room(monkeypatch):
    """Sets how many bytes of pages VRAM holds at most."""
    plan = Pager.plan

    def hold(length):
        monkeypatch.setattr(
            Pager, "plan", lambda p, wanted, room: plan(p, wanted, min(room, length))
        )

    return hold


@pytest.fixture
def force(monkeypatch, gpu):
    """Overrules the planner, to which any tiny model is best kept whole.

    `resident` and `streamed` are shares of each matrix, or None for seeded random ones.
    """
    monkeypatch.setattr(weight, "UNIT_BYTES", 4096)
    choose = GpuUse.choose

    def force(resident=None, streamed=None, holds_activations=True, seed=0):
        rng = random.Random(seed)

        def share(given):
            return rng.choice([0, 1, rng.random(), rng.random()]) if given is None else given

        def place(setting, vram, demand, *_):
            held = [int(matrix.length * share(resident)) for matrix in setting.matrices]
            ranking = [index for index, length in enumerate(held) if length]
            rng.shuffle(ranking)
            slot_bytes = -(-demand.largest_unit // 256) * 256 * rng.randint(1, 3)
            return Placement(held, ranking, RingShape(rng.randint(2, 5), slot_bytes))

        monkeypatch.setattr(gpu_use, "place", place)
        monkeypatch.setattr(Scheduler, "streamed_share", lambda *_: share(streamed))
        monkeypatch.setattr(Scheduler, "streamed_share_alone", lambda *_: share(streamed))
        monkeypatch.setattr(GpuUse, "choose", lambda *a: choose(*a[:3], [holds_activations]))

    return force
