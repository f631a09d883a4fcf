"""Drives the steps of `offload finetune`: their checkpoints, evaluations, logs and stops."""

import math
import signal
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from typer import Exit

from offload.base.errors import OffloadError, UsageError
from offload.cli.output import note
from offload.cli.progress import Progress, describe_metrics
from offload.cli.training_data import TrainingData
from offload.cli.training_flags import RunFlags
from offload.training.checkpoint.checkpoints import Checkpoints
from offload.training.loop import Diverged, Loop
from offload.training.output import Output, Unwritten
from offload.training.plan import TrainingPlan
from offload.training.result import Result
from offload.training.steps.dpo_reference import Group, Reference
from offload.training.steps.stopping import Stopped
from offload.training.watch import DriveWatch

_SAVE_SECONDS = 300  # the most work on the reference that a kill loses


def score_reference(
    reference: Reference,
    groups: Sequence[Group],
    model: Any,
    loop: Loop,
    output: Output,
    signals: list[int],
) -> None:
    """Scores the pairs of DPO that an earlier run has not. It must precede any resuming."""
    note(f"Scoring {sum(len(pairs) for _, pairs in groups):,} pairs with the reference model.")
    progress = Progress(0, len(groups), not isinstance(output, Unwritten))
    saved = time.monotonic()
    try:
        for done, group in enumerate(groups, 1):
            start = time.monotonic()
            reference.score(model, group, loop.batches_of)
            progress.advance("Reference", done, time.monotonic() - start)
            if time.monotonic() - saved > _SAVE_SECONDS:
                reference.save()
                saved = time.monotonic()
    except Stopped:
        reference.save()
        raise _stopped(progress, signals) from None
    finally:
        progress.bar.close()
    reference.save()


def run_steps(
    asked: RunFlags,
    loop: Loop,
    result: Result,
    data: TrainingData,
    output: Output,
    plan: TrainingPlan,
    signals: list[int],
) -> None:
    """Runs the steps. It ends with a checkpoint of the last, and the model as it is to be saved."""
    checkpoints = Checkpoints(
        output.checkpoints, result.model, loop.optimizer, keep=asked.keep_checkpoints
    )
    steps = plan.steps or 0
    saved = done = _resume(checkpoints, result, output)
    if done > steps:
        raise UsageError(f"The run in {output.folder} is already at step {done}, past {steps}.")
    output.log_after(done or -1, asked.tensorboard)
    progress = Progress(done, steps, not isinstance(output, Unwritten))
    watch = DriveWatch(plan, result.model)

    def evaluate() -> None:
        if len(data.held_out[1]):
            means = loop.evaluate(*data.held_out)
            output.log(step=done, **{f"held_out_{name}": each for name, each in means.items()})
            loss = means.pop("loss")
            progress.say(f"Held-out loss after {done} steps: {loss:.4f}{describe_metrics(means)}")
            if not math.isfinite(loss):
                raise Diverged(f"The held-out loss is {loss}")

    try:
        if not done:
            evaluate()
        for report in loop.run(data.corpus, data.examples, done):
            done = report.step
            row = asdict(report)
            metrics = row.pop("metrics")
            output.log(**row, **metrics)
            progress.show(report)
            if correction := watch.correction(report.seconds):
                progress.say(correction)
            if done % asked.save_every == 0 and math.isfinite(report.grad_norm):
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
        raise _stopped(progress, signals) from None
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


def _stopped(progress: Progress, signals: list[int]) -> Exit:
    progress.say("Stopped. The same command with --resume goes on.")
    return Exit(128 + next(iter(signals), signal.SIGTERM))


def _resume(checkpoints: Checkpoints, result: Result, output: Output) -> int:
    """Brings the model to the latest step of an earlier run, if there was one, and returns it."""
    if output.latest_checkpoint() and (progress := checkpoints.resume()):
        note(f"Resuming after step {progress['step']}.")
        return progress["step"]
    if step := output.finished_steps:
        note(f"Resuming after step {step} from the saved result, with a new optimizer state.")
        result.restore(output.folder)
    return step
