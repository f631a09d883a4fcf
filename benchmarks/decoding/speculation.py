"""Times speculative decoding beside plain decoding, and beside llama.cpp with the same draft.

    python -m benchmarks.decoding.speculation draft MODEL DRAFT --ggufs GGUF DRAFT_GGUF --free 2.2GB
    python -m benchmarks.decoding.speculation ngram MODEL [--free 2GB] [--edit-target 1.5]
    python -m benchmarks.decoding.speculation scripted GGUF [--head GGUF] [--acceptance 0.8]
    python -m benchmarks.decoding.speculation passes GGUF

MODEL is a folder or a GGUF. Without --free or --ram, all is in RAM. `scripted` and `passes` are for
a model with random weights, from benchmarks.models.true_shape: its acceptance is simulated.
"""

import argparse
import statistics
import time
from collections.abc import Callable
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


def compare_ngrams(options: argparse.Namespace) -> None:
    medians = _race(options, encode(options.model, [PROSE, EDIT]), "ngram", {})
    prose, edit = (a / b for a, b in zip(medians["offload"], medians["plain"], strict=True))
    target("editing / plain", edit, options.edit_target)
    target("prose / plain", prose, 0.97)


def compare_draft_model(options: argparse.Namespace) -> None:
    prompts, ggufs = encode(options.model, [PROSE, CODE]), options.ggufs
    peers: dict[str, Engine] = {
        f"llama.cpp, {chain} guesses": (with_llama_cpp, *ggufs, prompts, chain)
        for chain in (options.chains if ggufs else ())
    }
    medians = _race(options, prompts, options.draft, peers)
    mixed = {name: statistics.harmonic_mean(rates) for name, rates in medians.items()}
    ours = mixed.pop("offload")
    target("prose and code / plain", ours / mixed.pop("plain"), 2.5)
    if mixed:
        target("prose and code / llama.cpp", ours / max(mixed.values()), 1.5)


def compare_scripted(options: argparse.Namespace) -> None:
    from benchmarks.decoding import scripted

    acceptance = options.acceptance
    script = scripted.Script(acceptance, acceptance if options.claimed is None else options.claimed)
    ratio = scripted.measure_decoding(options.model, options.head, script, options.repeats)
    least = 1.35 if acceptance >= 0.8 else 0.97
    target(f"decode / plain, at a simulated {acceptance:.0%} acceptance", ratio, least)


def compare_passes(options: argparse.Namespace) -> None:
    from benchmarks.decoding import scripted

    target("a pass of 3 tokens / one", scripted.measure_passes(options.model), 0, 1.7)


def _race(
    options: argparse.Namespace, prompts: list[list[int]], draft: str, peers: dict[str, Engine]
) -> dict[str, Rates]:
    model, given = options.model, {"ram": options.ram}
    engines: dict[str, Engine] = {
        "plain": (
            with_offload,
            model,
            prompts,
            NEW_TOKENS,
            PLAIN_SECONDS,
            given | {"draft": "none"},
        ),
        "offload": (with_offload, model, prompts, NEW_TOKENS, None, given | {"draft": draft}),
    }
    files = [*Path(model).glob("*.safetensors")] if Path(model).is_dir() else [Path(model)]
    files += map(Path, getattr(options, "ggufs", None) or ())
    free = parse_size(options.free, "--free") if options.free else None
    return race(engines | peers, free, files, options.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    kinds = parser.add_subparsers(required=True)

    def add(name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        own = kinds.add_parser(name)
        own.set_defaults(run=run)
        own.add_argument("model")
        own.add_argument("--repeats", type=int, default=3)
        return own

    draft, ngram = add("draft", compare_draft_model), add("ngram", compare_ngrams)
    draft.add_argument("draft")
    draft.add_argument("--ggufs", nargs=2, help="the model and the draft, for llama.cpp")
    draft.add_argument(
        "--chains", type=int, nargs="+", default=[7, 15], help="llama.cpp's draft lengths"
    )
    ngram.add_argument("--edit-target", type=float, default=2)
    for each in (draft, ngram):
        each.add_argument("--free", help="the RAM that is left free")
        each.add_argument("--ram", help="offload's budget, which is quicker to set up than --free")
    scripted = add("scripted", compare_scripted)
    scripted.add_argument("--head", help="the model's MTP head, from true_shape's --head")
    scripted.add_argument("--acceptance", type=float, default=0.8)
    scripted.add_argument("--claimed", type=float, help="by the drafter; default: the acceptance")
    add("passes", compare_passes)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
