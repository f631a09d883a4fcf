"""A step's passes run a block at a time: the same gradients, from weights that are read once."""

import itertools
import json
import signal
from functools import partial
from unittest import mock

import pytest
import torch
from support.commands import invoke
from support.finetuning import assert_same_results, succeed, write_rows
from support.mixtures import write_mixture
from support.tiny import write_tiny, write_tokenizer
from support.training import FLOAT32, batch, plain, with_lora

import offload
from offload.engine.runtime import runtime_of
from offload.training import plan, recomputation
from offload.training import runner as training_runner
from offload.training.blocks import Saving
from offload.training.loop import Loop
from offload.training.steps import lockstep
from offload.training.steps.holding import Holding
from offload.training.steps.lockstep import BlockByBlock

BATCHES = [batch(seed, 1, length) for seed, length in enumerate((9, 14, 6, 11))]
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("lockstep")
    write_tiny(root / "dense", num_hidden_layers=4, vocab_size=1000, attention_dropout=0.2)
    write_tiny(root / "tied", tie_word_embeddings=True)
    write_mixture(root / "moe", "qwen3_moe", experts=4, layers=4)
    write_tokenizer(root / "dense")
    return root


@pytest.fixture
def squeezed(streaming, slots, page_room, monkeypatch):
    """Little stays in RAM, and a block is computed again in full."""
    slots(5)
    page_room(0)
    monkeypatch.setattr(
        training_runner, "choose_saving", lambda _, own, *__: Saving(True, tile=own.tile)
    )


def adapted(model, method):
    if method == "full":
        return model
    return with_lora(model, init_lora_weights=False, **ON_EXPERTS if method == "experts" else {})


def load(folder, method):
    """Returns the model, and what runs its passes in lockstep."""
    base = offload.load(folder, train=method == "full", **FLOAT32)
    model = adapted(base, method).train()
    return model, BlockByBlock(base, Holding.of(base, runtime_of(base).parts.needs.experts))


def losses_of(model, **options):
    def loss_of(seed, inputs):
        torch.manual_seed(seed)
        return model(**inputs, **options).loss

    return [partial(loss_of, *each) for each in enumerate(BATCHES)]


def in_turn(losses):
    total = 0
    for loss_of in losses:
        (loss := loss_of()).backward()
        total += loss.item()
    return total


def gradients(model):
    trained = ((name, each) for name, each in model.named_parameters() if each.requires_grad)
    return {name: torch.tensor(each.grad.tolist()) for name, each in trained}


@pytest.mark.parametrize(
    ("kind", "method", "joined", "tile"),
    [
        ("dense", "full", 99, 99),
        ("tied", "full", 28, 99),
        ("moe", "full", 1, 8),
        ("moe", "experts", 99, 99),
    ],
)
def test_the_gradients_are_those_of_plain_torch(
    kind, method, joined, tile, folders, squeezed, monkeypatch
):
    monkeypatch.setattr(lockstep, "JOINED_TOKENS", joined)
    monkeypatch.setattr(recomputation, "TILE_TOKENS", tile)
    options = {"output_router_logits": True} if kind == "moe" else {}
    model, together = load(folders / kind, method)
    reference = adapted(plain(folders / kind), method)
    loss = together.backward(losses_of(model, **options), 14)
    assert loss == pytest.approx(in_turn(losses_of(reference, **options)), abs=1e-4)
    torch.testing.assert_close(gradients(model), gradients(reference), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "method"), [("dense", "lora"), ("moe", "lora"), ("dense", "full")]
)
def test_each_weight_is_moved_once_forward_and_once_backward(kind, method, folders, squeezed):
    model, together = load(folders / kind, method)
    optimizer = offload.AdamW(model)

    def moved(run):
        for _ in range(3):  # The order of use is learned first.
            before = offload.stats(model)
            run(losses_of(model))
            optimizer.step()
            optimizer.zero_grad()
        after = offload.stats(model)
        return after.bytes_read - before.bytes_read, after.bytes_written - before.bytes_written

    (read, written), apart = moved(lambda each: together.backward(each, 14)), moved(in_turn)
    activations = len(BATCHES) * 8 * 4096  # A pass saves less than 8 small pages.
    if method == "full":  # The update reads the gradients and two moments too.
        masters = 4 * sum(each.numel() for each in model.parameters())
        assert read <= 5 * masters + activations < apart[0] / 2
        assert written <= 4 * masters + activations < apart[1]
    else:
        weights = runtime_of(model).parts.governor.weights.total
        assert read <= 2 * weights + activations < apart[0] / 2


@pytest.mark.parametrize("calls", [1, 6, 20])
def test_an_error_in_any_pass_leaves_the_model_usable(calls, folders, squeezed):
    model, together = load(folders / "dense", "full")
    counter = itertools.count(1)

    def fail(*_):
        if next(counter) == calls:
            raise KeyboardInterrupt

    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(fail)
    with pytest.raises(KeyboardInterrupt):
        together.backward(losses_of(model), 14)
    assert not runtime_of(model).parts.activation_budget.is_in_pass
    model.zero_grad()
    together.backward(losses_of(model), 14)
    in_turn(losses_of(reference := plain(folders / "dense")))
    torch.testing.assert_close(gradients(model), gradients(reference), atol=2e-5, rtol=1e-4)


@pytest.fixture
def job(folders, tmp_path):
    rows = ({"prompt": f"{n}?", "completion": "yes" * (1 + n % 3)} for n in range(18))
    flags = "--steps", 2, "--batch-size", 2, "--accumulate", 3, "--lr", 1e-3, "--dtype", "float32"
    return "finetune", folders / "dense", "--data", write_rows(tmp_path / "a.jsonl", rows), *flags


def in_lockstep(passes):
    """A tiny model fits any budget, so its plan would not choose this."""
    return mock.patch.object(plan, "_with_best_lockstep", lambda plan_for: plan_for(passes))


def test_finetune_keeps_its_choice_when_it_is_stopped_and_resumed(job, tmp_path):
    whole, broken, seed = tmp_path / "whole", tmp_path / "broken", Loop._seed

    def seed_and_stop(loop, step, index):
        seed(loop, step, index)
        if (step, index) == (2, 2):
            signal.raise_signal(signal.SIGINT)

    with in_lockstep(3):
        assert "3 passes run together" in succeed(*job, "--output", whole).err
        with mock.patch.object(Loop, "_seed", seed_and_stop):
            assert "Saving step 1" in invoke(*job, "--output", broken, handles_signals=True).err
    assert "3 passes run together" in succeed(*job, "--output", broken, "--resume").err
    assert_same_results(broken, whole)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "passes"), [("full", 2), ("dpo", 3)])
def test_finetune_learns_the_same_with_passes_apart(method, passes, job, tmp_path):
    if method == "dpo":
        rows = ({"prompt": f"{n}?", "chosen": "yes" * n, "rejected": "no"} for n in range(1, 13))
        write_rows(tmp_path / "a.jsonl", rows)
    job = *job, "--method", method
    assert "run together" not in succeed(*job, "--output", tmp_path / "apart").err
    with in_lockstep(passes):
        succeed(*job, "--output", tmp_path / "together")
    assert_same_results(tmp_path / "together", tmp_path / "apart", 1e-4)


def test_the_plan_takes_the_passes_that_have_room_and_gain(medium):
    def plan_for(ram):
        step = "--batch-size", 1, "--seq-len", 64, "--accumulate", 8, "--ram", ram
        machine = "--machine", "rtx3060", "--gpu", 0
        return json.loads(succeed("plan", medium, "--train", *step, *machine, "--json").out)

    large = plan_for("8GB")
    tight, small = (plan_for(large["least_budget_bytes"] + more) for more in (0, 2 * 10**8))
    assert [each["lockstep"][0] for each in (tight, small, large)] == [1, 8, 1]
    assert small["traffic"]["read"] < tight["traffic"]["read"] / 3
