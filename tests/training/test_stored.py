"""Runs that earlier releases stored still resume. The archives are never made again."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.commands import invoke

FLAGS = ("--steps", 3, "--save-every", 2, "--lr", 1e-2, "--batch-size", 2, "--dtype", "float32")


@pytest.mark.parametrize(
    ("version", "optimizer"), [(1, None), (2, "adamw8bit"), (2, "galore"), (2, "apollo")]
)
def test_a_stored_run_ends_as_it_did(version, optimizer, tmp_path):
    """The one with adamw8bit had two ranks."""
    run, flags = (
        optimizer or "run",
        ("--optimizer", optimizer, "--optimizer-rank", 2) * bool(optimizer),
    )
    shutil.unpack_archive(Path(__file__).with_name(f"run-v{version}.zip"), tmp_path)
    paths = tmp_path / "model", "--data", tmp_path / "data.jsonl", "--output", tmp_path / run
    outcome = invoke("finetune", *paths, *FLAGS, *flags, "--resume")
    assert "Resuming after step 2" in outcome.err
    found, wanted = (
        load_file(tmp_path / name)
        for name in (f"{run}/model.safetensors", f"{optimizer or 'ended'}.safetensors")
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
