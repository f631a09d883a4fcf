"""Checks offload on this machine's GPU, and writes a report that you can send us.

    python benchmarks/gpu_check.py OUT_DIR [--llama-bench PATH --gguf FILE]

It needs no network. It builds the native core if that is not installed, runs the device tests, and
times a 7B-sized model and a mixture of experts, of random weights, beside accelerate, and then
trains a smaller one. That takes 14 GB of drive (in OFFLOAD_CACHE, or ~/.cache/offload) and as much
RAM; with less RAM, the first model gets fewer layers.
Without a GPU it runs, at a tiny size, on the stand-in that the tests use.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = [sys.executable, "-P", "-u"]
LIMIT_SECONDS = 900
# In order, with the most that each may take. They are the functions of gpu_parts.py, but for one.
PARTS = {
    "machine": 60,
    "model": 120,
    "tests": 120,
    "steps": 90,
    "placements": 100,
    "accelerate": 170,
    "drive": 60,
    "experts": 140,
    "packed": 60,
    "training": 100,
    "llama": 300,
}


class Check:
    def __init__(self, out: Path, work: Path) -> None:
        self.out, self.work = out, work
        self.deadline = time.monotonic() + LIMIT_SECONDS
        self.results: dict[str, dict] = {}
        self.environment = os.environ | {"HF_HUB_OFFLINE": "1", "OFFLOAD_CACHE": str(work)}
        (out / "log.txt").write_text("")

    def run(self, name: str, command: list[str], seconds: float) -> None:
        """In a process of its own, so that a crash or a hang costs only this part."""
        print(f"{name} ...", end=" ", file=sys.stderr, flush=True)
        start, log = time.monotonic(), self.work / "part.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                cwd=ROOT,
                env=self.environment,
                start_new_session=True,
            )
        try:
            status = process.wait(max(1, min(seconds, self.deadline - start)))
            outcome = "failed" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        text, found = log.read_text(errors="replace"), self.work / f"{name}.json"
        with (self.out / "log.txt").open("a") as whole:
            whole.write(f"==== {name} ====\n{text}\n")
        shown = 20 if outcome != "passed" else int(name == "tests")
        self.results[name] = {
            "outcome": outcome,
            "seconds": round(time.monotonic() - start),
            "findings": json.loads(found.read_text()) if found.exists() else {},
            "last_lines": text.splitlines()[-shown:] if shown else [],
        }
        print(outcome, file=sys.stderr)
        self.write_report()

    def build_if_needed(self) -> None:
        found = [*PYTHON, "-c", "import offload._native"]
        if subprocess.run(found, capture_output=True, check=False).returncode:
            site = self.work / "site"
            offline = ["--no-index", "--no-deps", "--no-build-isolation", "--target", str(site)]
            self.run("build", [*PYTHON, "-m", "pip", "install", *offline, str(ROOT)], 120)
            paths = [site if site.exists() else ROOT, self.environment.get("PYTHONPATH")]
            self.environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))

    @property
    def is_real(self) -> bool:
        return not self.results.get("machine", {}).get("findings", {}).get("Stand-in")

    def test_command(self) -> list[str]:
        command = [*PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        command += [f"--basetemp={self.work / 'tests'}"]
        if not self.is_real:  # `make test` runs all of them there
            return [*command, "tests/gpu/test_placements.py", "-k", "every_placement and 0.4"]
        workers = min(7, (os.cpu_count() or 1) // 2 - 1)
        if workers > 1 and importlib.util.find_spec("xdist"):
            command = ["env", "OMP_NUM_THREADS=2", *command, "-n", str(workers)]
        return [*command, "-m", "", "tests/gpu"]

    def write_report(self) -> None:
        lines = ["# offload's GPU check", ""]
        if not self.is_real:
            lines += [
                "**No GPU was found. This ran on the stand-in, so no speed means anything.**",
                "",
            ]
        for name, result in self.results.items():
            lines += [f"## {name}: {result['outcome']} in {result['seconds']} s", ""]
            for title, value in result["findings"].items():
                is_block = "\n" in str(value)
                lines += (
                    [f"- {title}:", "", *_block(value)] if is_block else [f"- {title}: {value}"]
                )
            lines += ["", *_block("\n".join(result["last_lines"]))]
        (self.out / "report.md").write_text("\n".join(lines))
        (self.out / "report.json").write_text(json.dumps({"version": 1, "parts": self.results}))


def _block(text: str) -> list[str]:
    return [*(f"      {line}" for line in text.splitlines()), ""] if text else []


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("--skip", action="append", default=[], choices=list(PARTS)[2:])
    parser.add_argument("--llama-bench", metavar="PATH", help="of a CUDA build of llama.cpp")
    parser.add_argument("--gguf", metavar="FILE", help="a mixture, to time beside it")
    arguments = parser.parse_args()
    if peer := [os.path.abspath(each) for each in (arguments.llama_bench, arguments.gguf) if each]:
        if len(peer) < 2 or not all(map(os.path.isfile, peer)):
            parser.error("--llama-bench and --gguf go together, and each must be a file")
        os.environ["OFFLOAD_CHECK_PEER"] = json.dumps(peer)
    else:
        arguments.skip.append("llama")
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "offload")
    cache = Path(os.environ.get("OFFLOAD_CACHE") or home).expanduser().absolute()
    try:
        for folder in (out := arguments.out.absolute(), cache):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot make {error.filename}: {error.strerror}.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(dir=cache, prefix="gpu-check-") as work:
        check = Check(out, Path(work))
        check.build_if_needed()
        for name, seconds in PARTS.items():
            part = [
                sys.executable,
                "-u",
                str(ROOT / "benchmarks/gpu_parts.py"),
                name,
                work,
                str(out),
            ]
            if name not in arguments.skip:
                check.run(name, check.test_command() if name == "tests" else part, seconds)
    print((out / "report.md").read_text())
    sys.exit(any(result["outcome"] != "passed" for result in check.results.values()))


if __name__ == "__main__":
    main()
