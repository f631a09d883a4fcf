"""`offload finetune` on several ranks, over loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from support.commands import invoke, python
from support.finetuning import assert_same_results, killed_copy, succeed, write_rows
from support.mixtures import write_mixture
from support.tiny import write_tokenizer

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A mixture, so that the ranks use different weights. Its epoch ends with one example."""
    folder = tmp_path_factory.mktemp("job")
    write_mixture(folder / "model", "qwen3_moe", layers=2, router_aux_loss_coef=0.0)
    write_tokenizer(folder / "model")
    rows = ({"prompt": f"{n}?", "completion": "yes" * (1 + n % 3)} for n in range(9))
    (data := folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--save-every", 2, "--lr", 1e-3, "--dtype", "float32", "--weight-decay", 0.1
    return "finetune", folder / "model", "--data", data, "--eval-data", data, *flags


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(count, *arguments):
    place = "--master-addr", "127.0.0.1", "--master-port", free_port()
    command = "-m", "torch.distributed.run", "--nproc-per-node", count, *place, "-m", "offload"
    outcome = python(*command, *arguments, env=os.environ | LOOPBACK)
    assert outcome.status == 0, outcome.err
    return outcome


def losses(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return torch.tensor([row.get("loss") or row["held_out_loss"] for row in rows])


def assert_same_run(folder, other, name="model.safetensors"):
    torch.testing.assert_close(losses(folder), losses(other), atol=1e-4, rtol=0)
    torch.testing.assert_close(load_file(folder / name), load_file(other / name), atol=3e-4, rtol=0)


def unfinish(folder, last):
    record = json.loads((folder / "finetune.json").read_text())
    (folder / "finetune.json").write_text(json.dumps(record | {"finished_steps": 0}))
    (folder / "checkpoints" / last).rename(folder.parent / f"{folder.name}-{last}")


def test_two_ranks_are_one_with_the_doubled_batch_and_it_resumes_theirs(job, tmp_path):
    one, two, flags = tmp_path / "one", tmp_path / "two", ("--steps", 4, "--json")
    alone = invoke(*job, *flags, "--batch-size", 4, "--output", one)
    outcome = torchrun(2, *job, *flags, "--batch-size", 2, "--output", two)
    assert_same_run(two, one)
    assert outcome.err.count("Predicted") == 1
    halves, whole = (json.loads(each.out)["plan"]["state_bytes"] for each in (outcome, alone))
    assert halves == pytest.approx(whole / 2, rel=0.02)
    sizes = [each.stat().st_size for each in (two / "checkpoints/step-4").glob("tensors*")]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.1)
    unfinish(two, "step-4")
    resumed = invoke(*job, *flags, "--batch-size", 2, "--output", two, "--resume")
    assert "keeps its 4 examples" in resumed.err
    assert "Resuming after step 2" in resumed.err
    assert_same_run(two, one)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ("--method", "lora"),
        ("--optimizer", "apollo", "--optimizer-rank", 4),
        ("--optimizer", "zo", "--lr", 1e-5),
    ],
)
def test_three_ranks_resume_the_run_of_one(options, job, tmp_path):
    one, three = tmp_path / "one", tmp_path / "three"
    flags = *options, "--steps", 4, "--batch-size", 1, "--accumulate", 4
    for folder in (one, three):
        assert invoke(*job, *flags, "--output", folder).status == 0
    unfinish(three, "step-4")
    torchrun(3, *job, *flags, "--output", three, "--resume")
    assert_same_run(three, one, ("adapter_" if "lora" in options else "") + "model.safetensors")


@pytest.mark.slow
def test_ranks_run_their_passes_in_lockstep(job, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    flags = "--steps", 4, "--batch-size", 1, "--accumulate", 4
    for folder in (one, two):
        succeed(*job, *flags, "--output", folder)
    unfinish(two, "step-4")
    record = json.loads((two / "finetune.json").read_text())
    record["arithmetic"]["lockstep"] = 2  # A tiny model's plan would not choose it.
    (two / "finetune.json").write_text(json.dumps(record))
    assert "2 passes run together" in torchrun(2, *job, *flags, "--output", two, "--resume").err
    assert_same_run(two, one)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_when_a_rank_goes_the_other_ends_and_the_job_resumes(number, job, tmp_path):
    """Without torchrun, which would end the other rank itself."""
    flags = *job, "--steps", 10**6, "--batch-size", 1, "--output", tmp_path, "--rank-timeout", 15
    command = [sys.executable, "-m", "offload", *map(str, flags)]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    env = os.environ | LOOPBACK | place | {"OMP_NUM_THREADS": "1"}
    first, second = ranks = [
        subprocess.Popen(command, env=env | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        while not [*tmp_path.glob("checkpoints/step-*")]:
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.1)
        second.send_signal(number)
        said = first.communicate(timeout=40)[1]
    finally:
        for each in ranks:
            each.kill()
            each.communicate()
    causes = {signal.SIGKILL: "has stopped", signal.SIGSTOP: "--rank-timeout"}
    assert causes.get(number, "Stopped.") in said
    assert "--resume" in said
    assert first.returncode == (1 if number in causes else 128 + number)
    last = max(int(each.name[5:]) for each in tmp_path.glob("checkpoints/step-*"))
    resumed = invoke(*flags, "--steps", last + 1, "--resume")
    assert f"Resuming after step {last}" in resumed.err
    assert resumed.status == 0


@pytest.mark.slow
def test_ranks_share_the_reference_of_dpo(job, tmp_path):
    rows = ({"prompt": f"{n}?", "chosen": "yes" * (1 + n % 2), "rejected": "no"} for n in range(9))
    data = write_rows(tmp_path / "pairs.jsonl", rows)
    job = *job, "--data", data, "--eval-data", data, "--method", "dpo-lora", "--steps", 4
    one, two = tmp_path / "one", tmp_path / "two"
    succeed(*job, "--batch-size", 4, "--output", one)
    torchrun(2, *job, "--batch-size", 2, "--output", two)
    assert_same_run(two, one, "adapter_model.safetensors")
    resumed = killed_copy(two, tmp_path / "resumed", 4)
    assert "Scoring" not in torchrun(2, *job, "--batch-size", 2, "-o", resumed, "--resume").err
    assert_same_results(resumed, two)


def test_a_launcher_that_makes_no_sense_is_named(job, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "do not describe a rank" in invoke(*job, "--output", tmp_path).err
