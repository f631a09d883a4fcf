"""Tunes a GGUF on a real task under a budget below its size, and scores the result where it is run.

python -m benchmarks.training.learns MODEL.gguf --llama-server PATH [--ram SIZE] [--types Q4_K ...]

The task is that of examples/finetune.py: which of Python's modules a line of documentation is from.
`offload finetune` trains a LoRA. `offload serve` then answers the held-out lines with it and
without, and llama-server does so with the base, the exported adapter and the merged file.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx

from benchmarks.common.targets import target
from benchmarks.serving.agent import serving
from examples.finetune import HELD_OUT, make_chats
from offload.base.sizes import format_size, parse_size

LEAST_GAIN = 0.1  # in the share of right answers
OFFLOAD = (sys.executable, "-m", "offload")

Chats = list[list[dict[str, str]]]


def run_offload(*arguments: object) -> dict[str, Any]:
    start, command = time.perf_counter(), [*OFFLOAD, *map(str, arguments), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    print(f"offload {arguments[0]} took {time.perf_counter() - start:.0f} s.", flush=True)
    return dict(json.loads(done.stdout))


def accuracy(name: str, client: httpx.Client, chats: Chats, model: str = "base") -> float:
    """An answer is right if it names the module, whatever else it says."""
    right = 0
    for *prompt, wanted in chats:
        body = {"model": model, "messages": prompt, "max_tokens": 8, "temperature": 0}
        answer = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        right += wanted["content"] in answer["choices"][0]["message"]["content"].lower()
    print(f"{name}: {right} of {len(chats)} are right", flush=True)
    return right / len(chats)


def train(options: Any, chats: Chats, folder: Path) -> Path:
    data, adapter = folder / "train.jsonl", folder / "adapter"
    data.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    flags = ["--data", data, "--output", adapter, "--method", "lora", "--lora-rank", options.rank]
    flags += ["--lora-targets", options.targets, "--dtype", options.dtype]
    flags += ["--batch-size", 4, "--lr", options.lr, "--ram", options.ram, "--gpu", 0]
    peak = run_offload("finetune", options.model, *flags)["peak_rss_bytes"]
    size = options.model.stat().st_size
    print(f"Training peaked at {format_size(peak)}. The file has {format_size(size)}.")
    target("the budget / the file's size", parse_size(options.ram, "--ram") / size, 0, 1)
    target("peak memory / the budget", peak / parse_size(options.ram, "--ram"), 0, 1)
    return adapter


def score_in_offload(options: Any, adapter: Path, chats: Chats) -> None:
    flags = "--alias", "base", "--adapter", f"tuned={adapter}", "--gpu", 0
    with serving(*OFFLOAD, "serve", options.model, *flags) as client:
        before, after = (accuracy(f"offload, {e}", client, chats, e) for e in ("base", "tuned"))
    target("the gain in offload serve", after - before, LEAST_GAIN)


def score_in_llama_cpp(options: Any, adapter: Path, chats: Chats) -> None:
    def score(name: str, *flags: object) -> float:
        with serving(options.llama_server, *flags, "-c", 512, "--jinja", "--log-disable") as client:
            return accuracy(f"llama.cpp, {name}", client, chats)

    before, exported = score("base", "-m", options.model), adapter.with_suffix(".gguf")
    run_offload("export", adapter, "--output", exported, "--ram", options.ram)
    after = score("adapter", "-m", options.model, "--lora", exported)
    target("the gain in llama.cpp, with the adapter", after - before, LEAST_GAIN)
    for kind in ("auto", *options.types):
        merged = adapter.with_name("merged.gguf")
        flags = "--adapter", adapter, "--output", merged, "--type", kind, "--ram", options.ram
        run_offload("merge", options.model, *flags)
        after = score(f"merged with --type {kind}", "-m", merged)
        merged.unlink()
        if kind == "auto":
            target("the gain in llama.cpp, merged", after - before, LEAST_GAIN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-server", required=True, metavar="PATH")
    parser.add_argument("--ram", default="820MB")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--targets", default="attention", help="as --lora-targets")
    parser.add_argument("--dtype", default="float32", help="of the activations in training")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--types", nargs="+", default=(), help="further types to merge into")
    options, chats = parser.parse_args(), make_chats()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        adapter = train(options, chats[HELD_OUT:], Path(folder).resolve())
        score_in_offload(options, adapter, chats[:HELD_OUT])
        score_in_llama_cpp(options, adapter, chats[:HELD_OUT])


if __name__ == "__main__":
    main()
