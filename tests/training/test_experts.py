"""A layer of experts is one autograd function, with the gradients of the model's own code."""

from functools import cache
from unittest import mock

import pytest
import torch
from support.expert_training import adapted, assert_close, gradients_of, require_grouped
from support.mixed_types import with_low_bit_experts
from support.mixtures import write_mixture
from support.tiny import relative_error
from support.training import (
    FLOAT32,
    assert_same_weights,
    batch,
    ours,
    plain,
    torchs,
    train,
    values_of,
)

import offload
from offload.base.errors import UsageError
from offload.engine.runtime import runtime_of
from offload.kernels import mixture_training
from offload.tensor import trained_experts
from offload.training import paged_adapters
from offload.training import runner as training_runner
from offload.training.blocks import Saving

QUICK = ["qwen3_moe", "gpt_oss", "llama4_text", "qwen3_5_moe_text"]
OTHERS = [
    "nemotron_h",
    "afmoe",
    "deepseek_v3",
    "granitemoe",
    "jamba",
    "minimax_m2",
    "phimoe",
    "qwen3_next",
]
NAMES = [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}

    def find(name):
        if name not in folders:
            write_mixture(folders.setdefault(name, tmp_path_factory.mktemp(name)), name, experts=6)
        return folders[name]

    return find


@pytest.fixture
def grouped_only(monkeypatch):
    require_grouped(monkeypatch)


@pytest.mark.usefixtures("grouped_only")
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("name", NAMES)
def test_the_gradients_are_those_of_the_models_own_code(
    name, method, folder_of, slots, monkeypatch
):
    slots(4)
    monkeypatch.setattr(trained_experts, "_GATE_ELEMENTS", 1000)
    models = offload.load(folder_of(name), train=True, **FLOAT32), plain(folder_of(name))
    found, wanted = (gradients_of(adapted(each) if method == "lora" else each) for each in models)
    assert_close(found, wanted)


@pytest.mark.usefixtures("grouped_only")
@pytest.mark.parametrize("method", ["lora", "full"])
def test_experts_that_no_token_chose_get_no_gradient(method, folder_of):
    folder = folder_of("qwen3_moe")
    models = offload.load(folder, train=True, **FLOAT32), plain(folder)
    models = [adapted(each, ("down_proj",)) if method == "lora" else each for each in models]
    found = []
    for model in models:
        model(input_ids=torch.tensor([[5]])).logits.square().sum().backward()
        stacks = [each for name, each in model.named_parameters() if "experts" in name]
        found.append([torch.tensor(e.grad.tolist()) for e in stacks if e.requires_grad])
    for each, wanted in zip(*found, strict=True):
        assert torch.equal(each == 0, wanted == 0)
        assert relative_error(each, wanted) < 1e-4


@pytest.mark.usefixtures("grouped_only")
@pytest.mark.parametrize("least_paged", [1, 2**40], ids=["paged", "plain"])
def test_a_factor_that_changes_before_backward_is_refused(least_paged, folder_of, monkeypatch):
    monkeypatch.setattr(paged_adapters, "LEAST_PAGED_ELEMENTS", least_paged)
    model = adapted(offload.load(folder_of("qwen3_moe"), train=True, **FLOAT32))
    loss = model(**batch(0)).loss
    with torch.no_grad():
        next(each for each in model.parameters() if each.requires_grad).mul_(2)
    with pytest.raises(UsageError, match="changed since the forward pass"):
        loss.backward()


@pytest.mark.usefixtures("grouped_only")
@pytest.mark.parametrize("method", ["lora", "full"])
def test_asking_for_an_inputs_gradient_leaves_those_of_the_weights(method, folder_of, monkeypatch):
    monkeypatch.setattr(paged_adapters, "LEAST_PAGED_ELEMENTS", 1)
    folder = folder_of("qwen3_moe")
    models = offload.load(folder, train=True, **FLOAT32), plain(folder)
    x, found = torch.randn(1, 5, 64, requires_grad=True), []
    for model in (adapted(each) if method == "lora" else each for each in models):
        found += torch.autograd.grad(model(inputs_embeds=x).logits.square().sum(), x)
        model(inputs_embeds=x).logits.sum().backward(inputs=[x])
        assert [name for name, each in model.named_parameters() if each.grad is not None] == []
    assert relative_error(*found) < 1e-4


@cache
def trained_by_torch(folder):
    return train(model := adapted(plain(folder)), torchs, steps=4), model


@pytest.mark.usefixtures("grouped_only")
@pytest.mark.parametrize(
    ("count", "room"), [(3, 0), *(pytest.param(n, 10**9, marks=pytest.mark.slow) for n in (0, 100))]
)
def test_a_hybrids_updates_are_those_of_peft(count, room, folder_of, slots, page_room, monkeypatch):
    monkeypatch.setattr(paged_adapters, "LEAST_PAGED_ELEMENTS", 1)
    slots(count)
    page_room(room)
    losses, reference = trained_by_torch(folder := folder_of("qwen3_5_moe_text"))
    model = adapted(offload.load(folder, train=True, **FLOAT32))
    torch.testing.assert_close(train(model, ours, steps=4), losses, atol=1e-4, rtol=0)
    assert_same_weights(model, reference, 1e-4)


@pytest.mark.usefixtures("grouped_only")
@pytest.mark.parametrize(("name", "dtype"), [("gpt_oss", "float32"), ("qwen3_moe", "bfloat16")])
def test_no_budget_changes_a_bit(name, dtype, folder_of, slots, page_room, monkeypatch):
    monkeypatch.setattr(paged_adapters, "LEAST_PAGED_ELEMENTS", 1)
    found = []
    for count, room, keeps in ((100, 10**9, True), (3, 0, False), (0, 0, True)):
        slots(count)
        page_room(room)
        saving = Saving(True, keeps, keeps)
        monkeypatch.setattr(training_runner, "choose_saving", lambda *_, saving=saving: saving)
        model = adapted(offload.load(folder_of(name), train=True, dtype=getattr(torch, dtype)))
        train(model, ours, steps=2)
        found.append(values_of(model))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=0, rtol=0)


@pytest.mark.usefixtures("grouped_only")
def test_an_adapter_can_be_disabled_and_autocast_changes_nothing_else(folder_of):
    folder, inputs = folder_of("qwen3_moe"), batch(0)
    model, reference = adapted(offload.load(folder, **FLOAT32)), adapted(plain(folder))
    with torch.no_grad():
        assert relative_error(model(**inputs).logits, reference(**inputs).logits) < 1e-5
        with model.disable_adapter(), reference.disable_adapter():
            assert relative_error(model(**inputs).logits, reference(**inputs).logits) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**inputs).loss
    loss.backward()
    assert abs(loss - reference(**inputs).loss) < 0.05


def test_two_adapters_at_once_take_the_models_own_code(folder_of):
    found = []
    for load in (lambda folder: offload.load(folder, **FLOAT32), plain):
        model = adapted(load(folder_of("qwen3_moe")))
        model.add_adapter("other", model.peft_config["default"])
        model.base_model.set_adapter(["default", "other"])
        found.append(gradients_of(model))
    assert_close(*found)


@pytest.mark.usefixtures("grouped_only")
@pytest.mark.parametrize("count", [0, 4])
def test_a_gate_without_a_kernel_is_the_models_own(count, tmp_path, slots):
    write_mixture(tmp_path, "mixtral", experts=4, layers=2, hidden_act="mish")
    slots(count)
    models = offload.load(tmp_path, **FLOAT32), plain(tmp_path)
    assert_close(*(gradients_of(adapted(each)) for each in models))


@pytest.mark.parametrize(
    ("keeps", "tile", "reads"), [(True, None, 2), (False, None, 3), (True, 8, 2)]
)
def test_an_expert_whose_results_are_kept_is_read_once_in_each_direction(
    keeps, tile, reads, folder_of, slots, monkeypatch
):
    slots(2)
    saving = Saving(True, tile=tile, experts=keeps)
    monkeypatch.setattr(training_runner, "choose_saving", lambda *_: saving)
    model = adapted(offload.load(folder_of("qwen3_5_moe_text"), **FLOAT32))
    assert_close(gradients_of(model), gradients_of(adapted(plain(folder_of("qwen3_5_moe_text")))))
    before = offload.stats(model).experts.uses
    loss = model(**batch(0)).loss
    forward = offload.stats(model).experts.uses - before
    loss.backward()
    assert offload.stats(model).experts.uses - before == reads * forward


def test_backward_reads_ahead_what_the_earlier_layer_needs_and_nothing_else(folder_of, slots):
    slots(8)
    model = adapted(offload.load(folder_of("qwen3_moe"), **FLOAT32))
    counts = runtime_of(model).parts.mixture.ram.cache.counts
    loss = model(**batch(0, size=1, length=6)).loss
    before = counts.prefetches, counts.right_prefetches
    loss.backward()
    assert counts.prefetches - before[0] == counts.right_prefetches - before[1] > 0


@pytest.mark.usefixtures("grouped_only")
def test_packed_experts_of_mixed_types_give_the_gradients_of_their_values(tmp_path):
    models = (adapted(offload.load(each, **FLOAT32)) for each in with_low_bit_experts(tmp_path)[:2])
    assert_close(*(gradients_of(each) for each in models))


@pytest.mark.parametrize("count", [0, 4])
def test_a_pass_that_fails_within_the_core_leaves_the_next_one_right(count, tmp_path, slots):
    write_mixture(tmp_path, "mixtral", experts=4, layers=2, hidden_act="mish")
    slots(count)
    model = adapted(offload.load(tmp_path, **FLOAT32))
    wanted, loss = gradients_of(model), model(**batch(0)).loss
    failing = mock.patch.object(mixture_training, "_run_gate", side_effect=KeyboardInterrupt)
    with failing, pytest.raises(KeyboardInterrupt):
        loss.backward()
    model.zero_grad()
    assert_close(gradients_of(model), wanted, tolerance=0)
