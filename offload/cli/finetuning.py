"""A run of `offload finetune`, from its checks to its result."""

import json
import math
import os
from contextlib import closing, nullcontext
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch

from offload import api
from offload.base.errors import OffloadError
from offload.cli.launching import own_share, require_same_run, take_own_gpu
from offload.cli.output import note, peak_memory, without_notes
from offload.cli.signals import noting_signals
from offload.cli.training_data import TrainingData, read_data
from offload.cli.training_request import Request, open_for_training
from offload.cli.training_steps import run_steps, score_reference
from offload.config import Options
from offload.engine.runtime import runtime_of
from offload.loading.architecture import parse_dtype
from offload.loading.inspection import Inspection
from offload.loading.loader import load_model
from offload.loading.planning import LoadPlan, Purpose, Workload, plan_load
from offload.loading.source import GgufSource
from offload.machine.system import peak_process_bytes
from offload.training.checkpoint.file import checksum
from offload.training.loop import Loop
from offload.training.lora.stored import take_over
from offload.training.methods import apply_method
from offload.training.output import Output, Unwritten
from offload.training.plan import plan_training, saved_dtype
from offload.training.ranks import Ranks
from offload.training.result import Result, has_result, is_saved_in
from offload.training.runner import TrainingRunner, allow_training
from offload.training.steps.agreement import plan_as_begun
from offload.training.steps.dpo import Dpo
from offload.training.steps.dpo_reference import Reference, groups_of_run
from offload.training.steps.objectives import TokenMean
from offload.training.steps.schedule import Schedule
from offload.training.tensorboard import require_tensorboard


def run_finetuning(request: Request, loading: Options) -> dict[str, Any] | None:
    """Trains and saves a model. The first rank returns a summary, and the others None."""
    ranks, folder, resumes = Ranks.of_launcher(), request.output, request.run.resume
    try:
        with (
            ranks.joined(request.run.rank_timeout, take_own_gpu(ranks, loading)),
            closing(Output(folder, resumes) if ranks.is_first else Unwritten(folder)) as output,
            nullcontext() if ranks.is_first else without_notes(),
        ):
            output.record = ranks.gather(output.record)[0]
            return _run(request, loading, output, ranks)
    except OSError as error:
        place = error.filename or request.output
        raise OffloadError(f"Cannot write to {place}: {error.strerror or error}.") from error


def _run(request: Request, loading: Options, output: Output, ranks: Ranks) -> dict[str, Any] | None:
    asked = request.run
    checksum(b"")  # every run ends with a checkpoint, so what that needs must be installed
    if asked.tensorboard:
        require_tensorboard()
    # A resumed run keeps what its rounding depends on, and the date that its chats mention.
    earlier = output.record.get("arithmetic", {})
    if earlier and earlier.get("ranks", 1) == ranks.count and not loading.threads:
        loading = replace(loading, threads=min(earlier["threads"], os.cpu_count() or 1))
    loading = own_share(ranks, loading)
    inspection = open_for_training(request.model, loading, request.method, request.optimizer)
    method = replace(request.method, stored=inspection.adapter)
    own_start = earlier.get("started", datetime.now().isoformat())
    started = datetime.fromisoformat(ranks.gather(own_start)[0])
    resumed = output.record.get("settings", {}).get("data", [None])[0]
    data = read_data(request.data, inspection, started, resumed)
    first_ranks = earlier.get("first_ranks", 1 if earlier else ranks.count)
    schedule = _schedule_of(request, len(data.examples), first_ranks)
    steps, settings = schedule.steps, request.settings(loading, inspection, data.corpus)
    output.check_settings(settings, request.optional_settings(loading, inspection), steps)
    others = {"--steps": steps, "--save-every": asked.save_every}
    require_same_run(ranks, settings | others | {"--eval-data": data.held_out[0].fingerprint})
    if output.finished_steps == steps and _has_result_as_asked(request, loading):
        note(f"The run in {output.folder} has finished its {steps} steps.")
        return _summary(output, steps) if ranks.is_first else None
    length = max(data.corpus.longest, data.held_out[0].longest)
    dtype = getattr(torch, earlier["dtype"]) if earlier else None
    load_plan = plan_load(inspection, Purpose.LOAD, Workload(dtype=dtype, has_gradients=True))
    batch = method.sequences * schedule.batch_size, length, schedule.passes(ranks)
    plan_for = partial(plan_training, load_plan, method, *batch, request.optimizer, ranks)
    plan = plan_as_begun(plan_for, earlier.get("lockstep", 1) if earlier else None, ranks)
    plan = replace(plan, steps=steps, saves=math.ceil(steps / asked.save_every))
    note(plan)
    if earlier and earlier.get("ranks", 1) != ranks.count:
        note(
            f"A step keeps its {schedule.examples} examples, now divided among {ranks.count} ranks."
        )
    output.check_space(plan, inspection.parsed.scratch, asked.keep_checkpoints, ranks.local_count)
    base = _load(load_plan)
    try:
        torch.manual_seed(asked.seed)
        model = apply_method(base, method, runtime_of(base).settings.trainable)
        if method.stored:
            take_over(model, method.stored)
        result = _result_of(model, inspection, data)
        arithmetic = {
            "dtype": plan.dtype,
            "threads": torch.get_num_threads(),
            "started": started.isoformat(),
            "ranks": ranks.count,
            "first_ranks": first_ranks,
            "lockstep": plan.lockstep.passes,
        }
        if ranks.is_first:
            output.begin(settings, arithmetic)
            result.run_dry(output.folder)
        ranks.agree_on(base.device)
        if not ranks.is_first:
            output.begin(settings, arithmetic)
        with noting_signals() as signals:
            reference = _reference_of(request, data, output, settings, plan.dtype, ranks)
            objective = Dpo(request.beta, reference.tables) if reference else TokenMean()
            how = request.optimizer, ranks, plan.lockstep
            loop = Loop(model, base, schedule, objective, lambda: bool(signals), *how)
            groups = groups_of_run(schedule, (data.corpus, data.examples), data.held_out)
            if reference and (missing := reference.missing(groups)):
                score_reference(reference, missing, model, loop, output, signals)
            run_steps(asked, loop, result, data, output, plan, signals)
            if not ranks.is_first:
                return None
            result.save(output.folder)
            output.finish(steps)
    finally:
        api.close(base)
    peak = peak_process_bytes()
    if not output.plot():
        note("For a plot of the loss, install matplotlib.")
    if isinstance(inspection.source, GgufSource):
        note(f"For llama.cpp, write it as a GGUF: {request.command_to_export()}")
    command = request.command_to_try(loading)
    note(f"Done. {peak_memory(peak, api.stats(base))} Try it: {command}")
    return _summary(output, steps) | {"peak_rss_bytes": peak, "plan": asdict(plan)}


def _schedule_of(request: Request, examples: int, ranks: int) -> Schedule:
    """`ranks` is the number that the run began with, which sets the size of a step for good."""
    step, controls, run = request.step, request.controls, request.run
    per_step = step.batch_size * step.accumulate * ranks
    steps = step.steps or math.ceil((run.epochs or 1) * -(-examples // per_step))
    rates = request.lr, controls.weight_decay
    return Schedule(steps, step.batch_size, per_step, *rates, run.seed, controls.curve())


def _load(load_plan: LoadPlan) -> Any:
    """Loads the base alone. `api.start` would give it a stored adapter that is frozen."""
    model = load_model(load_plan, TrainingRunner)
    allow_training(model)
    return model


def _result_of(model: Any, inspection: Inspection, data: TrainingData) -> Result:
    source = Path(data.corpus.source).expanduser()
    ends, files = data.corpus.end_tokens, [source, *source.rglob("*")]
    return Result(model, inspection, inspection.tokenizer, ends, saved_dtype(inspection), files)


def _reference_of(
    request: Request,
    data: TrainingData,
    output: Output,
    settings: dict[str, Any],
    dtype: str,
    ranks: Ranks,
) -> Reference | None:
    """Returns DPO's reference, with what an earlier run of these settings has stored."""
    if not request.method.is_dpo:
        return None
    run = json.dumps(settings | {"dtype": dtype}, sort_keys=True)
    return Reference([data.corpus, data.held_out[0]], output.folder, run, ranks)


def _has_result_as_asked(request: Request, loading: Options) -> bool:
    """Whether the result is saved, in the dtype asked for. If not, a finished run saves again."""
    dtype = parse_dtype(loading.dtype) if request.method.name == "full" else None
    return has_result(request.output) and (dtype is None or is_saved_in(request.output, dtype))


def _summary(output: Output, steps: int) -> dict[str, Any]:
    rows = output.metrics()
    last = {key: value for row in rows for key, value in row.items()}
    tokens = sum(row.get("tokens", 0) for row in rows)
    seconds = sum(row.get("seconds", 0) for row in rows)
    return {
        "output": str(output.folder),
        "steps": steps,
        "loss": last.get("loss"),
        "held_out_loss": last.get("held_out_loss"),
        **{name: value for name, value in last.items() if "reward" in name},
        "tokens_per_second": tokens / seconds if seconds else None,
    }
