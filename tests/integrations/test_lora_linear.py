import copy

import peft
import pytest
import torch
from torch import nn

from offload.integrations.lora_linear import speed_up_lora


def pair(dtype, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False, **settings
    )
    theirs = peft.get_peft_model(nn.Sequential(nn.Linear(32, 48)).to(dtype), config)
    speed_up_lora(ours := copy.deepcopy(theirs))
    return ours, theirs


def results(model, dtype):
    torch.manual_seed(1)
    x = torch.randn(2, 20, 32, dtype=dtype, requires_grad=True)
    out = model(x)
    trained = [each for each in model.parameters() if each.requires_grad]
    return [out, *torch.autograd.grad(out, [x, *trained], torch.randn_like(out))]


@pytest.mark.parametrize("settings", [{}, {"lora_dropout": 0.3}, {"use_rslora": True}])
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_results_and_gradients_are_pefts(dtype, most, settings):
    ours, theirs = (results(each, dtype) for each in pair(dtype, **settings))
    assert "Addmm" in ours[0].grad_fn.next_functions[0][0].name()
    for own, expected in zip(ours, theirs, strict=True):
        assert own.dtype is expected.dtype
        assert (own - expected).norm() < most * expected.norm()


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float16, {}),
        (torch.bfloat16, {"use_dora": True}),
        (torch.bfloat16, {"lora_bias": True}),
    ],
)
def test_anything_else_runs_pefts_own_code(dtype, settings):
    ours, theirs = (results(each, dtype) for each in pair(dtype, **settings))
    assert all(map(torch.equal, ours, theirs))


def test_a_disabled_adapter_adds_nothing():
    ours, _ = pair(torch.float32)
    x = torch.randn(20, 32)
    with ours.disable_adapter():
        assert torch.equal(ours(x), ours.base_model.model[0].base_layer(x))
