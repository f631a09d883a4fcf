"""Measures a quantized model on the CPU, beside llama.cpp on the same GGUF file.

    python -m benchmarks.formats.quantized fits GGUF
    python -m benchmarks.formats.quantized 2GB GGUF       # a 3 GB mixture, with this much free
    python -m benchmarks.formats.quantized perplexity GGUF --text FILE --llama-perplexity PATH

Speeds come through llama-cpp-python, and need a machine without swap, with nothing else running.
"""

import argparse
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import offload
from benchmarks.common.targets import paired, show, target
from offload.benchmarking.suite import Benchmark, run_benchmark

CHUNKS = 8


def speed(gguf: Path, setting: str) -> None:
    benchmark = Benchmark(str(gguf), peers=["llama.cpp"], most_seconds=40)
    if setting != "fits":
        benchmark = replace(benchmark, free=[setting], prompt_tokens=32)
    ours, peer = show(run_benchmark(benchmark, lambda step: print(step, file=sys.stderr)))
    if setting == "fits":
        matmuls = offload.plan(gguf, gpu=0).cpu_bytes / ours["kernel_bytes_per_second"]
        target("llama.cpp's token / our products", 1 / peer["tokens_per_second"] / matmuls, 1)
        prefill = ours["prefill_tokens_per_second"] / peer["prefill_tokens_per_second"]
        target("prefill / llama.cpp", prefill, 1)
    else:
        target("decode / llama.cpp", ours["tokens_per_second"] / peer["tokens_per_second"], 1.5)
    predicted = paired(ours, "predicted_tokens_per_second", "tokens_per_second")
    target("plan / measured", predicted, 0.75, 1.25)


def perplexity(gguf: Path, text: Path, peer: Path) -> None:
    def output(*command: object) -> str:
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
        return done.stdout if "--json" in command else done.stdout + done.stderr

    shared = "--chunks", CHUNKS
    printed = output(peer, "-m", gguf, "-f", text, "-c", 512, *shared)
    theirs = float(re.findall(r"PPL = ([\d.]+)", printed)[-1])
    command = sys.executable, "-m", "offload", "bench", gguf, "--perplexity", text, "--json"
    ours, exact = (
        json.loads(output(*command, *shared, "--dtype", dtype))["perplexity"]
        for dtype in ("auto", "float32")
    )
    print(f"offload {ours:.4f}, and {exact:.4f} in float32; llama.cpp {theirs:.4f}")
    target("more perplexity than llama.cpp, in percent", 100 * (ours / theirs - 1), -1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("setting", choices=["fits", "2GB", "perplexity"])
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--llama-perplexity", type=Path, default="llama-perplexity")
    options = parser.parse_args()
    if options.setting != "perplexity":
        speed(options.gguf, options.setting)
    elif options.text:
        perplexity(options.gguf, options.text, options.llama_perplexity)
    else:
        parser.error("perplexity needs --text")


if __name__ == "__main__":
    main()
