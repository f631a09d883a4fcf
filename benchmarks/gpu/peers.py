"""Times offload beside accelerate and llama.cpp."""

import json
import os
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu.catalog import PEER_VARIABLE
from benchmarks.gpu.context import Context
from benchmarks.gpu.models import experts_on_cpu, loaded, make_job
from offload.base.sizes import format_size
from offload.benchmarking import engines, worker
from offload.benchmarking.job import Job
from offload.benchmarking.report import describe_experts


def time_engine(context: Context, engine: str, model: Any, job: Job) -> dict[str, float]:
    """Returns the median tokens a second of each phase.

    An engine runs all of its turns at once, since loading it for each would take too long.
    """
    rates: dict[str, list[float]] = {"Decode": [], "Prefill": []}
    for _ in range(context.repeats):
        run = worker.time_model(model, job)
        rates["Decode"].append(run.tokens_per_second)
        rates["Prefill"].append(run.prefill_tokens_per_second)
        for phase, found in rates.items():
            listed = ", ".join(f"{rate:.4g}" for rate in found)
            context.report(f"{phase} by {engine}, in tokens/s", listed)
    if run.ram_hit_rate is not None:
        context.report("Experts, in the last run", describe_experts(asdict(run)))
    if run.peak_vram_bytes:
        context.report(f"Peak VRAM of {engine}", format_size(run.peak_vram_bytes))
    return {phase: statistics.median(found) for phase, found in rates.items()}


def time_accelerate(
    context: Context, job: Job, ours: dict[str, float], targets: dict[str, float]
) -> None:
    """accelerate cannot use the stand-in, so there it runs on the CPU and gives no ratio."""
    context.reset_peak_vram()
    with worker.open_with_transformers(job) as model:
        theirs = time_engine(context, "accelerate", model, job)
    if context.is_real:
        for phase, target in targets.items():
            ratio = ours[phase] / theirs[phase]
            context.report(phase, f"{ratio:.2f}x accelerate (target {target}x)")


def check_beside_llama_cpp(context: Context) -> None:
    """Both engines keep the experts in RAM, and all else in VRAM."""
    binary, gguf = map(Path, json.loads(os.environ[PEER_VARIABLE]))
    job, turns = make_job(context, gguf, engine="llama.cpp"), range(context.repeats)
    command = [str(binary), "--n-gpu-layers", "999", "--n-cpu-moe", "999"]
    theirs = statistics.median(engines.measure(job, command).tokens_per_second for _ in turns)
    context.report(f"Decode of {gguf.name} by llama.cpp with --n-cpu-moe", f"{theirs:.3g} tokens/s")
    with experts_on_cpu(), loaded(gguf) as model:
        worker.generate(model, context.prompt[:8], 3)
        ours = statistics.median(worker.time_model(model, job).tokens_per_second for _ in turns)
    context.report(f"Decode of {gguf.name} by offload", f"{ours:.3g} tokens/s")
