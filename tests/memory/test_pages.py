"""Paged arrays beside plain tensors, under random use."""

import errno
import os
import random

import pytest
import torch

from offload.base.errors import OffloadError
from offload.hybrid import paged_matmul
from offload.hybrid.paged_matmul import Rows
from offload.kernels.adamw import AdamStep, sum_of_squares, update
from offload.memory.budget import Budget
from offload.memory.cyclic import CyclicStream
from offload.memory.division import HostWeights
from offload.memory.governor import Governor
from offload.memory.paging import pager as pages
from offload.memory.paging.lazy_pager import LazyPager
from offload.memory.paging.page import Access, Role
from offload.memory.paging.paged_array import DeferredUpdate, PagedArray
from offload.memory.paging.stripes import Scratch
from offload.storage.reader import Reader

BUDGET = 400_000
CPU = torch.device("cpu")


@pytest.fixture
def governor(monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", 12288)
    made = Governor(HostWeights(CyclicStream([[]], BUDGET, Reader())), Budget(BUDGET, BUDGET), 0)
    yield made
    made.close()


def double(array, index):
    with array.lease_as_is(index, Access.UPDATE) as rows:
        rows.mul_(2)


@pytest.mark.parametrize("seed", range(4))
def test_nothing_is_lost_and_the_budget_holds(seed, governor, tmp_path):
    rng, pager, twins = (
        random.Random(seed),
        LazyPager(governor, Scratch.of(tmp_path), None).pager,
        [],
    )
    torch.manual_seed(seed)
    with pager.working():
        pager.widen_ring(pages.PAGE_BYTES)
    for _ in range(250):
        if len(twins) < 6:
            shape = rng.randint(1, 300), rng.randint(1, 200)
            twins.append((PagedArray(pager, shape, rng.choice(list(Role))), torch.zeros(shape)))
        array, plain = rng.choice(twins)
        start, stop = sorted(rng.randint(0, plain.numel()) for _ in range(2))
        first = rng.randrange(len(plain))
        rows = Rows(array, first, rng.randint(1, len(plain) - first))
        part = plain[first : first + rows.length]
        left, right = (torch.randint(-3, 4, (3, size)).float() for size in part.shape)
        match rng.randrange(8):
            case 0 | 1:
                array.write(start, values := torch.randint(-9, 9, (stop - start,)).float())
                plain.view(-1)[start:stop] = values
            case 2:
                with pager.working():
                    paged_matmul.add_outer(rows, left, right)
                part += left.T @ right
            case 3:
                assert torch.equal(paged_matmul.multiply(left, rows, True), left @ part)
                assert torch.equal(paged_matmul.multiply(right, rows, False), right @ part.T)
            case 4:
                array.defer(DeferredUpdate(double, []))
                plain *= 2
            case 5:
                governor.claim(rng, rng.randint(0, governor.room_for(rng)), "The test")
            case 6:
                twins.pop(rng.randrange(len(twins)))
            case 7:
                assert array.sum_of_squares() == plain.double().square().sum()
        found = array.read(start, stop, torch.float32, CPU) if rng.random() < 0.5 else None
        assert found is None or torch.equal(found, plain.view(-1)[start:stop])
        assert governor.held_bytes <= governor.allowance
    assert pager.residency.reader.bytes_read
    assert not [*tmp_path.iterdir()]


def test_a_full_disk_is_named_and_stops_all_later_use(governor, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "")

    array = PagedArray(
        LazyPager(governor, Scratch.of(tmp_path), None).pager, (1000, 200), Role.WEIGHTS
    )
    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(OffloadError, match="No space left"):
        array.write(0, torch.ones(200_000))
    with pytest.raises(OffloadError, match="lost"):
        array.read(0, 1, torch.float32, CPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # native, and the reference
def test_the_update_is_torchs(dtype):
    torch.manual_seed(0)
    weight = torch.randn(70_001, dtype=dtype)
    twin, moments = torch.nn.Parameter(weight.clone()), torch.zeros(2, len(weight), dtype=dtype)
    optimizer = torch.optim.AdamW([twin], 0.01, (0.8, 0.95), 1e-6, 0.1)
    for step in range(1, 4):
        gradient = torch.randn_like(weight)
        twin.grad = gradient / 4
        optimizer.step()
        numbers = AdamStep.of(step, 0.01, (0.8, 0.95), 1e-6, 0.1)._replace(gradient_scale=0.25)
        update(numbers, weight, gradient, *moments)
    torch.testing.assert_close(weight, twin.detach())
    assert float(sum_of_squares(weight)) == pytest.approx(weight.double().square().sum().item())
