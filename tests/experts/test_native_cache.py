"""The native cache of experts, against the plain one and under any order of calls."""

import math
import os
import random
import signal
import time

import pytest
import torch
from support.pressure import prefetch_from
from support.tiny import relative_error, token_ids

import offload
from offload.base import native
from offload.engine.runtime import runtime_of
from offload.experts.plain_cache import PlainCache
from offload.memory import residency
from offload.storage import reader
from offload.storage.assembly import read_extent

FLOAT32 = {"dtype": torch.float32, "fuse": False}


def ram_of(model):
    return runtime_of(model).parts.mixture.ram


def route(model, layer, chosen):
    x = torch.randn(len(chosen), 64, generator=torch.Generator().manual_seed(layer))
    return model.model.layers[layer].mlp.experts(x, chosen, torch.full(chosen.shape, 0.5))


def rebalance(model):
    governor = runtime_of(model).parts.governor
    governor.run(governor.rebalance)


@pytest.fixture
def plain(monkeypatch, slots, mixture):
    slots(24)
    with monkeypatch.context() as patch:
        patch.setattr(native.core, "ReadQueue", lambda *_: reader.ThreadQueue(4, 4))
        model = offload.load(mixture[0], **FLOAT32)
    assert type(ram_of(model).cache) is PlainCache
    return model


@pytest.mark.parametrize("seed", range(3))
def test_it_keeps_the_experts_that_the_plain_cache_keeps(plain, slots, mixture, seed):
    rng, ours = random.Random(seed), offload.load(mixture[0], **FLOAT32)
    ram_of(ours).native.mechanisms.most_depth = 0
    for step in range(150):
        if step % 30 == 0:
            slots(count := rng.choice([3, 4, 9, 16]))
            rebalance(ours), rebalance(plain)
        layer, chosen = step % 3, torch.tensor([rng.sample(range(rng.choice([3, 8])), 2)])
        expected = route(mixture[1], layer, chosen)
        owners = []
        for model in (ours, plain):
            assert relative_error(route(model, layer, chosen), expected) < 1e-5
            owners.append([ram_of(model).cache.owner(slot) for slot in range(count)])
        assert owners[0] == owners[1]
    assert ram_of(ours).usage.scores == pytest.approx(ram_of(plain).usage.scores)
    found = [offload.stats(each) for each in (ours, plain)]
    assert len({(e.experts.uses, e.experts.ram_hits, e.hit_rate, e.bytes_read) for e in found}) == 1


def test_the_plain_cache_reads_a_prompt_in_few_slots(plain, slots, mixture):
    for count in (2, 5, 0):
        slots(count)
        rebalance(plain)
        ids = token_ids(2, 20, count)
        assert relative_error(plain(ids).logits, mixture[1](ids).logits) < 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_any_predictions_leave_each_delivered_expert_whole(monkeypatch, slots, mixture, seed):
    """Each unit is a request of its own, so that a wrong prefetch may be withdrawn in part."""
    monkeypatch.setattr(residency, "REQUEST_BYTES", 1)
    slots(24)
    rng, model = random.Random(seed), offload.load(mixture[0], **FLOAT32)
    prefetch_from(model, 0)
    ram, layers = ram_of(model), runtime_of(model).parts.expert_layers

    def require_whole(part, blocks):
        for (address, _, _), piece in zip(blocks, part.pieces, strict=True):
            stored = read_extent(piece.unit.extent).tobytes()
            assert native.bytes_at(address, len(stored)) == stored

    for _ in range(120):
        if rng.random() < 0.1:
            slots(rng.choice([2, 3, 4, 9, 20]))
            rebalance(model)
        layer, tokens = rng.choice(layers), rng.choice([1, 1, 3, 40])
        chosen = torch.tensor([rng.sample(range(-1, 9), 2) for _ in range(tokens)])
        counts = ram.native.note(layer.number, chosen.data_ptr(), tokens, 2)
        assert counts == [int((chosen == index).sum()) for index in range(8)]
        needed, delivered = [each for each in layer.experts if counts[each.index]], []
        batches = ram.deliver(needed)
        for depth, later in enumerate(layers[layer.number + 1 :]):
            ram.native.predict(depth, later.number, rng.choices(range(-1, 9), k=4))
        for batch in batches:
            delivered += batch
            for expert, part in ((each, part) for each in batch for part in each.parts):
                ram.read(expert, part, lambda blocks, part=part: require_whole(part, blocks))
        assert sorted(each.number for each in delivered) == [each.number for each in needed]
        assert ram.cache.ready_size == sum(e.size for e in ram.experts if ram.is_ready(e))
    assert ram.cache.counts.prefetches > ram.cache.counts.right_prefetches > 0


@pytest.mark.parametrize("is_on", [True, False])
def test_a_prompt_reads_the_next_layers_experts_ahead(slots, mixture, is_on):
    slots(12)
    model, chosen = offload.load(mixture[0], **FLOAT32), torch.arange(80).view(40, 2) % 8
    prefetch_from(model, 0.5)
    ram_of(model).native.mechanisms.prompt_stall = -1 if is_on else math.inf
    ram_of(model).native.mechanisms.most_depth = 1
    for layer in range(3):
        assert relative_error(route(model, layer, chosen), route(mixture[1], layer, chosen)) < 1e-5
    experts = offload.stats(model).experts
    assert experts.prefetch_hits == experts.prefetches == (3 if is_on else 0)
    # Of the 12 in RAM, only the first reads displace one before its layer's turn.
    assert experts.ram_hits >= (7 if is_on else 10)


def test_ctrl_c_is_noticed_among_many_short_reads(monkeypatch, slots, mixture):
    signals, chosen = [], torch.arange(80).view(40, 2) % 8
    monkeypatch.setattr(
        reader.Reader, "require_threads", lambda _: signals and signal.raise_signal(signals.pop())
    )
    slots(3)
    model = offload.load(mixture[0], **FLOAT32)
    route(model, 0, chosen)
    time.sleep(0.3)
    signals.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        route(model, 1, chosen)
    assert relative_error(route(model, 1, chosen), route(mixture[1], 1, chosen)) < 1e-5


def test_a_forked_child_does_not_wait_for_its_parents_reads(slots, mixture):
    slots(4)
    cache = ram_of(model := offload.load(mixture[0], **FLOAT32)).native
    cache.load(23, 3)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            cache.resize(2)
        except offload.OffloadError as error:
            os._exit(7 if "forked" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    ids = token_ids()
    assert relative_error(model(ids).logits, mixture[1](ids).logits) < 1e-5
