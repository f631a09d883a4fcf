"""Times one request and four in the server's batch, with their shared pass fused and unfused.

python -m benchmarks.serving.packs MODEL [--draft DRAFT]

The model is in RAM. Its answers are made up, as llama-bench makes them, so any weights will do.
"""

import argparse
import random
import statistics
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch

import offload
from benchmarks.common.targets import target
from offload import api
from offload.config import Options
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.request import Ending, Request, Token
from offload.loading.inspection import inspect_model
from offload.loading.planning import plan_load

PROMPT_TOKENS, NEW_TOKENS = 16, 48
CASES = {"one": (1, True), "four, unfused": (4, False), "four, fused": (4, True)}
_ORDINARY_TOKENS = range(1000, 30000)


class MadeUpAnswer:
    """Chooses random tokens."""

    temperature = 0.0

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng

    def choose(self, ids: list[int], logits: torch.Tensor) -> Token:
        return Token(self._rng.choice(_ORDINARY_TOKENS))

    def accept(self, token: Token) -> bool:
        return True

    def count_allowed(self, draft: list[int]) -> int:
        return len(draft)

    def end(self, ending: Ending) -> None:
        if ending.error:
            raise SystemExit(ending.error)


class Run(NamedTuple):
    """The passes in which some requests decoded together."""

    tokens_per_second: float
    pass_bytes: float  # of the weights that the kernels took


def decode(model: Any, batcher: Batcher, count: int, rng: random.Random) -> Run:
    for _ in range(count):
        prompt = rng.choices(_ORDINARY_TOKENS, k=PROMPT_TOKENS)
        batcher.submit(Request(prompt, NEW_TOKENS, MadeUpAnswer(rng)))
    with batcher.running():
        while batcher.waiting or not all(each.is_decoding for each in batcher.active):
            batcher.step()
        before, nbytes = replace(batcher.counts), offload.stats(model).kernel_bytes
        while batcher.is_busy:
            batcher.step()
    counts, nbytes = batcher.counts, offload.stats(model).kernel_bytes - nbytes
    seconds = counts.decode_seconds - before.decode_seconds
    tokens, passes = counts.decode_tokens - before.decode_tokens, counts.passes - before.passes
    return Run(tokens / seconds, nbytes / passes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--draft", default="none")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    settings = Options.from_keywords({"gpu": 0, "draft": options.draft})
    plan = plan_load(inspect_model(options.model, settings))
    model, rng = api.start(plan), random.Random(0)
    batcher = Batcher(model, plan.pass_seconds(), plan.inspection.context, 4, prefix_bytes=0)
    for _ in range(2):  # It reads the experts, and sets the fused steps up.
        decode(model, batcher, 4, rng)
    runs: dict[str, list[Run]] = {case: [] for case in CASES}
    for _ in range(options.repeats):
        for case, (count, fuses) in CASES.items():
            with nullcontext() if fuses else mock.patch("offload.graph.packs.FUSED_PACK_TOKENS", 0):
                runs[case].append(decode(model, batcher, count, rng))
    medians = {case: Run(*map(statistics.median, zip(*e, strict=True))) for case, e in runs.items()}
    for case, (rate, nbytes) in medians.items():
        turns = ", ".join(f"{each.tokens_per_second:.3g}" for each in runs[case])
        print(f"{case}: {rate:.3g} tokens/s in all ({turns}), {nbytes / 1e6:.0f} MB a pass")
    one, unfused, fused = medians.values()
    print(f"If bytes were the limit, four / one: {4 * one.pass_bytes / fused.pass_bytes:.2f}")
    target("four, fused / one", fused.tokens_per_second / one.tokens_per_second, 1.5)
    target("four, fused / unfused", fused.tokens_per_second / unfused.tokens_per_second, 1)


if __name__ == "__main__":
    main()
