"""Adapters on a mixture's experts, and comparisons of its gradients."""

import torch
from support.training import batch, with_lora

from offload.layers import expert_forward


def adapted(model, stacks=("up_proj", "down_proj")):
    """Returns the model with adapters on its experts, both of whose factors are random."""
    names = [n for n, each in model.named_parameters() if each.ndim == 3 and n.endswith(stacks)]
    return with_lora(model, target_modules=[], target_parameters=names, init_lora_weights=False)


def require_grouped(monkeypatch):
    """Makes a layer of experts fail where it would fall to the model's own code."""
    run = expert_forward._Call.run

    def checked(*arguments):
        out = run(*arguments)
        assert out is not None
        return out

    monkeypatch.setattr(expert_forward._Call, "run", checked)


def gradients_of(model, length=12):
    """Returns the loss, and each gradient after two passes."""
    torch.manual_seed(0)  # Some routers sample.
    for seed in range(2):
        (loss := model(**batch(seed, length=length)).loss).backward()
    trained = {name: each for name, each in model.named_parameters() if each.grad is not None}
    return {"loss": loss.detach()} | {n: torch.tensor(e.grad.tolist()) for n, e in trained.items()}


def assert_close(found, wanted, tolerance=1e-4):
    assert found.keys() == wanted.keys()
    scale = max(each.abs().max() for name, each in wanted.items() if name != "loss")
    for name, each in wanted.items():
        allowed = tolerance * max(each.abs().max(), scale / 100)
        assert (found[name] - each).abs().max() <= allowed, name
