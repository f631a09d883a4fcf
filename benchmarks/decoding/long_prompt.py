"""Reads a long prompt of made-up tokens under a budget, and then without one.

    python -m benchmarks.decoding.long_prompt MODEL --ram 2.5GB [--tokens 16000]

Each run is a new process. The budget is compared with what the model adds to its peak RSS.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

from benchmarks.common.decoding import made_up
from benchmarks.common.targets import target
from offload import load
from offload.base.sizes import parse_size


def read_prompt(name: str, ram: str | None, tokens: int) -> tuple[float, int]:
    """Returns the tokens a second, and the bytes by which the process grew at most."""
    before = psutil.Process().memory_info().rss
    model = load(name, gpu=0, ram=ram, expert_profile="off")
    ids, start = made_up(model, tokens, torch.Generator().manual_seed(0)), time.perf_counter()
    model.generate(ids, do_sample=False, max_new_tokens=1)
    rate = tokens / (time.perf_counter() - start)
    return rate, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--ram", required=True)
    parser.add_argument("--tokens", type=int, default=16_000)
    options, found = parser.parse_args(), []
    for ram in (options.ram, None):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rate, peak = pool.submit(read_prompt, options.model, ram, options.tokens).result()
        print(f"ram={ram}: {rate:.1f} tokens/s, {peak / 1e9:.2f} GB", flush=True)
        found.append((rate, peak))
    target("peak RSS / budget", found[0][1] / parse_size(options.ram, "--ram"), 0, 1)
    target("speed under the budget / without one", found[0][0] / found[1][0], 0.7)


if __name__ == "__main__":
    main()
