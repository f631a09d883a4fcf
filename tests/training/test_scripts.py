"""Trainer, TRL and PEFT, with only the load line changed."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file
from support.commands import invoke
from support.gguf_models import sample
from support.mixtures import write_mixture
from support.tiny import relative_error, token_ids, write_tiny
from support.training import (
    FLOAT32,
    assert_same_weights,
    ours,
    plain,
    torchs,
    train,
    with_lora,
)

import offload

SETTINGS = {
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-6,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 4,
    "save_steps": 2,
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
}
ROWS = [{"input_ids": ids, "labels": ids} for ids in token_ids(16, 14).tolist()]
TEXTS = datasets.Dataset.from_dict({"text": [f"{n} times {n} is {n * n}" * 2 for n in range(24)]})


@pytest.fixture(autouse=True)
def spilling(page_room):
    page_room(300_000)


def history(trainer):
    keys = ("loss", "grad_norm", "eval_loss")
    return torch.tensor(
        [row[key] for row in trainer.state.log_history for key in keys if key in row]
    )


def run_trainer(model, folder, optimizer=None, resume=None, **settings):
    arguments = transformers.TrainingArguments(folder, **SETTINGS | settings)
    data = {"train_dataset": ROWS, "eval_dataset": ROWS[:4]}
    trainer = transformers.Trainer(model, arguments, **data, optimizers=(optimizer, None))
    trainer.train(resume)
    return history(trainer)


def run_trl(model, llama, folder, peft_config=None, **settings):
    torch.manual_seed(0)
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, max_length=48, **SETTINGS | settings),
        train_dataset=TEXTS,
        eval_dataset=TEXTS.select(range(4)),
        processing_class=transformers.AutoTokenizer.from_pretrained(llama),
        peft_config=peft_config,
    )
    trainer.train()
    return history(trainer)


@pytest.mark.parametrize("is_ours", [False, True])
def test_trainer_clips_accumulates_evaluates_saves_and_resumes(is_ours, llama, tmp_path):
    def run(folder, **options):
        model = offload.load(llama, train=True, **FLOAT32)
        optimizer = offload.AdamW(model, 1e-3, eps=1e-6) if is_ours else None
        return model, run_trainer(model, folder, optimizer, gradient_checkpointing=True, **options)

    reference = plain(llama)
    optimizer = torch.optim.AdamW(reference.parameters(), 1e-3, eps=1e-6) if is_ours else None
    wanted = run_trainer(reference, tmp_path / "plain", optimizer)
    model, found = run(tmp_path / "whole")
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-4)
    assert_same_weights(model, reference, 1e-4)
    assert_same_weights(plain(tmp_path / "whole/checkpoint-4"), model, 0)
    resumed, _ = run(tmp_path / "resumed", resume=str(tmp_path / "whole/checkpoint-2"))
    assert_same_weights(resumed, model, 0)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granitemoe"])
def test_a_mixture_loads_the_state_that_it_saved(name, tmp_path):
    """As a Trainer does when it resumes."""
    write_mixture(tmp_path, name, experts=4, layers=1)
    model, resumed = (offload.load(tmp_path, train=True, **FLOAT32) for _ in range(2))
    train(model, ours, steps=1, accumulation=1)
    model.save_pretrained(tmp_path / "saved")
    resumed.load_state_dict(load_file(tmp_path / "saved/model.safetensors"), strict=False)
    assert_same_weights(resumed, model, 0)


def test_a_run_that_would_train_nothing_is_refused(llama, tmp_path):
    with pytest.raises(offload.OffloadError, match="train=True"):
        run_trl(offload.load(llama), llama, tmp_path)
    optimizer = offload.AdamW(model := offload.load(llama, train=True))
    with_lora(model)
    with pytest.raises(offload.OffloadError, match="get_peft_model"):
        optimizer.step()


@pytest.mark.parametrize("settings", [{"bf16": True}, {"optim": "paged_adamw_8bit"}])
def test_trainer_with_rounding_stays_close(settings, llama, tmp_path):
    model = offload.load(llama, train=True, **FLOAT32)
    found, wanted = (run_trainer(each, tmp_path, **settings) for each in (model, plain(llama)))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0.02)
    before = plain(llama).model.layers[0].mlp.up_proj.weight
    assert (model.model.layers[0].mlp.up_proj.weight - before).abs().mean() > 5e-4


def test_trl_with_packing(llama, tmp_path):
    model, reference = offload.load(llama, train=True, **FLOAT32), plain(llama)
    found, wanted = (run_trl(each, llama, tmp_path, packing=True) for each in (model, reference))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-4)
    assert_same_weights(model, reference, 1e-4)


def test_trl_with_qlora(llama, tmp_path):
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = offload.load(llama, quantization_config=bits)
    model.save_pretrained(tmp_path / "expanded")
    settings = {"bf16": True, "optim": "paged_adamw_8bit", "learning_rate": 1e-2}
    found, wanted = (
        run_trl(
            peft.prepare_model_for_kbit_training(each),
            llama,
            tmp_path / name,
            peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1),
            **settings,
        )
        for name, each in (("ours", model), ("plain", plain(tmp_path / "expanded")))
    )
    torch.testing.assert_close(found, wanted, atol=0, rtol=0.05)
    assert found[-1] < found[0]
    assert (tmp_path / "ours/checkpoint-4/adapter_model.safetensors").exists()


def test_lora_over_a_gguf(tmp_path):
    model = offload.load(sample(tmp_path, "llama", "Q4_K_M"), **FLOAT32)
    model.save_pretrained(tmp_path)
    models = with_lora(model), with_lora(plain(tmp_path))
    torch.testing.assert_close(train(models[0], ours), train(models[1], torchs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_an_adapter_loads_and_merges(kind, llama, mixture, tmp_path):
    folder, ids = llama if kind == "dense" else mixture[0], token_ids()
    stacks = {"target_parameters": ["gate_up_proj", "down_proj"], "target_modules": ["o_proj"]}
    reference = with_lora(plain(folder), init_lora_weights=False, **stacks if kind == "moe" else {})
    reference.save_pretrained(adapter := tmp_path / "adapter")
    with torch.no_grad():
        wanted = reference.eval()(ids).logits
    assert relative_error(plain(folder)(ids).logits, wanted) > 0.1
    model = offload.load(folder, adapter=adapter, **FLOAT32)
    assert relative_error(model(ids).logits, wanted) < 1e-4
    answers = [
        each.generate(input_ids=ids, max_new_tokens=3).tolist() for each in (model, reference)
    ]
    assert answers[0] == answers[1]
    assert invoke("merge", folder, "--adapter", adapter, "--output", tmp_path / "out").status == 0
    assert relative_error(plain(tmp_path / "out")(ids).logits, wanted) < 0.03  # it is bfloat16
    stock = peft.PeftModel.from_pretrained(offload.load(folder, train=True, **FLOAT32), adapter)
    assert relative_error(stock.merge_and_unload()(ids).logits, wanted) < 1e-4


def test_a_foreign_adapter_is_refused(llama, tmp_path):
    write_tiny(tmp_path, num_hidden_layers=3)
    with pytest.raises(offload.CheckpointError, match="no adapter_config"):
        offload.load(llama, adapter=tmp_path)
    with_lora(plain(tmp_path)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(offload.CheckpointError, match="another model"):
        offload.load(llama, adapter=tmp_path / "adapter")
