import operator
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from offload.kernels.isa import available_isas, choose_isa
from offload.kernels.trained_attention import attend_with_gradient

ISA = choose_isa(available_isas()[-1])


def draw(rng, dtype):
    batch, key_heads, group = rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([1, 2, 7])
    queries = rng.choice([1, 2, 9, 50, 130, 300])
    length = rng.choice([queries, queries, 1, 49, queries + 95])
    size, value_size = rng.choice([(8, 8), (64, 64), (24, 16), (256, 50), (97, 130)])
    shapes = [
        (queries, key_heads * group, size),
        (length, key_heads, size),
        (length, key_heads, value_size),
    ]
    states = [torch.randn(batch, *each).to(dtype).transpose(1, 2) for each in shapes]
    if rng.random() < 0.3:
        states = [each.mT.contiguous().mT for each in states]
    behind = torch.arange(length - queries, length)[:, None] - torch.arange(length)
    seen = ((behind >= 0) & (behind < rng.choice([1, 5, 100, 10**6])))[None, None]
    if rng.random() < 0.5:  # some queries then see nothing
        seen = seen & (torch.rand(batch, 1, 1, length) > 0.3)
    slopes = torch.rand(1, key_heads * group, 1, 1) * -behind.abs() / 100
    mask = rng.choice([None, None, seen, slopes.to(dtype).where(seen, -torch.inf)])
    options = {"scale": rng.choice([None, 3 * size**-0.5]), "enable_gqa": group > 1}
    return states, mask, options | {"is_causal": mask is None and rng.random() < 0.7}


def with_gradients(function, states, mask, options):
    states = [each.detach().requires_grad_() for each in states]
    out = function(*states, mask, **options)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return out.detach(), *torch.autograd.grad(out, states, weights.to(out.dtype))


def ours(isa):
    return lambda *args, **options: attend_with_gradient(isa, operator.call, *args, **options)


@pytest.mark.parametrize("isa", available_isas()[1:])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_isa_matches_torch_in_float64(isa, dtype):
    rng, allowed = random.Random(0), 1e-5 if dtype is torch.float32 else 1e-2
    torch.manual_seed(0)
    for _ in range(20):
        states, mask, options = draw(rng, dtype)
        found = with_gradients(ours(choose_isa(isa)), states, mask, options)
        mask = mask.double() if mask is not None and mask.is_floating_point() else mask
        with sdpa_kernel(SDPBackend.MATH):
            wide = [each.double() for each in states]
            wanted = with_gradients(scaled_dot_product_attention, wide, mask, options)
        # Where a query sees one key, the scores' gradients are zero but for rounding.
        floor = wanted[-1].norm()
        for one, other in zip(found, wanted, strict=True):
            assert one.dtype is dtype
            assert (one - other).norm() <= allowed * max(other.norm(), floor)


def test_the_threads_do_not_change_the_gradients(monkeypatch):
    case = draw(random.Random(3), torch.float32)
    first = with_gradients(ours(ISA), *case)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert all(map(torch.equal, with_gradients(ours(ISA), *case), first))


def test_autocast_narrows_as_in_torch():
    states = torch.randn(3, 1, 2, 20, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        found, wanted = (f(*states) for f in (ours(ISA), scaled_dot_product_attention))
    torch.testing.assert_close(found, wanted, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_the_result_lies_as_torchs_does(order):
    states = [torch.empty_permuted((2, 3, 20, 8), order).normal_() for _ in range(3)]
    assert ours(ISA)(*states).stride() == scaled_dot_product_attention(*states).stride()


def test_a_chosen_backend_is_left_to_torch():
    with sdpa_kernel(SDPBackend.MATH):
        assert ours(ISA)(*torch.randn(3, 1, 2, 5, 8)) is None


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((1, 2, 5, 8), torch.float32, {"dropout_p": 0.1}),
        ((1, 2, 5, 8), torch.float32, {"attn_mask": torch.zeros(1, 2, 5, 5, requires_grad=True)}),
        ((1, 2, 5, 8), torch.float32, {"attn_mask": torch.zeros(1, 2, 5, 4)}),
        ((1, 2, 5, 257), torch.float32, {}),
        ((1, 2, 0, 8), torch.float32, {}),
        ((2, 5, 8), torch.float32, {}),
        ((1, 2, 5, 8), torch.float16, {}),
    ],
)
def test_the_rest_is_left_to_torch(shape, dtype, options):
    assert ours(ISA)(*torch.randn(3, *shape).to(dtype), **options) is None
