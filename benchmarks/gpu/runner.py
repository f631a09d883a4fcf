"""Runs each part in a process of its own, so that a crash or a hang costs only that part.

This imports neither torch nor offload: it must start at once, and outlive whatever they do.
"""

import fcntl
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks import ROOT, module_command
from benchmarks.gpu.catalog import BUILD, MODEL, Part
from benchmarks.gpu.report import FAILED, NOT_RUN, PASSED, TIMED_OUT, UNFINISHED, Report, Result

_PYTHON = [sys.executable, "-P", "-u"]
_WORK_PREFIX = "gpu-check-"
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 2
_SHOWN_LINES = 25


class Runner:
    """Runs parts within `seconds` in all, and records each in the report as it goes."""

    def __init__(self, report: Report, work: Path, seconds: float, cap_scale: float = 1) -> None:
        self._report, self._work, self._cap_scale = report, work, cap_scale
        self._deadline = time.monotonic() + seconds
        self._environment = os.environ | {"HF_HUB_OFFLINE": "1", "OFFLOAD_CACHE": str(work)}

    def run(self, parts: Sequence[Part]) -> bool:
        """Runs the parts in order until the time is up, and returns whether they all passed."""
        for part in parts:
            if part.name not in self._report.results:
                self._report.record(part.name, Result(NOT_RUN))
        is_built = not parts or self._build_if_needed()
        passed, has_model = 0, None
        for index, part in enumerate(parts):
            if missing := [name for name in part.packages if not importlib.util.find_spec(name)]:
                self._leave_out(part, f"It needs `pip install {' '.join(missing)}`.")
                continue
            if part.uses_7b_model and has_model is None and self._has_time():
                has_model = self._run_part(MODEL)
            if not self._has_time():
                left = ", ".join(each.name for each in parts[index:])
                print(f"The time is up. Not run: {left}.", file=sys.stderr)
                break
            if part.uses_7b_model and not has_model:
                self._leave_out(part, "Its model could not be written.")
            else:
                passed += self._run_part(part)
            if not any(later.uses_7b_model for later in parts[index + 1 :]):
                shutil.rmtree(self._work / "model", ignore_errors=True)
        return is_built and passed == len(parts)

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def _leave_out(self, part: Part, reason: str) -> None:
        print(f"{part.name} was not run. {reason}", file=sys.stderr)
        if self._report.results[part.name].outcome == NOT_RUN:
            self._report.record(part.name, Result(NOT_RUN, failures=[reason]))

    def _add_to_path(self, folder: Path) -> None:
        paths = [str(folder), self._environment.get("PYTHONPATH")]
        self._environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def _build_if_needed(self) -> bool:
        """Returns False if the build failed. The parts then run from the clone, as pure Python."""
        # Finding the module is enough. Importing it would need torch, which takes seconds.
        script = "import importlib.util as u; assert u.find_spec('offload._native')"
        found = subprocess.run([*_PYTHON, "-c", script], capture_output=True, check=False)
        if found.returncode == 0:
            return True
        site = self._work / "site"
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--target", str(site)]
        is_built = self._run(BUILD, [*_PYTHON, "-m", "pip", "install", *offline, str(ROOT)])
        self._add_to_path(site if is_built else ROOT)
        return is_built

    def _run_part(self, part: Part) -> bool:
        arguments = [part.function, str(self._work), str(self._report.folder)]
        arguments.append("gpu" if part.uses_gpu else "cpu")
        return self._run(part, [*module_command("gpu.child"), *arguments])

    def _run(self, part: Part, command: list[str]) -> bool:
        print(f"{part.name} ...", end=" ", file=sys.stderr, flush=True)
        scratch = self._work / "part"
        scratch.mkdir()
        log, start = self._report.folder / "log.txt", time.monotonic()
        cap = start + part.cap_seconds * self._cap_scale
        result = Result(UNFINISHED)  # This is what the report keeps if we are killed.

        def refresh() -> Result:
            with suppress(FileNotFoundError):
                return replace(result, **json.loads((scratch / "findings.json").read_text()))
            return result

        self._report.record(part.name, result)
        with log.open("ab") as output:
            output.write(f"==== {part.name} ====\n".encode())
            output.flush()
            log_start = output.tell()
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,  # The part ends itself if this closes.
                stdout=output,
                stderr=output,
                cwd=ROOT,
                env=self._environment,
                start_new_session=True,
            )
        try:
            while process.poll() is None and time.monotonic() < min(cap, self._deadline):
                if (latest := refresh()) != result:
                    result = replace(latest, seconds=round(time.monotonic() - start))
                    self._report.record(part.name, result)
                time.sleep(_POLL_SECONDS)
            if process.returncode is not None:
                result.outcome = FAILED if process.returncode else PASSED
            elif cap <= self._deadline:
                result.outcome = TIMED_OUT
        finally:
            status = process.returncode
            _stop(process)
            result = replace(refresh(), seconds=round(time.monotonic() - start))
            if status is not None and status < 0:
                result.failures.append(f"A signal ended it: {signal.strsignal(-status)}.")
            if result.outcome != PASSED:
                result.last_lines = _last_lines(log, log_start)
            self._report.record(part.name, result)
            shutil.rmtree(scratch)
            print(f"{result.outcome} in {result.seconds} s", file=sys.stderr)
        return result.outcome == PASSED


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ends the process and its children. SIGTERM comes first, since a part then logs its stack."""
    if process.poll() is None:
        kill_descendants(process.pid)
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):  # A call that hangs in the driver ignores both.
            process.wait(_GRACE_SECONDS)
    process.stdin.close()


def kill_descendants(pid: int) -> None:
    """This also reaches those with a process group of their own, such as offload's self-tests."""
    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()


def _last_lines(log: Path, start: int) -> list[str]:
    with log.open("rb") as text:
        text.seek(start)
        return text.read().decode(errors="replace").splitlines()[-_SHOWN_LINES:]


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if another check holds the folder. A kill releases the lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def work_folder() -> Iterator[Path]:
    """Yields a temporary folder in offload's cache, and deletes those that killed checks left."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "offload")
    cache = Path(os.environ.get("OFFLOAD_CACHE") or home).expanduser().absolute()
    cache.mkdir(parents=True, exist_ok=True)
    for folder in cache.glob(f"{_WORK_PREFIX}*"):
        with suppress(OSError):
            if any(folder.iterdir()):  # An empty one may belong to a check that is starting.
                with lock_folder(folder):
                    shutil.rmtree(folder)
    with (
        tempfile.TemporaryDirectory(dir=cache, prefix=_WORK_PREFIX) as work,
        lock_folder(Path(work)),
    ):
        yield Path(work)
