"""Backward through a matrix that is stored in another form never makes that matrix."""

import pytest
import torch

import offload
from offload.kernels.rotation import Rotation
from offload.loading import rearranged
from offload.tensor.offloaded import OffloadedTensor


def order(count, run):
    runs = torch.randperm(count // run, generator=torch.Generator().manual_seed(count))
    return lambda: (runs[:, None] * run + torch.arange(run)).flatten()


FORMS = {
    "reordered": lambda a, b: rearranged.rearranged([a, b], order(768, 32), order(256, 1)),
    "rotated": lambda a, _: rearranged.unrotated(a, Rotation(64, bytes([1, 255, 255, 1] * 64))),
    "scaled": lambda a, _: rearranged.scaled(a, lambda: 0.3),
    "latent": lambda a, b: rearranged.latent_projection(b.view(4, 256, 64), a.view(4, 128, 256)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_inputs_gradient(form, monkeypatch):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Linear(256, 256))
    parts = [each.weight.detach() for each in offload.wrap(module, ram="2GB", gpu=0)]
    weight = FORMS[form](*parts)
    whole, x = weight.read(), torch.randn(2, 9, 256, requires_grad=True)
    out, read = torch.nn.functional.linear(x, weight), OffloadedTensor.read

    def read_only_parts(tensor, *args):
        assert tensor.offloaded_storage is not weight.offloaded_storage
        return read(tensor, *args)

    monkeypatch.setattr(OffloadedTensor, "read", read_only_parts)
    out.backward(gradient := torch.randn_like(out))
    torch.testing.assert_close(x.grad, gradient @ whole, rtol=1e-4, atol=1e-4)
