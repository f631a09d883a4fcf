import json
import shutil

import pytest
from support.mixtures import write_mixture
from support.tiny import token_ids

import offload


def hit_rate(folder, profile):
    model = offload.load(folder, expert_profile=profile)
    model(token_ids(1, 1))
    offload.close(model)
    return offload.stats(model).experts.ram_hit_rate


def test_a_profile_gives_a_warm_start_wherever_the_model_is_moved(tmp_path, caplog, slots, mixture):
    slots(6)
    path = tmp_path / "new folder" / "experts.json"
    assert hit_rate(mixture[0], path) < 1
    assert hit_rate(shutil.copytree(mixture[0], tmp_path / "moved"), path) == 1
    assert not caplog.records


def test_version_one_as_it_is_stored(tmp_path, mixture):
    hit_rate(mixture[0], path := tmp_path / "experts.json")
    stored = json.loads(path.read_text())
    assert stored.keys() == {"kind", "version", "fingerprint", "uses"}
    assert (stored["version"], [sum(row) for row in stored["uses"]]) == (1, [2, 2, 2])
    path.write_text(json.dumps(stored | {"uses": [[0] * 7 + [100]] * 3}), "utf-16")
    hit_rate(mixture[0], path)
    assert all(row[7] >= 50 for row in json.loads(path.read_text())["uses"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version 2"),
        ({"kind": "shopping list"}, "not an expert profile"),
        ({"uses": [[1] * 8] * 2}, "does not list"),
        ({"uses": [[float("nan")] * 8] * 3}, "not a number of uses"),
        ({"uses": [["many"] * 8] * 3}, "ignored"),
        ({"uses": 3}, "ignored"),
        (None, "ignored"),
    ],
)
def test_a_damaged_profile_is_ignored_and_kept(tmp_path, caplog, mixture, change, cause):
    hit_rate(mixture[0], path := tmp_path / "experts.json")
    text = json.dumps(json.loads(path.read_text()) | change) if change else path.read_text()[:90]
    path.write_text(text)
    assert hit_rate(mixture[0], path) == 1
    assert cause in caplog.text
    assert path.read_text() == text


def test_another_models_profile(tmp_path, caplog, mixture, llama):
    hit_rate(mixture[0], path := tmp_path / "experts.json")
    write_mixture(tmp_path / "retrained", "qwen3_moe", initializer_range=0.1)
    hit_rate(tmp_path / "retrained", path)
    assert "another model, or other weights" in caplog.text
    offload.load(llama, expert_profile=path)
    assert "has no experts" in caplog.text
