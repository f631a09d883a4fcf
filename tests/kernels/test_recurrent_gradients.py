"""The gradients of recurrent layers' kernels, against autograd on their definitions in float64."""

import random
from functools import partial

import pytest
import torch
from support.recurrences import (
    TRAINED_DRAWS,
    by_definition,
    by_kernels,
    draw_trained,
    with_gradients,
)

from offload.base.errors import UsageError
from offload.kernels import recurrent, recurrent_gradients
from offload.kernels.isa import available_isas, choose_isa


def long_delta_rule(tokens, log_decay):
    query, key, value = torch.randn(3, 1, tokens, 2, 16)
    decays, strengths = log_decay * (1 + torch.rand(1, tokens, 2, 1)), torch.rand(1, tokens, 2)
    return recurrent.delta_rule(query, key, value, decays, strengths, None, True)


def assert_close(found, expected, allowed, name=""):
    for index, (own, wanted) in enumerate(zip(found, expected, strict=True)):
        assert (own.double() - wanted).norm() <= allowed * wanted.double().norm(), (name, index)


@pytest.mark.parametrize("draw", TRAINED_DRAWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_isa_matches_the_definition(draw, dtype, monkeypatch):
    rng, allowed = random.Random(0), 5e-5 if dtype is torch.float32 else 8e-3
    torch.manual_seed(0)
    for _ in range(16):
        monkeypatch.setattr(recurrent_gradients, "SPAN_TOKENS", rng.choice([20, 192]))
        expected = with_gradients(call := draw_trained(draw, rng, dtype), by_definition)
        for name in available_isas()[1:]:
            found = with_gradients(call, partial(by_kernels, choose_isa(name)))
            assert_close(found, expected, allowed, name)


@pytest.mark.parametrize("log_decay", [-1e-3, -15.0], ids=["weak", "strong"])
def test_several_spans_keep_their_precision_under_any_decay(log_decay):
    call = long_delta_rule(2 * recurrent_gradients.SPAN_TOKENS + 7, log_decay)
    found = with_gradients(call, partial(by_kernels, choose_isa()))
    assert_close(found, with_gradients(call, by_definition), 2e-5)


@pytest.mark.parametrize("draw", TRAINED_DRAWS)
def test_the_threads_do_not_change_the_gradients(draw, monkeypatch):
    rng, run = random.Random(1), partial(by_kernels, choose_isa())
    for _ in range(10):
        call, results = draw_trained(draw, rng, torch.float32), []
        for threads in (1, 2):
            monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
            results.append(with_gradients(call, run))
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("draw", TRAINED_DRAWS)
def test_an_operand_gets_the_same_gradient_when_the_others_are_frozen(draw):
    call, isa = draw_trained(draw, random.Random(2), torch.float32), choose_isa()

    def gradient(index, trained):
        inputs = [*call.inputs]
        for each in trained:
            inputs[each] = inputs[each].detach().requires_grad_()
        out, _ = by_kernels(isa, call._replace(inputs=tuple(inputs)))
        return torch.autograd.grad(out.sum(), inputs[index])[0]

    given = [index for index in range(3) if call.inputs[index] is not None]
    for index in given:
        assert torch.equal(gradient(index, [index]), gradient(index, given))


def test_a_second_derivative_is_refused():
    call = long_delta_rule(3, -1.0)
    value = call.inputs[2].requires_grad_()
    out, _ = recurrent_gradients.scan(choose_isa(), call)
    with pytest.raises(UsageError, match="second derivatives"):
        torch.autograd.grad(out.sum(), value, create_graph=True)
