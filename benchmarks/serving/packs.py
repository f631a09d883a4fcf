"""Times four requests that share their passes in the server's batch.

python -m benchmarks.serving.packs MODEL [--draft DRAFT] [--essays] [--ram SIZE]

It sets them beside one request and beside unfused passes, or with a draft, beside passes without
it. The answers are made up, as llama-bench makes them, or else are greedy essays.
"""

import argparse
import random
import statistics
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import AutoTokenizer

import offload
from benchmarks.common.targets import target
from benchmarks.serving.drafts import ESSAYS
from offload import api
from offload.base.sizes import MB
from offload.config import Options
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.request import Ending, Request, Token
from offload.decoding.batching.reuse import ReuseSettings
from offload.loading.inspection import inspect_model
from offload.loading.planning import plan_load

PROMPT_TOKENS = 16
_UNFUSED = "offload.graph.packs.FUSED_PACK_TOKENS"
_UNDRAFTED = "offload.decoding.batching.drafters._MOST_DRAFTERS"
# Each has its requests, and the limit that it sets to zero.
FUSING = {"one": (1, None), "four, unfused": (4, _UNFUSED), "four": (4, None)}
DRAFTING = {"four, without the draft": (4, _UNDRAFTED), "four": (4, None)}
_ORDINARY_TOKENS = range(1000, 30000)


class Answer:
    """Chooses random tokens, or without `rng` the likeliest."""

    temperature = 0.0

    def __init__(self, rng: random.Random | None) -> None:
        self._rng = rng

    def choose(self, ids: list[int], logits: torch.Tensor) -> Token:
        return Token(self._rng.choice(_ORDINARY_TOKENS) if self._rng else int(logits.argmax()))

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
    tokens_per_pass: float
    pass_bytes: float  # of the weights that the kernels took


def made_up(rng: random.Random, tokens: int) -> list[Request]:
    prompts = (rng.choices(_ORDINARY_TOKENS, k=PROMPT_TOKENS) for _ in range(4))
    return [Request(each, tokens, Answer(rng)) for each in prompts]


def essays(tokenizer: Any, tokens: int) -> list[Request]:
    chats = ([{"role": "user", "content": each}] for each in ESSAYS)
    write = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False)
    return [Request(write(each), tokens, Answer(None)) for each in chats]


def decode(model: Any, batcher: Batcher, requests: list[Request]) -> Run:
    for each in requests:
        batcher.submit(each)
    with batcher.running():
        while batcher.waiting or not all(each.is_decoding for each in batcher.active):
            batcher.step()
        before, nbytes = replace(batcher.counts), offload.stats(model).kernel_bytes
        while batcher.is_busy:
            batcher.step()
    counts, nbytes = batcher.counts, offload.stats(model).kernel_bytes - nbytes
    seconds = counts.decode_seconds - before.decode_seconds
    tokens, passes = counts.decode_tokens - before.decode_tokens, counts.passes - before.passes
    return Run(tokens / seconds, tokens / passes, nbytes / passes)


def report(runs: dict[str, list[Run]]) -> None:
    medians = {case: Run(*map(statistics.median, zip(*e, strict=True))) for case, e in runs.items()}
    for case, (rate, tokens, nbytes) in medians.items():
        turns = ", ".join(f"{each.tokens_per_second:.3g}" for each in runs[case])
        print(f"{case}: {rate:.3g} tokens/s ({turns}), {tokens:.2f} a pass of {nbytes / MB:.0f} MB")
    four = medians.pop("four")
    if one := medians.get("one"):
        print(f"If bytes were the limit, four / one: {4 * one.pass_bytes / four.pass_bytes:.2f}")
    for case, other in medians.items():
        least = 1.5 if other is one else 0.97
        target(f"four / {case}", four.tokens_per_second / other.tokens_per_second, least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--draft", default="none")
    parser.add_argument("--essays", action="store_true")
    parser.add_argument("--ram")
    parser.add_argument("--tokens", type=int, default=48, help="in each answer")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    settings = Options.from_keywords({"gpu": 0, "ram": options.ram, "draft": options.draft})
    plan = plan_load(inspect_model(options.model, settings))
    model, requests = api.start(plan), partial(made_up, random.Random(0), options.tokens)
    if options.essays:
        requests = partial(essays, AutoTokenizer.from_pretrained(options.model), options.tokens)
    batcher = Batcher(model, plan.pass_seconds(), plan.inspection.context, 4, ReuseSettings(0))
    for _ in range(2):  # It reads the experts, and sets the fused steps up.
        decode(model, batcher, requests())
    cases = FUSING if options.draft == "none" else DRAFTING
    runs: dict[str, list[Run]] = {case: [] for case in cases}
    for _ in range(options.repeats):
        for case, (count, limit) in cases.items():
            with mock.patch(limit, 0) if limit else nullcontext():
                runs[case].append(decode(model, batcher, requests()[:count]))
    report(runs)


if __name__ == "__main__":
    main()
