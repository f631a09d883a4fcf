"""The kernels of recurrent layers, against their definitions in float64."""

import random

import pytest
import torch
from support.recurrences import DRAWS, by_definition, draw_delta_rule

from offload.kernels import recurrent
from offload.kernels.isa import available_isas, choose_isa


def with_own_state(call):
    return call if call.state is None else call._replace(state=call.state.clone())


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_isa_matches_the_definition(draw, dtype):
    rng, allowed = random.Random(0), 1e-5 if dtype is torch.float32 else 4e-3
    torch.manual_seed(0)
    for _ in range(40):
        out, state = by_definition(drawn := draw(rng, dtype))
        for name in available_isas()[1:]:
            found = recurrent.run(choose_isa(name), call := with_own_state(drawn))
            assert found.dtype is dtype
            assert (found - out).norm() <= allowed * out.norm(), name
            if call.state is not None:
                assert (call.state - state).norm() <= 1e-5 * state.norm(), name


@pytest.mark.parametrize("draw", DRAWS)
def test_the_threads_do_not_change_the_result(draw, monkeypatch):
    rng, isa = random.Random(1), choose_isa()
    for _ in range(10):
        drawn, results = draw(rng, torch.float32), []
        for threads in (1, 2):
            monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
            results.append((recurrent.run(isa, call := with_own_state(drawn)), call.state))
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_subnormal_numbers_are_back_afterwards():
    recurrent.run(choose_isa(), draw_delta_rule(random.Random(0), torch.float32))
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_operands_that_the_kernels_cannot_take_make_no_call():
    key, value, gate = torch.ones(1, 3, 2, 4), torch.ones(1, 3, 4, 5), torch.ones(1, 3, 4)
    state = torch.ones(1, 4, 4, 5)
    usual = {"query": key, "key": key, "value": value, "strength": gate, "state": state}
    usual |= {"log_decay": gate[..., None], "normalizes": True}
    assert recurrent.delta_rule(**usual)
    for change in (
        {"value": value.half()},
        {"value": value[:, :2]},
        {"query": key.to("meta")},
        {"log_decay": torch.ones(1, 3, 4, 2)},
        {"state": state.bfloat16()},
        {"state": torch.ones(1, 4, 5, 4).mT},
        {"state": state[:, :2]},
    ):
        assert recurrent.delta_rule(**usual | change) is None, change
