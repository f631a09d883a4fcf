"""Times decoding with everything in RAM, beside llama.cpp, at several lengths of context.

    python -m benchmarks.decoding.in_ram MODEL GGUF --text FILE [--least 0.9] [--most-ms 3]

MODEL is what offload loads, and may be the GGUF itself. FILE has 4,096 or more tokens of prose.
Each engine reads that once, in a process of its own, and then they decode in turns. llama.cpp runs
through llama-cpp-python, with and without flash attention, and the faster of the two counts.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from benchmarks.common.targets import target

NEW_TOKENS = 48

Figures = dict[str, float]  # seconds for a token


class Engine(Protocol):
    def decode(self, prompt: list[int]) -> Figures:
        """Times decoding after the prompt, which must begin with the previous prompt."""


class Offload:
    def __init__(self, model: str, threads: int, fuse: bool) -> None:
        from transformers import DynamicCache

        import offload

        self._model = offload.load(model, gpu=0, threads=threads, fuse=fuse)
        self._cache = DynamicCache(config=self._model.config)

    def decode(self, prompt: list[int]) -> Figures:
        import offload
        from offload.benchmarking.worker import generate

        model, cache, first = self._model, self._cache, []

        def note_start() -> None:
            if not first:
                first.append(offload.stats(model))
                first.append(time.perf_counter())

        generate(model, prompt, NEW_TOKENS + 1, note_start, cache=cache)
        end, after = time.perf_counter(), offload.stats(model)
        before, start = first
        cache.crop(len(prompt) - 1 - cache.get_seq_length())
        matmuls = after.kernel_seconds - before.kernel_seconds
        attention = after.attention_seconds - before.attention_seconds
        parts = {"token": end - start, "products": matmuls, "attention": attention}
        parts["the rest"] = end - start - matmuls - attention
        return {name: seconds / NEW_TOKENS for name, seconds in parts.items()}


class LlamaCpp:
    def __init__(self, gguf: str, threads: int, context: int, is_flash: bool) -> None:
        import llama_cpp

        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": is_flash}
        self._model = llama_cpp.Llama(gguf, n_ctx=context, verbose=False, **options)

    def decode(self, prompt: list[int]) -> Figures:
        from offload.benchmarking.worker import decode_with_llama_cpp

        self._model.eval(prompt[self._model.n_tokens :])
        rate = decode_with_llama_cpp(self._model, NEW_TOKENS)
        self._model.n_tokens = len(prompt) - 1
        return {"token": 1 / rate}


_engine: Engine  # the engine that this worker process runs


def _start(kind: type, *arguments: Any) -> None:
    global _engine
    _engine = kind(*arguments)


def _decode(prompt: list[int]) -> Figures:
    return _engine.decode(prompt)


def race(engines: dict[str, ProcessPoolExecutor], prompt: list[int], repeats: int) -> Any:
    """Returns each engine's median figures. A first round reads the prompt and is not counted."""
    runs: dict[str, list[Figures]] = {name: [] for name in engines}
    for _ in range(1 + repeats):
        for name, engine in engines.items():
            runs[name].append(engine.submit(_decode, prompt).result())
    medians = {}
    for name, (_, *own) in runs.items():
        medians[name] = {part: statistics.median(run[part] for run in own) for part in own[0]}
        each = ", ".join(f"{1 / run['token']:.3g}" for run in own)
        parts = ", ".join(f"{part} {1000 * s:.3g} ms" for part, s in medians[name].items())
        print(
            f"{len(prompt):>6}  {name}: {1 / medians[name]['token']:.3g} tokens/s ({each}); {parts}"
        )
    return medians


def main() -> None:
    import psutil

    import offload

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--contexts", type=int, nargs="+", default=[32, 512, 4096])
    parser.add_argument("--least", type=float, default=1, help="target share of llama.cpp's rate")
    parser.add_argument(
        "--most-ms", type=float, help="target for a token's time outside the kernels"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--unfused", action="store_true", help="also time fuse=False")
    options = parser.parse_args()
    ids = offload.load_tokenizer(options.model)(options.text.read_text()).input_ids
    if len(ids) < (longest := max(options.contexts)):
        parser.error(f"{options.text} has only {len(ids)} tokens")
    threads = psutil.cpu_count(logical=False)
    peer = LlamaCpp, options.gguf, threads, longest + NEW_TOKENS + 1
    starts = {
        "offload": (Offload, options.model, threads, True),
        "llama.cpp": (*peer, False),
        "llama.cpp, flash attention": (*peer, True),
    }
    if options.unfused:
        starts["offload, unfused"] = (Offload, options.model, threads, False)
    fresh = multiprocessing.get_context("spawn")
    engines = {name: ProcessPoolExecutor(1, fresh, _start, each) for name, each in starts.items()}
    for context in sorted(options.contexts):
        medians = race(engines, ids[:context], options.repeats)
        best = min(each["token"] for name, each in medians.items() if name.startswith("llama.cpp"))
        target(
            f"decode at {context} / llama.cpp", best / medians["offload"]["token"], options.least
        )
        if options.most_ms:
            outside = 1000 * medians["offload"]["the rest"]
            target("ms outside the kernels", outside, 0, options.most_ms)
    for engine in engines.values():
        engine.shutdown()


if __name__ == "__main__":
    main()
