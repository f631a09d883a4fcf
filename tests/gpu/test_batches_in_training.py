"""Packed rows, and passes in lockstep, with the activations on the GPU."""

from functools import partial

import pytest
import torch
import transformers
from support.tiny import token_ids, write_tiny
from support.training import FLOAT32, plain

import offload
from offload.memory.paging import pager
from offload.training.packing import attention
from offload.training.steps.holding import Holding
from offload.training.steps.lockstep import BlockByBlock


def test_packed_passes_in_lockstep_give_the_gradients_of_plain_torch(
    gpu, tmp_path, page_room, monkeypatch
):
    plan = pager.Pager.plan
    monkeypatch.setattr(pager.Pager, "plan", lambda own, wanted, _: plan(own, wanted, 0))
    monkeypatch.setattr(pager, "PAGE_BYTES", 16384)
    monkeypatch.setattr(attention, "LEAST_BAND", 4)
    page_room(0)
    write_tiny(tmp_path, "mistral", sliding_window=6)
    model, reference = offload.load(tmp_path, train=True, **FLOAT32), plain(tmp_path)
    assert model.device == gpu.device
    passes = [[token_ids(1, n, n) for n in lengths] for lengths in ((3, 17), (9, 2, 5))]
    collate = transformers.DataCollatorWithFlattening()

    def loss_of(parts):
        row = collate([{"input_ids": each[0].tolist()} for each in parts])
        scored = sum(each.numel() - 1 for each in parts)
        return model(**{name: each.to(gpu.device) for name, each in row.items()}).loss * scored

    with torch.no_grad():  # The model's trial with packed rows comes before the lockstep.
        loss_of(passes[0])
    together = BlockByBlock(model, Holding(pages=10**6))
    found = together.backward([partial(loss_of, each) for each in passes], 20)
    parts = (each for own in passes for each in own)
    (wanted := sum(reference(e, labels=e).loss * (e.numel() - 1) for e in parts)).backward()
    assert found == pytest.approx(wanted.item(), rel=1e-4)
    for own, other in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(
            torch.tensor(own.grad.tolist()), other.grad, atol=2e-4, rtol=1e-3
        )
