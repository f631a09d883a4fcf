"""Direct preference optimization (Rafailov et al., 2023), with its sigmoid loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from offload.training.data.corpus import IGNORED, Corpus
from offload.training.steps.batches import MicroBatch
from offload.training.steps.objectives import Loss


class Dpo:
    """Raises each chosen answer's log-probability over the rejected one's, against a reference."""

    metrics: tuple[str, ...] = ("reward_accuracy", "reward_margin")
    has_dropout = False  # It would set the model apart from the reference by chance.

    def __init__(self, beta: float, reference: Mapping[Corpus, torch.Tensor]) -> None:
        """`reference` has the two log-probabilities of each pair, by the time that it is used."""
        self._beta, self._reference = beta, reference

    def weight(self, batch: MicroBatch) -> int:
        return len(batch.examples)

    def loss(self, model: Any, batch: MicroBatch, options: dict[str, Any]) -> Loss:
        own, out = log_probabilities(model, batch, options)
        reference = self._reference[batch.corpus][list(batch.examples)].to(own.device)
        chosen, rejected = (own - reference).unbind(1)
        margins = self._beta * (chosen - rejected)
        loss = -functional.logsigmoid(margins).mean()
        if options.get("output_router_logits") and (balance := out.get("aux_loss")) is not None:
            loss = loss + model.config.router_aux_loss_coef * balance
        return Loss(loss, ((margins > 0).float().mean().item(), margins.mean().item()))


def log_probabilities(
    model: Any, batch: MicroBatch, options: dict[str, Any]
) -> tuple[torch.Tensor, Any]:
    """Returns a row for each pair, with the sums over its chosen and its rejected scored tokens,
    and the model's output."""
    labels = batch.inputs["labels"]
    # Labels make the logits lazy. With none scored, the model's own loss costs nothing.
    out = model(**batch.inputs | {"labels": torch.full_like(labels, IGNORED)}, **options)
    logits = out.logits.float()
    following = functional.pad(labels[:, 1:], (0, 1), value=IGNORED).to(logits.device)
    flat = logits.view(-1, logits.shape[-1])
    losses = functional.cross_entropy(flat, following.view(-1), reduction="none")
    return -batch.sum_by_sequence(losses.view_as(following)).view(-1, 2), out
