"""`offload finetune --method dpo`, against TRL's DPOTrainer on a plain model."""

import json
import math
import signal
from unittest import mock

import numpy
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.causal_lms import write_causal_lm
from support.commands import invoke
from support.finetuning import (
    assert_same_results,
    killed_copy,
    logged,
    refusal,
    succeed,
    weights_in,
    write_rows,
)
from support.tiny import write_tiny, write_tokenizer
from support.training import plain

from offload.training.logits import LazyLogits
from offload.training.steps.dpo_reference import Reference

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ANSWERS = [(f"{n}+{n}?", f"It is {2 * n}.", "It is " + "no" * (1 + n % 3)) for n in range(6)]


def message(role, text):
    return [{"role": role, "content": text}]


def as_form(form, prompt, chosen, rejected):
    """Returns a row in one of the four forms that TRL documents."""
    if "messages" in form:
        prompt = message("user", "Hi") + message("assistant", "Yes?") + message("user", prompt)
        chosen, rejected = message("assistant", chosen), message("assistant", rejected)
    if "implicit" in form:
        return {"chosen": prompt + chosen, "rejected": prompt + rejected}
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def write_model(folder, kind, **settings):
    if kind == "llama":
        write_tiny(folder, **settings)
    else:
        # The gradient of a head that forgets at once is rounding noise, which Adam would scale up.
        write_causal_lm(folder, kind)
        weights = {name: each.clone() for name, each in weights_in(folder).items()}
        for name, each in weights.items():
            if name.endswith("A_log"):
                each.clamp_(max=0)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def train_with_trl(model, folder, rows, steps, lr):
    """Every step takes all the rows, so their order does not matter."""
    import datasets
    import trl

    config = trl.DPOConfig(
        output_dir=folder / "trl",
        max_steps=steps,
        per_device_train_batch_size=len(rows),
        learning_rate=lr,
        lr_scheduler_type="constant",
        beta=0.3,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    is_whole = isinstance(model, transformers.PreTrainedModel)
    trainer = trl.DPOTrainer(
        model,
        plain(folder / "model") if is_whole else None,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder / "model"),
    )
    trainer.train()
    return trainer.state.log_history[:steps]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "method", "form"),
    [
        ("llama", "dpo", "explicit messages"),
        ("qwen3_5_text", "dpo-lora", "implicit text"),
        slow("qwen3_5_text", "dpo", "explicit text"),
        slow("llama", "dpo-lora", "implicit messages"),
        slow("qwen3_5_moe_text", "dpo", "implicit messages"),
    ],
)
def test_it_makes_trls_updates(kind, method, form, tmp_path, monkeypatch):
    """With adapters it goes on from a trained one, which is then the reference."""
    import peft

    folder, out = write_model(tmp_path / "model", kind), tmp_path / "out"
    rows = [as_form(form, *each) for each in ANSWERS]
    model, flags = plain(folder), ["--raw"] if form == "explicit text" else []
    if method == "dpo-lora":
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
        model.save_pretrained(tmp_path / "start")
        flags += ["--adapter", tmp_path / "start"]
    passes = 1 if "moe" in kind else 2  # The loss that balances experts is that of a pass.
    flags += ["--batch-size", 6 // passes, "--accumulate", passes, "--steps", 3, "--beta", 0.3]
    flags += ["--lr", 3e-4, "--lr-scheduler", "constant", "--warmup-steps", 0, "--dtype", "float32"]
    data = write_rows(tmp_path / "data.jsonl", rows)
    monkeypatch.setattr(LazyLogits, "_compute", None)  # Whole logits are never made.
    succeed("finetune", folder, "--data", data, "--method", method, *flags, "-o", out)
    before = {name: each.clone() for name, each in model.named_parameters()}
    history = train_with_trl(model, tmp_path, rows, 3, 3e-4)
    tuned = plain(out) if method == "dpo" else peft.PeftModel.from_pretrained(plain(folder), out)
    found = dict(tuned.named_parameters())
    wanted = {name: each for name, each in model.named_parameters() if name in before}
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert max((wanted[name] - before[name]).abs().max() for name in before) > 8e-4
    for ours, theirs in (("loss", "loss"), ("reward_margin", "rewards/margins")):
        assert logged(out, ours) == pytest.approx([each[theirs] for each in history], abs=1e-4)
    norms = [each["grad_norm"] for each in history]
    assert logged(out, "grad_norm") == pytest.approx(norms, rel=1e-3)
    assert logged(out, "reward_accuracy")[-1] == history[-1]["rewards/accuracies"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A run that uses 12 of its 38 pairs, on a model with dropout."""
    folder = tmp_path_factory.mktemp("job")
    write_model(folder / "model", "llama", attention_dropout=0.5, num_hidden_layers=1)
    rows = [as_form("", f"{n}?", "yes" * (1 + n % 2), "no" * (1 + n % 3)) for n in range(40)]
    data = write_rows(folder / "data.jsonl", rows)
    flags = "--steps", 4, "--save-every", 2, "--lr", 2e-3, "--batch-size", 3, "--dtype", "float32"
    return "finetune", folder / "model", "--data", data, "--method", "dpo", *flags


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("finished")), succeed(*job, "-o", folder, "--json")


def test_it_learns_to_prefer_and_says_so(finished):
    folder, (_, out, err) = finished
    assert logged(folder, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    margins = logged(folder, "held_out_reward_margin")
    assert margins[0] == 0 < margins[1] < margins[2] == json.loads(out)["held_out_reward_margin"]
    assert json.loads(out)["held_out_reward_accuracy"] == 1
    assert "Scoring 14 pairs" in err
    assert "reward accuracy 1.000" in err


@pytest.mark.parametrize("reference", ["kept", slow("deleted"), "damaged"])
def test_a_resumed_run_is_the_same(reference, job, finished, tmp_path, page_room):
    path = killed_copy(finished[0], tmp_path / "run", 4) / "reference.npz"
    if reference == "deleted":
        path.unlink()
    elif reference == "damaged":
        path.write_bytes(path.read_bytes()[:-100])
    page_room(50_000)
    outcome = succeed(*job, "-o", path.parent, "--resume")
    assert "Resuming after step 2" in outcome.err
    assert ("Scoring" in outcome.err) == (reference != "kept")
    assert_same_results(path.parent, finished[0])


def test_more_steps_score_their_pairs_with_the_first_weights(job, finished, tmp_path):
    def stored(folder):
        with numpy.load(folder / "reference.npz") as file:
            return [file[name] for name in file if name not in ("version", "run")]

    longer = killed_copy(finished[0], tmp_path / "longer", None)
    assert "Scoring 3 pairs" in succeed(*job, "--steps", 5, "-o", longer, "--resume").err
    succeed(*job, "--steps", 5, "-o", tmp_path / "unbroken")
    numpy.testing.assert_array_equal(stored(longer), stored(tmp_path / "unbroken"))
    assert "--beta 0.1, not 0.2" in refusal(*job, "-o", longer, "--resume", "--beta", 0.2)
    numpy.savez(longer / "reference.npz", version=2)
    assert "Upgrade offload" in refusal(*job, "--steps", 6, "-o", longer, "--resume")


def test_held_out_rows_do_not_replace_the_reference_of_the_same_trained_rows(job, tmp_path):
    """They were scored in other batches, so a resumed run would be rounded differently."""
    data = write_rows(tmp_path / "data.jsonl", [as_form("", *each) for each in ANSWERS])
    flags = *job, "--data", data, "--eval-data", data, "-o", tmp_path / "run"
    assert "Scoring 9 pairs" in succeed(*flags, "--steps", 1).err
    assert "Scoring 3 pairs" in succeed(*flags, "--steps", 2, "--resume").err


def test_a_stop_among_the_reference_passes_keeps_their_work(job, finished, tmp_path):
    score, calls = Reference.score, []

    def signalled(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        score(*arguments)

    with mock.patch.object(Reference, "score", signalled):
        assert invoke(*job, "-o", tmp_path, handles_signals=True).status == 130
    assert "Scoring 9 pairs" in succeed(*job, "-o", tmp_path, "--resume").err
    assert_same_results(tmp_path, finished[0])


@pytest.mark.slow
def test_the_reference_of_other_settings_is_not_used(job, finished, tmp_path):
    """A run that ended before its first checkpoint may be started again with other flags."""
    for name in ("finetune.json", "reference.npz"):
        (tmp_path / name).write_bytes((finished[0] / name).read_bytes())
    (tmp_path / "finetune.json").write_text("")
    outcome = succeed(*job, "-o", tmp_path, "--method", "dpo-qlora", "--steps", 2)
    assert "Scoring 8 pairs" in outcome.err
    assert all(each.any() for each in weights_in(tmp_path).values())
