"""Corrects a plan from the drive's rate in the run, which falls when an SSD's cache is full."""

from dataclasses import replace
from typing import Any

from offload.engine.runtime import runtime_of
from offload.training.plan import TrainingPlan

_LEAST_SECONDS = 30  # Steps are looked at together until they have taken this long.
_WORTH_SAYING = 1.25  # the factor by which a prediction must change to be reported


class DriveWatch:
    """Compares the rate of the drive's writes in a run with the plan's."""

    def __init__(self, plan: TrainingPlan, model: Any) -> None:
        self._plan, self._runtime = plan, runtime_of(model)
        self._before, self._seconds, self._steps = self._runtime.stats(), 0.0, 0

    def correction(self, step_seconds: float) -> str | None:
        """Notes a step, and returns a message if the predicted time no longer holds."""
        self._seconds += step_seconds
        self._steps += 1
        if self._seconds < _LEAST_SECONDS or self._steps < 2:
            return None
        old, before, now = self._plan, self._before, self._runtime.stats()
        self._before, self._seconds, self._steps = now, 0.0, 0
        written = now.bytes_written - before.bytes_written
        busy = now.read_seconds - before.read_seconds
        reading = (now.bytes_read - before.bytes_read) / old.read_rate if old.read_rate else 0
        if not written or busy <= reading:
            return None
        new = replace(old, write_rate=written / (busy - reading))
        if 1 / _WORTH_SAYING < new.step_seconds / old.step_seconds < _WORTH_SAYING:
            return None
        self._plan = new
        advice = f" {new.advice}" if new.bottleneck == "drive" else ""
        return (
            f"The drive sustains writes of {(new.write_rate or 0) / 1e9:.2f} GB/s, so a step "
            f"should take {new.step_seconds:.3g} s, not {old.step_seconds:.3g}.{advice}"
        )
