"""The GPU check's timing of a decode step: in graphs, fused without them, and not fused."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import offload
from offload.benchmarking import engines, worker
from offload.benchmarking.job import Job
from offload.hybrid.expert_needs import ExpertNeeds
from offload.models.runtime import runtimes_of

Report = Callable[[str, object], None]

_PATHS = {
    "graphs": {"fuses": True},
    "fused, without graphs": {"graphs_failure": "turned off, to be timed"},
    "not fused": {"fuses": False},
}


def time_paths(model: Any, job: Job, repeats: int, title: str, report: Report) -> None:
    """They take turns. The first two tokens, in which graphs are captured, are timed apart."""
    runtime, prompt = runtimes_of(model)[0], job.prompt[: job.context]
    rates, starts = {name: [] for name in _PATHS}, []
    for _ in range(repeats):
        for name, settings in _PATHS.items():
            runtime.passes.fusers.close()
            with mock.patch.multiple(runtime.store, **settings):
                worker.generate(model, prompt[:8], 3)
                clock = worker.generate(model, prompt, job.new_tokens + 2, do_sample=job.samples)
                fusion = offload.stats(model).fusion
            first, *rest = clock.step_seconds
            rates[name].append(len(rest) / sum(rest))
            if name == "graphs":
                assert fusion.graphs, fusion
                assert not fusion.unfused, fusion
                starts.append(first)
    medians = ", ".join(f"{name} {statistics.median(found):.3g}" for name, found in rates.items())
    capturing = f"the step that captures takes {statistics.median(starts) * 1000:.0f} ms"
    report(f"{title}, after {len(prompt)} tokens, in tokens/s", f"{medians}; {capturing}")


@contextmanager
def experts_on_cpu() -> Iterator[None]:
    with mock.patch.object(ExpertNeeds, "slabs", return_value=0):
        yield


def race_llama_cpp(binary: str, gguf: Path, prompt: list[int], count: int, report: Report) -> None:
    """Both keep the experts in RAM, and all else in VRAM."""
    job = Job("llama.cpp", str(gguf), prompt, 32, count, None, "auto", torch.get_num_threads())
    command = [binary, "--n-gpu-layers", "999", "--n-cpu-moe", "999"]
    theirs = statistics.median(engines.measure(job, command).tokens_per_second for _ in range(3))
    with experts_on_cpu():
        model = offload.load(gguf)
        worker.generate(model, prompt[:8], 3)
        ours = statistics.median(worker.time_model(model, job).tokens_per_second for _ in range(3))
    offload.close(model)
    report(
        f"Decode of {gguf.name}", f"{ours:.3g} tokens/s; llama.cpp with --n-cpu-moe {theirs:.3g}"
    )
