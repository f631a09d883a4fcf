"""`offload finetune`, and its checkpoints."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support.commands import invoke
from support.tiny import write_tiny, write_tokenizer
from support.training import FLOAT32, assert_same_weights, batch, ours, plain

import offload
from offload.base.interrupts import uninterrupted
from offload.cli.output import note
from offload.cli.signals import noting_signals
from offload.memory.paging import stripes
from offload.training import output
from offload.training.loop import Loop


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The flags of a run on a model with dropout."""
    folder = tmp_path_factory.mktemp("job")
    write_tiny(folder / "model", attention_dropout=0.1, num_hidden_layers=1)
    write_tokenizer(folder / "model")
    rows = ({"prompt": f"{n}?", "completion": "yes" * (1 + n % 3)} for n in range(40))
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--steps", 6, "--save-every", 2, "--lr", 5e-3, "--batch-size", 2, "--dtype", "float32"
    return "finetune", folder / "model", "--data", folder / "data.jsonl", *flags


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory):
    outcome = invoke(*job, "--output", folder := tmp_path_factory.mktemp("finished"), "--json")
    assert outcome.status == 0, outcome.err
    return folder, outcome


def assert_same_result(folder, other):
    found, wanted = (load_file(each / "model.safetensors") for each in (folder, other))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def unfinished_copy(finished, folder):
    shutil.copytree(finished[0], folder, ignore=shutil.ignore_patterns("model.safetensors"))
    record = json.loads((folder / "finetune.json").read_text())
    (folder / "finetune.json").write_text(json.dumps(record | {"finished_steps": 0}))
    return folder


def test_it_learns_and_shows_its_work(finished):
    folder, (_, out, err) = finished
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    held_out = [row["held_out_loss"] for row in rows if "held_out_loss" in row]
    assert json.loads(out)["held_out_loss"] == held_out[-1] < held_out[0] - 1
    assert [row["step"] for row in rows if "loss" in row] == [1, 2, 3, 4, 5, 6]
    for words in ("Scratch space", "Written to the SSD", "Predicted", "tokens/s", "Held-out"):
        assert words in err
    assert sorted(os.listdir(folder / "checkpoints")) == ["step-4", "step-6"]
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert plain(folder)(**batch(0)).loss.isfinite()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_in_mid_step_saves_and_the_resumed_run_is_the_same(
    number, job, finished, tmp_path, page_room
):
    backward, calls = torch.Tensor.backward, []

    def signalled(loss):
        calls.append(loss)
        if len(calls) == 4:
            signal.raise_signal(number)
        backward(loss)

    page_room(50_000)
    with mock.patch.object(torch.Tensor, "backward", signalled):
        outcome = invoke(*job, "--output", tmp_path, "--resume", handles_signals=True)
    assert outcome.status == 128 + number
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-2", "step-3"]
    page_room(0)
    assert "Resuming after step 3" in invoke(*job, "--output", tmp_path, "--resume").err
    assert_same_result(tmp_path, finished[0])


def test_a_kill_at_any_change_of_the_folder_loses_nothing(job, finished, tmp_path, monkeypatch):
    """A copy of the folder is what a kill would leave."""
    copies = []

    def copying(action):
        def act(path, *rest, **options):
            if tmp_path / "run" in Path(path).parents and "checkpoints" in str(path):
                copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))
            return action(path, *rest, **options)

        return act

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copying(Path.rename))
        patch.setattr(shutil, "rmtree", copying(shutil.rmtree))
        save = offload.Checkpoints.save
        patch.setattr(offload.Checkpoints, "save", lambda own, step: (save(own, step), own.wait()))
        outcome = invoke(*job, "--output", tmp_path / "run", "--keep-checkpoints", 1)
    assert outcome.status == 0, outcome.err
    assert len(copies) == 7
    for folder in copies[:4] + copies[-1:]:
        assert invoke(*job, "--output", folder, "--resume").status == 0
        assert_same_result(folder, finished[0])
        assert not [*folder.glob("checkpoints/.*")]


@pytest.mark.parametrize("name", ["tensors.bin", "manifest.json"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_offered(name, job, finished, tmp_path):
    folder = unfinished_copy(finished, tmp_path / "run")
    data = bytearray((path := folder / "checkpoints/step-6" / name).read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)
    outcome = invoke(*job, "--output", folder, "--resume")
    assert outcome.status == 1
    assert "step-6 is damaged" in outcome.err
    assert "resume from step-4" in outcome.err


def test_a_full_disk_stops_the_run_with_the_last_checkpoint_whole(job, finished, tmp_path):
    allocate, saves = os.posix_fallocate, []

    def filling(descriptor, *rest):
        saves.append(descriptor)
        if len(saves) == 2:
            raise OSError(errno.ENOSPC, "")
        allocate(descriptor, *rest)

    with mock.patch.object(os, "posix_fallocate", filling):
        outcome = invoke(*job, "--output", tmp_path)
    assert "No space left" in outcome.err
    assert os.listdir(tmp_path / "checkpoints") == ["step-2"]
    assert invoke(*job, "--output", tmp_path, "--resume").status == 0
    assert_same_result(tmp_path, finished[0])


def test_what_cannot_work_is_refused_before_anything_is_written(
    job, finished, tmp_path, monkeypatch
):
    def refusal(*flags, folder=tmp_path / "new"):
        outcome = invoke(*job, "--output", folder, *flags)
        assert outcome.status == 1
        return outcome.err

    monkeypatch.setattr(Loop, "run", None)
    (tmp_path / "thesis.txt").touch()
    assert "already holds thesis.txt" in refusal("--resume", folder=tmp_path)
    assert "Pass --resume" in refusal(folder=finished[0])
    assert "--seed 0, not 1" in refusal("--resume", "--seed", 1, folder=finished[0])
    assert "has finished 6 steps" in refusal("--resume", "--steps", 2, folder=finished[0])
    assert "not both" in refusal("--epochs", 1)
    assert "full, lora, qlora" in refusal("--method", "dora")
    assert "needs at least" in refusal("--batch-size", 10**7)
    other = output.Output(finished[0], resumes=True)
    assert "Another run" in refusal("--resume", folder=finished[0])
    other.close()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=10**6))
    assert "for checkpoints" in refusal()
    assert os.listdir(tmp_path) == ["thesis.txt"]


def test_a_resume_knows_its_model_by_the_weights(job, finished, tmp_path):
    moved = shutil.copytree(job[1], tmp_path / "renamed")
    flags = *job[2:], "--output", finished[0], "--resume"
    assert "has finished" in invoke("finetune", moved, *flags).err
    shutil.copy(finished[0] / "model.safetensors", moved)
    assert "another model" in invoke("finetune", moved, *flags).err


def test_a_file_of_the_users_with_the_records_name_is_kept(job, tmp_path):
    (path := tmp_path / "finetune.json").write_text('[{"text": "mine"}]')
    assert "not the record" in invoke(*job, "--output", tmp_path, "--resume").err
    assert "mine" in path.read_text()


def test_a_run_that_diverges_fails_and_may_be_started_again(job, tmp_path):
    outcome = invoke(*job, "--output", tmp_path, "--lr", 1e30, "--save-every", 9)
    assert (outcome.status, "lower --lr" in outcome.err) == (1, True)
    assert not (tmp_path / "config.json").exists()
    assert invoke(*job, "--output", tmp_path, "--steps", 1).status == 0


def test_a_second_ctrl_c_does_not_wait_for_a_save():
    with noting_signals() as received, uninterrupted(), mock.patch.object(os, "_exit") as leave:
        signal.raise_signal(signal.SIGINT)
        assert received
        assert not leave.called
        signal.raise_signal(signal.SIGINT)
        leave.assert_called_once_with(130)


def test_a_note_to_a_reader_that_has_left_is_dropped():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stream, mock.patch("sys.stderr", stream):
        note("Saving")
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))


def test_a_refusal_names_a_budget_that_trains(medium):
    least = offload.plan(medium, **FLOAT32).least_budget_bytes
    with pytest.raises(offload.BudgetError) as refusal:
        offload.load(medium, train=True, ram=least, **FLOAT32)(**batch(0))
    model = offload.load(medium, train=True, ram=refusal.value.least_bytes, **FLOAT32)
    model.get_input_embeddings().register_forward_pre_hook(mock.Mock(side_effect=KeyError))
    with pytest.raises(KeyError):
        model(**batch(0))  # which gets past its claims


def test_scratch_in_ram_counts_against_the_budget(tmp_path, monkeypatch):
    write_tiny(tmp_path, vocab_size=100_000)
    monkeypatch.setattr(stripes, "is_in_ram", lambda _: True)
    model = offload.load(tmp_path, train=True, ram="150MB", **FLOAT32)
    with pytest.raises(offload.OffloadError, match="is in RAM"):
        model(**batch(0))


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_adapters_are_trained_and_run(method, job, mixture, tmp_path):
    model = mixture[0] if method == "lora" else job[1]
    outcome = invoke(
        "finetune", model, *job[2:], "--output", tmp_path, "--method", method, "--steps", 2
    )
    assert outcome.status == 0, outcome.err
    stored = load_file(tmp_path / "adapter_model.safetensors")
    assert all(each.any() for each in stored.values())
    assert any("experts" in name for name in stored) == (method == "lora")
    assert invoke("run", model, "1?", "--adapter", tmp_path, "-n", 2).status == 0


def test_the_plan_of_a_described_machine(tmp_path):
    write_tiny(tmp_path, vocab_size=100_000)
    flags = "--train", "--machine", "rtx3060", "--gpu", "400MB", "--seq-len", 16, "--json"
    plan = json.loads(invoke("plan", tmp_path, *flags).out)
    state = sum(
        size for _, size, use in plan["tiers"] if use in ("master weights", "gradients", "moments")
    )
    assert state == pytest.approx(16 * plain(tmp_path).num_parameters(), rel=0.01)
    assert sum(size for tier, size, _ in plan["tiers"] if tier == "VRAM") <= 400e6
    assert plan["step_seconds"] > 0


def test_a_checkpoint_restores_the_scheduler_and_the_random_state(llama, tmp_path, page_room):
    def start():
        model = offload.load(llama, train=True, dtype=torch.bfloat16)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer := ours(model), 1, 0.5)
        return (
            model,
            optimizer,
            scheduler,
            offload.Checkpoints(tmp_path, model, optimizer, scheduler),
        )

    def step(model, optimizer, scheduler):
        model(**batch(int(torch.randint(1000, ())))).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    page_room(200_000)
    *first, checkpoints = start()
    step(*first)
    checkpoints.save(1, position=[7])
    step(*first)
    step(*first)
    checkpoints.wait()
    *second, checkpoints = start()
    assert checkpoints.resume() == {"step": 1, "position": [7]}
    with pytest.raises(offload.OffloadError, match="later than step 0"):
        checkpoints.save(0)
    step(*second)
    step(*second)
    assert_same_weights(first[0], second[0], 0)
