"""Times a GGUF file of random weights beside llama-bench.

    python -m benchmarks.decoding.true_shapes GGUF LLAMA_BENCH [--depth 8192] [--least 1.1 1.6]
    python -m benchmarks.decoding.true_shapes GGUF LLAMA_BENCH --free 3GB

`benchmarks.models.true_shape` writes such files. The engines get made-up tokens, and run in turns.
Each reads a prompt of 512 tokens after `--depth` others, and decodes 48 after at least 512. A peer
takes its first turn with and without flash attention, and then the faster for each figure.

With `--free`, each turn is a new process that finds the file on the drive and only so much memory
free. offload gets no budget unless `--ram` gives one, and llama.cpp keeps its weights mapped.
"""

import argparse
import copy
import json
import multiprocessing
import statistics
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import torch
from transformers import DynamicCache

import offload
from benchmarks.common.decoding import made_up, time_answer
from benchmarks.common.targets import target
from offload.base.sizes import parse_size
from offload.benchmarking.equal_memory import holding_most, leaving_free
from offload.config import Options
from offload.engine.runtime import runtime_of
from offload.loading.inspection import inspect_model
from offload.loading.planning import Purpose, plan_load

PROMPT_TOKENS, NEW_TOKENS = 512, 48

Figures = dict[str, float]


class Offload:
    """A loaded model, and a cache that holds the first `depth` tokens."""

    def __init__(self, path: str, depth: int, ram: str | None, seed: int = 0) -> None:
        self._depth = depth
        options = Options(gpu=0, ram=ram, ctx_size=depth + 2 * PROMPT_TOKENS)
        self._plan = plan_load(inspect_model(path, options), Purpose.SHOW)
        self.probe()
        self._model = model = offload.load(path, gpu=0, ram=ram, expert_profile="off")
        self._cache = DynamicCache(config=model.config)
        self._cache_name = runtime_of(model).runner.cache_name
        self._random = torch.Generator().manual_seed(seed)
        self._past = made_up(model, depth, self._random)
        if depth:
            with torch.no_grad():
                model(self._past, logits_to_keep=1, **{self._cache_name: self._cache})
        self.run(4)  # The first token is fused here, as llama-bench warms up.

    def probe(self) -> "Offload":
        """Predicts the speed anew, since a shared machine's rates drift within a minute."""
        plan = self._plan.report(refresh=True)
        self._planned = {"planned decode": plan.tokens_per_second or 0}
        if not self._depth:  # The plan's prompt has no past.
            self._planned["planned prefill"] = plan.prefill_tokens_per_second or 0
        return self

    def run(self, count: int = NEW_TOKENS) -> Figures:
        """Returns tokens a second, and a decoded token's milliseconds outside kernels and waits."""
        ids = torch.cat([self._past, made_up(self._model, PROMPT_TOKENS, self._random)], 1)
        cache = {self._cache_name: copy.deepcopy(self._cache)}
        prompt, token, *counters = time_answer(self._model, ids, count, self._random, **cache)
        before, after = (e.kernel_seconds + e.attention_seconds + e.stall_seconds for e in counters)
        outside = 1000 * (token - (after - before) / count)
        rates = {"prefill": PROMPT_TOKENS / prompt, "decode": 1 / token}
        return rates | self._planned | {"outside": outside}


def _run_once(path: str, depth: int, ram: str | None, seed: int) -> Figures:
    return Offload(path, depth, ram, seed).run()


def run_in_new_process(path: str, depth: int, ram: str | None, seed: int) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_once, path, depth, ram, seed).result()


class Peer:
    """A llama-bench, of llama.cpp or else of ik_llama.cpp, which names a depth otherwise."""

    def __init__(self, command: list[str], depth: int, flash: str, is_ik: bool = False) -> None:
        self._command = [*command, "-t", str(torch.get_num_threads()), "-r", "1", "-o", "json"]
        self._flash = {"prefill": flash, "decode": flash}
        past = max(depth, PROMPT_TOKENS)
        self._tests = {
            "prefill": f"-p {PROMPT_TOKENS} -n 0" + (f" -d {depth}" if depth else ""),
            "decode": f"-p 0 -n 0 -gp {past},{NEW_TOKENS}"
            if is_ik
            else f"-p 0 -n {NEW_TOKENS} -d {past}",
        }
        if depth >= PROMPT_TOKENS and not is_ik:  # One run reads the past once for both.
            both = f"-p {PROMPT_TOKENS} -n {NEW_TOKENS} -d {depth}"
            self._tests = dict.fromkeys(self._tests, both)

    def run(self) -> Figures:
        found, outputs = {}, {}
        for name, test in self._tests.items():
            flags = f"{test} -fa {self._flash[name]}"
            if flags not in outputs:
                command = [*self._command, *flags.split()]
                outputs[flags] = subprocess.check_output(command, stderr=subprocess.DEVNULL)
            rows = [e for e in json.loads(outputs[flags]) if bool(e["n_gen"]) == (name == "decode")]
            best = max(rows, key=lambda row: row["avg_ts"])
            found[name], self._flash[name] = best["avg_ts"], str(int(best["flash_attn"]))
        return found


def report(runs: dict[str, list[Figures]], least: tuple[float, float]) -> None:
    ours = runs["offload"]
    for name, bound in zip(("decode", "prefill"), least, strict=True):
        for engine, own in runs.items():
            print(f"{name}, {engine}: {', '.join(f'{run[name]:.1f}' for run in own)} tokens/s")
        for peer in [*runs][1:]:
            ratios = (one[name] / two[name] for one, two in zip(ours, runs[peer], strict=True))
            wanted = bound if peer == "llama.cpp" else 1
            target(f"{name} against {peer}", statistics.median(ratios), wanted)
        if f"planned {name}" in ours[0]:
            planned = statistics.median(run[f"planned {name}"] / run[name] for run in ours)
            target(f"{name} as planned, by measured", planned, 0.75, 1.25)
    outside = statistics.median(run["outside"] for run in ours)
    target("ms of a token outside the matmuls, attention and waits", outside, 0, 4)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("gguf")
    parser.add_argument("llama_bench", nargs="?", help="without it, only `plan` is compared")
    parser.add_argument("--ik", help="ik_llama.cpp's llama-bench, for a model that fits")
    parser.add_argument("--depth", type=int, default=0)
    parser.add_argument("--free", type=lambda size: parse_size(size, "--free"))
    parser.add_argument("--ram")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--flash", default="1,0", help="llama-bench's -fa")
    parser.add_argument("--least", type=float, nargs=2, default=(1, 1), help="decode and prefill")
    options = parser.parse_args()
    path, depth, free, seeds = options.gguf, options.depth, options.free, iter(range(options.turns))
    engines: dict[str, Callable[[], Figures]] = {}
    if free:
        engines["offload"] = lambda: run_in_new_process(path, depth, options.ram, next(seeds))
    else:
        loaded = Offload(path, depth, options.ram)
        engines["offload"] = lambda: loaded.probe().run()
    if options.llama_bench:
        command = [options.llama_bench, "-m", path, "--repack", "0" if free else "1"]
        engines["llama.cpp"] = Peer(command, depth, options.flash).run
    if options.ik:
        command = [options.ik, "-m", path, "-rtr", "1"]
        engines["ik_llama.cpp"] = Peer(command, depth, options.flash, is_ik=True).run
    runs: dict[str, list[Figures]] = {name: [] for name in engines}
    with holding_most([free]):
        for _ in range(options.turns):
            for name, run in engines.items():
                with leaving_free(free, [Path(path)]) if free else nullcontext():
                    runs[name].append(run())
    report(runs, options.least)


if __name__ == "__main__":
    main()
