"""The updates are those of plain torch."""

import copy
import io
from functools import cache, partial

import pytest
import torch
from support.mixtures import write_mixture
from support.tiny import write_tiny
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
from offload.training import runner as training_runner
from offload.training.blocks import Saving

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}


def trainable(folder, **options):
    return offload.load(folder, train=True, **FLOAT32 | options)


@cache
def expected(folder, method, **inputs):
    model = adapted(plain(folder), method)
    return train(model, torchs, steps=20, **inputs), model


@pytest.fixture(scope="module")
def few_experts(tmp_path_factory):
    write_mixture(folder := tmp_path_factory.mktemp("few"), "qwen3_moe", experts=4, layers=2)
    return folder


def adapted(model, method):
    return model if method == "full" else with_lora(model, **EXPERTS if method == "experts" else {})


@pytest.mark.parametrize("spills", [False, True])
@pytest.mark.parametrize(
    ("kind", "method"), [("dense", "full"), ("dense", "lora"), ("moe", "full"), ("moe", "experts")]
)
def test_twenty_steps_match(kind, method, spills, llama, few_experts, page_room, slots, request):
    folder, inputs = (
        (llama, {}) if kind == "dense" else (few_experts, {"output_router_logits": True})
    )
    if spills:
        page_room(0)
        slots(2)
        request.getfixturevalue("streaming")
    model = adapted(trainable(folder), method)
    losses, reference = expected(folder, method, **inputs)
    torch.testing.assert_close(train(model, ours, steps=20, **inputs), losses, atol=1e-4, rtol=0)
    assert losses[-5:].mean() < losses[:5].mean()
    assert_same_weights(model, reference, 2e-4)
    assert bool(offload.stats(model).bytes_written) == spills


@pytest.mark.parametrize("method", ["full", "lora"])
def test_neither_the_budget_nor_keeping_matmuls_changes_a_bit(
    method, llama, page_room, monkeypatch
):
    found, multiplied = [], set()
    for room, keeps in ((10**9, True), (300_000, False), (0, True)):
        page_room(room)
        monkeypatch.setattr(
            training_runner, "choose_saving", lambda *_, keeps=keeps: Saving(True, keeps, keeps)
        )
        train(model := adapted(trainable(llama), method), ours)
        found.append(values_of(model))
        multiplied.add((offload.stats(model).kernel_bytes, keeps))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=0, rtol=0)
    if method == "lora":
        assert [keeps for _, keeps in sorted(multiplied)] == [True, False]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {}),  # Conv1D, a table of positions, and dropout
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0, "attention_dropout": 0.2}),
        ("phi", {}),  # the head has a bias
        ("t5", {"auto": "Seq2SeqLM", "decoder_start_token_id": 1}),
        ("gpt_oss", None),  # experts that are transposed, with biases
        ("llama4_text", None),
        ("deepseek_v3", None),
    ],
)
def test_other_architectures_match(name, settings, tmp_path, page_room):
    page_room(100_000)
    if settings is None:
        write_mixture(tmp_path, name, experts=4, layers=2)
    else:
        write_tiny(tmp_path, name, **settings)
    model, reference = (
        trainable(tmp_path),
        plain(tmp_path, (settings or {}).get("auto", "CausalLM")),
    )
    found, wanted = train(model, ours, steps=2), train(reference, torchs, steps=2)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert_same_weights(model, reference, 2e-4)


@pytest.mark.parametrize(
    "make",
    [
        torchs,
        partial(torchs, fused=True),
        partial(torchs, foreach=True, amsgrad=True),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True),
        lambda model: torch.optim.Adafactor(model.parameters()),
    ],
)
def test_torchs_optimizers_work(make, llama, page_room):
    page_room(100_000)
    model, reference = trainable(llama), plain(llama)
    torch.testing.assert_close(train(model, make, 2), train(reference, make, 2), atol=1e-4, rtol=0)
    assert_same_weights(model, reference, 1e-4)


def test_gradients_are_torchs_with_frozen_weights_and_a_loss_of_the_users(llama, page_room):
    page_room(0)
    models = trainable(llama), plain(llama)
    for model in models:
        model.model.layers[0].mlp.requires_grad_(False)
        out, weight = model(**batch(0)), model.model.layers[1].mlp.up_proj.weight
        (out.loss + out.logits[:, -1].square().mean() + weight.abs().sum()).backward()
    for own, other in zip(*(model.parameters() for model in models), strict=True):
        assert (own.grad is None) == (other.grad is None)
        if other.grad is not None:
            torch.testing.assert_close(torch.tensor(own.grad.tolist()), other.grad)
    for order in (2, 1, torch.inf):
        norms = [torch.nn.utils.clip_grad_norm_(m.parameters(), 0.01, order) for m in models]
        torch.testing.assert_close(*norms)


def test_gradients_that_are_kept_or_zeroed_in_place_behave_as_torchs(llama):
    models = trainable(llama), plain(llama)
    for model, optimizer_class in zip(models, (offload.AdamW, torch.optim.AdamW), strict=True):
        optimizer = optimizer_class(model.parameters(), eps=1e-5)
        for step in range(3):
            model(**batch(step)).loss.backward()
            optimizer.step()
            if step:
                optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    assert_same_weights(*models)


def test_a_gradient_that_is_not_finite_skips_the_step(llama, caplog):
    model = trainable(llama)
    optimizer, before = offload.AdamW(model), values_of(model)
    (model(**batch(0)).loss * torch.inf).backward()
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert "skipped" in caplog.text
    torch.testing.assert_close(values_of(model), before, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_state_dict_continues_a_run_exactly(dtype, llama, page_room):
    def run(model, optimizer, steps):
        for step in steps:
            model(**batch(step)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    page_room(100_000)
    first, second = trainable(llama, dtype=dtype), trainable(llama, dtype=dtype)
    optimizer, other = ours(first), ours(second)
    run(first, optimizer, range(2))
    torch.save([first.state_dict(), optimizer.state_dict()], saved := io.BytesIO())
    weights, state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    second.load_state_dict(weights)
    other.load_state_dict(state)
    run(first, optimizer, range(2, 4))
    run(second, other, range(2, 4))
    assert_same_weights(second, first, 0)


def test_small_updates_add_up_in_bfloat16(llama):
    model = trainable(llama, dtype=torch.bfloat16)
    norm, matrix = model.model.norm.weight, model.model.layers[0].mlp.up_proj.weight
    starts = [torch.tensor(each.tolist()) for each in (norm, matrix)]
    optimizer = offload.AdamW([norm, matrix], lr=1e-4, weight_decay=0)
    for _ in range(100):
        norm.grad, matrix.grad = (torch.ones(each.shape).bfloat16() for each in (norm, matrix))
        optimizer.step()
    for parameter, start in zip((norm, matrix), starts, strict=True):
        master = torch.tensor(optimizer.state[parameter]["master"].tolist())
        torch.testing.assert_close(master, start - 0.01)
        assert parameter.tolist() == master.bfloat16().tolist()


def test_a_trained_model_generates_copies_and_saves(llama, tmp_path, page_room):
    page_room(0)
    model, reference = trainable(llama), plain(llama)
    train(model, ours, 1)
    train(reference, torchs, 1)
    twin, prompt = copy.deepcopy(model), batch(0)["input_ids"]
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_same_weights(plain(tmp_path), model, 0)
    answers = (m.eval().generate(prompt, max_new_tokens=4).tolist() for m in (model, reference))
    assert next(answers) == next(answers)
    train(model, ours, 1)
    assert_same_weights(twin, reference)


def test_stale_logits_and_graphs_are_refused(llama):
    model = trainable(llama)
    optimizer, out, other = offload.AdamW(model), model(**batch(0)), model(**batch(1))
    out.loss.backward()
    optimizer.step()
    with pytest.raises(offload.OffloadError, match=r"before optimizer\.step"):
        out.logits.argmax(-1)
    with pytest.raises((offload.OffloadError, RuntimeError), match=r"has changed|modified"):
        other.loss.backward()


def test_a_gradient_of_the_input_leaves_the_weights_without_one(llama):
    found = []
    for model in (trainable(llama), plain(llama)):
        x = torch.linspace(-1, 1, 2 * 12 * 64).view(2, 12, 64).requires_grad_()
        found += torch.autograd.grad(model(inputs_embeds=x, labels=batch(0)["labels"]).loss, x)
        assert all(each.grad is None for each in model.parameters())
    torch.testing.assert_close(*found)


def test_a_second_derivative_is_refused_and_not_left_out(llama):
    model = trainable(llama).train()
    x = torch.randn(1, 5, model.config.hidden_size, requires_grad=True)
    with pytest.raises(offload.OffloadError, match="second derivatives"):
        torch.autograd.grad(model(inputs_embeds=x).logits.sum(), x, create_graph=True)


@pytest.mark.parametrize(
    "settings", [{"lr": -1}, {"betas": (1, 0.9)}, {"max_grad_norm": 0}, {"eps": torch.nan}]
)
def test_wrong_settings_are_named(settings, llama):
    with pytest.raises(offload.OffloadError, match=next(iter(settings))):
        offload.AdamW(trainable(llama), **settings)


def test_a_frozen_model_is_refused(llama):
    with pytest.raises(offload.OffloadError, match="train=True"):
        offload.AdamW(offload.load(llama))
