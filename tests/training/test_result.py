"""What `finetune`, `merge` and `save_pretrained` save is the model that was trained, and whole."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.commands import invoke
from support.tiny import relative_error, token_ids, write_tiny, write_tokenizer
from support.training import batch, plain, with_lora

import offload
from offload.config import Options
from offload.loading import architecture
from offload.loading.inspection import inspect_model
from offload.loading.planning import Purpose, plan_load
from offload.training import result
from offload.training.loop import Loop
from offload.training.methods import Method
from offload.training.optimizers.choice import Choice
from offload.training.plan import plan_training

TEXTS = [f"{n} cups of tea" for n in range(10, 18)]
AS_PUBLISHED = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def base(tmp_path):
    write_tiny(folder := tmp_path / "base", num_hidden_layers=1)
    write_tokenizer(folder)
    return folder


@pytest.fixture
def finetune(base, tmp_path):
    """Runs the command on `base`, into the folder `out`."""
    (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in TEXTS))

    def run(*flags, output=tmp_path / "out", status=0):
        paths = base, "--data", data, "--eval-data", data, "--output", output
        outcome = invoke("finetune", *paths, "--steps", 3, "--json", *flags)
        assert outcome.status == status, outcome.err
        return outcome

    return run


def give_cpu_bf16(monkeypatch, has_bf16):
    """Which decides the dtype that a bfloat16 checkpoint computes in."""
    monkeypatch.setattr(
        architecture,
        "fastest_dtype",
        lambda stored, *_, **__: stored if has_bf16 else torch.float32,
    )


def loss_in_transformers(folder):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), AS_PUBLISHED(folder)
    ids = torch.tensor([[*row, tokenizer.eos_token_id] for row in tokenizer(TEXTS).input_ids])
    return model(ids, labels=ids).loss.item()


def held_out_losses(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row["held_out_loss"] for row in rows if "held_out_loss" in row}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("has_bf16", [False, True])
def test_the_last_loss_is_that_of_the_saved_model(has_bf16, finetune, base, tmp_path, monkeypatch):
    give_cpu_bf16(monkeypatch, has_bf16)
    summary = json.loads(finetune().out)
    before, after = map(loss_in_transformers, (base, out := tmp_path / "out"))
    assert summary["held_out_loss"] == pytest.approx(after, abs=1e-5)
    assert before - after > 0.005
    assert offload.load(out).dtype is torch.float32
    saved = sum(each.nbytes for each in load_file(out / "model.safetensors").values())
    assert summary["plan"]["output_bytes"] == saved


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_explicit_dtype_is_measured_after_rounding(dtype, finetune, tmp_path):
    summary = json.loads(finetune("--dtype", dtype).out)
    assert AS_PUBLISHED(tmp_path / "out").dtype is getattr(torch, dtype)
    assert summary["held_out_loss"] == pytest.approx(loss_in_transformers(tmp_path / "out"), 1e-3)


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_save_pretrained_keeps_the_master_weights(dtype, base, tmp_path):
    model, name = offload.load(base, train=True, dtype=dtype), "model.layers.0.mlp.up_proj.weight"
    optimizer = offload.AdamW(model, lr=1e-5, weight_decay=0.0)
    model(**batch(0)).loss.backward()
    optimizer.step()
    model.save_pretrained(tmp_path / "kept", state_dict=model.state_dict())  # as a Trainer does
    model.save_pretrained(tmp_path / "rounded", dtype=torch.bfloat16)
    before, kept, rounded = (
        AS_PUBLISHED(each).get_parameter(name)
        for each in (base, tmp_path / "kept", tmp_path / "rounded")
    )
    # Adam's first step moves every weight by the learning rate.
    assert (kept - before).abs().median().item() == pytest.approx(1e-5, rel=0.01)
    assert torch.equal(rounded, kept.bfloat16())


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight"])
def test_one_written_weight_survives_two_saves(name, base, tmp_path, monkeypatch):
    give_cpu_bf16(monkeypatch, False)
    model = offload.load(base)
    model.get_parameter(name).add_(1e-5)
    model.save_pretrained(tmp_path / "once")
    give_cpu_bf16(monkeypatch, True)
    offload.load(tmp_path / "once").save_pretrained(tmp_path / "twice")
    wanted = plain(base).get_parameter(name) + 1e-5
    for folder in ("once", "twice"):
        assert torch.equal(AS_PUBLISHED(tmp_path / folder).get_parameter(name), wanted)
    assert load_file(tmp_path / "once/model.safetensors")["lm_head.weight"].dtype is torch.bfloat16


def test_a_norm_that_is_stored_in_float32_does_not_widen_the_model(base, tmp_path, monkeypatch):
    give_cpu_bf16(monkeypatch, False)
    stored = load_file(base / "model.safetensors") | {"model.norm.weight": torch.rand(64)}
    save_file(stored, base / "model.safetensors")
    offload.load(base).save_pretrained(out := tmp_path / "out")
    torch.testing.assert_close(load_file(out / "model.safetensors"), stored, atol=0, rtol=0)
    assert AS_PUBLISHED(out).dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("method", "checkpoints"),
    [("full", "last"), ("full", "older"), ("full", "none"), ("lora", "none")],
)
def test_a_finished_run_goes_on_from_its_result(method, checkpoints, finetune, tmp_path):
    """The first release saved no checkpoint at the end of a run."""
    flags, out = ("--method", method, "--lr", 5e-3, "--save-every", 2), tmp_path / "out"
    finetune(*flags, "--dtype", "float32")
    if checkpoints != "last":
        shutil.rmtree(out / "checkpoints" / ("step-3" if checkpoints == "older" else ""))
    before = held_out_losses(out)
    assert "Resuming after step 3" in finetune(*flags, "--resume", "--steps", 4).err
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows if "loss" in row] == [1, 2, 3, 4]
    assert before[3] - 0.2 < held_out_losses(out)[4] < before[3] < before[2]


def test_a_result_of_stacked_experts_is_restored_exactly(mixture, tmp_path, page_room):
    page_room(100_000)
    trained, fresh = (offload.load(mixture[0], train=True, dtype="bfloat16") for _ in range(2))
    optimizer = offload.AdamW(trained, lr=1e-4)
    trained(**batch(0)).loss.backward()
    optimizer.step()
    trained.save_pretrained(tmp_path / "first")
    result.Result(fresh, None, None, (), None).restore(tmp_path / "first")
    fresh.save_pretrained(tmp_path / "second")
    first, second = (load_file(tmp_path / n / "model.safetensors") for n in ("first", "second"))
    torch.testing.assert_close(second, first, atol=0, rtol=0)


def test_the_least_budget_holds_the_last_evaluation_too(tmp_path, monkeypatch):
    """It is in float32, where a zeroth-order step has only 16-bit activations."""
    give_cpu_bf16(monkeypatch, True)
    monkeypatch.setattr("offload.training.plan._COMPILED_BYTES", 0)  # Only 16 bits have those.
    write_tiny(tmp_path, num_hidden_layers=1, intermediate_size=8192)

    def least(**options):
        plan = plan_load(inspect_model(tmp_path, Options(train=True, **options)), Purpose.SHOW)
        return plan_training(plan, Method(), 8, 256, choice=Choice("zo")).least_budget_bytes

    assert least(dtype="bfloat16") + 10**7 < least() == pytest.approx(least(dtype="float32"), 0.03)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_finished_run_is_saved_again_in_another_dtype(has_checkpoint, finetune, tmp_path):
    finetune()
    wanted = {k: v.bfloat16() for k, v in load_file(tmp_path / "out/model.safetensors").items()}
    if not has_checkpoint:
        shutil.rmtree(tmp_path / "out/checkpoints")
    finetune("--resume", "--dtype", "bfloat16")
    found = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)
    assert "has finished" in finetune("--resume", "--dtype", "bfloat16").err


def test_a_finished_run_with_nothing_left_is_refused(finetune, tmp_path):
    finetune()
    shutil.rmtree(tmp_path / "out/checkpoints")
    (tmp_path / "out/model.safetensors").unlink()
    assert "are gone" in finetune("--resume", "--steps", 4, status=1).err


def test_a_kill_while_a_result_is_replaced_leaves_one_of_them(finetune, tmp_path, monkeypatch):
    """A copy of the folder is what a kill would leave."""
    monkeypatch.setattr(result, "SHARD_SIZE", "80KB")
    finetune("--lr", 5e-3)
    out, copies = tmp_path / "out", []
    old = loss_in_transformers(out)

    def copying(action):
        def act(path, *rest, **options):
            if "safetensors" in path.name and out in (Path(each).parent for each in (path, *rest)):
                copies.append(shutil.copytree(out, tmp_path / str(len(copies))))
            return action(path, *rest, **options)

        return act

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying(Path.replace))
        patch.setattr(Path, "unlink", copying(Path.unlink))
        finetune("--lr", 5e-3, "--resume", "--steps", 5)
    new = loss_in_transformers(out)
    assert new < old
    assert {loss_in_transformers(each) for each in copies} == {old, new}
    finetune("--lr", 5e-3, "--resume", "--steps", 5, output=copies[1])
    assert loss_in_transformers(copies[1]) == new


def test_the_result_has_the_side_files_and_the_end_token(finetune, base, tmp_path):
    kept = {"preprocessor_config.json": "{}", "tokenizer.model": "pieces", "LICENSE": "Terms"}
    kept |= {"processing.py": "from .helpers import resize\n", "helpers.py": "resize = None\n"}
    kept["chat_template.json"] = '{"chat_template": "with images"}'
    left = {"special_tokens_map.json": "{}", "quantize_config.json": "{}"}
    left |= {"private.json": "{}", "train.py": "", "pytorch_model.bin": ""}
    for name, text in (kept | left).items():
        (base / name).write_text(text)
    processor = {"auto_map": {"AutoProcessor": "processing.Processor"}}
    (base / "processor_config.json").write_text(json.dumps(processor))
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (base / "generation_config.json").write_text('{"eos_token_id": 7, "temperature": 0.7}')
    finetune()
    out = tmp_path / "out"
    assert {name: (out / name).read_text() for name in kept} == kept
    assert not [name for name in left if (out / name).exists()]
    assert json.loads((out / "processor_config.json").read_text()) == processor
    templates = [transformers.AutoTokenizer.from_pretrained(e).chat_template for e in (base, out)]
    assert templates[0] == templates[1]
    generation = AS_PUBLISHED(out).generation_config
    assert (generation.eos_token_id, generation.temperature) == ([7, 2], 0.7)


def test_an_adapters_template_replaces_that_of_the_processor(base, tmp_path):
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    (base / "chat_template.json").write_text('{"chat_template": "old"}')
    (base / "processor_config.json").write_text('{"chat_template": "old", "patch_size": 4}')
    with_lora(plain(base)).save_pretrained(adapter)
    (adapter / "chat_template.jinja").write_text("new")
    assert invoke("merge", base, "--adapter", adapter, "-o", out).status == 0
    settings, _ = transformers.ProcessorMixin.get_processor_dict(out)
    assert (settings["chat_template"], settings["patch_size"]) == ("new", 4)


def test_a_model_with_its_own_code_is_saved_with_it(finetune, base, tmp_path):
    (base / "scale.py").write_text("SCALE = 3\n")
    (base / "own.py").write_text(
        "from transformers import LlamaForCausalLM\n"
        "from .scale import SCALE\n"
        "class Own(LlamaForCausalLM):\n"
        "    scale = SCALE\n"
    )
    edit_json(base / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    assert finetune("--trust-remote-code").err.rstrip().endswith("--trust-remote-code")
    shutil.rmtree(tmp_path / "out/checkpoints")
    finetune("--trust-remote-code", "--resume", "--steps", 4)
    assert offload.load(tmp_path / "out", trust_remote_code=True).scale == 3


@pytest.mark.parametrize("method", ["full", "lora"])
def test_what_would_stop_the_save_is_found_before_the_first_step(method, finetune, monkeypatch):
    def fail(*_, **__):
        raise TypeError("this tokenizer is not serializable")

    monkeypatch.setattr(Loop, "run", None)
    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", fail)
    assert "not serializable" in finetune("--method", method, status=1).err


def test_qlora_is_run_and_merged_over_the_weights_that_it_was_trained_on(finetune, base, tmp_path):
    out, flags = tmp_path / "it's tuned", ("--method", "qlora", "--lr", 1e-2, "--dtype", "float32")
    outcome = finetune(*flags, output=out)
    command = shlex.split(outcome.err.rpartition("Try it: ")[2])
    assert command == ["offload", "run", str(base), "--adapter", str(out)]
    assert "nf4" in invoke(*command[1:], "Tea?", "-n", 1).err.lower()
    merged = tmp_path / "merged"
    assert invoke("merge", base, "--adapter", out, "-o", merged).status == 0
    reported = json.loads(outcome.out)["held_out_loss"]
    assert loss_in_transformers(merged) == pytest.approx(reported, abs=1e-4)
    wanted = AS_PUBLISHED(merged)(token_ids()).logits
    (out / "offload_base.json").unlink()  # the first release left only finetune.json
    model = offload.load(base, adapter=out, dtype="float32")
    assert relative_error(model(token_ids()).logits, wanted) < 1e-4
    assert invoke("merge", merged, "--adapter", out, "-o", tmp_path / "twice").status == 1
