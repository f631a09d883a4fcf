"""A parameter behaves like the tensor that it stands for."""

import copy
import gc
import io
import random

import pytest
import torch
from support.tiny import relative_error, token_ids, write_tiny
from torch.nn import functional

import offload
from offload.tensor.offloaded import OffloadedTensor

NAME = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def model(llama, streaming):
    return offload.load(llama, dtype=torch.float32)


X = torch.randn(3, 5, 64)
USES = {
    "linear": lambda w: functional.linear(X, w, torch.ones(96)),
    "linear by keyword": lambda w: functional.linear(X, weight=w),
    "linear on strided input": lambda w: functional.linear(X.transpose(0, 1), w[7:50]),
    "matmul": lambda w: X @ w.T,
    "weight on the left": lambda w: w @ X[0].T,
    "transposed rows": lambda w: X[0, :, :30] @ w[10:40],
    "columns": lambda w: X[..., :9] @ w[:, 3:12].t(),
    "addmm with scales": lambda w: torch.addmm(torch.ones(96), X[0], w.t(), beta=2, alpha=3),
    "groups of rows": lambda w: torch.bmm(X, w.view(3, 32, 64).transpose(1, 2)),
    "groups of transposed rows": lambda w: torch.bmm(X[..., :32], w.view(3, 32, 64)),
    "groups of columns": lambda w: torch.bmm(X[:2, :, :32], w.view(96, 2, 32).permute(1, 2, 0)),
    "einsum": lambda w: torch.einsum("bti,oi->bto", X, w),
    "index": lambda w: w[torch.tensor([[3, -1], [95, 3]])],
    "mask": lambda w: w[torch.arange(96) % 5 == 0],
    "embedding of a slice": lambda w: functional.embedding(torch.tensor([0, 9]), w[20:]),
    "cat": lambda w: torch.cat([w, w * 2]),
    "reinterpreted": lambda w: w.view(torch.int32) + 0,
    "rounded": lambda w: w * 1 - w.to(torch.float8_e5m2).float(),
    "copied": lambda w: w.to("cpu", copy=True),
    "cast": lambda w: w.double().norm(),
    "item": lambda w: torch.tensor(w[5, 6].item()),
    "tolist": lambda w: torch.tensor(w[:2].tolist()),
    "numpy": lambda w: torch.tensor(w.detach().numpy()),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_use_gives_the_plain_result(model, reference, mode):
    for name, use in USES.items():
        with mode():
            ours, expected = use(model.get_parameter(NAME)), use(reference.get_parameter(NAME))
        assert type(ours) is torch.Tensor, name
        torch.testing.assert_close(ours, expected, msg=name)


def test_random_chains_of_views_stay_lazy_and_right(model, reference):
    rng = random.Random(0)
    views = [
        lambda t: t.transpose(0, -1),
        lambda t: t[len(t) // 3 :],
        lambda t: t[..., ::2],
        lambda t: t.unsqueeze(1),
        lambda t: t.chunk(2, -1)[-1],
        lambda t: t.detach(),
    ]
    for _ in range(100):
        ours, expected = model.get_parameter(NAME), reference.get_parameter(NAME)
        for view in rng.choices(views, k=4):
            ours, expected = view(ours), view(expected)
        assert isinstance(ours, OffloadedTensor)
        assert torch.equal(ours.reshape(-1), expected.reshape(-1))


def test_state_dict_and_ties(model, reference):
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.num_parameters() == reference.num_parameters()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    torch.save(model.state_dict(), buffer := io.BytesIO())
    buffer.seek(0)
    torch.testing.assert_close(torch.load(buffer), reference.state_dict(), rtol=0, atol=0)


WRITES = {
    "in place": lambda w: w.mul_(3),
    "through a view": lambda w: w.data[4:9].t().zero_(),
    "by item": lambda w: w.__setitem__(3, 1.0),
    "out": lambda w: torch.add(w, 1, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 2),
    "data": lambda w: setattr(w, "data", w.data * 5),
    "to a copy": lambda w: (w.double().zero_(), w.t().contiguous().zero_(), w.clone().zero_()),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_never_dropped_nor_reaches_the_file(model, reference, llama, write):
    before, changed = (llama / "model.safetensors").read_bytes(), copy.deepcopy(reference)
    model(token_ids())
    for each in (model, changed):
        write(each.get_parameter(NAME))
    assert relative_error(model(token_ids()).logits, changed(token_ids()).logits) < 1e-5
    assert (llama / "model.safetensors").read_bytes() == before


def test_a_write_that_the_budget_cannot_hold_raises(tmp_path):
    write_tiny(tmp_path, intermediate_size=50_000, num_hidden_layers=6)
    model = offload.load(tmp_path, ram=offload.plan(tmp_path).least_budget_bytes)
    with pytest.raises(offload.BudgetError, match="Changing the weights"):
        [parameter.zero_() for parameter in model.parameters()]


def test_pickling_more_than_the_budget_raises(tmp_path):
    write_tiny(tmp_path, intermediate_size=50_000, num_hidden_layers=6)
    model = offload.load(tmp_path, ram=offload.plan(tmp_path).least_budget_bytes)
    with pytest.raises(offload.BudgetError, match="save_pretrained"):
        torch.save(model.state_dict(), io.BytesIO())
    gc.collect()
    assert model(token_ids()).logits.isfinite().all()


def test_a_deep_copy_is_lazy_and_independent(model, reference):
    twin = copy.deepcopy(model)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    assert twin.get_parameter(NAME).offloaded_storage.written is None
    twin.get_parameter(NAME).zero_()
    expected = reference(token_ids()).logits
    assert relative_error(model(token_ids()).logits, expected) < 1e-5
    assert relative_error(twin(token_ids()).logits, expected) > 1e-3


def test_addresses_are_real_and_numpy_copies_are_read_only(model):
    weight = model.get_parameter(NAME)
    assert not weight.numpy().flags.writeable
    assert model.lm_head.weight.data_ptr() == model.model.embed_tokens.weight.data_ptr() != 0
    assert weight[1].data_ptr() - weight.data_ptr() == 64 * 4


def test_gradients_flow_through_weights_that_have_left_memory(model, reference):
    gradients = []
    for each in (model, reference):
        inputs = torch.randn(2, 12, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
        each(inputs_embeds=inputs, labels=token_ids(2)).loss.backward()
        gradients.append(inputs.grad)
    assert relative_error(*gradients) < 1e-4


def test_casts_read_nothing_and_moves_explain(model, reference, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(OffloadedTensor, "read", None)
        assert model.half().to("cpu").cpu().dtype is torch.float16
    logits = model(token_ids()).logits
    assert logits.dtype is torch.float16
    assert relative_error(logits, reference(token_ids()).logits) < 0.01
    for move in (
        lambda: torch.nn.Sequential(model).to("meta"),
        model.cuda,
        lambda: model.to("cuda"),
        lambda: model.to(0),
        lambda: model.to("meta"),
    ):
        with pytest.raises(offload.OffloadError, match="cannot move"):
            move()
