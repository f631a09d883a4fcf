"""The stand-in bites: take any one wait out of offload, and it fails."""

import pytest
import torch
from support.standin.backend import MixedDevicesError
from support.standin.card import Card, StandInEvent
from support.standin.order import Order, UnorderedError
from support.tiny import relative_error, token_ids
from support.vram import forgive, skip_hold

import offload
from offload.devices.interface import GpuStream
from offload.engine import runtime
from offload.engine.runtime import runtime_of
from offload.hybrid.split import Feed
from offload.machine.arena import Arena
from offload.memory.gpu.exchange import Exchange
from offload.memory.gpu.slots import SlotPool
from offload.memory.gpu.staging_ring import StagingRing
from offload.memory.pins import Pins
from offload.memory.residency import Residency


def reuse_ram_slots_at_once(patch):
    release = Residency.release
    patch.setattr(Residency, "release", lambda self, unit, copied=None: release(self, unit))


def reuse_exchange_at_once(patch):
    """Every result is then sent through the same bytes."""
    patch.setattr("offload.memory.gpu.exchange.round_up", lambda *_: 0)


def use_slabs_at_once(patch):
    """The host waits twice for the copies that fill them: for VRAM's sake, and for RAM's."""
    fill = runtime.fill

    def hasty_fill(*arguments):
        with pytest.MonkeyPatch.context() as haste:
            haste.setattr(StandInEvent, "wait", lambda _: None)
            haste.setattr(StandInEvent, "is_done", lambda _: True)
            haste.setattr(Order, "touch_ram", lambda *_: None)
            fill(*arguments)

    patch.setattr(runtime, "fill", hasty_fill)
    patch.setattr(Card, "drain", lambda _: None)


def claim_pins_that_are_refused(patch):
    patch.setattr(Card, "pin", lambda *_: False)
    patch.setattr(Pins, "covers", lambda *_: True)


# Each with whether the drive is used, and what the stand-in must say.
MUTATIONS = {
    "a kernel reads a slot that was sent ahead": (
        lambda patch: skip_hold(patch, GpuStream.COMPUTE, StagingRing), False,
        "COMPUTE lane reads"),
    "a kernel reads a slot that was filled on demand": (
        lambda patch: skip_hold(patch, GpuStream.COMPUTE, Feed), True, "COMPUTE lane reads"),
    "a copy refills a slot": (
        lambda patch: skip_hold(patch, GpuStream.COPY, SlotPool), False, "COPY lane writes"),
    "the drive refills a RAM slot": (reuse_ram_slots_at_once, True, "is read into"),
    "the CPU rewrites a result": (reuse_exchange_at_once, False, "rewritten before"),
    "a kernel reads a new slab": (use_slabs_at_once, False, "COMPUTE lane reads"),
    "an unpinned copy is called asynchronous": (claim_pins_that_are_refused, False, "not in one"),
}  # fmt: skip


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_missing_wait_is_caught(request, standin, force, llama, name):
    mutate, uses_drive, message = MUTATIONS[name]
    if uses_drive:
        request.getfixturevalue("streaming")
    # A wait for any later copy would cover the slabs too.
    force(1 if mutate is use_slabs_at_once else 0.2, 0.7)
    with pytest.MonkeyPatch.context() as patch:
        mutate(patch)
        with pytest.raises(UnorderedError, match=message):
            offload.load(llama, dtype=torch.float32).generate(token_ids(), max_new_tokens=3)
    forgive(standin)


def test_reading_an_input_before_it_has_arrived_gives_no_number(
    standin, force, monkeypatch, llama, reference
):
    force(0, 0)
    model, ids = offload.load(llama, dtype=torch.float32), token_ids()
    assert relative_error(model(ids).logits, reference(ids).logits) < 1e-5
    mlp, x = model.model.layers[0].mlp, torch.ones(1, 64, device=standin.device)
    mlp.up_proj(x)
    monkeypatch.setattr(Exchange, "wait", lambda _: None)
    assert mlp.gate_proj(x + 1).isnan().all()


def test_a_copy_into_new_vram_must_wait_for_its_last_owner(standin):
    torch.ones(8, device=standin.device).neg()
    memory = torch.empty(8, dtype=torch.uint8, device=standin.device)
    with pytest.raises(UnorderedError, match="COPY lane writes"):
        standin.upload([memory], [torch.ones(8, dtype=torch.uint8)], is_pinned=False)
    standin.upload([standin.allocate(8)], [torch.ones(8, dtype=torch.uint8)], is_pinned=False)


def test_a_dropped_model_waits_for_its_copies(standin, force, monkeypatch, llama):
    def drop_ring_with_copies_in_flight(drain):
        model = offload.load(llama, dtype=torch.float32)
        model.generate(token_ids(), max_new_tokens=3)
        monkeypatch.setattr(standin, "drain", drain)
        runtime_of(model).parts.gpu.vram.tier.staging_ring.close()
        monkeypatch.delattr(standin, "drain")
        return standin.faults

    force(0, 1)
    assert not drop_ring_with_copies_in_flight(standin.drain)
    assert "freed while a copy" in drop_ring_with_copies_in_flight(lambda: None)[0]
    forgive(standin)


def test_pages_are_not_released_while_pinned(standin):
    arena = Arena(4096)
    standin.pin(arena.address, 4096)
    with pytest.raises(UnorderedError, match="released while"):
        arena.release()
    standin.unpin(arena.address)
    arena.release()


def test_it_refuses_what_cuda_would(standin):
    there, here = torch.ones(3, device=standin.device), torch.ones(3)
    assert (there + torch.tensor(2.0)).tolist() == [3, 3, 3]
    for mix in (torch.add, torch.dot, lambda *both: torch.cat(both), lambda a, b: b.add_(a)):
        with pytest.raises(MixedDevicesError):
            mix(there, here)
    with pytest.raises(UnorderedError, match="not in one pinned range"):
        there.copy_(here, non_blocking=True)
    standin.taken = standin.capacity - 1000
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(10**5, device=standin.device)


def test_its_allocator_keeps_a_segment_until_all_of_it_is_free(standin):
    standin.allocate(2**20)
    assert standin.cached_bytes() == 2**20
    half = standin.allocate(2**19)
    standin.release_cached()
    assert standin.allocator.reserved == 2**20
    del half
    standin.capacity = 2**21
    whole = standin.allocate(2**21)  # which has the cache emptied first
    assert standin.allocator.reserved == whole.nbytes
