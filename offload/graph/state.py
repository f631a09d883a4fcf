"""What all the fused blocks of one model share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from offload.activations.budget import ActivationBudget
from offload.activations.context import context_limit, position_limit
from offload.graph.executor import Executor
from offload.graph.steps import Recording
from offload.kernels.isa import Isa
from offload.layers.attention import OwnAttention

_FARTHEST_POSITION = 2**15


class Target(NamedTuple):
    """Where a model's recordings run."""

    device: torch.device
    isa: Isa
    activation_budget: ActivationBudget
    make_executor: Callable[[Recording, torch.Tensor], Executor]  # The tensor is its arena.


class FusionState:
    """The decoding step that is running, and the arena that holds its buffers."""

    def __init__(self, model: Any, target: Target) -> None:
        self.model, self.target = model, target
        self.attention = OwnAttention(model, target.isa, target.activation_budget)
        limits = position_limit(model), context_limit(model.config), _FARTHEST_POSITION
        self.positions = min(filter(None, limits))
        self.epoch = 0  # It rises with each of the user's calls, and each weight that changes.
        self.batch = self.steps = 0
        self.is_busy = False  # While it is set, a module that a step or a dry run calls is unfused.
        self.arena: torch.Tensor | None = None

    def begin_step(self, batch: int, epoch: int) -> None:
        self.batch, self.epoch, self.is_busy = batch, epoch, False
        self.steps += 1

    def enter_block(self) -> None:
        self.is_busy = True

    def leave_block(self) -> None:
        self.is_busy = False

    def drop_arena(self) -> None:
        self.arena = None

    def make_executor(self, recording: Recording) -> Executor:
        if self.arena is None or len(self.arena) < recording.arena_bytes:
            with torch.inference_mode(False):
                nbytes = max(recording.arena_bytes, 1)
                self.arena = torch.zeros(nbytes, dtype=torch.uint8, device=self.target.device)
        return self.target.make_executor(recording, self.arena)
