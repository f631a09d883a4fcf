"""benchmarks/gpu_check.py: its parts on the stand-in, and the runner with parts that misbehave."""

import json
import os
import pkgutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from support.commands import python

from offload.formats import bit_fields
from offload.kernels.cuda import matvec
from offload.machine.cpu import use_threads

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "benchmarks/gpu_check.py"
sys.path.append(str(ROOT))

from benchmarks.gpu import cpu_kernels, gpu_kernels, machine, mixtures  # noqa: E402
from benchmarks.gpu.catalog import (  # noqa: E402
    BUILD,
    MODEL,
    PARTS,
    PEER_VARIABLE,
    Part,
    find_sanitizer,
)
from benchmarks.gpu.context import open_context  # noqa: E402
from benchmarks.gpu.report import Report, Result  # noqa: E402
from benchmarks.gpu.runner import Runner, lock_folder  # noqa: E402

# A finding that each part must give. The docs publish most of these.
FINDINGS = {
    "kernels": "Decode: one token",
    "graphs": "Decode, in tokens/s",
    "bf16-training": "Losses of a padded batch",
    "mixture": "Speed, in tokens/s",
    "hybrid": "Speed, in tokens/s",
    "lora": "LoRA",
    "full-tuning": "Full fine-tuning",
    "cpu": "Decode, in GB/s of weights",
    "mixers": "Attention: one token",
    "machine": "Probe",
    "tests": "Passed",
    "sanitizer": "Passed",
    "mixture-qwen3": "Error against the CPU",
    "formats": "Decode: one token",
    "neurons": "10% of a block's neurons",
    "steps": "Decode, in tokens/s",
    "placements": "Streaming over a whole prefill",
    "accelerate": "Prefill by accelerate, in tokens/s",
    "drive": "Error against the CPU",
    "experts": "Prefill when all experts outside VRAM are copied",
    "training": "Plain torch, all in VRAM",
    "llama": "Decode of model.gguf by offload",
}
SLOW = {"hybrid", "tests", "sanitizer", "formats", "steps", "mixture-qwen3", "llama"}
SLOW |= {"lora", "full-tuning"}

MISBEHAVING = """
import os, signal, subprocess, time

def crash(context):
    context.report("Before", "the crash")
    os.kill(os.getpid(), signal.SIGKILL)

def hang(context):
    child = subprocess.Popen(["sleep", "600"], process_group=0)
    context.report("Processes", f"{os.getpid()} {child.pid}")
    time.sleep(600)

def succeed(context):
    context.report("After", "them")
"""
FINDS_A_RACE = """#!/bin/sh
echo "$2 has ended" > "$4"
for word; do
  case $word in *::*) grep -q "^def ${word#*::}(" "${word%::*}" || exit 4;; esac
done
[ "$2" != racecheck ] || exit 9
[ -z "$PYTORCH_NO_CUDA_MEMORY_CACHING" ] || echo "a test PASSED [100%]"
"""
# It stands in for the real context, which would cost each process the import of torch.
LIGHT_CONTEXT = """
import contextlib, json, sys, types
from benchmarks.gpu.report import write_atomically

@contextlib.contextmanager
def open_context(work, out, uses_gpu):
    def report(title, value):
        write_atomically(work / "part/findings.json", json.dumps({"findings": {title: value}}))
    yield types.SimpleNamespace(report=report, failures=[])

sys.modules["benchmarks.gpu.context"] = types.SimpleNamespace(open_context=open_context)
"""


@pytest.fixture
def context(tmp_path):
    (tmp_path / "part").mkdir()
    threads = torch.get_num_threads()
    with open_context(tmp_path, tmp_path) as context:
        yield context
    torch.set_num_threads(threads)
    use_threads(None)


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_CACHE", str(tmp_path / "cache"))
    return lambda *arguments: python(SCRIPT, tmp_path, *arguments, "--cap-scale", 10)


@pytest.fixture
def misbehaving(tmp_path, monkeypatch):
    (tmp_path / "misbehaving.py").write_text(MISBEHAVING)
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.path.append({str(ROOT)!r})\n{LIGHT_CONTEXT}"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return lambda name, cap=200: Part(name, cap, f"misbehaving:{name}", "")


def parts_in(folder):
    return json.loads((folder / "report.json").read_text())["parts"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def have_ended(pids):
    try:
        return all(psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE for pid in pids)
    except psutil.NoSuchProcess as gone:
        return have_ended([pid for pid in pids if int(pid) != gone.pid])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in PARTS]
)
def test_each_part_runs_alone_on_the_stand_in(name, context, tmp_path, monkeypatch):
    if PARTS[name].uses_7b_model:
        pkgutil.resolve_name(MODEL.function)(context)
    if name == "mixture":  # The whole check has every placement.
        monkeypatch.setattr(mixtures, "PLACEMENTS", [mixtures.ON_CPU])
    if name == "llama":
        from benchmarks.models import true_shape

        shape = true_shape.shrink(true_shape.SHAPES["qwen3-30b-a3b"])
        true_shape.write_gguf(gguf := tmp_path / "model.gguf", shape)
        (binary := tmp_path / "llama-bench").write_text("#!/bin/sh\necho '[{\"avg_ts\": 7}]'\n")
        binary.chmod(0o755)
        monkeypatch.setenv(PEER_VARIABLE, json.dumps([str(binary), str(gguf)]))
    pkgutil.resolve_name(PARTS[name].function)(context)
    assert not context.failures
    assert context.findings[FINDINGS[name]]
    assert json.loads((context.scratch / "findings.json").read_text())["is_simulated"]


def test_the_first_eight_minutes_cover_what_matters_most():
    first = list(PARTS.values())[:4]
    assert [part.name for part in first] == ["kernels", "graphs", "bf16-training", "mixture"]
    assert sum(part.cap_seconds for part in (BUILD, *first)) <= 8 * 60


def test_one_wrong_row_fails_its_format_and_the_others_are_still_measured(context, monkeypatch):
    multiply = matvec.multiply

    def spoil(gpu, products):
        x, stored, matrix, _, _ = products[0]
        if matrix.encoding.name == "Q6_K" and (len(x), len(stored)) == (1, 256):
            stored[7].copy_(stored[8])
        return multiply(gpu, products)

    monkeypatch.setattr(matvec, "multiply", spoil)
    monkeypatch.setattr(gpu_kernels, "COMMON_FORMATS", ("Q6_K", "Q8_0"))
    gpu_kernels.check_common_formats(context)
    assert [failure.split(" is off")[0] for failure in context.failures] == ["Q6_K by 1 tokens"]
    assert [row["Format"] for row in context.findings["Decode: one token"]] == ["Q6_K", "Q8_0"]


def test_a_cpu_kernel_that_differs_from_torch_fails(context, monkeypatch):
    decode = bit_fields.decode
    monkeypatch.setattr(bit_fields, "decode", lambda *given: decode(*given).roll(1))
    monkeypatch.setattr(cpu_kernels, "thread_counts", lambda *_: [1])
    monkeypatch.setattr(cpu_kernels, "_check_token", lambda _: None)
    cpu_kernels.check_scaling(context)
    assert {each.split()[0] for each in context.failures} == {"Q4_K", "Q6_K", "Q8_0", "Experts"}


def test_a_fused_token_is_timed_and_counted_bound_and_unbound(context, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "thread_counts", lambda *_: [1, 2])
    monkeypatch.setattr(cpu_kernels, "cores_to_bind", lambda: ((0,), (1,)))
    cpu_kernels._check_token(context)
    alone, free, bound = context.findings["A fused token of 2 layers of experts"]
    assert not context.failures
    assert [row["Bound"] for row in (alone, free, bound)] == ["no", "no", "yes"]
    assert 0 == alone["Loops"] < free["Loops"] == bound["Loops"] < free["Tasks"] <= free["Atomics"]


def test_the_cpu_is_timed_on_one_core_to_all():
    assert cpu_kernels.thread_counts(1, 1) == [1]
    assert cpu_kernels.thread_counts(16, 16) == [1, 2, 4, 8, 16]
    assert cpu_kernels.thread_counts(6, 12) == [1, 2, 4, 6, 12]


def test_a_failed_self_test_fails_the_part(context):
    context.gpu.tested |= {"CUDA graphs": "a replay gave other values", "mapped memory": None}
    context.save()
    saved = json.loads((context.scratch / "findings.json").read_text())
    assert saved["failures"] == ["Self-test of CUDA graphs: a replay gave other values."]
    assert saved["findings"]["Self-tests passed"] == "mapped memory"


def test_a_sanitizer_that_objects_or_runs_nothing_fails_its_part(context, tmp_path, monkeypatch):
    """A script takes the sanitizer's place. It also sees that each test for a real card exists."""
    (program := tmp_path / "compute-sanitizer").write_text(FINDS_A_RACE)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(context, "is_real", True)
    machine.run_sanitized_tests(context)
    assert context.failures == [
        "memcheck (sanitizer-2.txt) passed no test.",
        "racecheck (sanitizer-3.txt) exited with status 9.",
        "racecheck (sanitizer-3.txt) passed no test.",
    ]
    assert context.findings["Last line of sanitizer-3.txt"] == "racecheck has ended"


def test_a_second_call_adds_to_the_report(check, tmp_path):
    Report(tmp_path).record("graphs", Result("failed", 3, {"Earlier": "finding"}))
    (left := tmp_path / "cache/gpu-check-killed/model").mkdir(parents=True)
    outcome = check("graphs", "neurons", "--resume")
    assert outcome.status == 0, outcome.out + outcome.err
    parts, text = parts_in(tmp_path), (tmp_path / "report.md").read_text()
    assert [each["outcome"] for each in parts.values()] == ["failed", "passed"]
    assert "- Earlier: finding" in text
    assert "## neurons (simulated): passed" in text
    assert "the Q8_0 kernels for neurons" in text
    assert not list(left.parents[1].iterdir())


def test_a_crash_and_a_hang_cost_only_their_own_parts(misbehaving, tmp_path):
    unavailable = misbehaving("absent")._replace(packages=("no_such_package",))
    parts = [misbehaving("crash"), misbehaving("hang", cap=8), unavailable, misbehaving("succeed")]
    assert not Runner(Report(tmp_path), tmp_path, 250).run(parts)
    crash, hang, absent, last = parts_in(tmp_path).values()
    assert (crash["outcome"], crash["findings"]) == ("failed", {"Before": "the crash"})
    assert hang["outcome"] == "ran out of time"
    assert any("in hang" in line for line in hang["last_lines"])
    wait_until(lambda: have_ended(hang["findings"]["Processes"].split()))
    assert absent["outcome"] == "not run"
    assert "pip install no_such_package" in absent["failures"][0]
    assert (last["outcome"], last["findings"]) == ("passed", {"After": "them"})


def test_parts_that_the_time_cuts_off_can_be_resumed(misbehaving, tmp_path):
    assert not Runner(Report(tmp_path), tmp_path, 2).run([*map(misbehaving, ("hang", "succeed"))])
    report = Report(tmp_path)
    assert not any(map(report.has_finished, ("hang", "succeed")))
    assert "--resume" in report.as_markdown()


def test_a_killed_check_keeps_its_findings_and_leaves_no_process(misbehaving, tmp_path):
    script = (
        "from benchmarks.gpu.runner import *; here = Path(sys.argv[1]); "
        f"Runner(Report(here), here, 250).run({[misbehaving('succeed'), misbehaving('hang')]})"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path]) as runner:
        try:
            wait_until(lambda: getattr(Report(tmp_path).results.get("hang"), "findings", None))
        finally:
            runner.kill()
    first, hang = parts_in(tmp_path).values()
    assert (first["outcome"], hang["outcome"]) == ("passed", "did not finish")
    wait_until(lambda: have_ended(hang["findings"]["Processes"].split()))


def test_a_report_of_version_1_opens_whole(tmp_path):
    def part(findings):
        return {"outcome": "passed", "seconds": 4, "findings": findings, "last_lines": []}

    parts = {"machine": part({"Stand-in": "No card."}), "packed": part({"Q4_K": "3 GB/s"})}
    (tmp_path / "report.json").write_text(json.dumps({"version": 1, "parts": parts}))
    text = Report(tmp_path).as_markdown()
    assert "## packed (simulated): passed in 4 s" in text
    assert "- Q4_K: 3 GB/s" in text


def test_the_list_names_every_part():
    lines = python(SCRIPT, "--list").out.splitlines()
    assert [line.split()[0] for line in lines[2:]] == list(PARTS)


def test_bad_input_is_refused_by_name(check, tmp_path):
    def refusal(*arguments):
        outcome = check(*arguments)
        assert outcome.status
        assert "Traceback" not in outcome.err
        return outcome.err

    assert "there is no part 'kernel'" in refusal("kernel")
    assert "needs --llama-bench" in refusal("llama")
    assert "not a positive number" in refusal("--minutes", "nan")
    with lock_folder(tmp_path):
        assert "Another check" in refusal("neurons")
    for text in ("{", '{"version": 3, "parts": {}}', "[]"):
        (tmp_path / "report.json").write_text(text)
        assert "is not a report" in refusal("neurons")
        assert (tmp_path / "report.json").read_text() == text


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_whole_check_runs_on_the_stand_in_and_says_so(check, tmp_path):
    outcome = check("--minutes", 55)
    assert outcome.status == 0, outcome.out + outcome.err
    parts = parts_in(tmp_path)
    left_out = {"llama"} if find_sanitizer() else {"llama", "sanitizer"}
    assert parts.keys() == {*PARTS, MODEL.name} - left_out
    assert [name for name, each in parts.items() if not each["is_simulated"]] == ["cpu"]
    assert not os.listdir(tmp_path / "cache")
