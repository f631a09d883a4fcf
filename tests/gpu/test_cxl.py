"""The GPU copies from the CXL tier, whose node is made up."""

import pytest
import torch
from support.far_node import FarNode
from support.tiny import token_ids

import offload
from offload.engine.runtime import runtime_of
from offload.machine.rates import CxlRates
from offload.tensor import weight


@pytest.mark.parametrize("is_movable", [False, True])
def test_the_tier_is_pinned_unless_that_would_move_its_pages(
    is_movable, standin, force, medium, monkeypatch, caplog
):
    far, pin, ids = FarNode(monkeypatch), standin.pin, token_ids(1, 4)
    far.rates = CxlRates(40e9, 20e9, 55e9)

    def pin_and_move(address, length):
        far.slabs -= {slab for slab in far.slabs if address - 2**21 < slab < address + length}
        return pin(address, length)

    if is_movable:
        monkeypatch.setattr(standin, "pin", pin_and_move)
    wanted = offload.load(medium, gpu=0, cxl=0, dtype=torch.float32)(ids).logits
    force(resident=0, streamed=1)
    monkeypatch.setattr(weight, "UNIT_BYTES", 2**20)
    model = offload.load(medium, dtype=torch.float32)
    parts = runtime_of(model).parts
    governor, residency = parts.governor, parts.stream.residency
    for claim in (0, governor.room_for(far) - 90 * 10**6):
        governor.claim(far, claim, "The test")
        torch.testing.assert_close(
            model(ids.to(model.device)).logits.cpu(), wanted, atol=1e-4, rtol=0
        )
        kept = [unit for unit in parts.stream.units if unit.resident_slot is not None]
        units = [u for u in kept if far.has(u.address)]
        assert sum(unit.size for unit in units) > 20 * 10**6
        assert {residency.is_pinned(unit.address) for unit in units} == {not is_movable}
    assert ("--no-movable" in caplog.text) == is_movable
