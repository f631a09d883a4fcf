"""One timed run. Takes a Job as JSON on stdin, and prints a Measurement as its last line."""

import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, cast

import offload
from offload.base.errors import CheckpointError, OffloadError
from offload.base.folders import cache_folder
from offload.base.sizes import MB, MIB, ProcessSize, parse_size
from offload.benchmarking.job import Job, Measurement
from offload.config import NO_DRAFT, Options
from offload.decoding.timing import TokenClock, without_gradients
from offload.devices.registry import installed_kind
from offload.machine.load import LoadMeter
from offload.machine.rates import Rates
from offload.machine.system import peak_process_bytes, process_bytes, system_memory

_ACCELERATE_WORKSPACE = 400 * MB  # its max_memory covers only weights
_DRIVE_ROUNDS = 5
_COMPARED_TOKENS = 12


def generate(
    model: Any, ids: list[int], count: int, on_token: Any = None, **options: Any
) -> TokenClock:
    import torch

    clock = TokenClock(on_token=on_token)
    with without_gradients(model):
        model.generate(
            input_ids=torch.tensor([ids], device=model.device),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long, device=model.device),
            min_new_tokens=count,
            max_new_tokens=count,
            streamer=clock,
            **{"do_sample": False, "num_beams": 1} | options,
        )
    return clock


def time_model(model: Any, job: Job, rates: Rates | None = None) -> Measurement:
    """With the machine's `rates`, an offloaded model also tells how its parts were used."""
    from offload.engine.bounds import measure_use
    from offload.engine.runtime import find_runtimes

    generate(model, job.prompt, 1)  # as llama-bench warms up
    meter = LoadMeter()
    prefill = generate(model, job.prompt, 1).first_token_seconds
    runtimes, at_start = find_runtimes(model)[:1], list[Any]()

    def note_start() -> None:
        if not at_start:
            at_start.extend(each.stats() for each in runtimes)

    options = {"max_time": job.most_seconds, "do_sample": job.samples}
    clock = generate(model, job.prompt[: job.context], job.new_tokens + 1, note_start, **options)
    vram = installed_kind().peak_bytes() if job.gpu else None
    speeds = len(job.prompt) / prefill, prefill, clock.tokens_per_second or 0
    result = Measurement(*speeds, peak_process_bytes(), vram, meter.busy_cores())
    seconds = clock.decode_seconds
    if not (runtimes and seconds):
        return result
    first, last = at_start[0], runtimes[0].stats()
    if rates:
        use = measure_use(first, last, seconds, len(clock.step_seconds), rates)
        result = replace(result, **use._asdict())
    if not last.experts:
        return result
    experts = last.experts - first.experts
    return replace(
        result,
        vram_hit_rate=experts.vram_hit_rate,
        ram_hit_rate=experts.ram_hit_rate,
        prefetch_precision=experts.prefetch_precision,
        stalled_share=experts.stall_seconds / seconds,
    )


def run_offload(job: Job) -> Measurement:
    from offload.api import start
    from offload.loading.inspection import inspect_model
    from offload.loading.planning import plan_load

    # Not `job.dtype`: naming float32 would turn the rounding of activations off.
    options = Options.from_keywords(job.options | {"gpu": job.gpu or 0, "threads": job.threads})
    # A profile of earlier runs on the same prompt would flatter the cache.
    options = replace(options, expert_profile=options.expert_profile or "off")
    inspection = inspect_model(job.model, replace(options, ram=job.ram), covers_process=True)
    with suppress(CheckpointError):
        inspection.tokenizer  # noqa: B018  It takes its part of the budget, as in `run`.
    plan = plan_load(inspection)
    predicted = plan.report(refresh=not job.gpu).tokens_per_second
    rates = plan.rates()
    model = start(plan)
    result = replace(time_model(model, job, rates), predicted_tokens_per_second=predicted)
    if job.trace:
        with offload.trace(job.trace):
            generate(model, job.prompt, min(job.new_tokens, _COMPARED_TOKENS))
    if (
        job.gpu or plan.inspection.options.has_draft
    ):  # the limits below are those of one token a pass
        return result
    # The same share again, as a budget for the model alone: the limits' samples do not count.
    share_of_budget = offload.stats(model).budget_bytes - cast(ProcessSize, plan.ram).outside
    offload.close(model)
    return _beside_limits(result, replace(options, ram=share_of_budget, draft=NO_DRAFT), job)


def _beside_limits(result: Measurement, options: Options, job: Job) -> Measurement:
    """Adds the rates of RAM and the drive, and the share of them that decoding reaches. On a shared
    machine they drift within seconds, so they are timed between tokens."""
    from offload.engine.runtime import runtime_of
    from offload.loading.inspection import inspect_model
    from offload.loading.loader import load_model
    from offload.loading.planning import Purpose, plan_load
    from offload.machine.probes.host import RamSample, read_rate

    model = load_model(plan_load(inspect_model(job.model, options), Purpose.LOAD_AT_ONCE))
    parts = runtime_of(model).parts
    prompt, count = job.prompt[: job.context], min(job.new_tokens, _COMPARED_TOKENS)

    sample, scans, seen = RamSample(parts.context.isa, system_memory().available // 2), [], []

    def scan() -> None:
        seen.append(offload.stats(model))
        scans.append(sample.read_rate())

    clock = generate(model, prompt, count + 1, scan)
    in_kernels, in_steps = [], []
    for step, (old, new) in enumerate(itertools.pairwise(seen)):
        size = new.kernel_bytes - old.kernel_bytes
        in_kernels.append(size / (new.kernel_seconds - old.kernel_seconds))
        in_steps.append(size / (clock.step_seconds[step] - sample.length / scans[step]))
    # Medians, since the first steps after loading also record the fused program.
    ram = statistics.median(scans)
    share = statistics.median(in_steps) / ram
    result = replace(
        result,
        kernel_bytes_per_second=statistics.median(in_kernels),
        ram_limit_bytes_per_second=ram,
        share_of_limit=share,
    )
    if seen[-1].bytes_read == seen[0].bytes_read:
        return result

    rates, limits = [], []
    # A mixture that is asked the same again would find its experts cached.
    starts = iter(job.prompt * _DRIVE_ROUNDS)
    for _ in range(_DRIVE_ROUNDS):
        seen.clear()
        clock = generate(
            model, [next(starts)], 1 + min(count, 4), lambda: seen.append(offload.stats(model))
        )
        rates.append((seen[-1].bytes_read - seen[0].bytes_read) / clock.decode_seconds)
        limits.append(read_rate(parts.files, 64 * MIB, min(1.5, clock.decode_seconds)))
    drive, limit = statistics.mean(rates), statistics.mean(limits)
    return replace(
        result,
        drive_bytes_per_second=drive,
        drive_limit_bytes_per_second=limit,
        share_of_limit=max(share, drive / limit),
    )


def run_transformers(job: Job) -> Measurement:
    with open_with_transformers(job) as model:
        return time_model(model, job)


@contextmanager
def open_with_transformers(job: Job) -> Iterator[Any]:
    """Loads the model with transformers, all in RAM or with accelerate's offloading."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    from offload.memory.budget import check_size

    torch.set_num_threads(job.threads)
    options: dict[str, Any] = {"trust_remote_code": job.trust_remote_code}
    is_seq2seq = AutoConfig.from_pretrained(job.model, **options).is_encoder_decoder
    auto = AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM
    if job.engine == "transformers":
        model = auto.from_pretrained(job.model, dtype=job.dtype, **options)
        yield model.to(installed_kind().device_type) if job.gpu else model
        return
    budget = check_size(job.ram)
    room = system_memory().available if budget is None else budget - process_bytes()
    limits: dict[int | str, int] = {"cpu": max(MB, room - _ACCELERATE_WORKSPACE)}
    if job.gpu:  # all of it for weights, though offload's must hold the activations too
        limits = {0: parse_size(job.gpu, "--gpu", installed_kind().total_bytes()), **limits}
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        # In the stored dtype, which lets it read the checkpoint in place and keep the most.
        yield auto.from_pretrained(
            job.model, device_map="auto", max_memory=limits, offload_folder=folder, **options
        )


def run_llama_cpp(job: Job) -> Measurement:
    """Times llama-cpp-python. torch is not imported, since it would take memory from it."""
    import llama_cpp

    if os.path.getsize(job.model) > system_memory().available:
        _keep_weights_mapped(llama_cpp.llama_cpp)
        return _time_llama_cpp(job, flash_attention=True)  # the drive sets its speed either way
    both = [_time_llama_cpp(job, flash_attention) for flash_attention in (True, False)]
    best = max(both, key=lambda run: run.prefill_tokens_per_second)
    return replace(
        best,
        tokens_per_second=max(run.tokens_per_second for run in both),
        busy_cores=max(run.busy_cores or 0 for run in both),
    )


def _time_llama_cpp(job: Job, flash_attention: bool) -> Measurement:
    import llama_cpp

    model = llama_cpp.Llama(
        job.model,
        n_ctx=max(len(job.prompt), job.context + job.new_tokens) + 1,
        n_threads=job.threads,
        n_threads_batch=job.threads,
        flash_attn=flash_attention,
        verbose=False,
    )

    def prefill(ids: list[int]) -> float:
        model.reset()
        start = time.perf_counter()
        model.eval(ids)
        return time.perf_counter() - start

    prefill(job.prompt)
    meter, seconds = LoadMeter(), prefill(job.prompt)
    prefill(job.prompt[: job.context])
    rate = decode_with_llama_cpp(model, job.new_tokens, job.most_seconds or math.inf)
    speeds, busy = (len(job.prompt) / seconds, seconds, rate), meter.busy_cores()
    model.close()
    return Measurement(*speeds, peak_process_bytes(), busy_cores=busy)


def decode_with_llama_cpp(model: Any, most_tokens: int, most_seconds: float = math.inf) -> float:
    """Decodes greedily after the prompt that the model has read, and returns tokens per second."""
    import llama_cpp
    import numpy

    start, count = time.perf_counter(), 0
    while count < most_tokens and time.perf_counter() - start < most_seconds:
        count += 1
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        model.eval([int(numpy.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())])
    return count / (time.perf_counter() - start)


def _keep_weights_mapped(binding: Any) -> None:
    """Sets llama.cpp's --no-repack, which the class lacks. Repacked weights must all fit RAM."""
    settings = binding.llama_model_default_params()
    settings.use_extra_bufts = False
    binding.llama_model_default_params = lambda: settings


def main() -> None:
    job = Job(**json.load(sys.stdin))
    run = {"offload": run_offload, "llama.cpp": run_llama_cpp}.get(job.engine, run_transformers)
    try:
        print(json.dumps(asdict(run(job))))
    except OffloadError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
