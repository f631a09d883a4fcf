"""Scratch space on several drives, and checkpoints with a mirror."""

import errno
import os
import shutil

import pytest
import torch
from support.tiny import token_ids
from support.training import FLOAT32, assert_same_weights, batch, ours, plain, torchs, train

import offload
from offload.engine.runtime import runtime_of
from offload.loading import mirroring
from offload.machine.probes.training import DriveRates
from offload.memory.paging import pager, stripes
from offload.storage.mirrors import Drive, Mirrors


@pytest.fixture
def drives(tmp_path, monkeypatch, page_room):
    """Two folders, of which the second is said to be three times as fast."""
    page_room(0)
    monkeypatch.setattr(pager, "PAGE_BYTES", 16384)
    rates = {tmp_path / "a": DriveRates(2e9, 1e9), tmp_path / "b": DriveRates(6e9, 3e9)}
    monkeypatch.setattr(stripes, "drive_rates", rates.__getitem__)
    return [*rates]


def stripes_of(model):
    return [*runtime_of(model).parts.paging.pager.stripes.by_file.values()]


def test_state_is_striped_by_rate_and_the_updates_are_torchs(drives, llama):
    model, reference = offload.load(llama, train=True, scratch=drives, **FLOAT32), plain(llama)
    optimizer = ours(model)
    torch.testing.assert_close(train(model, lambda _: optimizer), train(reference, torchs))
    assert_same_weights(model, reference)
    slow, fast = stripes_of(model)
    assert fast.used / slow.used == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("fault", ["lost", "full"])
def test_a_bad_stripe_is_named_and_the_checkpoint_stays_whole(
    fault, drives, llama, tmp_path, monkeypatch
):
    def run(model, optimizer, step, size=2):
        model(**batch(step, size)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def refuse(descriptor, *_):
        if descriptor == stripe.file.descriptor:
            raise OSError(errno.ENOSPC, "")

    first, second = (offload.load(llama, train=True, scratch=drives, **FLOAT32) for _ in range(2))
    optimizer, reference = ours(first), plain(llama)
    run(first, optimizer, 0)
    (checkpoints := offload.Checkpoints(tmp_path / "saved", first, optimizer)).save(1)
    checkpoints.wait()
    stripe = stripes_of(first)[1]
    with monkeypatch.context() as patch:
        if fault == "lost":
            os.ftruncate(stripe.file.descriptor, 0)
        else:
            stripe.file.size = 0
            patch.setattr(os, "posix_fallocate", refuse)
        with pytest.raises(offload.OffloadError, match=f"scratch file in {drives[1]}"):
            run(first, optimizer, 1, size=8)
    assert offload.Checkpoints(tmp_path / "saved", second, ours(second)).resume() == {"step": 1}
    run(reference, ours(reference), 0)
    assert_same_weights(second, reference)


def test_mirrors_take_turns_by_rate():
    mirrors = Mirrors([("slow", Drive(1)), ("fast", Drive(3))])
    turns = [mirrors.choose(10) for _ in range(40)]
    assert all(turns[at : at + 4].count("slow") == 1 for at in range(0, 40, 4))


def test_a_mirror_shares_the_reads(llama, reference, streaming, tmp_path, monkeypatch):
    monkeypatch.setattr(mirroring, "PROBE_SECONDS", 0.01)
    shutil.copy(llama / "model.safetensors", tmp_path)
    model, ids = offload.load(llama, mirror=tmp_path, **FLOAT32), token_ids(1, 5)
    torch.testing.assert_close(model(ids).logits, reference(ids).logits)
    (_, own), (_, other) = runtime_of(model).parts.files[0].mirrors.copies
    assert other.busy_seconds == pytest.approx(own.busy_seconds, rel=0.2)
    os.truncate(tmp_path / "model.safetensors", 100)
    with pytest.raises(offload.CheckpointError, match=f"{tmp_path}.* changed while it was in use"):
        model(ids)


def test_a_mirror_that_is_not_a_copy_is_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(mirroring, "PROBE_SECONDS", 0.01)
    with pytest.raises(offload.CheckpointError, match=r"has no model\.safetensors"):
        offload.load(llama, mirror=tmp_path)
    copy = shutil.copy(llama / "model.safetensors", tmp_path)
    offload.close(offload.load(llama, mirror=[copy]))
    with open(copy, "r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(b"stale")
    with pytest.raises(offload.CheckpointError, match="differs"):
        offload.load(llama, mirror=tmp_path)
    with pytest.raises(offload.OffloadError, match="does not go with quantize"):
        offload.load(llama, mirror=tmp_path, quantize="q8_0")
