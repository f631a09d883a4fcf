"""Decodes with a mixture of experts, turning off one mechanism at a time.

    python -m benchmarks.experts.ablation MODEL --ram 4GB

The settings take turns on one loaded model, prompt by prompt. Each run starts with the cache that
the other prompts left, and has a prefetcher of its own, which keeps what it has learned.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

from transformers import AutoTokenizer

import offload
from benchmarks.experts.replay import PROMPTS
from offload.benchmarking.worker import generate
from offload.engine.runtime import runtime_of
from offload.experts import on_cpu
from offload.experts.prediction import Prefetcher
from offload.experts.ram import RamCache
from offload.experts.runner import ExpertRunner
from offload.memory.residency import Residency


def wait_for_all(cache: RamCache, needed: Any, deliver: Any = RamCache.deliver) -> Any:
    """Replaces `RamCache.deliver`, so that nothing is computed until every miss is read."""
    batches = deliver(cache, needed)

    def when_all_are_read() -> Any:
        for expert in needed:
            if expert.number in cache.slots.slot_of:
                cache.wait_for(expert)
        yield from batches

    return when_all_are_read()


SETTINGS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "everything on": nullcontext,
    "no prefetch": lambda: mock.patch.object(ExpertRunner, "depth", 0),
    "no cancelling": lambda: mock.patch.object(Residency, "withdraw"),
    "no computing while misses load": lambda: mock.patch.object(RamCache, "deliver", wait_for_all),
    "no fused kernel": lambda: mock.patch.object(on_cpu, "can_fuse", return_value=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ram")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3, choices=range(2, len(PROMPTS) + 1))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--only", choices=list(SETTINGS)[1:], help="compare just this one")
    arguments = parser.parse_args()
    names = [name for name in SETTINGS if name == "everything on" or arguments.only in (None, name)]
    count = arguments.repeats
    if math.gcd(len(names), count) > 1:
        parser.error(
            f"for each setting to meet each prompt, --repeats must be coprime to {len(names)}"
        )
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = offload.load(arguments.model, ram=arguments.ram, gpu=0, threads=arguments.threads)
    runtime = runtime_of(model)
    runner = runtime.parts.mixture.runner
    runs = {name: [] for name in names}
    prefetchers = {name: Prefetcher(runner.ram) for name in names}
    for turn in range(count * len(names)):
        name, prompt = names[turn % len(names)], PROMPTS[turn % count]
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        runner.prefetcher = prefetchers[name]
        seen: list[int] = []
        with SETTINGS[name]():
            note = lambda seen=seen: seen.append(runtime.parts.reader.bytes_read)  # noqa: E731
            clock = generate(model, ids, arguments.max_tokens + 1, note)
        runtime.parts.governor.run(runtime.parts.mixture.recover)  # drops the pending prefetches
        runs[name].append((clock.tokens_per_second, (seen[-1] - seen[0]) / arguments.max_tokens))
    print("| Setting | Decode, tokens/s | Each run | Read for a token |\n|---|---|---|---|")
    for name, found in runs.items():
        rates, read = zip(*found, strict=True)
        each, mean = ", ".join(f"{rate:.2f}" for rate in rates), statistics.harmonic_mean(rates)
        print(f"| {name} | {mean:.2f} | {each} | {statistics.mean(read) / 1e6:.0f} MB |")


if __name__ == "__main__":
    main()
