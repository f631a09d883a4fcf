"""Times `offload finetune --method lora` on a mixture's GGUF, at 512 tokens a step.

    python -m benchmarks.training.mixtures prefill TRUE_SHAPE.gguf --ram 3GB
    python -m benchmarks.training.mixtures budget MODEL.gguf --ram 2GB --text TEXT [--peft MODEL]

`prefill` sets it beside the rate at which the model, all in RAM, reads 512 tokens. Both get made-up
tokens. `budget` sets it beside a run without a budget, and beside PEFT on the unpacked model.

Each run is the real command in a new process, with its default adapters: rank 16 on every matrix
but the routers and the head, each expert's included. Every token is scored. The peak RSS covers the
load, the checkpoint and the save. The first two steps, which make the optimizer's state, are not
timed, and the rate is that of the median of the others.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import offload
from benchmarks.common.targets import target
from benchmarks.decoding.true_shapes import PROMPT_TOKENS, run_in_new_process
from benchmarks.training.speed import LR, fastest_dtype, stepper
from offload.base.folders import cache_folder
from offload.base.sizes import parse_size
from offload.machine.system import peak_process_bytes
from offload.training.methods import Method

UNTIMED_STEPS = 2

Figures = dict[str, float]


def make_rows(options: Any) -> torch.Tensor:
    """Returns a row of tokens for each step, and one more to hold out."""
    tokenizer, rows = offload.load_tokenizer(options.model), UNTIMED_STEPS + options.steps + 1
    if not options.text:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(len(tokenizer) - 2, (rows, PROMPT_TOKENS), generator=generator)
    ids = tokenizer(options.text.read_text(), verbose=False)["input_ids"]
    return torch.tensor(ids[: rows * PROMPT_TOKENS]).view(rows, PROMPT_TOKENS)


def finetune(options: Any, rows: torch.Tensor, ram: str | None) -> Figures:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as name:
        data, held_out, output = (Path(name, e) for e in ("data.jsonl", "held-out.jsonl", "out"))
        for path, own in ((data, rows[:-1]), (held_out, rows[-1:, :16])):
            path.write_text("".join(json.dumps({"input_ids": e}) + "\n" for e in own.tolist()))
        command = [sys.executable, "-m", "offload", "finetune", options.model, "--method", "lora"]
        command += ["--data", data, "--eval-data", held_out, "--output", output, "--json"]
        command += ["--batch-size", "1", "--seq-len", str(PROMPT_TOKENS), "--gpu", "0"]
        command += [*(["--ram", ram] if ram else []), *options.flags.split()]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        metrics = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
        seconds = [each["seconds"] for each in metrics if "seconds" in each][UNTIMED_STEPS:]
    predicted = re.search(r"Predicted: (\S+) s", done.stderr)
    assert predicted
    return {
        "tokens/s": PROMPT_TOKENS / statistics.median(seconds),
        "planned tokens/s": PROMPT_TOKENS / float(predicted[1]),
        "peak RSS": json.loads(done.stdout)["peak_rss_bytes"],
    }


def _with_peft(path: str, rows: torch.Tensor, recomputes: bool) -> Figures:
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=fastest_dtype())
    if recomputes:
        model.gradient_checkpointing_enable()
    linear = [n for n, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    config = peft.LoraConfig(
        r=Method.rank,
        lora_alpha=2 * Method.rank,
        target_modules=[each for each in linear if not re.search("router|lm_head", each)],
        target_parameters=[name for name, each in model.named_parameters() if each.ndim == 3],
    )
    model = peft.get_peft_model(model, config).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    step, seconds = stepper(model, torch.optim.AdamW(trained, LR, fused=True), clips=True), []
    for row in rows[:-1]:
        start = time.perf_counter()
        step(row[None])
        seconds.append(time.perf_counter() - start)
    rate = PROMPT_TOKENS / statistics.median(seconds[UNTIMED_STEPS:])
    return {"tokens/s": rate, "peak RSS": peak_process_bytes()}


def with_peft(options: Any, rows: torch.Tensor) -> Figures:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peft, options.peft, rows, not options.peft_saves_all).result()


def prefill(options: Any, turn: int) -> Figures:
    return {"tokens/s": run_in_new_process(options.model, 0, None, turn)["prefill"]}


def compare(options: Any) -> None:
    rows = make_rows(options)
    sides = {"offload": lambda _: finetune(options, rows, options.ram)}
    if options.setting == "prefill":
        sides["prefill"] = lambda turn: prefill(options, turn)
    else:
        sides["all in RAM"] = lambda _: finetune(options, rows, None)
    if options.peft:
        sides["PEFT"] = lambda _: with_peft(options, rows)
    runs: dict[str, list[Figures]] = {name: [] for name in sides}
    for turn in range(options.turns):
        for name, run in sides.items():
            runs[name].append(run(turn))
            print(name, {key: round(e, 1) for key, e in runs[name][-1].items()}, flush=True)
    own = runs.pop("offload")
    peak = max(each["peak RSS"] for each in own)
    target("peak RSS / budget", peak / parse_size(options.ram, "--ram"), 0, 1)
    planned = statistics.median(each["planned tokens/s"] / each["tokens/s"] for each in own)
    target("plan / measured", planned, 0.75, 1.25)
    for name, theirs in runs.items():
        ratios = (a["tokens/s"] / b["tokens/s"] for a, b in zip(own, theirs, strict=True))
        least = {"prefill": 0.3, "all in RAM": 0.8, "PEFT": 2}[name]
        target(f"offload / {name}", statistics.median(ratios), least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("setting", choices=["prefill", "budget"])
    parser.add_argument("model")
    parser.add_argument("--ram", required=True)
    parser.add_argument("--text", type=Path, help="to train on, instead of made-up tokens")
    parser.add_argument("--peft", metavar="MODEL", help="the same model, unpacked")
    parser.add_argument(
        "--peft-saves-all", action="store_true", help="PEFT recomputes nothing, if that fits"
    )
    parser.add_argument("--flags", default="", help="further flags of `finetune`, as one argument")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a run")
    parser.add_argument("--turns", type=int, default=3)
    compare(parser.parse_args())


if __name__ == "__main__":
    main()
