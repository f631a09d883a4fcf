"""Measures training with a long sequence, smaller optimizer state, zeroth order and two ranks.

python -m benchmarks.training.extremes long SMALL_MODEL --text FILE
python -m benchmarks.training.extremes gradients SMALL_MODEL --text FILE
python -m benchmarks.training.extremes state SMALL_MODEL --text FILE
python -m benchmarks.training.extremes falls SMALL_MODEL --text FILE
python -m benchmarks.training.extremes zeroth MODEL --text FILE
python -m benchmarks.training.extremes ranks SMALL_MODEL --text FILE
"""

import argparse
import json
import os
import runpy
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

import offload
from benchmarks import ROOT
from benchmarks.common.targets import target
from offload.base.folders import cache_folder

BUDGET = 1.5e9
LONG = 8192
STATE_FLAGS = ("--steps", 60, "--batch-size", 4, "--seq-len", 64, "--lr", 1e-4)
ZEROTH_FLAGS = ("--steps", 120, "--save-every", 40, "--optimizer", "zo")
ZEROTH_BATCH = 4, 256


def finetune(options: Any, *flags: object, ranks: int = 1) -> dict[str, Any]:
    """Runs `offload finetune`, and returns its summary with the rows of its metrics."""
    launcher: list[object] = []
    if ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            place = "--master-addr", "127.0.0.1", "--master-port", server.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *place]
    with tempfile.TemporaryDirectory(dir=cache_folder()) as output:
        command = [sys.executable, *launcher, "-m", "offload", "finetune", options.model]
        command += ["--data", options.text, "--output", output, "--gpu", 0, "--json"]
        command += ["--save-every", 10**6, *flags]
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run([*map(str, command)], stdout=subprocess.PIPE, check=True, env=env)
        rows = [*map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines())]
    return json.loads(done.stdout) | {"rows": rows}


def column(run: dict[str, Any], name: str) -> list[float]:
    return [row[name] for row in run["rows"] if name in row]


def token_ids(options: Any, size: int, length: int) -> torch.Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(options.text.read_text(), verbose=False)["input_ids"]
    return torch.tensor(ids[: size * length]).view(size, length)


def long(options: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "one.jsonl")
        data.write_text(json.dumps({"text": options.text.read_text()}))
        flags = "--data", data, "--steps", 2, "--batch-size", 1, "--seq-len", LONG
        run = finetune(options, *flags, "--ram", int(BUDGET), "--dtype", "float32")
    print("tokens/s", [row["tokens"] / row["seconds"] for row in run["rows"]])
    target("peak RSS / budget", run["peak_rss_bytes"] / BUDGET, 0, 1)


def gradients(options: Any) -> None:
    """Compares the gradients of one long sequence with plain torch's.

    torch's loss is taken in float64: in float32, its sum over the vocabulary drops the small terms,
    which puts its gradients off by up to 0.5%.
    """
    ids = token_ids(options, 1, LONG)
    ours = offload.load(options.model, ram="1GB", gpu=0, train=True, dtype=torch.float32)
    plain = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    plain.train().gradient_checkpointing_enable()
    losses = {
        "offload": lambda: ours(input_ids=ids, labels=ids).loss,
        "torch": lambda: cross_entropy(plain(ids).logits[0, :-1].double(), ids[0, 1:]),
    }
    for name, take_loss in losses.items():
        start = time.perf_counter()
        loss = take_loss()
        loss.backward()
        print(name, f"loss {loss.item():.6f}, {LONG / (time.perf_counter() - start):.1f} tokens/s")
    pairs = zip(ours.parameters(), plain.parameters(), strict=True)
    errors = [
        (torch.from_numpy(a.grad.numpy().copy()) - b.grad).norm() / b.grad.norm() for a, b in pairs
    ]
    target("largest relative error of a gradient, in 1e-6", 1e6 * max(errors).item(), 0, 100)


def state(options: Any) -> None:
    names = options.only or ("adamw", "adamw8bit", "apollo", "galore")
    runs = {name: finetune(options, *STATE_FLAGS, "--optimizer", name) for name in names}
    for name, run in runs.items():
        size, losses = run["plan"]["state_bytes"], column(run, "held_out_loss")
        print(name, size, "bytes; held-out", losses, f"{run['tokens_per_second']:.1f} tokens/s")
        adamw = runs.get("adamw", run)
        if adamw is not run:
            target(f"AdamW's moments / {name}'s", adamw["plan"]["state_bytes"] / size, 3)
            target(f"{name}'s loss / AdamW's", losses[-1] / adamw["held_out_loss"], 0, 1.03)


def falls(options: Any) -> None:
    """Checks that zeroth order lowers the loss on the task of examples/finetune.py."""
    example = runpy.run_path(str(ROOT / "examples/finetune.py"))
    rows = [json.dumps({"messages": chat}) for chat in example["make_chats"]()]
    count = example["HELD_OUT"]
    with tempfile.TemporaryDirectory() as folder:
        data, held_out = Path(folder, "train.jsonl"), Path(folder, "held-out.jsonl")
        data.write_text("\n".join(rows[count:]))
        held_out.write_text("\n".join(rows[:count]))
        run = finetune(options, *ZEROTH_FLAGS, "--data", data, "--eval-data", held_out)
    losses = column(run, "held_out_loss")
    print("held-out", losses)
    target("last loss / first", losses[-1] / losses[0], 0, 1)


def zeroth(options: Any) -> None:
    """Times zeroth-order steps against forward passes, but for the first, which has no update."""
    size, length = ZEROTH_BATCH
    ids = token_ids(options, size, length)
    forwards = []

    def time_forward() -> None:
        model = offload.load(options.model, ram="1GB", gpu=0)
        for _ in range(2):
            start = time.perf_counter()
            with torch.no_grad():
                model(input_ids=ids, logits_to_keep=0, use_cache=False)
            forwards.append(time.perf_counter() - start)
        offload.close(model)

    time_forward()
    with tempfile.TemporaryDirectory() as folder:
        held_out = Path(folder, "short.txt")
        held_out.write_text(options.text.read_text()[:200])
        flags = "--steps", 4, "--batch-size", size, "--seq-len", length, "--eval-data", held_out
        run = finetune(options, *flags, "--optimizer", "zo", "--ram", int(BUDGET))
    time_forward()
    steps = column(run, "seconds")[1:]
    print("steps", steps, "forward passes", forwards)
    target("peak RSS / budget", run["peak_rss_bytes"] / BUDGET, 0, 1)
    target("step / forward pass", statistics.median(steps) / statistics.median(forwards), 0, 2.5)


def ranks(options: Any) -> None:
    flags = "--steps", 8, "--seq-len", 64, "--dtype", "float32"
    one = finetune(options, *flags, "--batch-size", 4)
    two = finetune(options, *flags, "--batch-size", 2, ranks=2)
    losses = [column(run, "loss") + column(run, "held_out_loss") for run in (one, two)]
    print("tokens/s", one["tokens_per_second"], two["tokens_per_second"], "losses", losses)
    worst = max(abs(a - b) for a, b in zip(*losses, strict=True))
    target("largest difference of a loss, in 1e-6", 1e6 * worst, 0, 100)
    share = two["plan"]["state_bytes"] / one["plan"]["state_bytes"]
    target("a rank's state / one process's", share, 0.49, 0.51)


def main() -> None:
    settings = {each.__name__: each for each in (long, gradients, state, falls, zeroth, ranks)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("setting", choices=settings)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True, help="a .txt of 25,000 tokens or more")
    parser.add_argument("--only", nargs="+", help="for `state`: these optimizers")
    options = parser.parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    cache_folder().mkdir(parents=True, exist_ok=True)
    settings[options.setting](options)


if __name__ == "__main__":
    main()
