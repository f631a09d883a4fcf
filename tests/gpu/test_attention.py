"""Attention on the GPU never takes torch's math kernel unawares, which builds all of the scores."""

from collections import Counter

import pytest
import torch
import transformers
from support.batches import error_of, finish, request, start, tokens
from support.decoding import write_decoder
from support.tiny import relative_error, token_ids, write_tiny
from support.vram import vram_within
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import offload
from offload.base.sizes import MB
from offload.engine.runtime import runtime_of
from offload.kernels.attention import Scoring
from offload.layers.attention import OwnAttention

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@pytest.fixture
def attend(gpu, llama):
    """What a packed batch calls for each of its sequences."""
    model = offload.load(llama)
    with gpu.running_a_model():
        yield runtime_of(model).runner.fusers.of(model).attention.attend_causally


def states(queries, length, size, dtype, value_size=None, heads=8):
    generator = torch.Generator().manual_seed(0)
    shapes = (heads, queries, size), (2, length, size), (2, length, value_size or size)
    return [torch.randn(1, *shape, generator=generator).to(dtype) for shape in shapes]


def expected(query, keys, values, window):
    behind = torch.arange(keys.shape[2])[-query.shape[2] :, None] - torch.arange(keys.shape[2])
    seen = (behind >= 0) & (behind < (window or keys.shape[2]))
    wide = (each.double() for each in (query, keys, values))
    return scaled_dot_product_attention(*wide, seen, scale=0.3, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(16, 16), (24, 16), (10, 10), (264, 264)])
def test_a_sequence_of_a_packed_batch(gpu, attend, dtype, size, value_size):
    for queries, length, window in [
        (1, 30, 0),
        (1, 30, 7),
        (9, 9, 0),
        (9, 9, 4),
        (9, 30, 0),
        (9, 30, 7),
    ]:
        operands = states(queries, length, size, dtype, value_size)
        scoring = Scoring(0.3, is_causal=True, lead=length - queries, window=window)
        fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        with sdpa_kernel(fused):
            found = attend(*(each.to(gpu.device) for each in operands), None, scoring)
        error = relative_error(found.cpu().double(), expected(*operands, window))
        assert error < (1e-4 if dtype is torch.float32 else 0.05)


def test_a_chunk_of_a_long_prompt_builds_no_scores(gpu, attend):
    """They would take 34 MB in float32. The mask takes 3 MB."""
    operands = [each.to(gpu.device) for each in states(256, 4096, 16, torch.bfloat16)]
    with vram_within(gpu, 4 * MB + gpu.runtime_bytes):
        attend(*operands, None, Scoring(0.3, is_causal=True, lead=4096 - 256))


def test_the_sequences_of_a_batch_take_only_fused_kernels(standin, tmp_path, monkeypatch):
    reference = write_decoder(tmp_path, "llama").from_pretrained(tmp_path, dtype=torch.float32)
    taken, attend_causally = Counter(), OwnAttention.attend_causally

    def watched(*operands):
        standin.attention_kernels.clear()
        out = attend_causally(*operands)
        taken.update(standin.attention_kernels)
        return out

    monkeypatch.setattr(OwnAttention, "attend_causally", watched)
    done = finish(start(tmp_path)[1], request(tokens(40, 0)), request(tokens(21, 1), 9))
    assert all(error_of(each, reference) < 1e-4 for each in done)
    assert set(taken) == {"efficient"}


def test_heads_that_no_fused_kernel_takes_are_attended_in_tiles(standin, tmp_path):
    write_tiny(tmp_path, head_dim=10)
    model, ids = offload.load(tmp_path, dtype=torch.bfloat16), token_ids(2, 20)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    with torch.no_grad():
        model(ids, attention_mask=mask)  # compares with transformers'
        standin.attention_kernels.clear()
        found = model(ids, attention_mask=mask).logits
    assert not standin.attention_kernels
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    wanted = reference(ids, attention_mask=mask).logits
    assert relative_error(found[:, 3:].float(), wanted[:, 3:]) < 0.05


@pytest.mark.parametrize(
    ("capability", "dtype", "heads", "has_mask", "kernel"),
    [
        ((9, 0), torch.bfloat16, 8, True, "cudnn"),
        ((8, 6), torch.bfloat16, 8, False, "flash"),
        ((8, 6), torch.bfloat16, 2, True, "efficient"),
        ((8, 6), torch.bfloat16, 8, True, "math"),
        ((8, 6), torch.float32, 8, False, "math"),
        ((7, 5), torch.float16, 2, False, "efficient"),
    ],
)
def test_the_stand_in_chooses_as_cuda_does(standin, capability, dtype, heads, has_mask, kernel):
    standin.capability, results = capability, []
    for device in (standin.device, "cpu"):
        operands = [e.to(device).requires_grad_() for e in states(9, 9, 16, dtype, heads=heads)]
        mask = torch.ones(9, 9, dtype=torch.bool).tril().to(device) if has_mask else None
        out = scaled_dot_product_attention(*operands, mask, is_causal=not has_mask, enable_gqa=True)
        results.append([out, *torch.autograd.grad(out.square().sum(), operands)])
    assert set(standin.attention_kernels) == {kernel}
    for found, wanted in zip(*results, strict=True):
        assert relative_error(found.cpu().float(), wanted.float()) < 0.03
