"""Replays a model's real routing through offload's cache policy, beside LRU and the optimum.

    python -m benchmarks.experts.replay [MODEL] [--trace FILE]

The routing is recorded from greedy answers to the prompts below, and kept in FILE if one is named.
Misses are counted while decoding. Every cache also sees the prompts, and none prefetches.
"""

import argparse
import heapq
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy
import torch
from numpy.typing import NDArray
from transformers import AutoTokenizer

import offload
from benchmarks.common.materials import HUB_IDS
from benchmarks.common.targets import target
from offload.experts.policy import Slots, Usage
from offload.experts.runner import ExpertRunner

MODEL = HUB_IDS["moe"]
SHARES = (0.2, 0.35, 0.48, 0.6, 0.75)
NEW_TOKENS = 128
PROMPTS = (
    "Explain why the seasons change, to someone who has never studied science.",
    "Write a Python class for a bounded queue that several threads can share, with tests.",
    "Écris une courte histoire sur un gardien de phare qui tient un journal du temps.",
    "A train covers 312 km at 96 km/h and returns at 78 km/h. "
    "Work out its mean speed, step by step.",
)


class Call(NamedTuple):
    """The routing of one layer in one pass."""

    numbers: slice  # the layer's experts, numbered across the model
    chosen: NDArray[numpy.int64]  # a row of experts for each token, numbered within the layer

    @property
    def experts(self) -> list[int]:
        return (numpy.unique(self.chosen) + self.numbers.start).tolist()


@contextmanager
def recording() -> Iterator[list[Call]]:
    """Collects the routing of a model that was loaded with `fuse=False`."""
    calls, run = list[Call](), ExpertRunner.run

    def keep_and_run(
        runner: ExpertRunner, layer: Any, steps: Any, x: Any, chosen: Any, *rest: Any
    ) -> Any:
        calls.append(Call(layer.numbers, chosen.long().numpy().copy()))
        return run(runner, layer, steps, x, chosen, *rest)

    with mock.patch.object(ExpertRunner, "run", keep_and_run), torch.inference_mode():
        yield calls


def record(name: str) -> list[Call]:
    model = offload.load(name, gpu=0, fuse=False, expert_profile="off")
    tokenizer = AutoTokenizer.from_pretrained(name)
    with recording() as calls:
        for prompt in PROMPTS:
            messages = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
            )
            lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
            model.generate(**inputs, **lengths, do_sample=False)
    return calls


def save(calls: list[Call], path: Path) -> None:
    rows = [(call.numbers.start, call.numbers.stop, len(call.chosen)) for call in calls]
    chosen = numpy.concatenate([call.chosen for call in calls])
    with path.open("wb") as file:
        numpy.savez_compressed(file, version=1, rows=rows, chosen=chosen)


def load(path: Path) -> list[Call]:
    stored = numpy.load(path)
    ends = numpy.cumsum(stored["rows"][:, 2])[:-1]
    rows = zip(stored["rows"].tolist(), numpy.split(stored["chosen"], ends), strict=True)
    return [Call(slice(start, stop), chosen) for (start, stop, _), chosen in rows]


# Each policy below yields the misses of each call. An expert that the call needs is never evicted
# for another that it needs, unless it has been used.


def ours(calls: list[Call], size: int) -> Iterator[int]:
    usage = Usage(max(call.numbers.stop for call in calls))
    slots = Slots(usage, size)
    slots.count = size
    for call in calls:
        usage.note(*call)
        absent = [number for number in call.experts if number not in slots.slot_of]
        for index, number in enumerate(absent):
            is_prompt = len(call.chosen) > 1  # its reads take turns in a few slots
            held = absent[max(0, index - max(1, size // 8)) : index] if is_prompt else call.experts
            if (slot := slots.weakest(held)) is not None:
                slots.assign(slot, number)
        yield len(absent)


def least_recently_used(calls: list[Call], size: int) -> Iterator[int]:
    cache: OrderedDict[int, None] = OrderedDict()
    for call in calls:
        yield sum(number not in cache for number in call.experts)
        for number in call.experts:
            cache[number] = None
            cache.move_to_end(number)
        while len(cache) > size:
            cache.popitem(last=False)


def optimum(calls: list[Call], size: int) -> Iterator[int]:
    """Follows Belady's rule: it keeps the experts that decoding will need soonest."""
    needed = []
    following: dict[int, int] = {}  # each expert's next use in decoding
    for place, call in reversed(list(enumerate(calls))):
        needed.append({number: following.get(number, len(calls)) for number in call.experts})
        following |= dict.fromkeys(call.experts if len(call.chosen) == 1 else (), place)
    cache: dict[int, int] = {}
    for uses in reversed(needed):
        yield sum(number not in cache for number in uses)
        cache |= uses
        for number in heapq.nlargest(len(cache) - size, cache, key=cache.__getitem__):
            del cache[number]


def miss_rate(calls: list[Call], misses: Iterator[int]) -> float:
    decoding = [(n, call) for n, call in zip(misses, calls, strict=True) if len(call.chosen) == 1]
    return sum(n for n, _ in decoding) / sum(call.chosen.size for _, call in decoding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--trace", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    path = arguments.trace
    calls = load(path) if path and path.exists() else record(arguments.model)
    if path and not path.exists():
        save(calls, path)
    count = max(call.numbers.stop for call in calls)
    print("| Experts held | LRU | offload | Against LRU | Optimum |")
    print("|---" * 5 + "|")
    ratios = []
    for share in SHARES:
        lru, own, best = (
            miss_rate(calls, cache(calls, round(share * count)))
            for cache in (least_recently_used, ours, optimum)
        )
        print(f"| {share:.0%} | {lru:.1%} | {own:.1%} | {own / lru:.2f} | {best:.1%} |")
        ratios.append(own / lru)
    target("misses / LRU's, at worst", max(ratios), 0, 0.8)


if __name__ == "__main__":
    main()
