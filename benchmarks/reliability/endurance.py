"""Decodes for an hour under a budget, and fails if the process grows or an answer changes.

    python -m benchmarks.reliability.endurance MODEL --ram 160MB [--minutes 60]

Each round is a few answers of random kinds and lengths, and then one fixed prompt. The process is
measured after that prompt, so that every sample finds it in the same state.
"""

import argparse
import gc
import random
import statistics
import sys
import time
from importlib.resources import files
from typing import Any, NamedTuple

import psutil
import torch

import offload

ANSWERS_PER_ROUND = 4
WARM_UP_SHARE = 0.2  # the share of rounds left out, while code paths and caches are first touched
LEAST_ROUNDS = 8
# What the line through the later samples may gain from the first of them to the last.
ALLOWED_GROWTH = {
    "megabytes": 8,
    "anonymous": 8,
    "descriptors": 0.5,
    "threads": 0.5,
    "mappings": 8,
    "objects": 500,
}


class Sample(NamedTuple):
    megabytes: float  # RSS
    anonymous: float  # MB of RSS without libraries' pages, whose eviction could hide a leak
    descriptors: int
    threads: int
    mappings: int
    objects: int


def measure() -> Sample:
    gc.collect()
    process = psutil.Process()
    memory = process.memory_info()
    return Sample(
        memory.rss / 1e6,
        (memory.rss - memory.shared) / 1e6,
        process.num_fds(),
        process.num_threads(),
        len(process.memory_maps(grouped=False)),
        len(gc.get_objects()),
    )


def answer(model: Any, prompts: list[list[int]], length: int, **options: Any) -> list[list[int]]:
    """Returns exactly `length` new tokens for each prompt."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(each)) + each for each in prompts])
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
    options |= {"max_new_tokens": length, "min_new_tokens": length, "pad_token_id": 0}
    output = model.generate(ids.to(model.device), attention_mask=mask.to(model.device), **options)
    return output[:, width:].tolist()


def answer_at_random(model: Any, text: list[int], chance: random.Random) -> int:
    """Answers a random batch of mostly short prompts, and returns the count of new tokens."""
    count = chance.choice([1, 1, 1, 2, 3])
    lengths = [int(2 ** chance.uniform(2, 9)) // count + 1 for _ in range(count)]
    starts = [chance.randrange(len(text) - length) for length in lengths]
    prompts = [text[start : start + length] for start, length in zip(starts, lengths, strict=True)]
    options = chance.choice([{"do_sample": False}, {"do_sample": True, "top_p": 0.9}])
    return sum(map(len, answer(model, prompts, int(2 ** chance.uniform(2, 7)), **options)))


def grows(name: str, minutes: list[float], values: list[float]) -> bool:
    slope = statistics.linear_regression(minutes, values).slope
    is_growing = slope * (minutes[-1] - minutes[0]) > ALLOWED_GROWTH[name]
    print(
        f"{name}: {min(values):,.0f} to {max(values):,.0f}, {60 * slope:+,.1f} an hour:",
        "GROWS" if is_growing else "flat",
    )
    return is_growing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--ram", required=True, help="less than the model, so that it streams")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()

    prose = files("offload.decoding").joinpath("calibration.txt").read_text(encoding="utf-8")
    text = offload.load_tokenizer(options.model)(prose, verbose=False).input_ids
    model = offload.load(options.model, ram=options.ram, threads=options.threads)
    chance = random.Random(0)
    start = time.monotonic()
    torch.manual_seed(0)
    expected = answer(model, [text[:24]], 16, do_sample=False)
    samples: dict[float, Sample] = {}
    tokens = changed = 0
    while time.monotonic() - start < 60 * options.minutes or len(samples) < LEAST_ROUNDS:
        tokens += sum(answer_at_random(model, text, chance) for _ in range(ANSWERS_PER_ROUND))
        changed += answer(model, [text[:24]], 16, do_sample=False) != expected
        minute = (time.monotonic() - start) / 60
        samples[minute] = measure()
        print(f"{minute:5.1f} min, {tokens:,} tokens: {samples[minute]}", file=sys.stderr)

    stats = offload.stats(model)
    later = list(samples)[int(WARM_UP_SHARE * len(samples)) :]
    print(f"{later[-1]:.0f} minutes, {ANSWERS_PER_ROUND * len(samples)} answers, {tokens:,} tokens")
    print(f"{stats.bytes_read / 1e9:,.0f} GB read; {stats.hit_rate:.0%} of weights came from RAM")
    print(f"The fixed prompt's answer changed in {changed} of {len(samples)} rounds")
    columns = zip(Sample._fields, zip(*map(samples.get, later), strict=True), strict=True)
    growing = [name for name, values in columns if grows(name, later, list(values))]
    faults = [f"{name} grows" for name in growing]
    if changed:
        faults.append("the answer changed")
    print(f"{'MISSED' if faults else 'met'}: {', '.join(faults) or 'nothing grows or changes'}")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
