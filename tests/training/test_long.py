"""Long sequences: tiles, and what is kept instead of being computed again."""

from unittest import mock

import pytest
import torch
from support.tiny import token_ids, write_tiny
from support.training import FLOAT32, batch, plain, with_lora
from torch.profiler import profile

import offload
from offload.kernels import trained_attention
from offload.machine.description import read_machine
from offload.training import recomputation, tiling
from offload.training import runner as training_runner
from offload.training.blocks import Saving
from offload.training.needs import Batch
from offload.training.recomputation import Costs, Spare

TILE, INPUTS = 16, batch(0, 2, 21)


@pytest.fixture(autouse=True)
def short_tiles(monkeypatch):
    monkeypatch.setattr(recomputation, "TILE_TOKENS", TILE)


@pytest.fixture
def keep(monkeypatch):
    def choose(matmuls, attention):
        monkeypatch.setattr(
            training_runner,
            "choose_saving",
            lambda _, own, *__: Saving(True, matmuls, attention, own.tile),
        )

    return choose


def gradients(model, **inputs):
    torch.manual_seed(0)
    model.zero_grad()
    (loss := model(**INPUTS, **inputs).loss).backward()
    named = ((name, each.grad) for name, each in model.named_parameters() if each.requires_grad)
    return {"loss": loss.detach()} | {name: torch.tensor(each.tolist()) for name, each in named}


def watch(module):
    """Gives the tokens of each of its calls."""
    seen = []
    module.register_forward_hook(lambda _, args, out: seen.append(args[0].shape[:-1].numel()))
    return seen


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "moe", "lora", "lora on experts"])
def test_tiles_give_the_gradients_of_plain_torch(
    kind, keeps, keep, llama, mixture, tmp_path, page_room
):
    folder, inputs = mixture[0] if kind in ("moe", "lora on experts") else llama, {}
    if kind in ("gemma2", "gpt2"):  # a norm follows the feed-forward block; Conv1D
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        write_tiny(folder := tmp_path, kind, **no_dropout if kind == "gpt2" else {})
    models = [offload.load(folder, train=True, **FLOAT32), plain(folder)]
    if kind.startswith("lora"):
        stacks = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        options = stacks | {"target_modules": []} if "experts" in kind else {}
        models = [with_lora(each, init_lora_weights=False, **options) for each in models]
    inputs = {"output_router_logits": True} if kind == "moe" else {}
    keep(keeps, keeps)
    page_room(0 if keeps else 10**9)
    with mock.patch.object(tiling, "run_in_tiles", wraps=tiling.run_in_tiles) as run_in_tiles:
        found, wanted = (gradients(each, **inputs) for each in models)
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=1e-4)
    # Every block's feed-forward module is tiled, in the forward pass and when it is recomputed.
    assert run_in_tiles.call_count == 2 * models[0].config.num_hidden_layers


@pytest.mark.parametrize("is_native", [True, False])
def test_a_tile_is_computed_twice_and_attention_once(llama, keep, is_native, monkeypatch):
    spy = mock.Mock(wraps=trained_attention.native_attention)
    monkeypatch.setattr(trained_attention, "native_attention", spy)
    monkeypatch.setattr(trained_attention, "is_native", lambda *_: is_native)
    model = offload.load(llama, train=True, **FLOAT32)
    gradients(model)
    seen, counts, found = watch(model.model.layers[0].mlp.up_proj), [], []
    for attention in (False, True):
        keep(False, attention)
        seen.clear()
        spy.reset_mock()
        with profile() as events:
            found.append(gradients(model))
        assert max(seen) <= TILE
        assert sum(seen) == 2 * INPUTS["input_ids"].numel()
        name = "aten::_scaled_dot_product_flash_attention_for_cpu"
        ran = (e for e in events.events() if e.name == name and e.cpu_children)
        torchs = sum("aten::empty" in {c.name for c in e.cpu_children} for e in ran)
        ours = spy.call_count - 2 * is_native  # of which each layer's backward makes one
        counts.append((ours, torchs) if is_native else (torchs, ours))
    assert counts == [(4, 0), (2, 0)]
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_transformers_checkpointing_adds_no_third_computation(llama):
    model = offload.load(llama, train=True, **FLOAT32)
    model.gradient_checkpointing_enable()
    seen = watch(model.model.layers[0].self_attn.q_proj)
    gradients(model)
    assert len(seen) == 2


def test_dropout_in_a_tile_is_the_same_in_backward(tmp_path, keep):
    """Then the gradient is the slope of the loss."""
    write_tiny(tmp_path, "gpt2", resid_pdrop=0.4)
    model = offload.load(tmp_path, train=True, **FLOAT32)
    keep(False, True)
    bias, name = model.transformer.h[0].mlp.c_fc.bias, "transformer.h.0.mlp.c_fc.bias"
    gradient, losses = gradients(model)[name], []
    for change in (0.02, -0.04):
        bias.data += change * gradient / gradient.norm()
        losses.append(gradients(model)["loss"])
    assert (losses[0] - losses[1]).item() / 0.04 == pytest.approx(gradient.norm().item(), rel=0.02)


def test_a_module_that_mixes_its_tokens_is_not_tiled(llama, monkeypatch):
    models = offload.load(llama, train=True, **FLOAT32), plain(llama)
    forward = (kind := type(models[0].model.layers[0].mlp)).forward
    monkeypatch.setattr(kind, "forward", lambda self, x: forward(self, x.cumsum(1) / 4))
    seen = watch(models[0].model.layers[0].mlp.up_proj)
    torch.testing.assert_close(*map(gradients, models), atol=2e-5, rtol=1e-4)
    assert max(seen) == INPUTS["input_ids"].numel()


@pytest.mark.parametrize(
    ("spare", "flops", "in_ram", "length", "kept"),
    [
        (10**9, 1e15, True, 8192, (True, True)),
        (10**9, 1e15, True, 100, (True, False)),
        (10**6, 1e15, False, 8192, (False, True)),
        (0, 1e15, False, 8192, (False, False)),
        (0, 5e11, False, 8192, (False, True)),
        (0, 1e9, False, 8192, (True, True)),
        (0, 1e9, True, 8192, (False, False)),
    ],
)
def test_results_are_kept_in_spare_ram_or_where_the_drive_is_faster(
    spare, flops, in_ram, length, kept, monkeypatch
):
    monkeypatch.setattr(recomputation, "matmul_rate", lambda _: flops)
    scratch = mock.Mock(in_ram=in_ram, free_bytes=10**12, rates=mock.Mock(write=1e9))
    needs = mock.Mock(matmul_bytes=lambda _: 10**6, attention_bytes=lambda _: 10**6)
    needs.footprint.hidden, needs.expert_bytes = 1000, lambda _: 0
    costs = Costs(torch.float32, scratch)
    assert (
        recomputation.choose_saving(needs, Batch(1, length, 4), costs, Spare(0, spare))[1:3] == kept
    )


@pytest.mark.parametrize(("machine", "keeps"), [("rtx4090", False), ("rtx3060", True)])
def test_a_gpu_keeps_matmuls_only_if_the_link_is_faster_than_its_arithmetic(machine, keeps):
    costs = Costs(torch.bfloat16, None, read_machine(machine).rates, True)
    assert costs.favours_saving(10**9, 2 * 4096, Spare(0, 10**10)) == keeps
    assert costs.favours_saving(10**9, 2 * 4096, Spare(10**9, 10**10))


def test_a_frozen_block_before_the_first_trained_tensor(tmp_path, keep):
    write_tiny(tmp_path, "gemma2")
    models = [offload.load(tmp_path, train=True, **FLOAT32), plain(tmp_path)]
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("post_feedforward" in name)
    keep(False, False)
    torch.testing.assert_close(*map(gradients, models), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", [3, 5])
def test_experts_that_go_by_the_place_of_a_row_are_not_tiled(tmp_path, seed):
    write_tiny(tmp_path, "llama4_text", num_local_experts=2, num_experts_per_tok=1)
    inputs = {"input_ids": (ids := token_ids(2, 21, seed)), "labels": ids}
    ours = offload.load(tmp_path, train=True, **FLOAT32)
    torch.testing.assert_close(ours(**inputs).loss, plain(tmp_path)(**inputs).loss)
