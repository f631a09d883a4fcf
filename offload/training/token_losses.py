"""Each token's cross-entropy, from logits that exist only a slice of the vocabulary at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from offload.base.first_order import first_order
from offload.base.sizes import MIB

# Gives the logits of some hidden states for a slice of the vocabulary.
Head = Callable[[torch.Tensor, slice], torch.Tensor]

_BAND_BYTES = 2 * MIB


def token_losses(
    head: Head,
    slices: Sequence[slice],
    is_trained: bool,
    hidden: torch.Tensor,
    target: torch.Tensor,
    is_linear: bool = False,
) -> torch.Tensor:
    """Returns the loss of each row of `hidden`, in float32. The `slices` cover the vocabulary. A
    head that `is_linear` needs no logits in backward, so their gradient overwrites them."""
    if not is_trained and hidden.requires_grad and torch.is_grad_enabled():
        return _FrozenLosses.apply(hidden, target, head, slices)

    def score(hidden: torch.Tensor, rows: slice, known: list[Any]) -> Any:
        return _Scores.apply(head(hidden, rows), target - rows.start, known, is_linear)

    # A trained head's gradient needs the whole softmax, so backward computes each slice again.
    options: Any = {"use_reentrant": False, "preserve_rng_state": False}
    parts = [checkpoint(score, hidden, rows, [], **options) for rows in slices]
    totals, chosen = (torch.stack(each) for each in zip(*parts, strict=True))
    return totals.logsumexp(0) - chosen.sum(0)


class _FrozenLosses(torch.autograd.Function):
    """Finds the hidden states' gradients along with the losses, so no logit is computed twice.

    That gradient is the softmax's mean of the head's rows, less the target's row. The mean is
    summed slice by slice against the highest logit so far. The target stays out of it, since the
    two terms would cancel for a token that is well predicted, and leave only their rounding.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, target: torch.Tensor, head: Head, slices: Sequence[slice]
    ) -> Any:
        tokens = len(hidden)
        highest = hidden.new_full((tokens, 1), -torch.inf, dtype=torch.float32)
        others, chosen = torch.zeros_like(highest), torch.zeros_like(highest)
        of_others = torch.zeros_like(hidden, dtype=torch.float32)
        of_target = torch.zeros_like(hidden)
        for rows in slices:
            # A token whose target is here goes in a second time, to get the target's row alone.
            inside = ((target >= rows.start) & (target < rows.stop)).nonzero()[:, 0]
            columns = target[inside] - rows.start
            inputs = torch.cat([hidden.detach(), hidden.detach()[inside]]).requires_grad_()
            with torch.enable_grad():
                logits = head(inputs, rows)
            chosen[inside, 0] = logits[inside, columns].float()
            factors, earlier = torch.empty_like(logits), highest.clone()
            sums = _exponentiate(logits[:tokens], target - rows.start, highest, factors[:tokens])
            factors[tokens:].zero_().scatter_(1, columns[:, None], 1)
            (found,) = torch.autograd.grad(logits, inputs, factors)
            shrinking = earlier.sub_(highest).exp_()
            others.mul_(shrinking).add_(sums)
            of_others.mul_(shrinking).add_(found[:tokens])
            of_target[inside] = found[tokens:]
            del logits, factors
        total = others + (chosen - highest).exp()
        ctx.save_for_backward(of_others.addcmul_(of_target, others, value=-1).div_(total))
        return (highest - chosen + total.log())[:, 0]

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.saved_tensors[0] * gradient[:, None], None, None, None


def _exponentiate(
    logits: torch.Tensor, target: torch.Tensor, highest: torch.Tensor, out: torch.Tensor
) -> torch.Tensor:
    """Raises `highest` to the logits, writes e^(logits - highest) with a zero for each target that
    lies among them, and returns the sums of that."""
    is_outside = ((target < 0) | (target >= logits.shape[1]))[:, None]
    wholes = logits, out, highest, target.clamp(0, logits.shape[1] - 1)[:, None], is_outside
    sums = []
    for own, written, most, columns, keeps in zip(
        *(each.split(_band(logits)) for each in wholes), strict=True
    ):
        wide = own.to(torch.float32, copy=True)
        torch.maximum(most, wide.amax(1, keepdim=True), out=most)
        wide.sub_(most).exp_()
        wide.scatter_(1, columns, wide.gather(1, columns) * keeps)
        sums.append(wide.sum(1, keepdim=True))
        written.copy_(wide)
    return torch.cat(sums)


class _Scores(torch.autograd.Function):
    """Gives a vocabulary slice's log-sum-exp, and the target's logit if it lies in the slice."""

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, target: torch.Tensor, known: list[Any], overwrites: bool
    ) -> Any:
        """`known` keeps the log-sum-exp for when the slice is recomputed."""
        ctx.is_inside = (target >= 0) & (target < logits.shape[1])
        ctx.columns = target.clamp(0, logits.shape[1] - 1)[:, None]
        chosen = logits.gather(1, ctx.columns)[:, 0].float() * ctx.is_inside
        if not known:
            known.append(torch.cat([_log_sum_exp(each) for each in logits.split(_band(logits))]))
        ctx.totals, ctx.overwrites = known[0], overwrites
        ctx.save_for_backward(logits)
        return known[0][:, 0].clone(), chosen

    @staticmethod
    @first_order
    def backward(ctx: Any, of_total: torch.Tensor, of_chosen: torch.Tensor) -> Any:
        (logits,) = ctx.saved_tensors
        gradient = logits.detach() if ctx.overwrites else torch.empty_like(logits)
        of_chosen = of_chosen * ctx.is_inside
        wholes = logits, gradient, ctx.totals, ctx.columns, of_total[:, None], of_chosen[:, None]
        bands = (each.split(_band(logits)) for each in wholes)
        for own, out, totals, columns, factors, added in zip(*bands, strict=True):
            wide = own.to(torch.float32, copy=True).sub_(totals).exp_()
            out.copy_(wide.mul_(factors).scatter_add_(1, columns, added))
        return gradient, None, None, None


def _band(logits: torch.Tensor) -> int:
    """Returns how many tokens to widen at a time: on a CPU, few enough to stay in its cache."""
    return max(1, _BAND_BYTES // (4 * logits.shape[1]) if logits.is_cpu else len(logits))


def _log_sum_exp(logits: torch.Tensor) -> torch.Tensor:
    wide = logits.to(torch.float32, copy=True)
    most = wide.amax(1, keepdim=True)
    return wide.sub_(most).exp_().sum(1, keepdim=True).log_().add_(most)
