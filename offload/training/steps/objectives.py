"""What a fine-tuning run minimizes."""

from typing import Any, NamedTuple, Protocol

import torch

from offload.training.data.corpus import scored_tokens
from offload.training.steps.batches import MicroBatch


class Loss(NamedTuple):
    """The means over one micro-batch."""

    value: torch.Tensor
    metrics: tuple[float, ...] = ()  # in the order of the objective's `metrics`


class Objective(Protocol):
    """A loss that is a weighted mean over micro-batches."""

    metrics: tuple[str, ...]  # the names of further means, which are only reported
    has_dropout: bool  # whether the model is in its training mode

    def weight(self, batch: MicroBatch) -> int:
        """Returns the number of terms in the batch's mean."""
        ...

    def loss(self, model: Any, batch: MicroBatch, options: dict[str, Any]) -> Loss:
        """Calls the model once, with the batch's inputs and `options`. Other micro-batches may run
        within that call, so nothing about the model may be switched around it."""
        ...


class TokenMean:
    """The model's own loss, which is the mean cross-entropy of the scored tokens."""

    metrics: tuple[str, ...] = ()
    has_dropout = True

    def weight(self, batch: MicroBatch) -> int:
        return scored_tokens(batch.inputs)

    def loss(self, model: Any, batch: MicroBatch, options: dict[str, Any]) -> Loss:
        return Loss(model(**batch.inputs, **options).loss)
