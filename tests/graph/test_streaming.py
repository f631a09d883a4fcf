"""A fused step reads experts and dense weights by itself."""

import os
import random
import shutil
import signal

import pytest
import torch
from support.decoding import decode, is_one_program
from support.mixtures import write_mixture
from support.pressure import prefetch_from
from support.tiny import relative_error, token_ids

import offload
from offload.base.errors import CheckpointError
from offload.engine.runtime import runtime_of
from offload.graph import on_cpu
from offload.graph.executor import Executor
from offload.graph.steps import Matmul
from offload.memory.cyclic import CyclicStream
from offload.storage.reader import Reader

FLOAT32 = {"dtype": torch.float32}


@pytest.fixture
def set_budget(monkeypatch, slots):
    """Gives a model room for this share of its dense weights, and for so many experts."""
    shares, resize = [1], CyclicStream.resize

    def resize_to_share(stream, near, far=0):
        least, total = stream.demand.least, stream.demand.total
        resize(stream, near if shares[-1] == 1 else max(least, int(total * shares[-1])))

    def set_budget(model, share, experts):
        shares.append(share)
        slots(experts)
        governor = runtime_of(model).parts.governor
        governor.run(governor.rebalance)

    slots(24)
    monkeypatch.setattr(CyclicStream, "resize", resize_to_share)
    return set_budget


@pytest.fixture
def at_pauses(monkeypatch):
    """Makes every token a long one, and calls the last of a list of actions at each pause."""
    actions, has_paused_at = [lambda: None], on_cpu.CpuExecutor.has_paused_at

    def act(executor, place):
        if (has_paused := has_paused_at(executor, place)) and executor._has_weights:
            actions[-1]()
        return has_paused

    monkeypatch.setattr(on_cpu, "_LONGEST_RUN_SECONDS", 0)
    monkeypatch.setattr(on_cpu.CpuExecutor, "has_paused_at", act)
    return actions


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_no_layer_returns_to_python(request, tmp_path, slots, host_steps, name):
    if name != "deepseek_v3":  # The host multiplies by latent attention's weights if they stream.
        request.getfixturevalue("streaming")
    reference = write_mixture(tmp_path, name).from_pretrained(tmp_path, **FLOAT32)
    slots(9)
    model = offload.load(tmp_path, **FLOAT32)
    prefetch_from(model, 0)
    seen = []
    found = decode(model, 1, steps=12, between=lambda _: seen.append(offload.stats(model)))
    assert relative_error(found, decode(reference, 1, steps=12)) < 2e-5
    assert is_one_program(model)
    assert not host_steps
    before, after = seen[1], seen[-1]
    assert after.experts.prefetch_hits > before.experts.prefetch_hits
    assert after.bytes_read > before.bytes_read


def test_a_recorded_prediction_is_the_hosts(slots, mixture):
    """With so few slots, every predicted expert is read, in whatever order the reads end."""
    slots(4)
    found = []
    for fuse in (True, False):
        model = offload.load(mixture[0], fuse=fuse, **FLOAT32)
        prefetch_from(model, 0)
        runtime_of(model).parts.mixture.ram.native.mechanisms.most_depth = 1
        decode(model, 1, steps=30)
        experts = offload.stats(model).experts
        found.append((experts.prefetches, experts.prefetch_hits))
    assert found[0] == found[1]
    assert found[0][1] > 0


def test_streamed_weights_are_read_once_for_each_token(llama, reference, streaming, host_steps):
    model, seen = offload.load(llama, **FLOAT32), []
    found = decode(model, 1, steps=30, between=lambda _: seen.append(offload.stats(model)))
    assert relative_error(found, decode(reference, 1, steps=30)) < 2e-5
    assert not host_steps
    units = runtime_of(model).parts.stream.units
    streamed = sum(unit.size for unit in units if unit.resident_slot is None)
    assert 0 < seen[-1].bytes_read - seen[2].bytes_read < 28 * streamed


@pytest.mark.parametrize("seed", range(3))
def test_prompts_and_a_changing_budget_between_tokens(streaming, slots, mixture, seed):
    rng, (folder, reference) = random.Random(seed), mixture
    slots(24)
    model = offload.load(folder, **FLOAT32)
    governor = runtime_of(model).parts.governor

    def disturb(step):
        if rng.random() < 0.4:
            slots(rng.choice([0, 2, 3, 9, 24]))
            governor.run(governor.rebalance)
        if rng.random() < 0.3:
            ids = token_ids(1, 5, step)
            assert relative_error(model(ids).logits, reference(ids).logits) < 1e-5

    found = decode(model, 1, steps=25, between=disturb)
    assert relative_error(found, decode(reference, 1, steps=25)) < 2e-5


def test_a_budget_that_changes_within_a_long_token(set_budget, at_pauses, mixture):
    rng, model, changes = random.Random(0), offload.load(mixture[0], **FLOAT32), []

    def disturb():
        if rng.random() < 0.15:
            changes.append((rng.choice([0, 0.3, 0.6, 1]), rng.choice([0, 2, 3, 9, 24])))
            set_budget(model, *changes[-1])

    at_pauses.append(disturb)
    assert relative_error(decode(model, steps=10), decode(mixture[1], steps=10)) < 2e-5
    assert len(changes) > 10


def test_ctrl_c_need_not_wait_for_the_end_of_a_long_token(set_budget, at_pauses, mixture):
    set_budget(model := offload.load(mixture[0], **FLOAT32), 0.3, 6)
    at_pauses.append(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        decode(model, 1, steps=1)
    at_pauses.pop()
    assert relative_error(decode(model, 1), decode(mixture[1], 1)) < 2e-5


def test_no_matmul_is_skipped_when_weights_come_back_within_a_token(
    monkeypatch, tmp_path, set_budget
):
    """The host multiplies while latent attention's weights stream, and then the program does."""
    reference = write_mixture(tmp_path, "deepseek_v3", layers=2).from_pretrained(
        tmp_path, **FLOAT32
    )
    model, deliver, left = offload.load(tmp_path, **FLOAT32), Executor.deliver, [0]

    def grow_after_a_matmul(executor, step, result):
        deliver(executor, step, result)
        left[0] -= executor._has_weights and type(step) is Matmul
        if left[0] == 0:
            set_budget(model, 1, 24)

    def shrink(step):
        set_budget(model, 0, 24)
        left[0] = step + 1

    monkeypatch.setattr(Executor, "deliver", grow_after_a_matmul)
    found = decode(model, 1, steps=12, between=shrink)
    assert relative_error(found, decode(reference, 1, steps=12)) < 2e-5


def test_ctrl_c_at_any_read_leaves_the_model_usable(monkeypatch, streaming, slots, mixture):
    """After a buffered read the core calls Python, which is where a signal would be raised."""
    monkeypatch.setenv("OFFLOAD_DIRECT_IO", "0")
    slots(6)
    rng, model, conclude = random.Random(0), offload.load(mixture[0], **FLOAT32), Reader.conclude
    expected, left = decode(mixture[1], 1, steps=4), [0]

    def interrupt(reader, ticket, status):
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt
        conclude(reader, ticket, status)

    monkeypatch.setattr(Reader, "conclude", interrupt)
    for _ in range(8):
        with pytest.raises(KeyboardInterrupt):
            decode(
                model, 1, steps=20, between=lambda n: n == 2 and left.insert(0, rng.randint(1, 60))
            )
        assert relative_error(decode(model, 1, steps=4), expected) < 2e-5


@pytest.mark.parametrize("change", ["truncate", "overwrite"])
def test_a_file_that_changes_between_tokens_raises(tmp_path, slots, mixture, change):
    shutil.copytree(mixture[0], tmp_path, dirs_exist_ok=True)
    os.utime(path := tmp_path / "model.safetensors", (1, 1))
    slots(3)
    model = offload.load(tmp_path, **FLOAT32)

    def damage(step):
        if step == 3:
            with path.open("r+b") as file:
                file.truncate(100) if change == "truncate" else file.write(b"x")

    with pytest.raises(CheckpointError, match="changed while it was in use"):
        decode(model, 1, steps=8, between=damage)
