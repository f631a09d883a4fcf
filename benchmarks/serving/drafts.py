"""Times a server that drafts by itself beside one with `--draft none`, on edits and on prose.

python -m benchmarks.serving.drafts MODEL

Both hold the model in RAM, and they take turns. The prompts are served from the prefix cache.
Like processes can differ by several percent, so there are several pairs of them.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.common.answers import EDIT, PROSE
from benchmarks.common.targets import show_spread, target
from benchmarks.serving.workloads import serving

NEW_TOKENS = 90
FLAGS = ("--dtype", "float32", "--batch-size", 4)
PLACES = ("harbour", "port", "bay", "village")
TOPICS = ("the tide turns", "bread rises", "ships float")
EDITS = [EDIT.replace("harbour", each) for each in PLACES]
ESSAYS = [PROSE, *(f"Explain to a curious child why {each}." for each in TOPICS)]
CASES = {
    "one edit": EDITS[:1],
    "four edits": EDITS,
    "one essay": ESSAYS[:1],
    "four essays": ESSAYS,
}


class Run(NamedTuple):
    """The answers to some prompts that were sent at once."""

    texts: list[str]
    tokens_per_second: float
    tokens_per_pass: float


def count_passes(client: Any) -> float:
    page = httpx.get(str(client.base_url.join("/metrics")), trust_env=False).text
    families = text_string_to_metric_families(page)
    return next(each.samples[0].value for each in families if each.name == "offload_passes")


def answer(server: Any, prompts: Sequence[str]) -> Run:
    client, name, _ = server

    def ask(prompt: str) -> Any:
        messages = [{"role": "user", "content": prompt}]
        return client.chat.completions.create(model=name, messages=messages, max_tokens=NEW_TOKENS)

    passes, start = count_passes(client), time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = [*pool.map(ask, prompts)]
    seconds, tokens = time.perf_counter() - start, sum(e.usage.completion_tokens for e in replies)
    texts = [each.choices[0].message.content for each in replies]
    return Run(texts, tokens / seconds, tokens / (count_passes(client) - passes))


def compare(pairs: Sequence[Sequence[Any]], case: str, repeats: int) -> None:
    """The first server of each pair drafts. The two go first in turn."""
    for server in itertools.chain(*pairs):
        answer(server, CASES[case])  # This fills its prefix cache.
    turns = []
    for turn, (number, pair) in itertools.product(range(repeats), enumerate(pairs)):
        order = (-1) ** (turn + number)
        turns.append([answer(each, CASES[case]) for each in pair[::order]][::order])
    for label, runs in zip(("drafts", "none"), zip(*turns, strict=True), strict=True):
        rate = statistics.median(each.tokens_per_second for each in runs)
        per_pass = statistics.median(each.tokens_per_pass for each in runs)
        print(f"{case}, {label}: {rate:.3g} tokens/s, {per_pass:.2f} a pass", flush=True)
    ratios = [own.tokens_per_second / plain.tokens_per_second for own, plain in turns]
    target(f"{case}: drafts / none", show_spread(ratios), 0.97)
    target(f"{case}: the same texts", all(own.texts == plain.texts for own, plain in turns), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--repeats", type=int, default=3, help="the turns of each pair")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    with ExitStack() as servers:
        pairs = [
            [servers.enter_context(serving(options, *FLAGS, *e)) for e in ((), ("--draft", "none"))]
            for _ in range(options.pairs)
        ]
        for case in options.cases:
            compare(pairs, case, options.repeats)


if __name__ == "__main__":
    main()
