"""Times a GGUF file of random weights beside llama-bench, with everything in RAM.

    python -m benchmarks.decoding.true_shapes GGUF LLAMA_BENCH [--depth 8192] [--least 1.1 1.6]

`benchmarks.models.true_shape` writes such files. Both engines get made-up tokens, and run in turns.
Each reads a prompt of 512 tokens after `--depth` others, and decodes 48 after at least 512.
llama.cpp runs with and without flash attention, and the faster of the two counts for each figure.
"""

import argparse
import copy
import json
import statistics
import subprocess
import time
from typing import Any

import torch
from transformers import DynamicCache

import offload
from benchmarks.common.targets import target
from offload.engine.runtime import runtime_of

PROMPT_TOKENS, NEW_TOKENS = 512, 48

Figures = dict[str, float]


class Offload:
    """A loaded model, and a cache that holds the first `depth` tokens."""

    def __init__(self, path: str, depth: int) -> None:
        self._model = model = offload.load(path, gpu=0)
        self._depth, self._cache = depth, DynamicCache(config=model.config)
        self._cache_name = runtime_of(model).runner.cache_name
        self._random = torch.Generator().manual_seed(0)
        self._past = self._make_up(depth)
        if depth:
            with torch.no_grad():
                model(self._past, logits_to_keep=1, **{self._cache_name: self._cache})

    def run(self) -> Figures:
        """Returns tokens a second, and a decoded token's milliseconds outside the kernels."""
        model, script = self._model, iter(self._make_up(NEW_TOKENS + 2)[0].tolist())
        ids = torch.cat([self._past, self._make_up(PROMPT_TOKENS)], 1)
        times, in_kernels = [], []

        def force(_: Any, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            if len(times) in (2, NEW_TOKENS + 2):
                stats = offload.stats(model)
                in_kernels.append(stats.kernel_seconds + stats.attention_seconds)
            scores[0, next(script)] = torch.inf
            return scores

        options = {"do_sample": False, "eos_token_id": None, "max_new_tokens": NEW_TOKENS + 2}
        cache, start = copy.deepcopy(self._cache), time.perf_counter()
        model.generate(ids, logits_processor=[force], **options, **{self._cache_name: cache})
        seconds = times[-1] - times[1]
        return {
            "prefill": PROMPT_TOKENS / (times[0] - start),
            "decode": NEW_TOKENS / seconds,
            "outside": 1000 * (seconds - (in_kernels[1] - in_kernels[0])) / NEW_TOKENS,
        }

    def _make_up(self, count: int) -> torch.Tensor:
        return torch.randint(self._model.config.vocab_size - 2, (1, count), generator=self._random)


def run_peer(program: str, path: str, depth: int, flash: str) -> Figures:
    """Returns llama-bench's best tokens a second among the settings of flash attention."""
    runs = [(PROMPT_TOKENS, NEW_TOKENS, depth)]
    if depth < PROMPT_TOKENS:
        runs = [(PROMPT_TOKENS, 0, depth), (0, NEW_TOKENS, PROMPT_TOKENS)]
    rows = []
    for prompt, new, past in runs:
        flags = {"-m": path, "-p": prompt, "-n": new, "-d": past, "-fa": flash, "-r": 1}
        flags |= {"-t": torch.get_num_threads(), "-o": "json"}
        words = [str(word) for pair in flags.items() for word in pair]
        rows += json.loads(subprocess.check_output([program, *words], stderr=subprocess.DEVNULL))
    return {
        name: max(row["avg_ts"] for row in rows if row[count])
        for name, count in (("prefill", "n_prompt"), ("decode", "n_gen"))
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gguf")
    parser.add_argument("llama_bench")
    parser.add_argument("--depth", type=int, default=0)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--flash", default="on,off", help="llama-bench's -fa")
    parser.add_argument("--least", type=float, nargs=2, default=(1, 1), help="decode and prefill")
    options = parser.parse_args()
    plan = offload.plan(options.gguf, gpu=0, ctx_size=options.depth + 2 * PROMPT_TOKENS)
    engine = Offload(options.gguf, options.depth)
    engine.run()  # The first token is fused here, as llama-bench warms up.
    ours, theirs = [], []
    for _ in range(options.turns):
        ours.append(engine.run())
        theirs.append(run_peer(options.llama_bench, options.gguf, options.depth, options.flash))
    planned = plan.tokens_per_second, plan.prefill_tokens_per_second
    for name, least, predicted in zip(("decode", "prefill"), options.least, planned, strict=True):
        own, other = ([run[name] for run in runs] for runs in (ours, theirs))
        for engine_name, rates in (("offload", own), ("llama.cpp", other)):
            print(f"{name}, {engine_name}: {', '.join(f'{rate:.1f}' for rate in rates)} tokens/s")
        ratio = statistics.median(one / two for one, two in zip(own, other, strict=True))
        target(f"{name} against llama.cpp", ratio, least)
        target(
            f"{name} as planned, by measured", (predicted or 0) / statistics.median(own), 0.75, 1.25
        )
    outside = statistics.median(run["outside"] for run in ours)
    target("ms of a token outside the matmuls and attention", outside, 0, 4)


if __name__ == "__main__":
    main()
