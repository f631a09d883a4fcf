"""TRL's trainers make the updates that they make on a plain model, with the load line changed."""

import copy
import subprocess
import sys
from functools import partial
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl
from support.hybrids import write_hybrid
from support.tiny import token_ids, write_tokenizer
from support.training import FLOAT32, assert_same_weights, batch, plain, with_lora

import offload
from offload.decoding import rollouts
from offload.decoding.batching.stepping import Stepper
from offload.engine.runtime import runtime_of
from offload.tensor.offloaded import OffloadedTensor
from offload.training.reference import reference_of

SETTINGS = {
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "learning_rate": 2e-3,
    "adam_epsilon": 1e-5,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
}
PROMPTS = [f"{'so ' * (n % 3)}{n} times {n} is" for n in range(12)]
PAIRS = {
    "prompt": PROMPTS,
    "chosen": [f" {n * n}" for n in range(12)],
    "rejected": [f" not {n}" for n in range(12)],
}
LABELLED = {"prompt": PROMPTS, "completion": PAIRS["chosen"], "label": [True, False] * 6}
ROLLOUTS = {
    "num_generations": 2,
    "max_completion_length": 6,
    "beta": 0.1,
    "generation_kwargs": {"eos_token_id": list(range(2, 30))},  # so that they end one by one
}
DATA = {
    "SFT": {"text": PROMPTS},
    "DPO": PAIRS,
    "Reward": PAIRS,
    "KTO": LABELLED,
    "GRPO": {"prompt": PROMPTS},
    "RLOO": {"prompt": PROMPTS},
}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_pages_in_ram(page_room):
    page_room(300_000)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    write_hybrid(folder := tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe_text")
    write_tokenizer(folder)
    return folder


@pytest.fixture
def run(tmp_path):
    def reward(completion_ids, **_):
        return [float(sum(each) % 7) for each in completion_ids]

    def train(kind, model, has_lora=False, ref_model=None, **settings):
        given = {"ref_model": ref_model} if ref_model else {}
        if kind in ("GRPO", "RLOO"):
            settings, given["reward_funcs"] = ROLLOUTS | settings, reward
        if has_lora:
            given["peft_config"] = peft.LoraConfig(r=4, target_modules="all-linear")
        trainer = getattr(trl, f"{kind}Trainer")(
            model,
            args=getattr(trl, f"{kind}Config")(tmp_path, **SETTINGS | settings),
            train_dataset=datasets.Dataset.from_dict(DATA[kind]),
            **given,
        )
        trainer.train()
        return trainer

    return train


def assert_same_run(ours, theirs):
    keys = ("loss", "grad_norm", "kl", "rewards/chosen")
    found, wanted = (
        [row[key] for row in each.state.log_history for key in keys if key in row]
        for each in (ours, theirs)
    )
    assert found == pytest.approx(wanted, rel=1e-3, abs=1e-4)
    assert all(row.get("grad_norm", 1) > 0 for row in theirs.state.log_history)
    assert_same_weights(ours.model, theirs.model, 1e-4)


def is_on_the_drive(model):
    matrices = [each for each in model.parameters() if isinstance(each, OffloadedTensor)]
    return bool(matrices) and not any(each.offloaded_storage.is_changed for each in matrices)


@pytest.mark.parametrize(
    ("kind", "has_lora"),
    [
        ("DPO", False),
        ("DPO", True),
        ("KTO", False),
        ("GRPO", False),
        ("GRPO", True),
        pytest.param("KTO", True, marks=slow),
        pytest.param("RLOO", False, marks=slow),
    ],
)
def test_the_updates_are_those_on_a_plain_model(kind, has_lora, llama, run):
    model = offload.load(llama, train=not has_lora, **FLOAT32)
    ours = run(kind, model, has_lora)
    assert_same_run(ours, theirs := run(kind, plain(llama), has_lora))
    if not has_lora:
        assert runtime_of(ours.ref_model) is runtime_of(model)
        assert is_on_the_drive(ours.ref_model)
        assert type(theirs.ref_model.lm_head.weight) is torch.nn.Parameter


@pytest.mark.parametrize(
    ("kind", "has_lora"),
    [("DPO", False), *(pytest.param(e, True, marks=slow) for e in ("DPO", "GRPO"))],
)
def test_a_hybrid_mixture(kind, has_lora, hybrid, run):
    model = offload.load(hybrid, train=not has_lora, **FLOAT32)
    assert_same_run(*(run(kind, each, has_lora, max_steps=2) for each in (model, plain(hybrid))))


@pytest.mark.parametrize(
    "settings",
    [
        {"precompute_ref_log_probs": True},
        pytest.param({"sync_ref_model": True, "ref_model_sync_steps": 1}, marks=slow),
    ],
)
def test_other_uses_of_the_reference(settings, llama, run):
    models = offload.load(llama, train=True, **FLOAT32), plain(llama)
    assert_same_run(*(run("DPO", each, **settings) for each in models))


@slow
def test_an_adapter_that_is_trained_further_is_its_own_reference(llama, run):
    models = offload.load(llama, **FLOAT32), plain(llama)
    assert_same_run(*(run("DPO", with_lora(each, init_lora_weights=False)) for each in models))


def test_a_reference_that_the_user_loads(llama, run):
    model, reference = (offload.load(llama, train=each, **FLOAT32) for each in (True, False))
    ours = run("DPO", model, ref_model=reference)
    assert ours.ref_model is reference
    assert_same_run(ours, run("DPO", plain(llama)))


def test_after_another_trainer_the_reference_is_still_the_checkpoint(llama, run, reference):
    model = copy.deepcopy(offload.load(llama, train=True, **FLOAT32))
    run("SFT", model, max_steps=1)
    twin = run("DPO", model, max_steps=1).ref_model
    assert is_on_the_drive(twin)
    torch.testing.assert_close(twin(token_ids()).logits, reference(token_ids()).logits)


def test_the_reference_leaves_out_an_added_adapter(llama, reference):
    model = offload.load(llama, **FLOAT32)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    torch.testing.assert_close(
        reference_of(model)(token_ids()).logits, reference(token_ids()).logits
    )


@slow
def test_a_reward_model_with_a_new_head(llama, run):
    head, trainers = transformers.AutoModelForSequenceClassification, []
    for load in (
        partial(offload.load, model_class=head, train=True, **FLOAT32),
        partial(plain, auto="SequenceClassification"),
    ):
        torch.manual_seed(0)
        trainers.append(run("Reward", load(llama, num_labels=1)))
    assert_same_run(*trainers)


def test_a_reference_that_would_differ_is_refused(llama, run):
    with pytest.raises(offload.OffloadError, match="revision='old'"):
        run("DPO", offload.load(llama, train=True), model_init_kwargs={"revision": "old"})


@pytest.mark.parametrize(
    ("name", "has_lora"), [("llama", False), pytest.param("hybrid", True, marks=slow)]
)
def test_rollouts_are_packed_in_mixed_precision_too(name, has_lora, run, request):
    model = offload.load(request.getfixturevalue(name), train=not has_lora)
    with mock.patch.object(Stepper, "run", autospec=True, side_effect=Stepper.run) as passes:
        run("GRPO", model, has_lora, max_steps=1, bf16=True)
    prompts, *steps = [len(each.args[1]) for each in passes.call_args_list]
    assert prompts == 2
    assert steps == sorted(steps, reverse=True)
    assert steps[0] > 2
    assert len(steps) > 2


def test_rollouts_that_outgrow_the_budget_are_drawn_again_by_generate(llama, run, monkeypatch):
    def refuse(*_):
        raise offload.BudgetError("There is no room.")

    monkeypatch.setattr(rollouts._Rollouts, "step", refuse)
    models = offload.load(llama, **FLOAT32), plain(llama)
    assert_same_run(*(run("GRPO", each, has_lora=True, max_steps=1) for each in models))


@slow
def test_trl_may_be_imported_after_the_load(llama, tmp_path):
    script = f"""
import offload
model = offload.load({str(llama)!r}, train=True)
import datasets, trl
arguments = trl.DPOConfig({str(tmp_path)!r}, use_cpu=True)
trainer = trl.DPOTrainer(model, args=arguments, train_dataset=datasets.Dataset.from_dict({PAIRS}))
print(trainer.ref_model.lm_head.weight)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "offloaded tensor" in done.stdout, done.stderr


def switch_checkpointing_on(model):
    model.gradient_checkpointing_enable()


def score(model):
    with torch.no_grad():
        model.eval()(token_ids(3, 20))


def generate(model):
    model.generate(token_ids(), max_new_tokens=3, do_sample=False)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("between", [switch_checkpointing_on, score, generate])
def test_nothing_between_forward_and_backward_changes_the_gradient(between, llama):
    dropout = {"attention_dropout": 0.3}
    models = offload.load(llama, train=True, **dropout, **FLOAT32), plain(llama, **dropout)
    for model in models:
        torch.manual_seed(0)
        loss = model(**batch(0)).loss
        between(model)
        loss.backward()
    found, wanted = ([torch.tensor(e.grad.tolist()) for e in m.parameters()] for m in models)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


def test_a_pass_between_forward_and_backward_leaves_the_claim(llama):
    model = offload.load(llama, train=True, **FLOAT32)
    budget = runtime_of(model).parts.activation_budget
    loss = model(**batch(0, 8, 100)).loss
    for_training = budget.ledger.claim_of(budget)
    generate(model)
    waiting = budget.ledger.claim_of(budget)
    loss.backward()
    generate(model)
    assert waiting > for_training // 2 > budget.ledger.claim_of(budget)


def test_what_training_leaves_in_memory_is_claimed_once(llama):
    model, rooms = offload.load(llama, train=True, ram="200MB", **FLOAT32), []
    budget = runtime_of(model).parts.activation_budget
    for _ in range(2):
        model(**batch(0)).loss.backward()
        rooms.append(budget.ledger.room_for(budget))
        generate(model)
        rooms.append(budget.ledger.room_for(budget))
    assert rooms[0] - rooms[1] > 30e6
    assert rooms[2:] == pytest.approx(rooms[:2], abs=1e6)
