import json
import os
from pathlib import Path

from support.commands import python

SCRIPT = Path(__file__).parents[1] / "benchmarks/gpu_check.py"


def test_the_gpu_check_runs_on_the_stand_in_and_says_so(tmp_path):
    cache = tmp_path / "cache"
    outcome = python(SCRIPT, tmp_path, env=os.environ | {"OFFLOAD_CACHE": str(cache)})
    assert outcome.status == 0, outcome.out + outcome.err
    parts = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert {
        "machine",
        "tests",
        "placements",
        "accelerate",
        "drive",
        "experts",
        "packed",
        "training",
    } <= parts.keys()
    assert "Error against the CPU" in parts["drive"]["findings"]
    assert "This ran on the stand-in" in (tmp_path / "report.md").read_text()
    assert not list(cache.iterdir())
