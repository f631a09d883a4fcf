import itertools
import random
from dataclasses import replace

import gguf
import pytest
import torch
from support.blocks import by_gguf, random_rows
from support.definitions import rounded

from offload import CheckpointError
from offload.formats import native_table
from offload.formats.encodings import PACKINGS
from offload.formats.layouts import LAYOUTS
from offload.formats.quantizing import pack
from offload.kernels.isa import available_levels, choose_level
from offload.kernels.matmul import Matrix, start_product
from offload.kernels.unpacking import require_readable, unpack

TORCH = choose_level("torch")
OF_GGUF = [each for each in LAYOUTS if each.ggml_type]
KNOWN_TO_GGUF = {kind.value for kind in gguf.quants._type_traits}
OTHERS = [e for e in PACKINGS.values() if e not in LAYOUTS and e.ggml_type in KNOWN_TO_GGUF]


def multiply(level, x, packing, rows, length, cuts=(), transposed=False):
    memory = torch.cat([rows.new_zeros(3), rows.flatten()])  # no block is aligned
    sizes = (len(rows), length) if transposed else (length, len(rows))
    product = start_product(level, x, Matrix(packing, *sizes, transposed), None)
    for start, stop in itertools.pairwise(sorted({0, *cuts, len(rows)})):
        product.multiply([(memory.data_ptr() + 3 + start * rows.shape[1], start, stop - start)])
    return product.result()


def test_the_sizes_are_ggufs():
    for packing in PACKINGS.values():
        if packing.ggml_type in KNOWN_TO_GGUF:
            kind = gguf.GGMLQuantizationType(packing.ggml_type)
            assert kind.name == packing.name
            assert gguf.GGML_QUANT_SIZES[kind] == (packing.block, packing.block_bytes)


@pytest.mark.parametrize("packing", LAYOUTS, ids=str)
def test_every_level_decodes_the_same_values(packing):
    """The formats that are not GGUF's meet their own libraries in test_scaled.py."""
    for extreme, blocks in itertools.product((False, True), (1, 11, 64)):
        length = blocks * packing.block
        rows = random_rows(packing, 5, length, blocks, extreme)
        expected = (
            by_gguf(packing, rows) if packing.ggml_type else unpack(TORCH, rows, packing, length)
        )
        for level in available_levels():
            assert torch.equal(unpack(choose_level(level), rows, packing, length), expected), level


@pytest.mark.parametrize("packing", LAYOUTS, ids=str)
def test_every_level_multiplies_exactly_or_rounds_as_documented(packing):
    rng, can_round = random.Random(0), packing.name[:3] not in ("NF4", "FP4", "FP8", "FP1")
    torch.manual_seed(0)
    for tokens in (1, 5, 6, 9, 17, 33, 270):
        length = packing.block * rng.choice([1, 3, 1280 // packing.block])
        length -= rng.choice([0, 5]) * packing.name.startswith(("INT", "FP8"))
        count, dtype = rng.choice([1, 7, 50, 200]), rng.choice([torch.float32, torch.bfloat16])
        rows, x = random_rows(packing, count, length, tokens), torch.randn(tokens, length).to(dtype)
        weight, cuts = unpack(TORCH, rows, packing, length).double(), rng.choices(range(count), k=2)
        for name, rounds in itertools.product(available_levels(), (False, True)):
            is_rounded = rounds and can_round and name != "torch"
            taken = rounded(x.float(), LAYOUTS[packing].group) if is_rounded else x.double()
            level = replace(choose_level(name), rounds=rounds)
            ours, exact = multiply(level, x, packing, rows, length, cuts), taken @ weight.t()
            # A value half-way between two steps may go either way, and bfloat16 has many.
            allowed = 2e-2 if dtype is torch.bfloat16 else 2e-3 if is_rounded else 1e-5
            errors = (ours - exact).abs() / (weight.norm(dim=1) + exact.abs() + 1e-30)
            assert errors.max() <= 2 * allowed, (name, rounds, tokens, length, count)
            assert dtype is torch.bfloat16 or errors.median() < 1e-5


@pytest.mark.parametrize("packing", OF_GGUF, ids=str)
@pytest.mark.parametrize("tokens", [1, 20])
def test_the_largest_products_do_not_overflow(packing, tokens):
    layout = LAYOUTS[packing]
    for byte, sign in itertools.product((0x00, 0x7F, 0x80, 0xFF), (1, -1)):
        blocks = torch.full((512 // packing.block, packing.block_bytes), byte, dtype=torch.uint8)
        for start in {layout.scale_at, layout.minimum_at} - {None}:
            blocks[:, start : start + 2 - (packing.name == "MXFP4")] = 0x30
        rows, x = blocks.view(1, -1), torch.full((tokens, 512), float(sign))
        weight = by_gguf(packing, rows)
        for name in available_levels():
            ours = multiply(choose_level(name), x, packing, rows, 512)
            assert (ours - x @ weight.t()).abs().max() <= 1e-4 * (weight.abs().sum() + 1), name


@pytest.mark.parametrize("level", available_levels())
@pytest.mark.parametrize("tokens", [2, 20])
def test_a_nan_is_not_rounded_away(level, tokens):
    packing, x = PACKINGS["Q4_K"], torch.zeros(tokens, 256)
    x[1, 77] = torch.nan
    out = multiply(choose_level(level), x, packing, random_rows(packing, 4, 256), 256)
    assert out[1].isnan().all()
    assert not out[0].any()


def test_a_product_with_the_transpose():
    packing, x = PACKINGS["Q5_K"], torch.randn(3, 40)
    rows = random_rows(packing, 40, 512)
    ours = multiply(choose_level(), x, packing, rows, 512, [9], transposed=True)
    torch.testing.assert_close(ours, x @ by_gguf(packing, rows), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("packing", OTHERS, ids=str)
def test_the_other_types_work(packing, caplog):
    """Through ggml if llama-cpp-python is installed, and else through gguf."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(256, (40, 512 // packing.block * packing.block_bytes), generator=generator)
    rows = (rows & 0xB3).byte()  # every scale is finite
    require_readable("model", [packing])
    assert ("very slow" in caplog.text) != native_table.has_kernel(packing)
    expected = by_gguf(packing, rows)
    torch.testing.assert_close(unpack(choose_level(), rows, packing, 512), expected)
    for tokens, rounds in itertools.product((2, 20), (False, True)):
        x = torch.randn(tokens, 512, generator=generator)
        ours = multiply(replace(choose_level(), rounds=rounds), x, packing, rows, 512)
        errors = (ours - x @ expected.t()).abs() / expected.norm(dim=1)
        assert errors.max() < (0.05 if rounds else 1e-4)


def test_a_type_that_nothing_reads_is_refused(monkeypatch):
    monkeypatch.setattr("offload.kernels.unpacking.has_kernel", lambda _: False)
    with pytest.raises(CheckpointError, match=r"Q2_0 weights.*llama-cpp-python"):
        require_readable("model", [PACKINGS["Q2_0"]])


def test_quantizing_to_q8_0_gives_ggufs_scales():
    values = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
    theirs = torch.from_numpy(gguf.quantize(values.numpy(), gguf.GGMLQuantizationType.Q8_0))
    ours, packing = pack(PACKINGS["Q8_0"], values), PACKINGS["Q8_0"]
    assert torch.equal(ours.view(-1, 34)[:, :2], theirs.view(-1, 34)[:, :2])
    errors = [(by_gguf(packing, each) - values).norm() for each in (ours, theirs)]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize("scale", [1e-36, 0.02, 1e30])
def test_fp12_keeps_bfloat16(scale):
    generator, packing = torch.Generator().manual_seed(0), PACKINGS["FP12"]
    spread = 2.0 ** torch.randint(-20, 1, (64, 256), generator=generator)
    values = (torch.randn(64, 256, generator=generator) * spread * scale).bfloat16().float()
    values[0], values[1, ::2], values[2, 0] = 0, 0, torch.finfo(torch.bfloat16).min
    found = unpack(choose_level(), pack(packing, values), packing, 256).view(-1, 64)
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
    found = by_gguf(PACKINGS[name], pack(PACKINGS[name], values))
    assert (found - values).norm() / values.norm() < most
    assert not found[0].any()
    assert (found[1, :256] / scale - 1).abs().max() < 0.01
