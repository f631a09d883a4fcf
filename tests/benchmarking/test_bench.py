import json
import sys
from types import SimpleNamespace

import gguf
import pytest
import torch
from support.commands import invoke, python
from support.traces import read_trace

from offload.benchmarking import engines
from offload.benchmarking.job import Job, Measurement
from offload.benchmarking.llama_gguf import write_gguf
from offload.benchmarking.plot import draw
from offload.benchmarking.report import format_report
from offload.config import Options
from offload.loading.inspection import inspect_model

QUICK = ("--prompt-tokens", 16, "--max-tokens", 3, "--repeats", 1)


def test_a_synthetic_model_beside_peers_needs_no_network(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path / "cache"))
    stand_in = tmp_path / "llama bench"
    stand_in.write_text(
        f"#!{sys.executable}\nimport json, sys\n"
        "assert open(sys.argv[2], 'rb').read(4) == b'GGUF'\n"
        "print(json.dumps([{'avg_ts': 1 + int(sys.argv[sys.argv.index('-n') + 1])}]))"
    )
    stand_in.chmod(0o755)
    peers = ("--against", "accelerate,llama.cpp", "--llama-bench", stand_in)
    shown = ("--plot", tmp_path / "speed.svg", "--trace", tmp_path / "trace.json", "--json")
    outcome = invoke("bench", "--synthetic", "20MB", "--ram", "2GB", *peers, *QUICK, *shown)
    assert outcome.status == 0, outcome
    result = json.loads(outcome.out)
    ours, accelerate, llama = result["results"]
    assert 10e6 < result["weight_bytes"] < 30e6
    assert ours["peak_rss_bytes"] < 2e9
    assert ours["share_of_limit"] > 0
    assert all(row["busy_cores"] >= 0 for row in result["results"])
    assert accelerate["tokens_per_second"] > 0
    assert (llama["prefill_tokens_per_second"], llama["tokens_per_second"]) == (1, 4)
    assert "offload, --ram 2GB: Decoding is bound by" in format_report(result)
    assert ours["bound"] in ("memory", "compute", "Python")
    assert "pass" in {each["name"] for each in read_trace(tmp_path / "trace.json")["CPU"]}
    assert "<svg" in (tmp_path / "speed.svg").read_text()
    assert [line.get_xydata().tolist() for line in draw(result).axes[0].lines] == [
        [[2, ours["tokens_per_second"]]],
        [[llama["peak_rss_bytes"] / 1e9, 4]],
        [[2, accelerate["tokens_per_second"]]],
        [[2, ours["limit_tokens_per_second"]]],
    ]
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["probe.json"]


@pytest.mark.slow
def test_the_default_settings_include_one_that_streams():
    outcome = python("-m", "offload", "bench", "--synthetic", "120MB", *QUICK, "--json")
    assert outcome.status == 0, outcome
    fits, streams = json.loads(outcome.out)["results"]
    assert fits["drive_bytes_per_second"] is None
    assert streams["drive_bytes_per_second"] > 0


@pytest.mark.parametrize(
    ("whole", "timed", "busiest", "busy_runs"),
    [
        ([0, 0.1, 0], [0, 0, 0.2], 0.2, 0),
        ([0, 1.5, 0], [0, 0, 0], 1.5, 1),
        ([0.1, 0.1, 0.1], [1, 0, 2], 2, 2),
    ],
    ids=["quiet", "one run", "bursts in the timed part"],
)
def test_a_busy_machine_is_reported(llama, monkeypatch, whole, timed, busiest, busy_runs):
    whole, timed = iter(2 * whole), iter(2 * timed)
    monkeypatch.setattr(engines, "LoadMeter", lambda: SimpleNamespace(busy_cores=whole.__next__))
    monkeypatch.setattr(
        engines, "measure_in_worker", lambda _: Measurement(1, 1, 1, 1, busy_cores=next(timed))
    )
    result = json.loads(invoke("bench", llama, "-p", 16, "--json").out)
    [row] = result["results"]
    assert (row["busy_cores"], row["busy_runs"]) == (busiest, busy_runs)
    assert result["was_busy"] is bool(busy_runs)
    table = invoke("bench", llama, "-p", 16).out
    assert ("The machine was busy" in table) is bool(busy_runs)
    assert (f"{busiest:.1f} cores busy, in {busy_runs} of 3 runs" in table) is bool(busy_runs)


def test_a_runs_own_processes_are_not_other_programs(tmp_path, monkeypatch):
    """The system is made to count 0.5 s, and the run's two processes take more than that."""
    (stand_in := tmp_path / "llama-bench").write_text(
        f"#!{sys.executable}\nimport os\nwhile os.times().user < 0.3: pass\n"
        "print('[{\"avg_ts\": 1}]')"
    )
    stand_in.chmod(0o755)
    job, totals = Job("llama.cpp", "model", [1], 1, 1, None, "float32", 1), iter([0, 0.5])

    def cpu_times(percpu):
        return [SimpleNamespace(user=next(totals), nice=0)]

    monkeypatch.setattr("psutil.cpu_times", cpu_times)
    monkeypatch.setattr("offload.machine.load.allowed_cpus", lambda: [0])
    assert engines.measure(job, [str(stand_in)]).busy_cores == 0


def test_a_budget_or_a_peer_that_cannot_work(llama):
    assert "needs at least" in invoke("bench", llama, "--ram", "10MB", *QUICK).err
    assert "ends in .png" in invoke("bench", llama, "--plot", "speed.txt").err
    assert "is not one of" in invoke("bench", llama, "--against", "vllm").err
    assert (
        "not a program" in invoke("bench", "--against", "llama.cpp", "--llama-bench", "/none").err
    )


@pytest.mark.parametrize(
    "flag",
    ["--llama-bench=x", f"--gguf={__file__}", "--llama-flags=x", "--chunks=2", "--synthetic=1GB"],
)
def test_a_flag_that_would_do_nothing_is_refused(llama, flag):
    assert flag.partition("=")[0] in invoke("bench", llama, flag).err


def test_the_gguf_copy_holds_the_same_weights(llama, reference, tmp_path):
    found = inspect_model(llama, Options())
    write_gguf(tmp_path / "a.gguf", found.config, found.checkpoint, found.hardware.isa)
    tensors = {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type))
        for each in gguf.GGUFReader(tmp_path / "a.gguf").tensors
    }
    layer = reference.model.layers[1]
    assert torch.equal(tensors["blk.1.ffn_up.weight"], layer.mlp.up_proj.weight)
    assert torch.equal(tensors["output_norm.weight"], reference.model.norm.weight)
    assert torch.equal(
        tensors["blk.1.attn_q.weight"][:4], layer.self_attn.q_proj.weight[[0, 8, 1, 9]]
    )
