"""Mixtures that train on the GPU, with their experts on any tier, against plain torch and PEFT."""

import random

import pytest
import torch
from support.expert_training import adapted, assert_close, gradients_of, require_grouped
from support.mixed_types import with_low_bit_experts
from support.mixtures import write_mixture
from support.training import FLOAT32, assert_same_weights, batch, ours, plain, torchs, train

import offload
from offload.experts import gpu_training
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.memory.paging import pager
from offload.training import paged_adapters
from offload.training import runner as training_runner
from offload.training.blocks import Saving
from offload.training.needs import TrainingNeeds


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def grouped_only(monkeypatch):
    require_grouped(monkeypatch)
    monkeypatch.setattr(pager, "PAGE_BYTES", 65536)


@pytest.fixture
def place(gpu, monkeypatch, slots):
    """Sets the experts' slots in VRAM and in RAM. Unless all are `copied`, random ones are."""
    slabs = ExpertNeeds.slabs

    def place(in_vram, in_ram, copied=False):
        rng = random.Random(0)

        def count_to_copy(_costs, _present, others):
            return len(others) if copied else rng.randint(0, len(others)), 0

        slots(in_ram)
        monkeypatch.setattr(ExpertNeeds, "slabs", lambda *a: min(in_vram, slabs(*a)))
        monkeypatch.setattr(gpu_training, "count_to_copy", count_to_copy)

    return place


def recompute(monkeypatch, saving):
    monkeypatch.setattr(training_runner, "choose_saving", lambda *_: saving)


@torch.no_grad()
def copy_adapters(model, reference):
    """PEFT draws the factors of a model that is on the GPU there."""
    for own, other in zip(model.parameters(), reference.parameters(), strict=True):
        if other.requires_grad:
            own.copy_(other)


def adapted_pair(folder, **options):
    model, reference = adapted(offload.load(folder, **FLOAT32 | options)), adapted(plain(folder))
    copy_adapters(model, reference)
    return model.train(), reference


@pytest.mark.parametrize(
    ("in_vram", "in_ram"), [(100, 0), (3, 100), (0, 5), slow(1, 0), slow(0, 0), slow(12, 5)]
)
def test_loras_gradients_in_every_placement(gpu, place, mixture, in_vram, in_ram):
    place(in_vram, in_ram)
    model, reference = adapted_pair(mixture[0])
    assert model.device == gpu.device
    assert_close(gradients_of(model), gradients_of(reference))


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text", "nemotron_h", "qwen3_5_moe_text"])
@pytest.mark.slow
def test_other_layouts(place, tmp_path, name, method):
    write_mixture(tmp_path, name, experts=6)
    place(3, 100)
    if method == "lora":
        model, reference = adapted_pair(tmp_path)
    else:
        model, reference = offload.load(tmp_path, train=True, **FLOAT32), plain(tmp_path)
    assert_close(gradients_of(model), gradients_of(reference))


@pytest.mark.slow
def test_packed_experts_have_the_gradients_of_their_values(place, tmp_path):
    packed, unpacked = with_low_bit_experts(tmp_path)
    reference = adapted(offload.load(unpacked, device="cpu", **FLOAT32)).train()
    place(3, 100)
    model = adapted(offload.load(packed, **FLOAT32)).train()
    copy_adapters(model, reference)
    assert_close(gradients_of(model), gradients_of(reference))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cpu_takes_its_share_in_16_bits(place, mixture, dtype):
    place(3, 100)
    found, wanted = map(gradients_of, adapted_pair(mixture[0], dtype=dtype))
    found, wanted = (
        torch.cat([e.flatten() for e in [*own.values()][1:]]) for own in (found, wanted)
    )
    assert (found - wanted).norm() < 0.2 * wanted.norm()  # Some tokens choose other experts.


@pytest.mark.parametrize("keeps", [True, slow(False)])
def test_paged_factors_get_pefts_updates(place, mixture, monkeypatch, vram_room, keeps):
    monkeypatch.setattr(paged_adapters, "LEAST_PAGED_ELEMENTS", 1)
    recompute(monkeypatch, Saving(True, keeps, keeps))
    vram_room(100_000)
    place(4, 100)
    model, reference = adapted_pair(mixture[0])
    found, wanted = train(model, ours, 2), train(reference, torchs, 2)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert_same_weights(model, reference, 1e-4)


@pytest.mark.parametrize("vram", [10**9, 1_500_000, slow(0)])
def test_the_gradients_of_trained_experts(gpu, mixture, vram_room, vram):
    vram_room(vram)
    model = offload.load(mixture[0], train=True, **FLOAT32)
    assert_close(gradients_of(model), gradients_of(plain(mixture[0])))
    assert not hasattr(gpu, "kernels") or gpu.kernels["train_outer"]


def test_a_large_state_leaves_the_frozen_experts_their_slots(standin, mixture, monkeypatch):
    pages = TrainingNeeds.pages
    monkeypatch.setattr(TrainingNeeds, "pages", lambda *a: [*pages(*a)[:-1], 10**8])
    model = adapted(base := offload.load(mixture[0], gpu="16MB", **FLOAT32)).train()
    model(**batch(0)).loss.backward()
    experts = offload.stats(base).experts
    assert experts.vram_hits == experts.uses > 0
    assert standin.peak <= 16e6


def counts_of_a_step(card, model, length):
    """Returns the second step's launches of offload's kernels, and its waits in backward."""
    for seed in range(2):
        card.kernels.clear()
        loss = model(**batch(seed, length=length)).loss
        before = card.draining_waits
        loss.backward()
    own = sum(count for name, count in card.kernels.items() if name.startswith("train_"))
    return own, card.draining_waits - before


@pytest.mark.parametrize("method", ["lora", "full"])
def test_launches_do_not_grow_with_the_experts(standin, tmp_path, monkeypatch, method):
    recompute(monkeypatch, Saving(True, True, True))
    found = []
    for experts in (4, 24):
        write_mixture(folder := tmp_path / str(experts), "qwen3_moe", experts, layers=2)
        model = offload.load(folder, train=method == "full", **FLOAT32)
        model = adapted(model).train() if method == "lora" else model
        found.append(counts_of_a_step(standin, model, 12))
    assert found[0] == found[1]
    assert found[0][0] == 2 * {"lora": 5 + 11, "full": 2 + 4}[method]


def test_backward_finds_the_next_layers_experts_on_their_way(standin, place, mixture, monkeypatch):
    """VRAM can lend a layer's slots. Only the last layer's backward has no layer before it."""
    recompute(monkeypatch, Saving(True, True, True))
    place(16, 100, copied=True)
    model, lacking = adapted(offload.load(mixture[0], **FLOAT32)).train(), []
    choose = gpu_training.GpuTraining._choose_for_cpu

    def watched(own, layer, work, counts, present, others, room):
        lacking.append(len(others))
        return choose(own, layer, work, counts, present, others, room)

    monkeypatch.setattr(gpu_training.GpuTraining, "_choose_for_cpu", watched)
    assert counts_of_a_step(standin, model, 24)[1] == 1  # for the loss's gradient to cross
    assert lacking[-3:] == [0, 0, 0]
    assert offload.stats(model).link_bytes > 0
