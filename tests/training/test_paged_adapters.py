"""An adapter's large factors lie in pages, and train, save and resume as PEFT's own do."""

import copy
import ctypes
import json
import random

import peft
import pytest
import torch
from safetensors.torch import load_file
from support.commands import invoke
from support.mixtures import write_mixture
from support.training import (
    FLOAT32,
    assert_same_weights,
    batch,
    ours,
    plain,
    torchs,
    train,
    values_of,
    with_lora,
)

import offload
from offload.engine.runtime import runtime_of
from offload.memory.paging import pager
from offload.memory.paging.page import Access, Role
from offload.memory.paging.paged_array import PagedArray, lease_together
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.row_tables import Factor, reading_rows, rows_and_gradients
from offload.training import paged_adapters
from offload.training.needs import TrainingNeeds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TARGETS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}


@pytest.fixture(autouse=True)
def small_factors_are_paged(monkeypatch):
    monkeypatch.setattr(paged_adapters, "LEAST_PAGED_ELEMENTS", 64)
    monkeypatch.setattr(pager, "PAGE_BYTES", 4096)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    write_mixture(folder := tmp_path_factory.mktemp("mixture"), "qwen3_moe", layers=2)
    return folder


def adapted(folder, **options):
    return with_lora(offload.load(folder, **FLOAT32 | options), **TARGETS).train()


def factors_of(model):
    return {name: each for name, each in model.named_parameters() if "lora_" in name}


@pytest.mark.parametrize("spills", [False, True])
def test_training_and_saving_match_peft(spills, mixture, page_room, tmp_path):
    if spills:
        page_room(0)
    model, reference = adapted(mixture), with_lora(plain(mixture), **TARGETS)
    assert all(each.offloaded_storage.pages for each in factors_of(model).values())
    torch.testing.assert_close(train(model, ours), train(reference, torchs), atol=1e-4, rtol=0)
    assert_same_weights(model, reference, 1e-4)
    assert bool(offload.stats(model).bytes_written) == spills

    for each, name in ((model, "ours"), (reference, "theirs")):
        each.save_pretrained(tmp_path / name)
    saved, wanted = (
        load_file(tmp_path / e / "adapter_model.safetensors") for e in ("ours", "theirs")
    )
    torch.testing.assert_close(saved, wanted, atol=1e-4, rtol=0)
    assert all(each.offloaded_storage.pages for each in factors_of(model).values())

    base = offload.load(mixture, **FLOAT32)
    again = peft.PeftModel.from_pretrained(base, tmp_path / "ours", is_trainable=True)
    assert all(each.offloaded_storage.pages for each in factors_of(again).values())
    assert_same_weights(again, model, 0)


def test_widening_and_zeros_move_no_bytes(mixture, page_room):
    page_room(0)
    model = adapted(mixture, dtype=torch.bfloat16)
    reference = with_lora(plain(mixture, dtype=torch.bfloat16), **TARGETS)
    wanted = factors_of(reference)
    for name, each in factors_of(model).items():
        pages = each.offloaded_storage.pages.pages
        assert {(page.role, page.has_data) for page in pages} == {(Role.WEIGHTS, "_A" in name)}
        assert each.dtype is torch.float32
        assert torch.equal(each.read(), wanted[name])


def test_other_models_and_frozen_adapters_are_left_alone(mixture):
    model = with_lora(offload.load(mixture), inference_mode=True, **TARGETS)
    for each in (model, with_lora(plain(mixture), **TARGETS)):
        assert {type(factor) for factor in factors_of(each).values()} == {torch.nn.Parameter}


@pytest.mark.parametrize("optimizer_class", [offload.AdamW, offload.AdamW8bit])
@pytest.mark.parametrize("was_paged", [False, True])
def test_a_checkpoint_resumes(was_paged, optimizer_class, mixture, tmp_path, monkeypatch):
    """Earlier releases held the factors in memory, and so stored all of them by rows."""
    monkeypatch.setattr("offload.training.optimizers.adamw._LEAST_PACKED", 256)

    def start():
        optimizer = optimizer_class(model := adapted(mixture), lr=1e-2, eps=1e-4)
        return model, optimizer, offload.Checkpoints(tmp_path, model, optimizer)

    def step(model, optimizer, seed):
        model(**batch(seed)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with monkeypatch.context() as patch:
        if not was_paged:
            patch.setattr(paged_adapters, "LEAST_PAGED_ELEMENTS", 2**30)
        model, optimizer, checkpoints = start()
    for seed in range(2):
        step(model, optimizer, seed)
    checkpoints.save(2)
    step(model, optimizer, 2)
    checkpoints.wait()

    resumed, optimizer, checkpoints = start()
    assert checkpoints.resume() == {"step": 2}
    step(resumed, optimizer, 2)
    assert_same_weights(resumed, model, 0 if was_paged else 1e-5)


def rows_at(addresses, length):
    row = ctypes.c_float * length
    return [torch.frombuffer(row.from_address(e), dtype=torch.float32) for e in addresses.tolist()]


@pytest.mark.parametrize("spills", [False, True])
def test_tables_give_the_rows_of_factors_and_gradients(spills, mixture, page_room):
    if spills:
        page_room(0)
    model = adapted(mixture)
    train(model, ours, steps=1)  # whose update is still to be made
    parameters = [each for name, each in factors_of(model).items() if "1.mlp" in name]
    assert all(isinstance(each, OffloadedTensor) for each in parameters)
    parameters.append(torch.nn.Parameter(torch.randn(5, 7).bfloat16()))
    factors = [Factor(each, by_columns) for each in parameters for by_columns in (False, True)]

    def as_rows(factor, values):
        return (values.t() if factor.by_columns else values).float()

    with reading_rows(factors) as tables:
        lengths = [each.parameter.shape[not each.by_columns] for each in factors]
        found = [torch.stack(rows_at(*each)) for each in zip(tables, lengths, strict=True)]
    for factor, rows in zip(factors, found, strict=True):
        assert torch.equal(rows, as_rows(factor, torch.tensor(factor.parameter.tolist())))

    for _ in range(2):
        with rows_and_gradients(factors) as (tables, gradients):
            for table, gradient, length in zip(tables, gradients, lengths, strict=True):
                pairs = zip(
                    rows_at(table, length), rows_at(gradient.addresses, length), strict=True
                )
                for row, target in pairs:
                    target.copy_(row if gradient.is_blank else target + row)
        for gradient in gradients:
            if (whole := gradient.for_autograd()) is not None:
                gradient.factor.parameter.backward(whole)
    for each in parameters:
        wanted = 4 * torch.tensor(each.tolist())
        torch.testing.assert_close(torch.tensor(each.grad.tolist()), wanted, rtol=1e-2, atol=0)
        torch.testing.assert_close(each.grad.norm().float(), wanted.norm(), rtol=1e-2, atol=0)


def test_any_arrays_can_be_leased_together(mixture, page_room, monkeypatch):
    """Pages of many sizes leave the ring in pieces."""
    page_room(0)
    monkeypatch.setattr(pager, "PAGE_BYTES", 65536)
    model, draw = offload.load(mixture), random.Random(0)
    own = runtime_of(model).parts.paging.pager
    shapes = [(draw.randint(1, 300), draw.choice([100, 700, 3000])) for _ in range(12)]
    arrays = {PagedArray(own, shape, Role.WEIGHTS): 0.0 for shape in shapes}
    for _ in range(60):
        uses = {each: draw.choice([*Access]) for each in draw.sample([*arrays], draw.randint(1, 5))}
        with lease_together(uses, "test") as leased:
            for array, access in uses.items():
                if access is not Access.OVERWRITE:
                    assert all(page.eq(arrays[array]).all() for page in leased[array])
                if access is not Access.READ:
                    arrays[array] = float(draw.randint(1, 99))
                    for page in leased[array]:
                        page.fill_(arrays[array])


def test_a_deep_copy_has_factors_of_its_own(mixture):
    model = adapted(mixture)
    before, copied = values_of(model), copy.deepcopy(model.base_model.model.model.layers[0].mlp)
    with torch.no_grad():
        for each in factors_of(copied).values():
            each.add_(1)
    torch.testing.assert_close(values_of(model), before, atol=0, rtol=0)


def test_the_plan_pages_what_a_run_does_without_making_it(mixture, monkeypatch):
    monkeypatch.setattr(PagedArray, "__init__", None)
    outcome = invoke("plan", mixture, "--train", "--method", "lora", "--json")
    assert outcome.status == 0, outcome.err
    plan = json.loads(outcome.out)
    masters = sum(nbytes for _, nbytes, use in plan["tiers"] if use == "master weights")
    assert masters >= 4 * plan["trained_parameters"] > 0


def test_frozen_weights_keep_room_to_read_ahead(mixture, monkeypatch):
    """The state is served before the weights, and would leave the experts no slot."""
    pages = TrainingNeeds.pages
    monkeypatch.setattr(TrainingNeeds, "pages", lambda *args: [*pages(*args)[:-1], 10**9])
    model = adapted(mixture, ram="150MB")
    model(**batch(0)).loss.backward()
    parts = runtime_of(model).parts
    assert parts.mixture.ram.slot_count >= model.config.num_experts // 2
    assert parts.paging.pager.taken[0] > parts.governor.allowance // 2
