"""Times a new process to its first token, with the model on the drive, beside llama.cpp.

    python -m benchmarks.decoding.cold_start MODEL GGUF LLAMA_COMPLETION --text FILE

Only the model's files are dropped from the page cache. The programs' own stay in it.

A virtual machine may hand idle pages back to its host, and their next touch is then slow. So no
engine inherits the pages of the one before: each starts once after a rest, and once just after as
much memory as the model takes has been touched and freed.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil

from offload.benchmarking.equal_memory import drop_from_cache
from offload.machine.arena import Arena

PROMPT_LETTERS = 400
PROCESS_BYTES = 10**9  # touched beyond the weights' size
FLOOR = "importing transformers' Llama"


def seconds_to_output(command: list[str]) -> float:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    with subprocess.Popen(command, **pipes) as child:
        child.stdout.read(1)
        seconds = time.perf_counter() - start
        child.stdout.read()
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return seconds


def touch_and_free(nbytes: int) -> None:
    arena = Arena(nbytes)
    arena.commit(nbytes)
    arena.release()


def commands_of(options: argparse.Namespace) -> dict[str, list[str]]:
    prompt, python = options.text.read_text()[:PROMPT_LETTERS], sys.executable
    ours = [python, "-m", "offload", "run", str(options.model), prompt, "--raw", "--temp", "0"]
    theirs = [options.llama_completion, "-m", str(options.gguf), "-p", prompt, "--temp", "0"]
    # A short context and no warm-up pass give llama.cpp its quickest start.
    theirs += ["-no-cnv", "--no-display-prompt", "--no-warmup", "-c", "512"]
    return {
        "offload": [*ours, "-n", "1"],
        "llama.cpp": [*theirs, "-n", "1", "-t", str(psutil.cpu_count(logical=False))],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a folder, or the GGUF again")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("llama_completion", help="llama.cpp's program of that name")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rest", type=float, default=7, help="in seconds")
    options = parser.parse_args()
    commands, files = commands_of(options), [*options.model.glob("*.safetensors"), options.gguf]
    preparations = {
        "after a rest": lambda: time.sleep(options.rest),
        "in used memory": lambda: touch_and_free(options.gguf.stat().st_size + PROCESS_BYTES),
    }
    seconds_to_output(commands["offload"])  # This probes, and compiles Python's files.
    runs = defaultdict(list)
    for _ in range(options.repeats):
        for state, prepare in preparations.items():
            for name, command in commands.items():
                drop_from_cache(files)
                prepare()
                runs[f"{name}, {state}"].append(seconds := seconds_to_output(command))
                print(f"{name}, {state}: {seconds:.2f} s", file=sys.stderr)
    floor = [sys.executable, "-c", "from transformers import LlamaModel; print()"]
    runs[FLOOR].append(seconds_to_output(floor))
    for name, own in runs.items():
        print(f"{name}: {statistics.median(own):.2f} s ({', '.join(f'{e:.2f}' for e in own)})")


if __name__ == "__main__":
    main()
