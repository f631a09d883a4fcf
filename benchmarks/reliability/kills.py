"""Kills a fine-tuning run at random moments, and checks that it still ends with the same weights.

    python -m benchmarks.reliability.kills [--kills 30]

The model is small and random, with dropout. Its budget spills most of the state, and every step
saves. Each run is forked from a process that has imported everything, so no kill is spent on that.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import transformers

from benchmarks.common.materials import HUB_IDS
from offload.base.folders import cache_folder
from offload.benchmarking.synthetic import write_random
from offload.cli import finetuning, main  # noqa: F401

SIZES = {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4}
STEPS = 8


def prepare(folder: Path, tokenizer_name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    names = {
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": len(tokenizer),
    }
    settings = {"num_hidden_layers": 4, "attention_dropout": 0.1, "tie_word_embeddings": True}
    model = folder / "model"
    model.mkdir()
    write_random(model, transformers.LlamaConfig(**SIZES, **names, **settings))
    tokenizer.save_pretrained(model)
    rows = ({"prompt": f"Square {n}.", "completion": f"It is {n * n}."} for n in range(40))
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))


def finetune(folder: Path, name: str, ram: str) -> None:
    sys.argv = ["offload", "finetune", f"{folder}/model", "--data", f"{folder}/data.jsonl"]
    sys.argv += ["--output", f"{folder}/{name}", "--scratch", f"{folder}/scratch", "--ram", ram]
    sys.argv += ["--steps", str(STEPS), "--save-every", "1", "--dtype", "float32", "--resume"]
    os.dup2(os.open(folder / f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    main.main()


def attempt(folder: Path, name: str, ram: str, seconds: float | None) -> bool:
    """Runs fine-tuning, kills it after `seconds`, and returns whether it had ended by itself."""
    process = multiprocessing.get_context("fork").Process(target=finetune, args=(folder, name, ram))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode not in (0, -9):
        sys.exit((folder / f"{name}.log").read_text())
    return process.exitcode == 0


def check(folder: Path, options: argparse.Namespace) -> None:
    maker = multiprocessing.get_context("fork").Process(
        target=prepare, args=(folder, options.tokenizer)
    )
    maker.start()  # so that this process starts no threads, which a fork would lose
    maker.join()
    start = time.monotonic()
    attempt(folder, "unbroken", options.ram, None)
    seconds = time.monotonic() - start
    wanted = (folder / "unbroken/model.safetensors").read_bytes()
    print((folder / "unbroken.log").read_text())
    rng = random.Random(options.seed)
    kills = in_saves = runs = 0
    while kills < options.kills:
        output = folder / f"run-{runs}"
        while not attempt(folder, output.name, options.ram, rng.uniform(0.15, 0.6) * seconds):
            kills += 1
            in_saves += any(output.glob("checkpoints/.step-*")) or any(output.glob(".saving-*"))
        if (output / "model.safetensors").read_bytes() != wanted:
            sys.exit(f"MISSED: run {runs} ended with other weights")
        runs += 1
    left = len(os.listdir(folder / "scratch"))
    print(f"{kills} kills, {in_saves} of them during a save; {left} scratch files left.")
    print(f"All {runs} runs ended with the unbroken run's weights, bit for bit.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ram", default="850MB")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokenizer", default=HUB_IDS["small"])
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as work:
        check(Path(work), parser.parse_args())
