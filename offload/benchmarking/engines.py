"""Starting one timed run, in a fresh process."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, replace

import psutil

from offload.base.errors import OffloadError, one_line
from offload.benchmarking.job import Job, Measurement
from offload.machine.load import LoadMeter

_SAMPLE_SECONDS = 0.25


def measure(job: Job, llama_bench: list[str] | None) -> Measurement:
    """`llama_bench` is the binary and any extra flags; without it, llama-cpp-python is used."""
    meter = LoadMeter()  # It leaves out the run's own processes, once they have ended.
    if job.engine == "llama.cpp" and llama_bench:
        result = _measure_llama_bench(job, llama_bench)
    else:
        result = measure_in_worker(job)
    # A worker also watches its timed part, since a burst there is lost in the mean of the whole.
    return replace(result, busy_cores=max(meter.busy_cores(), result.busy_cores or 0))


def measure_in_worker(job: Job) -> Measurement:
    command = [sys.executable, "-P", "-m", "offload.benchmarking.worker"]
    output, _ = _run(command, json.dumps(asdict(job)))
    return Measurement(**json.loads(output.splitlines()[-1]))


def _measure_llama_bench(job: Job, binary_and_flags: list[str]) -> Measurement:
    binary, *extra = binary_and_flags
    command = [binary, "-m", job.model, "-t", str(job.threads), "-r", "1", "-o", "json", *extra]
    rates, peak = [], 0
    for test in (
        ["-p", len(job.prompt), "-n", 0],
        ["-p", 0, "-n", job.new_tokens, "-d", job.context],
    ):
        output, used = _run([*command, *map(str, test)], "")
        try:
            # Flags with several values give several results, of which the best counts.
            rates.append(max(float(result["avg_ts"]) for result in json.loads(output)))
        except (ValueError, LookupError, TypeError) as error:
            raise OffloadError(
                f"{binary} did not print llama-bench's JSON: {one_line(error)}."
            ) from error
        peak = max(peak, used)
    return Measurement(rates[0], len(job.prompt) / rates[0], rates[1], peak)


def _run(command: list[str], given: str) -> tuple[str, int]:
    """Runs a command on this input, and returns its output and its peak RSS in bytes."""
    with (
        tempfile.TemporaryFile("w+") as stdin,
        tempfile.TemporaryFile("w+", errors="replace") as stdout,
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
    ):
        stdin.write(given)
        stdin.seek(0)
        process = subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr)
        peak, pause = 0, 0.005
        try:
            # Sampled, because the kernel's own figure for a child starts at its parent's size.
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, psutil.Process(process.pid).memory_info().rss)
                pause = min(1.1 * pause, _SAMPLE_SECONDS)
                time.sleep(pause)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode < 0:
            raise OffloadError(
                f"It was ended by signal {-process.returncode}; 9 means out of memory."
            )
        if process.returncode:
            raise OffloadError(_last_error(stderr.read()) or "It failed silently.")
        return stdout.read(), peak


def _last_error(stderr: str) -> str:
    """Returns a Python worker's last error, or another program's last three lines,
    since llama.cpp gives the cause of a failure before it reports the failure."""
    _, has_traceback, rest = stderr.rpartition("Traceback (most recent call last):\n")
    if has_traceback:
        lines = list(itertools.dropwhile(lambda line: line.startswith(" "), rest.splitlines()))
    else:
        lines = stderr.strip().splitlines()[-3:]
    return one_line(RuntimeError("\n".join(lines))) if lines else ""
