import ctypes
import itertools
import mmap
import random
from dataclasses import replace

import gguf
import pytest
import torch
from support.blocks import by_gguf, is_integer, is_known_to_gguf, random_rows
from support.definitions import rounded

from offload.base import native
from offload.formats.codebooks import codebook
from offload.formats.encodings import QUANT_TYPES
from offload.formats.layouts import LAYOUTS
from offload.formats.native_table import has_kernel
from offload.formats.quantizing import pack
from offload.kernels.isa import available_isas, choose_isa
from offload.kernels.matmul import Matrix, start_matmul
from offload.kernels.unpacking import unpack

TORCH = choose_isa("torch")
OF_GGUF = [*filter(is_known_to_gguf, LAYOUTS)]


def multiply(isa, x, quant_type, rows, length, cuts=()):
    memory = torch.cat([rows.new_zeros(3), rows.flatten()])  # no block is aligned
    matmul = start_matmul(isa, x, Matrix(quant_type, length, len(rows), False), None)
    for start, stop in itertools.pairwise(sorted({0, *cuts, len(rows)})):
        matmul.multiply([(memory.data_ptr() + 3 + start * rows.shape[1], start, stop - start)])
    return matmul.result()


def test_the_sizes_are_ggufs():
    for quant_type in OF_GGUF:
        kind = gguf.GGMLQuantizationType(quant_type.ggml_type)
        assert kind.name == quant_type.name
        assert gguf.GGML_QUANT_SIZES[kind] == (quant_type.block, quant_type.block_bytes)


def test_every_type_has_a_layout_and_native_kernels():
    assert {*LAYOUTS} == {*QUANT_TYPES.values()}
    assert all(map(has_kernel, LAYOUTS))


def test_the_types_that_are_newer_than_gguf():
    """Each block has a half, and then its codes from the lowest bit up."""
    for name, byte, codes in (("Q1_0", 0b1101, [1, -1, 1, 1]), ("Q2_0", 0b10110100, [-1, 0, 2, 1])):
        quant_type = QUANT_TYPES[name]
        rows = torch.tensor([[0x00, 0x38, byte, *[0] * 15]], dtype=torch.uint8)
        expected = torch.tensor([[*codes, *[-1] * (quant_type.block - 4)]]) / 2
        assert torch.equal(unpack(TORCH, rows, quant_type, quant_type.block), expected)


@pytest.mark.parametrize(
    "values", [codebook("IQ2_XS"), codebook("IQ2_XXS") + 1, torch.arange(2048).char() & 7]
)
def test_a_codebook_that_the_kernels_cannot_hold_is_refused(values):
    with pytest.raises(ValueError, match="IQ2_XXS codebook"):
        native.core.fill_codebook("IQ2_XXS", values.data_ptr(), values.numel())


@pytest.mark.parametrize("quant_type", LAYOUTS, ids=str)
def test_every_isa_decodes_the_same_values(quant_type):
    """The formats that are not GGUF's meet their own libraries in test_scaled.py."""
    for extreme, blocks in itertools.product((False, True), (1, 11, 64)):
        length = blocks * quant_type.block
        rows = random_rows(quant_type, 5, length, blocks, extreme)
        expected = (
            by_gguf(quant_type, rows)
            if quant_type in OF_GGUF
            else unpack(TORCH, rows, quant_type, length)
        )
        for isa in available_isas():
            assert torch.equal(unpack(choose_isa(isa), rows, quant_type, length), expected), isa


@pytest.mark.parametrize("quant_type", LAYOUTS, ids=str)
def test_every_isa_multiplies_exactly_or_rounds_as_documented(quant_type):
    rng, can_round = random.Random(0), is_integer(quant_type)
    torch.manual_seed(0)
    for tokens in (1, 2, 5, 6, 9, 28, 33, 270):
        length = quant_type.block * rng.choice([1, 3, 9, 1280 // quant_type.block])
        length -= rng.choice([0, 5]) * quant_type.name.startswith(("INT", "UINT", "FP8", "NVFP4/"))
        count, dtype = rng.choice([1, 7, 50, 200]), rng.choice([torch.float32, torch.bfloat16])
        rows, x = (
            random_rows(quant_type, count, length, tokens),
            torch.randn(tokens, length).to(dtype),
        )
        weight, cuts = (
            unpack(TORCH, rows, quant_type, length).double(),
            rng.choices(range(count), k=2),
        )
        for name, rounds in itertools.product(available_isas(), (False, True)):
            is_rounded = rounds and can_round and name != "torch"
            taken = rounded(x.float(), LAYOUTS[quant_type].group) if is_rounded else x.double()
            isa = replace(choose_isa(name), rounds=rounds)
            ours, exact = multiply(isa, x, quant_type, rows, length, cuts), taken @ weight.t()
            # A value half-way between two steps may go either way, and bfloat16 has many.
            allowed = 2e-2 if dtype is torch.bfloat16 else 2e-3 if is_rounded else 1e-5
            errors = (ours - exact).abs() / (weight.norm(dim=1) + exact.abs() + 1e-30)
            assert errors.max() <= 2 * allowed, (name, rounds, tokens, length, count)
            assert dtype is torch.bfloat16 or errors.median() < 1e-5


@pytest.mark.parametrize("quant_type", [*filter(is_integer, LAYOUTS)], ids=str)
def test_neither_blocks_nor_threads_change_a_bit(quant_type, monkeypatch):
    length = 9 * quant_type.block
    rows = random_rows(quant_type, 71, length)
    x = torch.randn(3, length, generator=torch.Generator().manual_seed(0))
    for isa in map(choose_isa, available_isas()[1:]):
        whole = multiply(isa, x, quant_type, rows, length)
        for threads, cuts in ((1, (1, 3, 70)), (3, (6, 13))):
            monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
            assert torch.equal(multiply(isa, x, quant_type, rows, length, cuts), whole), isa
        alone = multiply(isa, x[1:2], quant_type, rows, length)
        assert torch.equal(multiply(isa, x[1:2], quant_type, rows, length, (5, 7)), alone), isa
        torch.testing.assert_close(alone, whole[1:2], rtol=0, atol=1e-4 * whole.abs().max())


@pytest.mark.parametrize("quant_type", OF_GGUF, ids=str)
@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_the_largest_matmuls_do_not_overflow(quant_type, tokens):
    layout, scale_bytes = LAYOUTS[quant_type], {"MXFP4": 1, "NVFP4": 4, "IQ1_M": 8}
    for byte, sign in itertools.product((0x00, 0x7F, 0x80, 0xFF), (1, -1)):
        blocks = torch.full(
            (512 // quant_type.block, quant_type.block_bytes), byte, dtype=torch.uint8
        )
        for start in {layout.scale_at, layout.minimum_at} - {None}:
            blocks[:, start : start + scale_bytes.get(quant_type.name, 2)] = 0x30
        rows, x = blocks.view(1, -1), torch.full((tokens, 512), float(sign))
        weight = by_gguf(quant_type, rows)
        for name in available_isas():
            ours = multiply(choose_isa(name), x, quant_type, rows, 512)
            assert (ours - x @ weight.t()).abs().max() <= 1e-4 * (weight.abs().sum() + 1), name


def test_nothing_beyond_the_last_row_is_read():
    """The rows end at a page that cannot be read, so a failure here is a crash."""
    size = 16 * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    end = memory.data_ptr() + size
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    for quant_type, blocks in itertools.product(LAYOUTS, (1, 5)):
        length = blocks * quant_type.block
        rows, x = random_rows(quant_type, 13, length), torch.ones(40, length)
        memory[size - rows.numel() : size] = rows.flatten()
        weight = unpack(TORCH, rows, quant_type, length)
        for name, tokens in itertools.product({*available_isas()} - {"torch"}, (1, 2, 40)):
            matmul = start_matmul(
                choose_isa(name), x[:tokens], Matrix(quant_type, length, 13, False), None
            )
            matmul.multiply([(end - rows.numel(), 0, 13)])
            assert ((matmul.result() - weight.sum(1)).abs() <= 1e-4 * weight.abs().sum(1)).all()


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("tokens", [2, 40])
def test_a_nan_is_not_rounded_away(isa, tokens):
    quant_type, x = QUANT_TYPES["Q4_K"], torch.zeros(tokens, 256)
    x[1, 77] = torch.nan
    out = multiply(choose_isa(isa), x, quant_type, random_rows(quant_type, 4, 256), 256)
    assert out[1].isnan().all()
    assert not out[0].any()


def test_quantizing_to_q8_0_gives_ggufs_scales():
    values = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
    theirs = torch.from_numpy(gguf.quantize(values.numpy(), gguf.GGMLQuantizationType.Q8_0))
    ours, quant_type = pack(QUANT_TYPES["Q8_0"], values), QUANT_TYPES["Q8_0"]
    assert torch.equal(ours.view(-1, 34)[:, :2], theirs.view(-1, 34)[:, :2])
    errors = [(by_gguf(quant_type, each) - values).norm() for each in (ours, theirs)]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize("scale", [1e-36, 0.02, 1e30])
def test_fp12_keeps_bfloat16(scale):
    generator, quant_type = torch.Generator().manual_seed(0), QUANT_TYPES["FP12"]
    spread = 2.0 ** torch.randint(-20, 1, (64, 256), generator=generator)
    values = (torch.randn(64, 256, generator=generator) * spread * scale).bfloat16().float()
    values[0], values[1, ::2], values[2, 0] = 0, 0, torch.finfo(torch.bfloat16).min
    found = unpack(choose_isa(), pack(quant_type, values), quant_type, 256).view(-1, 64)
    values = values.view(-1, 64)
    largest = values.abs().amax(1, keepdim=True)
    is_small = (values != 0) & (values.abs() < largest / 2**14)
    assert torch.equal(found[~is_small], values[~is_small])
    assert ((found - values).abs() <= largest * 2.9e-7).all()


# llama.cpp's own quantizer leaves 0.072, 0.079 and 0.297 of such values.
@pytest.mark.parametrize(("name", "most"), [("Q4_K", 0.074), ("Q4_1", 0.079), ("Q2_K", 0.297)])
@pytest.mark.parametrize("scale", [0.02, 100])
def test_quantizing_comes_close(name, most, scale):
    values = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)) * scale
    values[0], values[1, :256] = 0, scale
    found = by_gguf(QUANT_TYPES[name], pack(QUANT_TYPES[name], values))
    assert (found - values).norm() / values.norm() < most
    assert not found[0].any()
    assert (found[1, :256] / scale - 1).abs().max() < 0.01
