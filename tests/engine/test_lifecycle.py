"""Opening, interrupting and closing."""

import copy
import gc
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support.interrupts import interrupt_at
from support.tiny import relative_error, token_ids

import offload
from offload.machine.cgroups import MemoryLimit
from offload.machine.system import process_bytes
from offload.memory import budget


@pytest.fixture
def model(llama, streaming):
    return offload.load(llama, dtype=torch.float32)


def test_a_model_survives_ctrl_c_anywhere_in_a_pass(model):
    with interrupt_at(0) as lines:
        expected = model(token_ids()).logits
    for line in random.Random(0).sample(range(1, len(lines) // 2), 150):
        with pytest.raises(KeyboardInterrupt), interrupt_at(line):
            model(token_ids())
        assert torch.equal(model(token_ids()).logits, expected)


def test_a_model_survives_an_exception(model):
    expected = model(token_ids()).logits
    with (
        model.model.layers[1].register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        model(token_ids())
    assert torch.equal(model(token_ids()).logits, expected)


def test_two_models_from_several_threads(model, llama, reference):
    models = [model, offload.load(llama, dtype=torch.float32)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(
            lambda i: models[i % 2].generate(token_ids(seed=i), max_new_tokens=6), range(8)
        )
    for seed, result in enumerate(results):
        assert torch.equal(result, reference.generate(token_ids(seed=seed), max_new_tokens=6))


def test_a_changed_file_raises_every_time_and_a_deleted_one_is_harmless(llama, tmp_path, streaming):
    changed, deleted = (shutil.copytree(llama, tmp_path / name) for name in "ab")
    models = [offload.load(changed), offload.load(deleted)]
    expected = models[0](token_ids()).logits
    with (changed / "model.safetensors").open("r+b") as file:
        file.seek(10_000)
        file.write(bytes(100_000))
    shutil.rmtree(deleted)
    for _ in range(2):
        with pytest.raises(offload.CheckpointError, match="changed while it was in use"):
            models[0](token_ids())
    assert torch.equal(models[1](token_ids()).logits, expected)


@pytest.mark.parametrize("is_closed", [True, False])
def test_files_and_threads_go_with_the_model(llama, streaming, is_closed):
    gc.collect()
    process = psutil.Process()
    offload.load(llama)(token_ids())
    gc.collect()
    files, threads = process.num_fds(), process.num_threads()
    kept = []
    for _ in range(5):
        kept.append(offload.load(llama, ram="1GB"))
        kept[-1](token_ids())
        offload.close(kept[-1]) if is_closed else kept.clear()
    gc.collect()
    assert process.num_fds() <= files
    assert process.num_threads() <= threads


def test_a_closed_model_says_so(model):
    offload.close(model)
    offload.close(model)
    for use in (lambda: model(token_ids()), lambda: model.lm_head.weight.sum()):
        with pytest.raises(offload.OffloadError, match="closed"):
            use()
    assert offload.stats(model).resident_bytes == 0
    with pytest.raises(offload.OffloadError, match=r"not from offload\.load"):
        offload.stats(torch.nn.Linear(1, 1))


def test_an_old_model_that_holds_the_memory_is_named(llama, tmp_path, monkeypatch):
    old = offload.load(shutil.copytree(llama, tmp_path / "old"))
    monkeypatch.setattr(budget, "system_memory", lambda: MemoryLimit(10**10, 10**7))
    with pytest.raises(offload.BudgetError, match=r"old holds .* offload\.close"):
        offload.load(llama)
    offload.close(old)


def test_a_forked_child_gets_an_error_and_not_a_hang(model):
    expected = model(token_ids()).logits
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            model(token_ids())
        except offload.OffloadError:
            os._exit(7)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert torch.equal(model(token_ids()).logits, expected)


class Assorted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(200, 64)
        self.convolution = torch.nn.Conv1d(12, 12, 33, padding=16)
        self.recurrent = torch.nn.LSTM(64, 64, batch_first=True)
        self.attention = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.head = torch.nn.Linear(64, 200)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.attention(self.recurrent(self.convolution(self.table(ids)))[0]))


def test_wrap_any_module(tmp_path, streaming):
    module = Assorted().eval()
    expected = module(token_ids(2))
    assert offload.wrap(module, ram="200MB", scratch=tmp_path) is module
    assert module.head.weight is module.table.weight
    assert relative_error(module(token_ids(2)), expected) < 1e-5
    assert offload.stats(module).hit_rate < 0.7
    assert not list(tmp_path.iterdir())


def test_wrap_a_transformers_model(reference, streaming):
    model = offload.wrap(copy.deepcopy(reference))
    ours = model.generate(token_ids(), max_new_tokens=5)
    assert torch.equal(ours, reference.generate(token_ids(), max_new_tokens=5))


def test_closing_a_parent_closes_every_wrapped_child():
    parent = torch.nn.Sequential(*(offload.wrap(torch.nn.Linear(64, 64)) for _ in range(2)))
    offload.close(parent)
    with pytest.raises(offload.OffloadError, match="closed"):
        parent[1](torch.ones(64))


def test_wrap_frees_the_memory():
    module = torch.nn.Sequential(*(torch.nn.Linear(3000, 3000) for _ in range(8)))
    x = torch.randn(2, 3000)
    expected, before = module(x).detach(), process_bytes()
    offload.wrap(module, ram="100MB")
    assert relative_error(module(x), expected) < 1e-5
    assert process_bytes() < before - 288e6 + 100e6


@pytest.mark.parametrize("options", [{"ram": "1MB"}, {"scratch": "/dev/null/scratch"}])
def test_a_refused_wrap_leaves_the_module_as_it_was(options):
    module = Assorted()
    before = list(module.parameters())
    with pytest.raises(offload.OffloadError):
        offload.wrap(module, **options)
    assert all(old is new for old, new in zip(before, module.parameters(), strict=True))


@pytest.mark.parametrize("unfreezes", [False, True])
@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, offload.AdamW])
def test_an_optimizer_from_before_wrap_raises_and_a_new_one_trains(optimizer_class, unfreezes):
    module = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1))
    stale = optimizer_class(module.parameters(), lr=0.1)
    offload.wrap(module[0]).requires_grad_(unfreezes)
    module(torch.ones(64)).backward()
    with pytest.raises(offload.OffloadError, match=r"holds weight as it was before offload\.wrap"):
        stale.step()
    before = module[0].weight.tolist()
    optimizer_class(module.parameters(), lr=0.1).step()
    assert (module[0].weight.tolist() != before) == unfreezes


def test_an_optimizer_from_before_wrap_goes_on_beside_a_frozen_part():
    module = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1))
    module[0].requires_grad_(False)
    optimizer, before = torch.optim.SGD(module.parameters(), lr=0.1), module[1].bias.item()
    offload.wrap(module[0])
    module(torch.ones(64)).backward()
    optimizer.step()
    assert module[1].bias.item() == pytest.approx(before - 0.1)
