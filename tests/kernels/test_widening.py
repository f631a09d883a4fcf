"""On a CPU without bfloat16, no matmul may reach torch in it."""

import pytest
import torch
from support.tiny import relative_error, token_ids, write_tiny
from support.training import batch, with_lora
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import offload
from offload.kernels import widening
from offload.tensor.offloaded import OffloadedTensor

aten = torch.ops.aten
MATMULS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_}
MATMULS |= {aten.convolution, aten.convolution_backward}


class NarrowMatmuls(TorchDispatchMode):
    """Counts the 16-bit matmuls that torch itself computes."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in MATMULS:
            if OffloadedTensor in types:
                return NotImplemented
            self.count += args[1].itemsize == 2
        return func(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def without_bfloat16(monkeypatch):
    monkeypatch.setenv("OFFLOAD_ISA", "portable")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (functional.linear, [(2, 9, 20), (11, 20), (11,)]),
        (functional.linear, [(9, 20), (3, 20)]),
        (torch.addmm, [(1, 11), (9, 20), (20, 11)]),
        (torch.bmm, [(50, 2, 3), (50, 3, 2)]),
        (torch.matmul, [(2, 1, 9, 20), (3, 20, 11)]),
        (lambda left, right: left.t() @ right, [(20, 9), (2, 20, 11)]),
        (lambda *both: torch.einsum("ab,cb->ca", *both), [(9, 20), (11, 20)]),
        (functional.conv1d, [(2, 6, 20), (4, 6, 3), (4,)]),
    ],
)
def test_results_and_gradients_are_rounded_once(function, shapes, dtype, monkeypatch):
    monkeypatch.setattr(widening, "_SIDE", 8)
    torch.manual_seed(0)
    narrow = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    wide = [each.detach().double().requires_grad_() for each in narrow]
    exact = function(*wide)
    gradient = torch.randn(exact.shape).to(dtype)
    exact.backward(gradient.double())
    with NarrowMatmuls() as seen:
        out = widening.widened(function, narrow[0])(*narrow)
        out.backward(gradient)
    assert (seen.count, out.dtype) == (0, dtype)
    assert relative_error(out, exact) <= 0.51 * torch.finfo(dtype).eps
    for ours, theirs in zip(narrow, wide, strict=True):
        assert relative_error(ours.grad, theirs.grad) <= torch.finfo(dtype).eps


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_training_step_has_none(tmp_path, has_adapter, is_autocast):
    reference = write_tiny(tmp_path).from_pretrained(tmp_path, dtype=torch.float32)
    dtype = torch.float32 if is_autocast else torch.bfloat16
    model = offload.load(tmp_path, dtype=dtype, gpu=0, train=not has_adapter)
    if has_adapter:
        model, reference = with_lora(model), with_lora(reference)
    with NarrowMatmuls() as seen:
        with torch.autocast("cpu", torch.bfloat16, is_autocast):
            loss = model.train()(**batch(0)).loss
        loss.backward()
    assert seen.count == 0
    reference(**batch(0)).loss.backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        if theirs.requires_grad and theirs.grad.any():
            assert relative_error(torch.tensor(ours.grad.tolist()), theirs.grad) < 0.1


def test_a_prompt_has_none_in_the_models_own_code(tmp_path):
    reference = write_tiny(tmp_path, "qwen3_moe").from_pretrained(tmp_path, dtype=torch.float32)
    model = offload.load(tmp_path, dtype=torch.bfloat16, gpu=0, attn_implementation="eager")
    with torch.no_grad(), NarrowMatmuls() as seen:
        logits = model(token_ids()).logits
    assert seen.count == 0
    assert relative_error(logits, reference(token_ids()).logits) < 0.05
