import itertools
import random

import pytest
import torch

from offload import OffloadError
from offload.base import native
from offload.kernels.isa import available_isas, choose_isa
from offload.kernels.matmul import Matrix, start_matmul

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def multiply(isa, x, weight, bias=None, transposed=False, cuts=(), skew=0):
    """`weight` is [outputs, inputs]. It is stored `skew` bytes off alignment, in blocks."""
    stored = (weight.t() if transposed else weight).contiguous()
    memory = torch.cat([torch.zeros(skew, dtype=torch.uint8), stored.flatten().view(torch.uint8)])
    matrix = Matrix(weight.dtype, weight.shape[1], weight.shape[0], transposed)
    matmul = start_matmul(choose_isa(isa), x, matrix, bias)
    for start, stop in itertools.pairwise(sorted({0, *cuts, len(stored)})):
        matmul.multiply(
            [(memory.data_ptr() + skew + start * stored[0].nbytes, start, stop - start)]
        )
    return matmul.result()


def fetching_each_way():
    try:
        for way in range(native.core.FETCH_WAYS):
            native.core.force_fetch(way)
            yield
    finally:
        native.core.force_fetch(-1)


def test_the_native_core_is_built():
    assert native.MISSING is None
    assert "portable" in available_isas()


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("stored", DTYPES, ids=str)
@pytest.mark.parametrize("active", DTYPES, ids=str)
def test_every_isa_matches_float64(isa, stored, active):
    rng = random.Random(0)
    torch.manual_seed(0)
    for tokens in (1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33, 70, 300):
        for transposed in (False, True):
            inputs, outputs = (
                rng.choice([1, 7, 64, 70, 257, 1100]),
                rng.choice([1, 5, 48, 193, 500]),
            )
            x, weight = (
                torch.randn(tokens, inputs).to(active),
                torch.randn(outputs, inputs).to(stored),
            )
            bias = rng.choice([None, torch.randn(outputs).to(active)])
            cuts = rng.choices(range(inputs if transposed else outputs), k=2)
            ours = multiply(isa, x, weight, bias, transposed, cuts, skew=rng.randrange(8))
            exact = x.double() @ weight.double().t() + (0 if bias is None else bias.double())
            # The native kernels round once. torch also rounds weights, and again after the bias.
            roundings = 4 if isa == "torch" else 0.51
            allowed = (roundings * torch.finfo(active).eps + 1e-5) * max(exact.abs().max(), 1)
            assert ours.dtype is active
            assert (ours - exact).abs().max() <= allowed, (tokens, inputs, outputs, transposed)


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("stored", DTYPES[1:], ids=str)
def test_every_16_bit_value_is_widened_exactly(isa, stored):
    weight = torch.arange(2**16).to(torch.int16).view(stored).view(-1, 1)
    ours = multiply(isa, torch.ones(1, 1), weight)
    torch.testing.assert_close(ours, weight.float().t(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("isa", available_isas()[1:])
@pytest.mark.parametrize("tokens", [1, 6, 40])
def test_neither_blocks_nor_threads_change_a_bit(isa, tokens, monkeypatch):
    x, weight = torch.randn(tokens, 700), torch.randn(450, 700).bfloat16()
    whole = multiply(isa, x, weight)
    for threads in (1, 3, 16):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        assert torch.equal(multiply(isa, x, weight, cuts=(3, 100, 449)), whole)


@pytest.mark.parametrize("isa", available_isas()[1:])
def test_the_probe_reads_every_value(isa):
    values = torch.ones(3 * 2**20 + 77)
    index = choose_isa(isa).index
    for _ in fetching_each_way():
        assert native.core.sum(index, 2, values.data_ptr(), len(values)) == len(values)


@pytest.mark.parametrize("isa", available_isas()[1:])
@pytest.mark.parametrize("stored", DTYPES, ids=str)
def test_every_way_of_fetching_gives_the_same_bits(isa, stored):
    rng = random.Random(0)
    for tokens in range(1, 9):
        shape = rng.randint(1, 300), rng.randint(1, 700)
        x, weight = torch.randn(tokens, shape[1]), torch.randn(shape).to(stored)
        first, *others = (multiply(isa, x, weight, skew=1) for _ in fetching_each_way())
        assert all(torch.equal(each, first) for each in others)
        torch.testing.assert_close(first, x @ weight.float().t(), atol=1e-3, rtol=1e-4)


def test_results_stay_the_same_while_the_ways_are_tried():
    x, weight = torch.randn(1, 1024), torch.randn(1024, 1024).bfloat16()
    first = multiply(None, x, weight)
    assert all(torch.equal(multiply(None, x, weight), first) for _ in range(2100))


def test_the_environment_forces_an_isa(monkeypatch):
    monkeypatch.setenv("OFFLOAD_ISA", "portable")
    assert choose_isa().name == "portable"
    monkeypatch.setenv("OFFLOAD_ISA", "mmx")
    with pytest.raises(OffloadError, match=r"mmx.*portable"):
        choose_isa()
