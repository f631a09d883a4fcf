"""Checks mixtures of experts with the dimensions of popular models."""

import statistics
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import offload
from benchmarks.gpu.context import GB, Context
from benchmarks.gpu.models import (
    TINY,
    VOCABULARY,
    check_answer,
    compare_with_cpu,
    experts_on_cpu,
    flush,
    loaded,
    logits_of,
    make_job,
    reference_logits,
    time_paths,
    write_model,
)
from benchmarks.gpu.peers import time_accelerate, time_engine
from offload.base.sizes import format_size
from offload.benchmarking import worker
from offload.benchmarking.job import Job
from offload.experts import runner

QWEN3_MOE = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 6,
    "head_dim": 128,
    "vocab_size": VOCABULARY,
}
TINY_MOE = TINY | {"moe_intermediate_size": 128, "num_experts": 16, "num_experts_per_tok": 2}
ON_CPU, QUARTER = "experts on the CPU", "a quarter of the experts in VRAM"
PLACEMENTS = ("all that fits in VRAM", ON_CPU, QUARTER)

_GGUF_LAYERS = 8  # They take seconds to write, and a card of 8 GB holds them all.
_WHOLE_BUDGET, _LONG_PROMPT = 10 * GB, 4096
_WHOLE_TARGETS = {"Decode": 60, "Prefill": 1500}  # tokens/s


def check_hybrid_gguf(context: Context) -> None:
    _check_gguf(context, "qwen3.5-35b-a3b")


def check_attention_gguf(context: Context) -> None:
    _check_gguf(context, "qwen3-30b-a3b")


def check_whole_hybrid(context: Context) -> None:
    """Times all 40 layers under a GPU budget that holds less than half of the experts."""
    path, shape = write_true_shape(context, "qwen3.5-35b-a3b")
    budget, length = _WHOLE_BUDGET, _LONG_PROMPT
    if not context.is_real:
        budget = budget_for_quarter(path, shape.experts, shape.experts_used)
        length = len(context.prompt)
    prompt = [index * 7919 % shape.vocabulary for index in range(length)]
    # The answer is long, since the experts that a prompt has evicted take some tokens to return.
    job = make_job(context, path, prompt=prompt, samples=True, most_seconds=10)
    job = replace(job, new_tokens=256) if context.is_real else job
    title = f"a GPU budget of {format_size(budget)}"
    row = _check_placement(context, title, job, budget, reference_logits(context, path))
    for phase, target in _WHOLE_TARGETS.items() if context.is_real else ():
        context.report(phase, f"{row[phase]:,.1f} tokens/s (target {target:,})")


def _check_gguf(context: Context, name: str) -> None:
    path, shape = write_true_shape(context, name, layers=_GGUF_LAYERS)
    expected = reference_logits(context, path)
    quarter = budget_for_quarter(path, shape.experts, shape.experts_used)
    job = make_job(context, path, samples=True, most_seconds=3 if context.is_real else None)
    for title in PLACEMENTS:
        with context.attempt(title), experts_on_cpu() if title == ON_CPU else nullcontext():
            _check_placement(context, title, job, quarter if title == QUARTER else None, expected)
    # Only float32 is exact enough to show a small fault. This placement uses every path.
    with loaded(path, gpu=quarter, dtype="float32") as model:
        found = logits_of(context, model)
    check_answer(context, "a quarter, in float32", found, expected, is_float32=True)


def write_true_shape(context: Context, name: str, **changes: int) -> tuple[Path, Any]:
    """Returns the file and its shape."""
    from benchmarks.models import (
        true_shape,  # It needs the gguf package, which the other parts do not.
    )

    path, start = context.scratch / f"{name}.gguf", time.perf_counter()
    shape = replace(true_shape.SHAPES[name], **changes)
    if not context.is_real:
        shape = true_shape.shrink(shape)
    true_shape.write_gguf(path, shape)
    flush(path)
    size, seconds = format_size(path.stat().st_size), time.perf_counter() - start
    context.report("Model", f"{shape.layers} layers, {size}, written in {seconds:.1f} s")
    context.report("Note", "The weights are random, so hit rates are not a trained model's.")
    return path, shape


def _check_placement(
    context: Context, title: str, job: Job, budget: int | None, expected: torch.Tensor
) -> dict[str, Any]:
    """Returns the row that it adds to the table of speeds."""
    plan = offload.plan(job.model, gpu=budget)
    context.reset_peak_vram()
    with loaded(Path(job.model), gpu=budget) as model:
        check_answer(context, title, logits_of(context, model), expected, is_float32=False)
        runs = [worker.time_model(model, job) for _ in range(context.repeats)]
        stats, peak = offload.stats(model), context.peak_vram()
    row = {
        "Placement": title,
        "Prompt": len(job.prompt),
        "Prefill": statistics.median(run.prefill_tokens_per_second for run in runs),
        "Decode": statistics.median(run.tokens_per_second for run in runs),
        "Predicted decode": plan.tokens_per_second,
        "% of experts' uses in VRAM": 100 * runs[-1].vram_hit_rate,
        "Graphs": stats.fusion.graphs,
        "Peak VRAM, GB": peak / GB,
        "Budget, GB": stats.gpu_budget_bytes / GB,
    }
    context.add_row("Speed, in tokens/s", row)
    context.report(f"Fusion with {title}", str(stats.fusion))
    context.expect(stats.gpu_kernel_bytes, f"With {title}, the GPU multiplied nothing.")
    context.expect(not stats.fusion.unfused, f"With {title}, a token was not fused whole.")
    context.expect(peak <= stats.gpu_budget_bytes, f"With {title}, the GPU budget was broken.")
    return row


def budget_for_quarter(path: Path, experts: int, experts_used: int) -> int:
    """Returns a GPU budget that holds the dense weights and a quarter of the experts."""
    whole = offload.plan(path)
    expert_bytes = whole.expert_bytes * experts // experts_used
    return whole.least_gpu_budget_bytes + whole.weight_bytes - expert_bytes * 3 // 4


def check_bfloat16_experts(context: Context) -> None:
    """Times six layers of Qwen3-30B-A3B's shape, with a quarter of their experts in VRAM."""
    sizes = QWEN3_MOE if context.is_real else TINY_MOE
    folder = write_model(context.scratch / "model", sizes, "Qwen3Moe")
    budget = budget_for_quarter(folder, sizes["num_experts"], sizes["num_experts_per_tok"])
    context.report("Plan", str(offload.plan(folder, gpu=budget)))
    job = make_job(context, folder, samples=True)
    with experts_on_cpu(), loaded(folder, gpu=budget) as model:
        time_paths(context, model, job, "With all experts on the CPU")
    job = replace(job, gpu=str(budget) if context.is_real else None, most_seconds=14)
    context.reset_peak_vram()
    model = offload.load(folder, gpu=budget)
    ours = time_engine(context, "offload", model, job)
    context.check_vram(budget)
    _time_prompt_schedules(context, model, job)
    compare_with_cpu(context, model, folder)
    time_accelerate(context, job, ours, targets={"Decode": 5})


def _time_prompt_schedules(context: Context, model: Any, job: Job) -> None:
    """Only a prompt has this choice. In a token's graph, the CPU runs all that VRAM lacks."""
    choices = {"run on the CPU": lambda *_: (0, 0), "are copied": lambda *a: (len(a[2]), 0)}
    for name, choose in choices.items():
        with mock.patch.object(runner, "count_to_copy", choose):
            worker.generate(model, job.prompt, 1)
            rate = len(job.prompt) / worker.generate(model, job.prompt, 1).first_token_seconds
        context.report(f"Prefill when all experts outside VRAM {name}", f"{rate:.0f} tokens/s")
