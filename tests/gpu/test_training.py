"""Training with the activations on the GPU, and the state on any tier."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from support.standin.order import UnorderedError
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
from support.vram import forgive

import offload
from offload.engine.runtime import runtime_of
from offload.memory.paging import page_link, pager
from offload.memory.paging.page import Role
from offload.memory.paging.paged_array import PagedArray
from offload.training import logits
from offload.training import runner as training_runner
from offload.training.blocks import Saving
from offload.training.optimizers import adamw, split


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(pager, "PAGE_BYTES", 16384)
    monkeypatch.setattr(logits, "SLICE_BYTES", 4096)
    monkeypatch.setattr(logits, "LEAST_SLICE_ROWS", 128)


@pytest.mark.parametrize(
    ("kind", "vram", "ram", "make"),
    [
        ("dense", 10**9, 200_000, ours),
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


def waits_of_a_step(card, model):
    """Returns all waits and the draining ones, from backward to the update, with two batches."""
    optimizer, card.haste = ours(model), 0
    for step in range(3):
        waits = torch.zeros(2)

        def counted(action, waits=waits):
            before = torch.tensor([card.host_waits, card.draining_waits])
            action()
            waits += torch.tensor([card.host_waits, card.draining_waits]) - before

        for part in range(2):
            counted(model(**batch(step + part)).loss.backward)
        counted(optimizer.step)
        optimizer.zero_grad()
    return waits.tolist()


@pytest.mark.parametrize("tier", ["VRAM", "RAM", "drive"])
def test_gradients_leave_without_a_wait_for_each_page(
    standin, llama, vram_room, page_room, monkeypatch, tier
):
    """Each backward waits for the loss's gradient to cross and for the embedding's rows, and the
    step for the norm. The drive's ring must also wait for copies, but some pages behind the GPU."""
    vram_room(10**9 if tier == "VRAM" else 0)
    page_room(10**9 if tier == "RAM" else 0)
    monkeypatch.setattr(training_runner, "choose_saving", lambda *_: Saving(recomputes=True))
    waits, draining = waits_of_a_step(standin, offload.load(llama, train=True, **FLOAT32))
    assert draining <= 5
    assert waits <= {"VRAM": 5, "RAM": 7, "drive": 80}[tier]


@pytest.mark.parametrize("skipped", [None, "hold", "wait"])
def test_a_page_can_be_used_as_soon_as_it_has_left(standin, llama, monkeypatch, skipped):
    """Without either kind of waiting, the stand-in objects or gives no number."""
    model, standin.haste = offload.load(llama, train=True, **FLOAT32), 0
    array = PagedArray(runtime_of(model).parts.paging.pager, (64, 64), Role.GRADIENTS)
    values = torch.randn(64 * 64)

    def use():
        array.write(0, values.to(standin.device))
        on_gpu = array.read(0, len(values), torch.float32, standin.device)
        array.write(0, -on_gpu)
        assert torch.equal(array.read(0, len(values), torch.float32, values.device), -values)

    if skipped is None:
        return use()
    with monkeypatch.context() as patch:
        patch.setattr(page_link._Copies, skipped, lambda *_: None)
        with pytest.raises(UnorderedError if skipped == "hold" else AssertionError):
            use()
    return forgive(standin)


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


@pytest.mark.parametrize("vram", [0, 400_000])
def test_updates_are_split_between_the_cpu_and_the_gpu(vram, gpu, llama, vram_room, monkeypatch):
    vram_room(vram)
    monkeypatch.setattr(split.UpdateSplit, "observed_rate", lambda _: 5e7)
    monkeypatch.setattr(split, "assumed_cpu_rate", lambda _: 5e7)
    devices, update = Counter(), adamw.update
    monkeypatch.setattr(
        adamw, "update", lambda *a: (devices.update([a[1].device] * (a[1].ndim > 1)), update(*a))
    )
    model, reference = offload.load(llama, train=True, **FLOAT32), plain(llama)
    torch.testing.assert_close(
        train(model, ours, 3, 1), train(reference, torchs, 3, 1), atol=1e-4, rtol=0
    )
    assert_same_weights(model, reference, 3e-4)
    assert 0.2 < devices[gpu.device] / devices.total() < 0.8


def test_a_long_sequence_is_tiled_and_its_results_wait_on_the_drive(
    gpu, llama, vram_room, page_room, monkeypatch
):
    vram_room(0)
    page_room(0)
    monkeypatch.setattr(training_runner, "with_tile", lambda _, own, __: replace(own, tile=8))
    monkeypatch.setattr(training_runner, "choose_saving", lambda *_: Saving(True, True, True, 8))
    model, reference = offload.load(llama, train=True, **FLOAT32), plain(llama)
    torch.testing.assert_close(
        train(model, ours, 2, 1), train(reference, torchs, 2, 1), atol=1e-4, rtol=0
    )
    assert_same_weights(model, reference, 3e-4)


@pytest.mark.parametrize("name", ["GaLore", "APOLLO", "ZerothOrder"])
def test_the_smaller_optimizers_do_as_on_the_cpu(name, gpu, llama, vram_room):
    vram_room(300_000)
    models = [offload.load(llama, train=True, gpu=size, **FLOAT32) for size in (None, 0)]
    for model in models:
        options = {"lr": 1e-4} if name == "ZerothOrder" else {"rank": 4, "eps": 1e-4}
        optimizer = getattr(offload, name)(model, **options)

        def loss_of(model=model):
            loss = model(**batch(0)).loss
            return (loss.backward() if loss.requires_grad else None) or loss

        for _ in range(2):
            optimizer.step(loss_of)
            optimizer.zero_grad()
    assert_same_weights(*models, 1e-4)


def test_the_gpu_budget_holds(standin, tmp_path, monkeypatch):
    monkeypatch.setattr(pager, "PAGE_BYTES", 2**18)
    write_tiny(tmp_path, intermediate_size=4000)
    model = offload.load(tmp_path, train=True, gpu="16MB", **FLOAT32)
    train(model, ours, steps=2, accumulation=1)
    assert 8e6 < standin.peak <= 16e6


def gradients(model, inputs, dtype=None):
    with torch.autocast(model.device.type, dtype, enabled=dtype is not None):
        loss = model(**inputs).loss
    loss.backward()
    found = [each.grad for each in model.parameters() if each.requires_grad]
    return loss.item(), torch.cat([torch.tensor(each.tolist()).flatten() for each in found])


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(
    ("dtype", "saving"),
    [
        (torch.bfloat16, Saving()),
        (torch.bfloat16, Saving(recomputes=True)),
        (torch.bfloat16, Saving(True, True, True, 8)),
        (torch.float16, Saving(recomputes=True)),
    ],
)
def test_gradients_in_16_bits(gpu, llama, monkeypatch, dtype, saving, is_padded):
    """A block must be recomputed with the attention kernel that its forward took."""
    monkeypatch.setattr(
        training_runner, "with_tile", lambda _, own, __: replace(own, tile=saving.tile)
    )
    monkeypatch.setattr(training_runner, "choose_saving", lambda *_: saving)
    inputs = batch(0)
    if is_padded:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][1, -4:], inputs["labels"][1, -4:] = 0, -100
    loss, found = gradients(offload.load(llama, train=True, dtype=dtype), inputs)
    wanted_loss, wanted = gradients(plain(llama), inputs)
    assert loss == pytest.approx(wanted_loss, rel=0.01)
    assert (found - wanted).norm() < 0.05 * wanted.norm()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("kind", ["dense", "moe", "lora", "qlora"])
def test_training_in_bfloat16(kind, gpu, llama, mixture, monkeypatch):
    monkeypatch.setattr(training_runner, "choose_saving", lambda *_: Saving(recomputes=True))
    folder, is_adapted = mixture[0] if kind == "moe" else llama, "lora" in kind
    options = {"quantize": "q8_0"} if kind == "qlora" else {}
    model = offload.load(folder, train=not is_adapted, dtype=torch.bfloat16, **options)
    assert model.device == gpu.device
    reference = plain(folder)
    if is_adapted:
        model.gradient_checkpointing_enable()
        model, reference = with_lora(model.train()), with_lora(reference)
        for own, other in zip(model.parameters(), reference.parameters(), strict=True):
            if other.requires_grad:
                own.data.copy_(other)
    found, wanted = train(model, ours, 3, 1), train(reference, torchs, 3, 1)
    torch.testing.assert_close(found, wanted, atol=0, rtol=0.01)
