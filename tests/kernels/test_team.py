"""The team's promises, and what a token asks of it, with far more threads than cores."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import offload
from offload.base import native
from offload.machine.threads import DecodingThreads

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks.models import true_shape  # noqa: E402

LAYERS = 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux's g++")
@pytest.mark.parametrize("is_sanitized", [False, True])
def test_the_team_keeps_its_promises(is_sanitized, tmp_path):
    sources = ["tests/native/team_driver.cpp", "csrc/kernels/team.cpp", "csrc/kernels/cores.cpp"]
    flags = ["-std=c++17", "-O1", "-fopenmp", "-Icsrc", "-o", tmp_path / "driver"]
    command = [tmp_path / "driver", "20000"]
    if is_sanitized:
        flags += ["-g1", "-fsanitize=thread", "tests/native/visible_threads.cpp"]
        command = ["setarch", "-R", *command]
    environment = {"PATH": os.environ["PATH"]}
    subprocess.run(["g++", *flags, *sources], cwd=ROOT, env=environment, check=True)
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stdout, run.stderr) == (0, "kept\n", "")


def test_a_token_takes_few_loops_and_few_atomics_on_any_count_of_threads(
    tmp_path, monkeypatch, set_threads
):
    shape = true_shape.SHAPES["qwen3-30b-a3b"]
    sizes = {"hidden": 1024, "heads": 8, "experts": 8, "expert_width": 256, "vocabulary": 1024}
    true_shape.write_gguf(path := tmp_path / "model.gguf", replace(shape, layers=LAYERS, **sizes))
    model, counts, logits = offload.load(path), [], []
    monkeypatch.setattr(DecodingThreads, "is_fixed", True)

    def note(ids, scores):
        counts.append(native.core.team_counts())
        logits.append(scores.clone())
        return scores

    for threads in (2, 16, 64):
        set_threads(threads)
        options = {"do_sample": False, "min_new_tokens": 3, "max_new_tokens": 3}
        model.generate(torch.tensor([[5, 6]]), logits_processor=[note], **options)
        barriers, loops, tasks, atomics = (
            getattr(counts[-1], name) - getattr(counts[-2], name)
            for name in ("barriers", "loops", "tasks", "atomics")
        )
        # A layer has two loops for attention's matmuls and two for its experts. The head has one.
        assert (barriers, loops) == (1, 4 * LAYERS + 1)
        assert loops * threads <= tasks <= atomics <= 3 * tasks
        assert torch.equal(logits[-1], logits[2])
