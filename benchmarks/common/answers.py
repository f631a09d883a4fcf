"""Times greedy answers to a few prompts. Engines take turns, each in a fresh process."""

import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from offload.benchmarking.equal_memory import holding_most, leaving_free

PROSE = "Explain to a curious child why the seasons change, and why summer days are longer."
CODE = (
    "Write a Python function that merges two sorted lists into one sorted list, with a docstring."
)
EDIT = """Correct the spelling in this text. Give the whole text, and change nothing else.

The harbour was quiet when the first boats came back. Their crews had been out sinse before dawn,
and the catch was smaller than anyone had hoped. On the quay an old woman sorted the fish into its
crates, while her grandson counted them and wrote the numbers in a damp notebok. By noon the market
had opened, the gulls had lost intrest, and the men had gone home to sleep."""

Rates = list[float]  # tokens/s after the first, for each prompt
Engine = tuple[Callable[..., Rates], *tuple[Any, ...]]  # a function, and its arguments


def encode(model: str, prompts: Sequence[str]) -> list[list[int]]:
    """Tokenizes the prompts as chats, in another process so that this one holds no torch."""
    return _in_a_new_process(_encode, model, prompts)


def with_offload(
    model: str, prompts: list[list[int]], count: int, seconds: float | None, options: Any
) -> Rates:
    import offload
    from offload.benchmarking.worker import generate

    loaded = offload.load(model, gpu=0, **options)
    clocks = [generate(loaded, ids, count, max_time=seconds) for ids in prompts]
    stats = offload.stats(loaded)
    if found := stats.speculation or stats.neurons:
        print(f"    {found}", flush=True)
    return [clock.tokens_per_second or 0 for clock in clocks]


def race(
    engines: dict[str, Engine], free: int | None, files: list[Path], repeats: int
) -> dict[str, Rates]:
    """Returns each engine's median rates, with `free` bytes of RAM left and `files` uncached."""
    runs: dict[str, list[Rates]] = {name: [] for name in engines}
    with holding_most([free]):
        for name, engine in repeats * [*engines.items()]:
            with leaving_free(free, files) if free else nullcontext():
                rates = _in_a_new_process(*engine)
            runs[name].append(rates)
            print(f"{name}: {', '.join(f'{rate:.3g}' for rate in rates)} tokens/s", flush=True)
    return {
        name: list(map(statistics.median, zip(*own, strict=True))) for name, own in runs.items()
    }


def _encode(model: str, prompts: Sequence[str]) -> list[list[int]]:
    import offload

    template = offload.load_tokenizer(model).apply_chat_template
    turns = ([{"role": "user", "content": prompt}] for prompt in prompts)
    return [template(turn, add_generation_prompt=True)["input_ids"] for turn in turns]


def _in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
