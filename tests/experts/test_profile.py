import json
import shutil

import pytest
from support.mixtures import write_mixture
from support.tiny import token_ids

import offload
from offload.base.sizes import MB


def hit_rate(folder, profile, **options):
    model = offload.load(folder, expert_profile=profile, **options)
    model(token_ids(1, 1))
    offload.close(model)
    return offload.stats(model).experts.ram_hit_rate


def test_a_profile_gives_a_warm_start_wherever_the_model_is_moved(tmp_path, caplog, slots, mixture):
    slots(6)
    path = tmp_path / "new folder" / "experts.json"
    assert hit_rate(mixture[0], path) < 1
    assert hit_rate(shutil.copytree(mixture[0], tmp_path / "moved"), path) == 1
    assert not caplog.records


@pytest.fixture
def large(tmp_path):
    """Returns a mixture's folder, and a budget that holds about a quarter of its experts."""
    write_mixture(tmp_path / "model", "qwen3_moe", 16, hidden_size=256, moe_intermediate_size=512)
    return tmp_path / "model", offload.plan(tmp_path / "model").least_budget_bytes + 10 * MB


def test_experts_that_do_not_fit_are_remembered_unasked(tmp_path, monkeypatch, caplog, large):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path / "cache"))
    folder, ram = large
    cached = tmp_path / "cache" / "experts"
    assert hit_rate(folder, None) == 1
    cold = hit_rate(folder, "off", ram=ram)
    assert not cached.exists()
    assert hit_rate(folder, None, ram=ram) == cold < 1
    assert hit_rate(folder, None, ram=ram) == 1
    assert hit_rate(folder, "off", ram=ram) == cold
    (path,) = cached.iterdir()
    assert not (path.stat().st_mode | cached.stat().st_mode) & 0o077
    path.write_text("{")
    for number in range(40):
        (cached / f"{number}.json").touch()
    assert [hit_rate(folder, None, ram=ram) for _ in range(2)] == [cold, 1]
    assert len([*cached.iterdir()]) <= 32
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
