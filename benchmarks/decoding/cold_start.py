"""Times a new process to its first token, with the model on the drive, beside llama.cpp.

    python -m benchmarks.decoding.cold_start MODEL GGUF --text FILE

Only the model's files are dropped from the page cache. The programs' own stay in it.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from offload.benchmarking.equal_memory import drop_from_cache

PROMPT_LETTERS = 400
LLAMA_CPP = """
import sys, llama_cpp, psutil
threads = psutil.cpu_count(logical=False)
model = llama_cpp.Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
print(model(sys.argv[2], max_tokens=1, temperature=0)["choices"][0]["text"] or ".", flush=True)
"""


def seconds_to_output(*arguments: str) -> float:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], **pipes) as child:
        child.stdout.read(1)
        seconds = time.perf_counter() - start
        child.stdout.read()
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, arguments)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a folder")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    prompt = options.text.read_text()[:PROMPT_LETTERS]
    run = "-m", "offload", "run", str(options.model), prompt, "--raw", "--max-tokens", "1"
    engines = {
        "offload": run,
        "llama.cpp": ("-c", LLAMA_CPP, str(options.gguf), prompt),
        "importing transformers' Llama": ("-c", "from transformers import LlamaModel; print()"),
    }
    runs: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(1 + options.repeats):  # the first round probes, and compiles Python's files
        for name, arguments in engines.items():
            drop_from_cache([*options.model.glob("*.safetensors"), options.gguf])
            runs[name].append(seconds_to_output(*arguments))
    for name, (_, *own) in runs.items():
        print(f"{name}: {statistics.median(own):.2f} s ({', '.join(f'{e:.2f}' for e in own)})")


if __name__ == "__main__":
    main()
