"""Training with the activations on the GPU, and the state on any tier."""

import pytest
import torch
from support.tiny import write_tiny
from support.training import (
    FLOAT32,
    assert_same_weights,
    batch,
    ours,
    plain,
    torchs,
    train,
    with_lora,
)

import offload
from offload.memory import pages
from offload.memory.pages import Pager
from offload.training import logits


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", 16384)
    monkeypatch.setattr(logits, "SLICE_BYTES", 4096)
    monkeypatch.setattr(logits, "_LEAST_SLICE", 128)


@pytest.fixture
def vram_room(monkeypatch):
    plan = Pager.plan

    def hold(length):
        monkeypatch.setattr(
            Pager, "plan", lambda p, wanted, room: plan(p, wanted, min(room, length))
        )

    return hold


@pytest.mark.parametrize(
    ("kind", "vram", "ram", "make"),
    [
        ("dense", 10**9, 0, ours),
        ("dense", 200_000, 400_000, ours),
        ("dense", 0, 0, torchs),
        ("moe", 2_000_000, 2_000_000, ours),
        ("lora", 0, 0, ours),
    ],
)
def test_the_updates_are_torchs(kind, vram, ram, make, gpu, llama, mixture, vram_room, page_room):
    vram_room(vram)
    page_room(ram)
    folder = mixture[0] if kind == "moe" else llama
    models = [offload.load(folder, train=True, **FLOAT32), plain(folder)]
    assert models[0].device == gpu.device
    model, reference = map(with_lora, models) if kind == "lora" else models
    for own, other in zip(model.parameters(), reference.parameters(), strict=True):
        if kind == "lora" and other.requires_grad:  # PEFT drew it on the GPU
            own.data.copy_(other)
    found, wanted = (
        train(model, make, 2, 1 + (kind == "dense")),
        train(reference, torchs, 2, 1 + (kind == "dense")),
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert_same_weights(model, reference, 3e-4)
    assert bool(offload.stats(model).bytes_written) == (vram < 10**9)


def test_state_leaves_vram_and_a_checkpoint_holds_all_of_it(gpu, llama, vram_room, tmp_path):
    def run(model, optimizer, step):
        model(**batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = (offload.load(llama, train=True, **FLOAT32) for _ in range(2))
    optimizer, other = ours(first), ours(second)
    run(first, optimizer, 0)
    (checkpoints := offload.Checkpoints(tmp_path, first, optimizer)).save(1)
    checkpoints.wait()
    vram_room(100_000)
    run(first, optimizer, 1)
    assert offload.Checkpoints(tmp_path, second, other).resume() == {"step": 1}
    run(second, other, 1)
    assert_same_weights(first, second, 1e-5)


def test_the_gpu_budget_holds(standin, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", 2**18)
    write_tiny(tmp_path, intermediate_size=4000)
    model = offload.load(tmp_path, train=True, gpu="16MB", **FLOAT32)
    train(model, ours, steps=2, accumulation=1)
    assert 8e6 < standin.peak <= 16e6
