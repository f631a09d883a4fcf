"""Measures a dense model on the CPU, beside its peers and limits in the same run.

    python -m benchmarks.decoding.dense --llama-bench PATH [--gguf FILE] [fits] [free] [budgets]

It needs a machine without swap, with nothing else running, and takes about 25 minutes on two cores.
"""

import argparse
import json
import subprocess
import sys

from benchmarks.common.materials import HUB_IDS
from benchmarks.common.targets import Row, paired, show, target

MODEL = HUB_IDS["dense"]
BUDGETS = {"1GB": 1e9, "2GB": 2e9, "3GB": 3e9}


def offload_json(*arguments: str) -> Row:
    command = [sys.executable, "-m", "offload", *arguments, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def bench(*arguments: str) -> list[Row]:
    return show(offload_json("bench", MODEL, *arguments))


def plan_target(row: Row) -> None:
    ratio = paired(row, "predicted_tokens_per_second", "tokens_per_second")
    target(f"plan / measured, {row['memory']}", ratio, 0.8, 1.2)


def fits(llama_cpp: list[str]) -> None:
    ours, *peers = bench("--against", "llama.cpp,transformers", *llama_cpp)
    kernels = paired(ours, "kernel_bytes_per_second", "ram_limit_bytes_per_second")
    target("kernels / RAM read rate", kernels, 0.9)
    target("decode / llama.cpp", ours["tokens_per_second"] / peers[0]["tokens_per_second"], 1)
    fastest = max(peer["prefill_tokens_per_second"] for peer in peers)
    target("prefill / the faster peer", ours["prefill_tokens_per_second"] / fastest, 1.2)
    plan_target(ours)


def free(llama_cpp: list[str]) -> None:
    peers = ("--against", "llama.cpp", *llama_cpp)
    ours, llama = bench("--free", "2.2GB", "--prompt-tokens", "32", *peers)
    target("decode / llama.cpp", ours["tokens_per_second"] / llama["tokens_per_second"], 1.4)
    drive = paired(ours, "drive_bytes_per_second", "drive_limit_bytes_per_second")
    target("drive / its direct-read rate", drive, 0.85)
    plan_target(ours)


def budgets(_: list[str]) -> None:
    for row, budget in zip(bench("--ram", ",".join(BUDGETS)), BUDGETS.values(), strict=True):
        peak = max(run["peak_rss_bytes"] for run in row["runs"])
        target(f"peak RSS / budget, {row['memory']}", peak / budget, 0.85, 1)
        plan_target(row)
    run = ("run", MODEL, "Why is the sky blue?", "--dtype", "float32", "--max-tokens", "48")
    answers = set()
    for size, budget in BUDGETS.items():  # these use the cached probe, so the peak is the model's
        result = offload_json(*run, "--ram", size)
        answers.add(tuple(result["token_ids"]))
        target(f"peak RSS / budget, run --ram {size}", result["peak_rss_bytes"] / budget, 0.85, 1)
    target("different answers in float32", len(answers), 1, 1)


def main() -> None:
    parts = {part.__name__: part for part in (fits, free, budgets)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--llama-bench", required=True)
    parser.add_argument("--gguf", help="the model in bf16, from llama.cpp's own converter")
    options = parser.parse_args()
    llama_cpp = ["--llama-bench", options.llama_bench]
    llama_cpp += ["--gguf", options.gguf] if options.gguf else []
    for name in options.parts:
        print(f"\n== {name} ==", flush=True)
        parts[name](llama_cpp)


if __name__ == "__main__":
    main()
