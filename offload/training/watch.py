"""Corrects a plan from the drive's rate in the run, which falls when an SSD's cache is full."""

from dataclasses import replace
from typing import Any

from offload.engine.runtime import runtime_of
from offload.training.plan import TrainingPlan

_LEAST_SECONDS = 30  # of steps that are looked at together
_WORTH_SAYING = 1.25


class DriveWatch:
    def __init__(self, plan: TrainingPlan, model: Any) -> None:
        self._plan, self._runtime = plan, runtime_of(model)
        self._before, self._seconds, self._steps = self._runtime.stats(), 0.0, 0

    def correction(self, step_seconds: float) -> str | None:
        """Called after each step. Says something when the prediction no longer holds."""
        self._seconds, self._steps = self._seconds + step_seconds, self._steps + 1
        if self._seconds < _LEAST_SECONDS or self._steps < 2:
            return None
        old, before, now = self._plan, self._before, self._runtime.stats()
        self._before, self._seconds, self._steps = now, 0.0, 0
        written, busy = (
            now.bytes_written - before.bytes_written,
            now.read_seconds - before.read_seconds,
        )
        reading = (now.bytes_read - before.bytes_read) / old.read_rate if old.read_rate else 0
        if not written or busy <= reading:
            return None
        new = replace(old, write_rate=written / (busy - reading))
        if 1 / _WORTH_SAYING < new.step_seconds / old.step_seconds < _WORTH_SAYING:
            return None
        self._plan = new
        advice = f" {new.advice}" * (new.bottleneck == "drive")
        return (
            f"The drive sustains writes of {(new.write_rate or 0) / 1e9:.2f} GB/s, so a step "
            f"should take {new.step_seconds:.3g} s, not {old.step_seconds:.3g}.{advice}"
        )
