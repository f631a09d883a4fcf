"""Pinned RAM in a forked child, and under WSL2."""

import ctypes
import os
import sys

import pytest
import torch
from support.tiny import token_ids

import offload
from offload.base.sizes import MIB
from offload.machine.arena import Arena
from offload.machine.system import MemoryLimit
from offload.memory import pins


def in_a_child(action):
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = action()
        except offload.OffloadError as error:
            status = 7 if "spawn" in str(error) else 2
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the advice")
def test_a_fork_copies_no_pinned_page(gpu):
    arena, own = Arena(2 * MIB), pins.Pins(gpu)
    ctypes.memset(arena.address, 5, arena.capacity)
    first = ctypes.c_uint8.from_address(arena.address)
    own.pin([arena.address, arena.address + arena.capacity])
    assert (in_a_child(lambda: first.value), first.value) == (0, 5)
    own.close()
    assert in_a_child(lambda: first.value) == 5


def test_a_child_never_reads_the_weights_that_it_did_not_get(force, llama):
    force(0, 0, holds_activations=False)
    model = offload.load(llama, dtype=torch.float32)
    expected = model(token_ids()).logits
    assert in_a_child(lambda: model(token_ids()) and 0) == 7
    layer, x = model.model.layers[0].mlp.up_proj, torch.ones(1, 64)
    assert in_a_child(lambda: layer(x).numel()) == 7
    values = layer.weight.tolist()  # which come from the file
    assert in_a_child(lambda: int(layer.weight.tolist() != values)) == 0
    assert torch.equal(model(token_ids()).logits, expected)


@pytest.mark.parametrize(("ram", "pool", "most"), [(2048, 9999, 1024), (9999, 1000, 488)])
def test_under_wsl_cuda_keeps_some_of_the_pool(standin, monkeypatch, caplog, ram, pool, most):
    monkeypatch.setattr(pins, "is_wsl", lambda: True)
    monkeypatch.setattr(pins, "system_memory", lambda: MemoryLimit(ram * MIB, ram * MIB))
    standin.pin_limit, arena, own = pool * MIB, Arena(2048 * MIB), pins.Pins(standin)
    own.pin(range(arena.address, arena.address + arena.capacity + 1, 64 * MIB))
    pinned = sum(end - start for start, end in standin.pinned.items()) // MIB
    own.close()
    assert most - 64 <= pinned <= most
    assert len(caplog.records) == 1
