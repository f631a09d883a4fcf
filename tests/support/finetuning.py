"""Runs of `offload finetune`, and what they leave in their folders."""

import json
import shutil

import torch
from safetensors.torch import load_file
from support.commands import invoke


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def succeed(*arguments):
    outcome = invoke(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def refusal(*arguments):
    outcome = invoke(*arguments)
    assert outcome.status == 1, outcome.err
    return outcome.err


def logged(folder, name):
    """Returns a metric's values, in the order in which they were logged."""
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def weights_in(folder):
    (path,) = folder.glob("*model.safetensors")
    return load_file(path)


def assert_same_results(folder, other, tolerance=0):
    torch.testing.assert_close(weights_in(folder), weights_in(other), atol=tolerance, rtol=0)


def killed_copy(folder, copy, last_step):
    """Returns a finished run as a kill just before its last checkpoint would have left it."""
    left_out = shutil.ignore_patterns("*model.safetensors", f"step-{last_step}")
    shutil.copytree(folder, copy, ignore=left_out)
    record = json.loads((copy / "finetune.json").read_text())
    (copy / "finetune.json").write_text(json.dumps(record | {"finished_steps": 0}))
    return copy
