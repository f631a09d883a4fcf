"""Times speculative decoding beside plain decoding, and beside llama.cpp with the same draft.

    python -m benchmarks.decoding.speculation draft MODEL DRAFT --ggufs GGUF DRAFT_GGUF --free 2.2GB
    python -m benchmarks.decoding.speculation ngram MODEL [--free 2.2GB]

MODEL is a folder. Without --free, everything is in RAM.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common.answers import CODE, EDIT, PROSE, Engine, Rates, encode, race, with_offload
from benchmarks.common.targets import target
from offload.base.sizes import parse_size

NEW_TOKENS = 80
PLAIN_SECONDS = 16  # for each prompt, since every plain token takes the same time


def with_llama_cpp(gguf: str, draft_gguf: str, prompts: list[list[int]], chain: int) -> Rates:
    """Follows llama.cpp's `speculative-simple` example. The draft is unmapped, to stay in RAM."""
    import llama_cpp
    import numpy

    threads = psutil.cpu_count(logical=False)
    options = {"n_threads": threads, "n_threads_batch": threads, "verbose": False}
    options["n_ctx"] = max(map(len, prompts)) + NEW_TOKENS + chain + 1
    model = llama_cpp.Llama(gguf, logits_all=True, **options)
    draft = llama_cpp.Llama(draft_gguf, use_mmap=False, **options)

    def best_after(engine: Any, text: list[int], rows: int) -> list[int]:
        pairs = enumerate(zip(engine.input_ids[: engine.n_tokens], text[:-rows], strict=False))
        same = min(engine.n_tokens, len(text) - rows)
        engine.n_tokens = next((place for place, (old, new) in pairs if old != new), same)
        engine.eval(text[engine.n_tokens :])
        logits = (llama_cpp.llama_get_logits_ith(engine.ctx, row) for row in range(-rows, 0))
        return [int(numpy.ctypeslib.as_array(e, (engine.n_vocab(),)).argmax()) for e in logits]

    rates = []
    for prompt in prompts:
        text = prompt + best_after(model, prompt, 1)
        start = time.perf_counter()
        while len(text) - len(prompt) < NEW_TOKENS:
            drafted: list[int] = []
            for _ in range(chain):
                drafted += best_after(draft, text + drafted, 1)
            found = best_after(model, text + drafted, chain + 1)
            right = next((n for n, token in enumerate(drafted) if token != found[n]), chain)
            text += found[: right + 1]
        rates.append((len(text) - len(prompt) - 1) / (time.perf_counter() - start))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=["draft", "ngram"])
    parser.add_argument("model")
    parser.add_argument("draft", nargs="?", default="ngram")
    parser.add_argument("--ggufs", nargs=2, help="the model and the draft, for llama.cpp")
    parser.add_argument(
        "--chains", type=int, nargs="+", default=[7, 15], help="llama.cpp's draft lengths"
    )
    parser.add_argument("--free")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    model = options.model
    free = parse_size(options.free, "--free") if options.free else None
    prompts = encode(model, [PROSE, CODE] if options.kind == "draft" else [PROSE, EDIT])
    engines: dict[str, Engine] = {
        "plain": (with_offload, model, prompts, NEW_TOKENS, PLAIN_SECONDS, {}),
        "offload": (with_offload, model, prompts, NEW_TOKENS, None, {"draft": options.draft}),
    }
    for chain in options.chains if options.ggufs else ():
        engines[f"llama.cpp, {chain} guesses"] = (with_llama_cpp, *options.ggufs, prompts, chain)
    files = [*Path(model).glob("*.safetensors"), *map(Path, options.ggufs or ())]
    medians = race(engines, free, files, options.repeats)
    if options.kind == "ngram":
        prose, edit = (a / b for a, b in zip(medians["offload"], medians["plain"], strict=True))
        target("editing / plain", edit, 2)
        target("prose / plain", prose, 0.95)
        return
    mixed = {name: statistics.harmonic_mean(rates) for name, rates in medians.items()}
    ours = mixed.pop("offload")
    target("prose and code / plain", ours / mixed.pop("plain"), 2.5)
    if mixed:
        target("prose and code / llama.cpp", ours / max(mixed.values()), 1.5)


if __name__ == "__main__":
    main()
