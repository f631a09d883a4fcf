"""A run of `offload finetune`, from its checks to its result."""

import math
import os
import shlex
import signal
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from typer import Exit

from offload import api
from offload.base.errors import OffloadError, UsageError
from offload.cli import flags
from offload.cli.groups import open_model
from offload.cli.launching import own_share, require_same_run, take_own_gpu
from offload.cli.output import note, peak_memory, without_notes
from offload.cli.progress import Progress
from offload.cli.signals import noting_signals
from offload.cli.training_data import DataRequest, TrainingData, read_data
from offload.config import Effect, Options
from offload.engine.runtime import runtime_of
from offload.loading.architecture import parse_dtype
from offload.loading.inspection import Inspection
from offload.loading.planning import Purpose, Workload, plan_load
from offload.machine.description import Machine
from offload.machine.system import peak_process_bytes
from offload.training.adapters import require_peft
from offload.training.checkpoint.checkpoints import Checkpoints
from offload.training.checkpoint.file import checksum
from offload.training.data.corpus import Corpus
from offload.training.loop import Diverged, Loop, Stopped
from offload.training.methods import Method, apply_method
from offload.training.optimizers.choice import Choice
from offload.training.output import Output, Unwritten
from offload.training.plan import TrainingPlan, plan_training, saved_dtype
from offload.training.ranks import Ranks
from offload.training.result import Result, has_result, is_saved_in
from offload.training.steps.objectives import TokenMean
from offload.training.steps.schedule import Schedule
from offload.training.watch import DriveWatch

# A resumed run may change these load options. A finished one saves again in another --dtype.
_FREE_ON_RESUMING = ("dtype", "trust_remote_code")


@dataclass(frozen=True)
class Request:
    """The flags of `offload finetune`, other than those of loading."""

    model: str
    data: DataRequest
    output: Path
    method: Method
    optimizer: Choice
    training: flags.TrainingFlags

    @property
    def lr(self) -> float:
        return self.training.lr or self.method.learning_rate


def open_for_training(
    model: str,
    loading: Options,
    method: Method,
    optimizer: Choice | None = None,
    machine: Machine | None = None,
) -> Inspection:
    """Inspects a model as the method needs it, and imports what the plan must count."""
    if optimizer:
        optimizer.prepare()
    if method.name != "full":
        require_peft()
    inspection = open_model(model, replace(loading, train=method.name == "full"), machine)
    inspection.require_text_model()
    if inspection.config.is_encoder_decoder:
        raise UsageError(f"{model} has an encoder. Train it in Python, with offload.load.")
    if method.name == "qlora" and not (inspection.quant_types or loading.quantize):
        return open_model(model, replace(loading, quantize="nf4"), machine)
    return inspection


def run_finetuning(request: Request, loading: Options) -> dict[str, Any] | None:
    """Trains and saves a model. The first rank returns a summary, and the others None."""
    ranks, folder, resumes = Ranks.of_launcher(), request.output, request.training.resume
    try:
        with (
            ranks.joined(request.training.rank_timeout, take_own_gpu(ranks, loading)),
            closing(Output(folder, resumes) if ranks.is_first else Unwritten(folder)) as output,
            nullcontext() if ranks.is_first else without_notes(),
        ):
            output.record = ranks.gather(output.record)[0]
            return _run(request, loading, output, ranks)
    except OSError as error:
        place = error.filename or request.output
        raise OffloadError(f"Cannot write to {place}: {error.strerror or error}.") from error


def _run(request: Request, loading: Options, output: Output, ranks: Ranks) -> dict[str, Any] | None:
    asked = request.training
    checksum(b"")  # every run ends with a checkpoint, so what that needs must be installed
    # A resumed run keeps what its rounding depends on, and the date that its chats mention.
    earlier = output.record.get("arithmetic", {})
    if earlier and earlier.get("ranks", 1) == ranks.count and not loading.threads:
        loading = replace(loading, threads=min(earlier["threads"], os.cpu_count() or 1))
    loading = own_share(ranks, loading)
    inspection = open_for_training(request.model, loading, request.method, request.optimizer)
    own_start = earlier.get("started", datetime.now().isoformat())
    started = datetime.fromisoformat(ranks.gather(own_start)[0])
    resumed = output.record.get("settings", {}).get("data", [None])[0]
    data = read_data(request.data, inspection, started, resumed)
    first_ranks = earlier.get("first_ranks", 1 if earlier else ranks.count)
    per_step = asked.batch_size * asked.accumulate * first_ranks
    steps = asked.steps or math.ceil((asked.epochs or 1) * -(-len(data.examples) // per_step))
    schedule = Schedule(
        steps, asked.batch_size, per_step, request.lr, asked.weight_decay, asked.seed
    )
    settings = _settings(request, loading, inspection, data.corpus)
    output.check_settings(settings, _changing_flags(loading), steps)
    others = {"--steps": steps, "--save-every": asked.save_every}
    require_same_run(ranks, settings | others | {"--eval-data": data.held_out[0].fingerprint})
    if output.finished_steps == steps and _has_result_as_asked(request, loading):
        note(f"The run in {output.folder} has finished its {steps} steps.")
        return _summary(output, steps) if ranks.is_first else None
    length = max(data.corpus.longest, data.held_out[0].longest)
    dtype = getattr(torch, earlier["dtype"]) if earlier else None
    load_plan = plan_load(inspection, Purpose.LOAD, Workload(dtype=dtype, has_gradients=True))
    batch = asked.batch_size, length, schedule.passes(ranks)
    plan = plan_training(load_plan, request.method, *batch, request.optimizer, ranks)
    plan = replace(plan, steps=steps, saves=math.ceil(steps / asked.save_every))
    note(plan)
    if earlier and earlier.get("ranks", 1) != ranks.count:
        note(f"A step keeps its {per_step} examples, now divided among {ranks.count} ranks.")
    output.check_space(plan, inspection.parsed.scratch, asked.keep_checkpoints, ranks.local_count)
    base = api.start(load_plan)
    try:
        torch.manual_seed(asked.seed)
        model = apply_method(base, request.method, runtime_of(base).settings.trainable)
        end_tokens = data.corpus.end_tokens
        source = Path(request.data.data).expanduser()
        files = [source, *source.rglob("*")]
        result = Result(
            model, inspection, inspection.tokenizer, end_tokens, saved_dtype(inspection), files
        )
        arithmetic = {
            "dtype": plan.dtype,
            "threads": torch.get_num_threads(),
            "started": started.isoformat(),
            "ranks": ranks.count,
            "first_ranks": first_ranks,
        }
        if ranks.is_first:
            output.begin(settings, arithmetic)
            result.run_dry(output.folder)
        ranks.agree_on(base.device)
        if not ranks.is_first:
            output.begin(settings, arithmetic)
        with noting_signals() as signals:
            loop = Loop(
                model, base, schedule, TokenMean(), lambda: bool(signals), request.optimizer, ranks
            )
            _train(request, loop, result, data, output, plan, signals)
            if not ranks.is_first:
                return None
            result.save(output.folder)
            output.finish(steps)
    finally:
        api.close(base)
    peak = peak_process_bytes()
    if not output.plot():
        note("For a plot of the loss, install matplotlib.")
    command = _command_to_try(request, loading)
    note(f"Done. {peak_memory(peak, api.stats(base))} Try it: {command}")
    return _summary(output, steps) | {"peak_rss_bytes": peak, "plan": asdict(plan)}


def _has_result_as_asked(request: Request, loading: Options) -> bool:
    """Whether the result is saved, in the dtype asked for. If not, a finished run saves again."""
    dtype = parse_dtype(loading.dtype) if request.method.name == "full" else None
    return has_result(request.output) and (dtype is None or is_saved_in(request.output, dtype))


def _settings(
    request: Request, loading: Options, inspection: Inspection, corpus: Corpus
) -> dict[str, Any]:
    """Returns the settings that a resumed run must share."""
    asked = request.training
    return {
        "model": inspection.checkpoint.fingerprint(),
        "--method": request.method.name,
        "--lora-rank": request.method.rank,
        "--optimizer": request.optimizer.name,
        "--optimizer-rank": request.optimizer.is_projected and request.optimizer.rank,
        "--batch-size": asked.batch_size,
        "--accumulate": asked.accumulate,
        "--lr": request.lr,
        "--weight-decay": asked.weight_decay,
        **_changing_flags(loading),
        "--seq-len": asked.seq_len,
        "--seed": asked.seed,
        "data": [corpus.fingerprint, bool(asked.eval_data)],
    }


def _changing_flags(loading: Options) -> dict[str, Any]:
    """Returns the options of loading that were given and that change what a run learns."""
    changing = loading.given(Effect.CHANGED)
    return {flags.name_of(k): v for k, v in changing.items() if k not in _FREE_ON_RESUMING}


def _train(
    request: Request,
    loop: Loop,
    result: Result,
    data: TrainingData,
    output: Output,
    plan: TrainingPlan,
    signals: list[int],
) -> None:
    """Runs the steps. It ends with a checkpoint of the last, and the model as it is to be saved."""
    checkpoints = Checkpoints(
        output.checkpoints, result.model, loop.optimizer, keep=request.training.keep_checkpoints
    )
    steps = plan.steps or 0
    saved = done = _resume(checkpoints, result, output)
    if done > steps:
        raise UsageError(f"The run in {output.folder} is already at step {done}, past {steps}.")
    output.forget_metrics_after(done or -1)
    progress = Progress(done, steps, not isinstance(output, Unwritten))
    watch = DriveWatch(plan, result.model)

    def evaluate() -> None:
        if len(data.held_out[1]):
            loss = loop.evaluate(*data.held_out)["loss"]
            output.log(step=done, held_out_loss=loss)
            progress.say(f"Held-out loss after {done} steps: {loss:.4f}")
            if not math.isfinite(loss):
                raise Diverged(f"The held-out loss is {loss}")

    try:
        if not done:
            evaluate()
        for report in loop.run(data.corpus, data.examples, done):
            done = report.step
            row = asdict(report)
            output.log(**row.pop("metrics"), **row)
            progress.show(report)
            if correction := watch.correction(report.seconds):
                progress.say(correction)
            if done % request.training.save_every == 0 and math.isfinite(report.grad_norm):
                saved = done
                checkpoints.save(done)
                if done < steps:
                    evaluate()
        if done != saved:
            saved = done
            checkpoints.save(done)
        checkpoints.wait()
        result.become_as_saved()
        evaluate()
    except Stopped:
        loop.optimizer.zero_grad()
        progress.say(f"Saving step {done}. A second Ctrl-C leaves at once.")
        if done != saved:
            checkpoints.save(done)
        checkpoints.wait()
        progress.say("Stopped. The same command with --resume goes on.")
        raise Exit(128 + next(iter(signals), signal.SIGTERM)) from None
    except Diverged as error:
        if saved == steps:
            output.discard_checkpoint(steps)
        raise OffloadError(f"{error}. Start again, with a lower --lr.") from None
    except OffloadError as error:
        if latest := output.latest_checkpoint():
            raise OffloadError(f"{error} With --resume, the run goes on from {latest}.") from error
        raise
    finally:
        progress.bar.close()


def _resume(checkpoints: Checkpoints, result: Result, output: Output) -> int:
    """Brings the model to the latest step of an earlier run, if there was one, and returns it."""
    if output.latest_checkpoint() and (progress := checkpoints.resume()):
        note(f"Resuming after step {progress['step']}.")
        return progress["step"]
    if step := output.finished_steps:
        note(f"Resuming after step {step} from the saved result, with a new optimizer state.")
        result.restore(output.folder)
    return step


def _command_to_try(request: Request, loading: Options) -> str:
    """Returns a command that runs the result. An adapter records its base's quantization."""
    folder = str(request.output)
    words = [f"./{folder}" if folder.startswith("-") else folder]
    if request.method.name != "full":
        words = [request.model, "--adapter", *words]
        for name in ("revision", "config"):
            if value := getattr(loading, name):
                words += [f"--{name}", value]
    if variables := request.data.chat.chat_template_kwargs:
        words += ["--chat-template-kwargs", variables]
    if loading.trust_remote_code:
        words.append("--trust-remote-code")
    return shlex.join(["offload", "run", *words])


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
        "tokens_per_second": tokens / seconds if seconds else None,
    }
