"""Times decoding beside other busy programs, with the default threads and each fixed count.

    python -m benchmarks.decoding.busy MODEL [--ram SIZE] [--programs 0 1 4] [--json]

The settings take turns in one process, and a figure is the median of the turns. Each busy program
is an endless loop that the system is free to move.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

import offload
from benchmarks.common.targets import target
from offload.machine.cpu import use_threads

PROMPT = "Write a long story about a lighthouse keeper who finds a letter in a bottle."
LEAST_RATIO = 0.9


@contextmanager
def busy_programs(count: int) -> Iterator[None]:
    programs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for each in programs:
            each.kill()
            each.wait()


class Clock(transformers.generation.BaseStreamer):
    """Notes when the prompt and each token are given."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def decode_rate(model: Any, ids: torch.Tensor, tokens: int) -> float:
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    clock = Clock()
    model.generate(ids, do_sample=False, streamer=clock, **lengths)
    return (tokens - 1) / (clock.times[-1] - clock.times[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--ram")
    parser.add_argument("--programs", type=int, nargs="+", default=[0, 1, 4])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    model = offload.load(options.model, ram=options.ram, gpu=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    pool = torch.get_num_threads()
    rows = []
    counts = sorted({1, pool // 2 or 1, pool - 1 or 1, pool, max(1, pool - max(options.programs))})
    decode_rate(model, ids, 4)
    for programs in options.programs:
        rates: dict[int | None, list[float]] = {each: [] for each in (None, *counts)}
        with busy_programs(programs):
            for _ in range(options.turns):
                for count, own in rates.items():
                    torch.set_num_threads(pool)
                    use_threads(count)
                    own.append(decode_rate(model, ids, options.tokens))
        default, *fixed = (round(statistics.median(each), 2) for each in rates.values())
        row = {"busy programs": programs, "default": default}
        row |= {f"{count} fixed": rate for count, rate in zip(counts, fixed, strict=True)}
        rows.append(row | {"ratio to the best": round(default / max(fixed), 2)})
        if not options.json:
            print(*(f"{name}: {value}" for name, value in rows[-1].items()), sep=", ", flush=True)
            ratio = rows[-1]["ratio to the best"]
            target(f"default / best, beside {programs} busy programs", ratio, LEAST_RATIO)
    is_met = all(row["ratio to the best"] >= LEAST_RATIO for row in rows)
    if options.json:
        print(json.dumps({"results": rows, "target_met": is_met}))
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
