"""The length of a fine-tuning run, the size of its steps, and their learning rates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from offload.base.errors import UsageError
from offload.training.ranks import Ranks

_WARM_UP_PART = 20  # By default, one step in this many belongs to the warm-up.
# Each gives how much of the fall to the last rate is still to come, after so many steps of so many.
_DECAYS: dict[str, Callable[[int, int], float]] = {
    "cosine": lambda done, steps: (1 + math.cos(math.pi * done / steps)) / 2,
    "linear": lambda done, steps: 1 - done / steps,
    "constant": lambda done, steps: 1.0,
}


@dataclass(frozen=True)
class RateCurve:
    """How the learning rate changes: a linear warm-up, and then a decay."""

    decay: str = "cosine"
    warmup_steps: int | None = None
    warmup_ratio: float | None = None
    min_ratio: float = 0.1  # the last rate, as a part of the highest

    def __post_init__(self) -> None:
        if self.decay not in _DECAYS:
            raise UsageError(f"--lr-scheduler takes {', '.join(_DECAYS)}, not {self.decay!r}.")

    def at(self, step: int, steps: int) -> float:
        """Returns a step's part of the highest rate. Steps count from 1."""
        peak = self._peak(steps)
        if step <= peak:
            return step / peak
        left = _DECAYS[self.decay](step - peak, steps - peak)
        return self.min_ratio + (1 - self.min_ratio) * left

    def _peak(self, steps: int) -> int:
        """Returns the first step that has the highest rate."""
        if self.warmup_steps is not None:
            return max(1, self.warmup_steps)
        if self.warmup_ratio is not None:
            return max(1, math.ceil(self.warmup_ratio * steps))
        return steps // _WARM_UP_PART + 1


@dataclass(frozen=True)
class Schedule:
    """The length of a run, the size of its steps, and its optimizer's settings."""

    steps: int
    batch_size: int
    examples: int  # examples in one step, over all ranks
    lr: float
    weight_decay: float
    seed: int
    curve: RateCurve = field(default_factory=RateCurve)

    def passes(self, ranks: Ranks) -> int:
        """Returns how many forward passes each rank makes in a step."""
        return -(-self.examples // (ranks.count * self.batch_size))

    def rate_at(self, step: int) -> float:
        return self.lr * self.curve.at(step, self.steps)
