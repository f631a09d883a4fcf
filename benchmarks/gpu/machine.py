"""Probes the machine's rates, and runs the project's own device tests."""

import importlib.util
import os
import subprocess
import sys
from unittest import mock

from benchmarks import ROOT
from benchmarks.gpu.context import Context
from offload.cli.probe import probe


def probe_machine(context: Context) -> None:
    with mock.patch("offload.cli.probe.emit") as emit:
        probe(context.work, save=context.out / "machine.json")
    context.report("Probe", "\n".join(call.args[0] for call in emit.call_args_list))


def run_device_tests(context: Context) -> None:
    """Each failure is reported as it comes, so that those before the cap are not lost."""
    command = [sys.executable, "-P", "-u", "-m", "pytest", "-v", "--tb=short"]
    command += ["-p", "no:cacheprovider", f"--basetemp={context.scratch / 'tests'}"]
    environment, workers = dict(os.environ), _count_workers(context)
    if not context.is_real:  # `make test` runs all of them on the stand-in.
        command += ["tests/gpu/test_placements.py", "-k", "every_placement and 0.4"]
    else:
        command += ["-m", "", "tests/gpu"]
        if workers > 1:
            command += ["-n", str(workers)]
            environment["OMP_NUM_THREADS"] = "2"
    passed, line = 0, ""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=environment
    ) as tests:
        for line in tests.stdout:
            print(line, end="")
            words = line.split()
            if "%]" in line and "PASSED" in words:
                passed += 1
                context.report("Passed", passed)
            elif "%]" in line:
                context.expect({"FAILED", "ERROR"}.isdisjoint(words), line.strip())
    context.report("Summary", line.strip("= \n"))
    context.expect(tests.returncode == 0, f"pytest exited with status {tests.returncode}.")


def _count_workers(context: Context) -> int:
    """Returns how many test workers fit. Each takes two cores and up to 2 GB of VRAM."""
    if not importlib.util.find_spec("xdist"):
        return 1
    return min(7, (os.cpu_count() or 1) // 2 - 1, context.gpu.memory()[1] // (2 * 10**9))
