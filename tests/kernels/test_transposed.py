"""Matmuls by the transpose of a packed weight, which backward takes."""

import random
from dataclasses import replace

import pytest
import torch
from support.blocks import random_rows

from offload.formats.encodings import QUANT_TYPES
from offload.formats.quantizing import pack
from offload.kernels.isa import available_isas, choose_isa
from offload.kernels.matmul import Matrix, NativeMatmul, start_matmul
from offload.kernels.unpacking import unpack

NATIVE = available_isas()[1:]
Q4_K = QUANT_TYPES["Q4_K"]


def multiply(isa, x, quant_type, rows, length, cut=0):
    matmul = start_matmul(isa, x, Matrix(quant_type, len(rows), length, True), None)
    assert isinstance(matmul, NativeMatmul)
    for start, stop in ((0, cut), (cut, len(rows))):
        matmul.multiply([(rows.data_ptr() + start * rows.shape[1], start, stop - start)])
    return matmul.result()


def error_of(ours, x, weight):
    """Returns the worst token's error, as a part of the norm of its terms, which may cancel."""
    x, weight = x.double(), weight.double()
    terms = (x * weight.norm(dim=1)).norm(dim=1)
    return float(((ours.double() - x @ weight).norm(dim=1) / terms).max())


@pytest.mark.parametrize("name", NATIVE)
def test_every_type_at_any_size(name):
    rng = random.Random(name)
    torch.manual_seed(0)
    for quant_type in QUANT_TYPES.values():
        length = quant_type.block * rng.randint(-(-64 // quant_type.block), 600 // quant_type.block)
        count, tokens = rng.choice([3, 127, 301]), rng.choice([1, 7, 13, 50])
        rows = random_rows(quant_type, count, length)
        weight = unpack(choose_isa("torch"), rows, quant_type, length)
        for dtype, rounds, most in (
            (torch.float32, False, 1e-5),
            (torch.bfloat16, False, 1e-2),
            (torch.float32, True, 3e-2),
        ):
            x, isa = torch.randn(tokens, count).to(dtype), replace(choose_isa(name), rounds=rounds)
            ours = multiply(isa, x, quant_type, rows, length, rng.randrange(count))
            assert error_of(ours, x, weight) < most, (quant_type.name, dtype, rounds)


def test_rounding_does_not_mind_the_sizes_of_rows_or_of_tokens():
    """A large row with a small gradient is usual, and gradients span many powers of ten."""
    quant_type, generator = QUANT_TYPES["Q8_0"], torch.Generator().manual_seed(0)
    sizes = 10 ** torch.linspace(-2, 2, 256)[torch.randperm(256, generator=generator)]
    weight = torch.randn(256, 512, generator=generator) * sizes[:, None]
    rows = pack(quant_type, weight)
    x = torch.randn(20, 256, generator=generator) / sizes * 10 ** -torch.arange(20.0)[:, None]
    weight = unpack(choose_isa("torch"), rows, quant_type, 512)
    assert error_of(multiply(choose_isa(), x, quant_type, rows, 512), x, weight) < 0.015


@pytest.mark.parametrize("name", NATIVE)
def test_a_nan_stays_with_its_token(name):
    x = torch.zeros(3, 140)
    x[1, 133] = torch.nan
    out = multiply(choose_isa(name), x, Q4_K, random_rows(Q4_K, 140, 256), 256)
    assert out[1].isnan().all()
    assert not out[::2].any()


def test_a_token_gets_the_same_sums_among_any_others_and_on_any_threads():
    rows, x = random_rows(Q4_K, 200, 512), torch.randn(700, 200).bfloat16()
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            results.append(multiply(choose_isa(), x, Q4_K, rows, 512))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
    assert torch.equal(multiply(choose_isa(), x[690:691], Q4_K, rows, 512), results[0][690:691])


def test_activations_that_had_to_be_copied_outlive_the_call_that_took_them():
    rows, x = random_rows(Q4_K, 64, 256), torch.randn(20, 128)[:, :64]
    matmul = start_matmul(choose_isa(), x, Matrix(Q4_K, 64, 256, True), None)
    others = [torch.full((20, 64), torch.nan) for _ in range(50)]  # These would reuse its memory.
    matmul.multiply([(rows.data_ptr(), 0, 64)])
    assert torch.equal(matmul.result(), multiply(choose_isa(), x.clone(), Q4_K, rows, 256))
    del others
