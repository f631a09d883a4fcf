"""Each target token's log-probability, and the statistics of the logits that trainers report.

The head is taken a slice of the vocabulary at a time, in backward too, so neither the logits nor
the head's gradient are ever whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from offload.base.first_order import first_order
from offload.engine.runtime import open_runtime_with
from offload.integrations.trl_loss import HeadCall, Scorer, TokenScores
from offload.tensor.offloaded import OffloadedTensor
from offload.training import logits

_MOST_TOKENS = 2048  # that are scored at once
_NARROWING = 4  # A slice is so many times narrower than a plain loss's, which makes fewer copies.
_COPIES = 12  # of a slice of logits, with the heap's holes


def _score_tokens(call: HeadCall) -> TokenScores | None:
    """Returns the scores, or None unless the head is offloaded."""
    if not _claim(call.weight, call.hidden, min(len(call.hidden), _MOST_TOKENS), 0):
        return None
    kind = call.hidden.device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    head = _Head(call.weight, call.scale, call.softcap, call.temperature, autocast)
    parts = [
        _Scoring.apply(hidden, call.weight, call.bias, targets, head, call.wanted)
        for hidden, targets in zip(
            call.hidden.split(_MOST_TOKENS), call.targets.split(_MOST_TOKENS), strict=True
        )
    ]
    columns = zip(*parts, strict=True)
    return TokenScores(*(None if each[0] is None else torch.cat(each) for each in columns))


def _rows_for_own_loss(weight: torch.Tensor, hidden: torch.Tensor) -> int | None:
    """Claims a trainer's own loss, which makes the head's gradient whole. Returns how many rows it
    may take at a time, or None unless the head is offloaded."""
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    gradient = weight.numel() * (4 + weight.itemsize % 4) if is_trained else 0
    tokens = max(hidden.shape[:-1].numel(), hidden.shape[-1])
    return _slice_rows(tokens) if _claim(weight, hidden, tokens, gradient) else None


def _slice_rows(tokens: int) -> int:
    return logits.slice_rows(tokens) // _NARROWING


def _claim(weight: torch.Tensor, hidden: torch.Tensor, tokens: int, besides: int) -> bool:
    if not isinstance(weight, OffloadedTensor):
        return False
    if runtime := open_runtime_with(weight.offloaded_storage.context):
        elements = _COPIES * tokens * min(len(weight), _slice_rows(tokens)) + 4 * hidden.numel()
        purpose = f"The loss of {hidden.shape[:-1].numel()} tokens"
        runtime.parts.activation_budget.claim_more(purpose, 4 * elements + besides)
    return True


@dataclass(frozen=True)
class _Head:
    """An output head, and what is done to its logits."""

    weight: torch.Tensor
    scale: float
    softcap: float | None
    temperature: float
    autocast: torch.dtype | None

    def slices(self, tokens: int) -> Iterator[slice]:
        step = _slice_rows(tokens)
        return (slice(start, start + step) for start in range(0, len(self.weight), step))

    def logits(self, hidden: torch.Tensor, bias: Any, rows: slice) -> torch.Tensor:
        """Returns these columns in float32."""
        hidden = hidden.to(self.autocast or self.weight.dtype)
        with torch.autocast(hidden.device.type, self.autocast, self.autocast is not None):
            out = functional.linear(hidden, self.weight[rows], None if bias is None else bias[rows])
        out = out.float()
        if self.softcap is not None:
            return (out * (self.scale / self.softcap)).tanh() * (self.softcap / self.temperature)
        return out if self.scale == self.temperature else out * (self.scale / self.temperature)


def _places(targets: torch.Tensor, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the tokens whose targets lie in this slice, and the targets' columns in it."""
    tokens = ((targets >= rows.start) & (targets < rows.stop)).nonzero()[:, 0]
    return tokens, targets[tokens] - rows.start


class _Scoring(torch.autograd.Function):
    """Gives the fields of `TokenScores`, of which the first two have gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        head: _Head,
        wanted: tuple[str, ...],
    ) -> Any:
        # The first three sums are over exp(logit - most). `others` leaves the target out, so that
        # its log-probability stays exact where the probability rounds to 1.
        others, weighted, squares, total, chosen = torch.zeros(5, len(hidden), device=hidden.device)
        most, best = torch.full_like(chosen, -torch.inf), torch.zeros_like(targets)
        for rows in head.slices(len(hidden)):
            values, places = head.logits(hidden, bias, rows), _places(targets, rows)
            chosen[places[0]] = values[places]
            if "is_top1" in wanted:
                highest, columns = values.max(1)
                best = (columns + rows.start).where(highest > most, best)
            else:
                highest = values.amax(1)
            if "mean_logits" in wanted:
                total += values.sum(1)
            earlier, most = most, most.maximum(highest)
            factor, powers = (earlier - most).exp(), (values - most[:, None]).exp_()
            if "entropy" in wanted:
                weighted = weighted * factor + values.mul_(powers).sum(1)
            if "log_sum_sq_probs" in wanted:
                squares = squares * factor.square() + powers.square().sum(1)
            powers[places] = 0
            others = others * factor + powers.sum(1)
        sums = others + (chosen - most).exp()
        log_sums = most + sums.log()
        scores = TokenScores(
            log_probs=-functional.softplus(most - chosen + others.log()),
            entropy=log_sums - weighted / sums,
            log_sum_sq_probs=squares.log() - 2 * sums.log(),
            mean_logits=total / len(weight),
            is_top1=best == targets,
        )
        ctx.head = head
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, bias, targets, log_sums, *scores[:2])
        named = scores._asdict().items()
        kept = [each if name in {*wanted, "log_probs"} else None for name, each in named]
        ctx.mark_non_differentiable(*(each for each in kept[2:] if each is not None))
        return tuple(kept)

    @staticmethod
    @first_order
    def backward(ctx: Any, of_log_probs: Any, of_entropy: Any, *_: object) -> Any:
        hidden, bias, targets, log_sums, log_probs, entropy = ctx.saved_tensors
        if of_log_probs is None:
            of_log_probs = torch.zeros_like(log_probs)
        of_targets = -of_log_probs * log_probs.expm1()
        # The slices' gradients are summed in float32.
        hidden = hidden.detach().float().requires_grad_()
        bias = bias if bias is None else bias.detach().requires_grad_(ctx.needs_input_grad[2])
        for rows in ctx.head.slices(len(hidden)):
            with torch.enable_grad():
                values = ctx.head.logits(hidden, bias, rows)
            places, logs = _places(targets, rows), values.detach() - log_sums[:, None]
            chances = logs.exp()
            gradient = chances * -of_log_probs[:, None]
            gradient[places] = of_targets[places[0]]
            if of_entropy is not None:
                gradient -= logs.add_(entropy[:, None]).mul_(chances).mul_(of_entropy[:, None])
            del logs, chances
            values.backward(gradient)  # A trained head's gradient goes to its pages.
        return hidden.grad, None, None if bias is None else bias.grad, None, None, None


SCORER = Scorer(_score_tokens, _rows_for_own_loss)
