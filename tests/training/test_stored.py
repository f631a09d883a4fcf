"""Runs that earlier releases stored still resume. The archives are never made again."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.commands import invoke

FLAGS = ("--steps", 3, "--save-every", 2, "--lr", 1e-2, "--batch-size", 2, "--dtype", "float32")


@pytest.mark.parametrize("version", [1])
def test_a_stored_run_ends_as_it_did(version, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"run-v{version}.zip"), tmp_path)
    paths = tmp_path / "model", "--data", tmp_path / "data.jsonl", "--output", tmp_path / "run"
    outcome = invoke("finetune", *paths, *FLAGS, "--resume")
    assert "Resuming after step 2" in outcome.err
    found, wanted = (
        load_file(tmp_path / name) for name in ("run/model.safetensors", "ended.safetensors")
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
