import pytest
import torch
from torch.nn import functional

from offload.training.token_losses import token_losses

SLICES = [slice(start, start + 32) for start in range(0, 100, 32)]


def operands(tokens=40):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(100, 16, generator=generator)
    hidden = torch.randn(tokens, 16, generator=generator).requires_grad_()
    return weight, hidden, torch.randint(100, (tokens,), generator=generator)


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("cap", [None, 3.0])
def test_losses_and_gradients_are_torchs(is_trained, cap):
    weight, hidden, target = operands()
    factors = torch.linspace(-1, 2, len(target))

    def head(states, rows):
        logits = functional.linear(states, weight[rows])
        return (logits / cap).tanh() * cap if cap else logits

    ours = token_losses(head, SLICES, is_trained, hidden, target, is_linear=not cap)
    theirs = functional.cross_entropy(head(hidden, slice(None)), target, reduction="none")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(e, hidden, factors) for e in (ours, theirs)))


def test_a_frozen_head_computes_each_logit_once_and_needs_no_weight_in_backward():
    weight, hidden, target = operands()
    asked = []

    def head(states, rows):
        asked.append(rows)
        return functional.linear(states, weight[rows])

    token_losses(head, SLICES, False, hidden, target).sum().backward()
    assert asked == SLICES


def test_a_well_predicted_tokens_gradient_is_not_lost_in_bfloat16():
    weight, _, target = operands()
    weight = functional.normalize(weight).bfloat16()
    hidden = (32 * weight[target]).requires_grad_()
    wide = hidden.detach().double().requires_grad_()
    functional.cross_entropy(wide @ weight.double().t(), target, reduction="sum").backward()
    losses = token_losses(lambda x, rows: x @ weight[rows].t(), SLICES, False, hidden, target)
    losses.sum().backward()
    assert losses.median() < 1e-3
    assert ((hidden.grad - wide.grad).norm(dim=1) / wide.grad.norm(dim=1)).max() < 0.2
