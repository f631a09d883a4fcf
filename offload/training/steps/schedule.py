"""The length of a fine-tuning run, the size of its steps, and their learning rates."""

import math
from dataclasses import dataclass

from offload.training.ranks import Ranks

_WARM_UP_PART = 20  # One step in this many belongs to the warm-up.
_LAST_RATE = 0.1  # the last learning rate, as a part of the highest


@dataclass(frozen=True)
class Schedule:
    """The length of a run, the size of its steps, and its optimizer's settings."""

    steps: int
    batch_size: int
    examples: int  # examples in one step, over all ranks
    lr: float
    weight_decay: float
    seed: int

    def passes(self, ranks: Ranks) -> int:
        """Returns how many forward passes each rank makes in a step."""
        return -(-self.examples // (ranks.count * self.batch_size))

    def rate_at(self, step: int) -> float:
        """Returns a step's learning rate: a linear warm-up, and then a cosine."""
        warm_up = self.steps // _WARM_UP_PART + 1
        if step <= warm_up:
            return self.lr * (step / warm_up)
        cosine = (1 + math.cos(math.pi * (step - warm_up) / (self.steps - warm_up))) / 2
        return self.lr * (_LAST_RATE + (1 - _LAST_RATE) * cosine)
