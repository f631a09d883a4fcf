"""Probes the machine's rates, and runs the project's own device tests."""

import importlib.util
import os
import subprocess
import sys
from unittest import mock

from benchmarks import ROOT
from benchmarks.gpu.catalog import find_sanitizer
from benchmarks.gpu.context import Context
from offload.cli.probe import probe

_KERNEL_TESTS = (
    "test_matvec.py::test_several_tokens",
    "test_matvec.py::test_no_load_passes_the_end_of_an_odd_weight",
    "test_indexed_experts.py::test_present_experts_are_summed",
    "test_tiled_matmul.py::test_a_product",
    "test_tiled_matmul.py::test_a_wave_with_full_tiles_on_tensor_cores",
    "test_training_kernels.py::test_full_tiles_on_tensor_cores",
    "test_attention_kernel.py::test_one_launch_serves_every_length",
    "test_recurrent_kernels.py::test_the_self_tests_pass",
    "test_small_steps.py::test_every_operator",
)
_MODEL_TESTS = (
    "test_served.py::test_same_answer_in_one_graph_at_every_placement",
    "test_prompts.py::test_chunks_that_give_no_logits",
)
# Each tool, with its tests and their environment. In torch's pools, an access past the end of a
# tensor would pass unseen. Whole models keep the pools, by which their budgets are counted.
_SANITIZED = (
    ("memcheck", _KERNEL_TESTS, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
    ("memcheck", _MODEL_TESTS, {}),
    ("racecheck", _KERNEL_TESTS, {}),
)


def probe_machine(context: Context) -> None:
    with mock.patch("offload.cli.probe.emit") as emit:
        probe(context.work, save=context.out / "machine.json")
    context.report("Probe", "\n".join(call.args[0] for call in emit.call_args_list))


def run_device_tests(context: Context) -> None:
    # `make test` runs all the others on the stand-in.
    chosen, environment = ["tests/gpu/test_placements.py", "-k", "every_placement and 0.4"], {}
    if context.is_real:
        chosen = ["-m", "", "tests/gpu"]
        if (workers := _count_workers(context)) > 1:
            chosen += ["-n", str(workers)]
            environment["OMP_NUM_THREADS"] = "2"
    _run_tests(context, "pytest", [], chosen, environment)


def run_sanitized_tests(context: Context) -> None:
    """Each run has a log of its own. The self-tests' child processes are not watched."""
    if not context.is_real:
        context.report("Note", "The sanitizer needs a real card. One test ran without it.")
        _run_tests(context, "pytest", [], [f"tests/gpu/{_MODEL_TESTS[-1]}"], {})
        return
    for number, (tool, tests, environment) in enumerate(_SANITIZED, 1):
        log = context.out / f"sanitizer-{number}.txt"
        command = [find_sanitizer(), "--tool", tool, "--log-file", str(log), "--error-exitcode=9"]
        # A refused pinning and a full card are errors of the API that offload expects.
        command += ["--report-api-errors=no", "--target-processes=application-only"]
        command += ["--launch-timeout=0"]  # pytest may take long to reach its first call of CUDA.
        chosen = [f"tests/gpu/{each}" for each in tests]
        _run_tests(context, f"{tool} ({log.name})", command, chosen, environment)
        context.report(f"Last line of {log.name}", log.read_text().strip().rpartition("\n")[2])


def _run_tests(
    context: Context, title: str, wrapper: list[str], chosen: list[str], environment: dict[str, str]
) -> None:
    """Each failure is reported as it comes, so that those before the cap are not lost."""
    command = [*wrapper, sys.executable, "-P", "-u", "-m", "pytest", "-v", "--tb=short"]
    command += ["-p", "no:cacheprovider", f"--basetemp={context.scratch / 'tests'}", *chosen]
    summary, passed_before = "", context.findings.get("Passed", 0)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=os.environ | environment
    ) as tests:
        for line in tests.stdout:
            print(line, end="")
            words, summary = line.split(), line.strip("= \n")
            if "%]" in line and "PASSED" in words:
                context.report("Passed", context.findings.get("Passed", 0) + 1)
            elif "%]" in line:
                context.expect({"FAILED", "ERROR"}.isdisjoint(words), line.strip())
    context.report(f"Summary of {title}", summary)
    context.expect(tests.returncode == 0, f"{title} exited with status {tests.returncode}.")
    context.expect(context.findings.get("Passed", 0) > passed_before, f"{title} passed no test.")


def _count_workers(context: Context) -> int:
    """Returns how many test workers fit. Each takes two cores and up to 2 GB of VRAM."""
    if not importlib.util.find_spec("xdist"):
        return 1
    return min(7, (os.cpu_count() or 1) // 2 - 1, context.gpu.memory()[1] // (2 * 10**9))
