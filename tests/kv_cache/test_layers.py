"""Paged layers beside transformers' own, and the memory that attention takes."""

import copy
import random

import pytest
import torch
from support.commands import python
from support.decoding import write_decoder
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from offload.kv_cache import layers as kv_layers
from offload.kv_cache.layers import PAGED


@pytest.mark.parametrize("window", [None, 2, 9])
@pytest.mark.parametrize("seed", range(5))
def test_any_history_gives_what_transformers_gives(monkeypatch, window, seed):
    for name in ("PAGE_TOKENS", "LEAST_PAGE_TOKENS", "RESERVED_BYTES"):
        monkeypatch.setattr(kv_layers, name, 4)
    rng, batch = random.Random(seed), 2
    ours, theirs = (DynamicSlidingWindowLayer(window) if window else DynamicLayer() for _ in "ab")
    ours.__class__ = PAGED[type(ours)]
    for step in range(150):
        action = rng.choice(["update"] * 6 + ["crop", "reorder", "copy", "select", "repeat"])
        length = theirs.get_seq_length()
        if action == "update" or not step:
            count = rng.choice([1, 1, 1, 3, 20])
            new = torch.randn(batch, 2, count, 4), torch.randn(batch, 2, count, 3)
            assert all(map(torch.equal, ours.update(*new), theirs.update(*new)))
        elif action == "copy":
            original, ours = ours, copy.deepcopy(ours)
            original.keys.zero_()
        elif action == "crop" and length > 2 and not (window and length >= window):
            ours.crop(-2), theirs.crop(-2)
        elif action == "reorder":
            order = torch.tensor(rng.choices(range(batch), k=batch))
            ours.reorder_cache(order), theirs.reorder_cache(order)
        elif action == "select":
            kept, batch = torch.tensor([0]), 1
            ours.batch_select_indices(kept), theirs.batch_select_indices(kept)
        elif action == "repeat" and batch == 1:
            ours.batch_repeat_interleave(batch := 3), theirs.batch_repeat_interleave(batch)
        assert ours.get_seq_length() == theirs.get_seq_length()
        assert ours.get_mask_sizes(1) == theirs.get_mask_sizes(1)
        assert torch.equal(ours.keys, theirs.keys)
        assert torch.equal(ours.values, theirs.values)


def test_a_token_copies_none_before_it():
    layer, addresses = kv_layers.GrowingLayer(), set()
    for _ in range(2000):
        addresses.add(layer.update(*torch.randn(2, 1, 2, 1, 4))[0].data_ptr())
    assert len(addresses) == 1


@pytest.mark.slow
def test_a_long_prompt_with_sinks_builds_no_scores(tmp_path):
    """transformers' would be 16 x 3,000 x 3,000 floats, 576 MB, several times over."""
    write_decoder(tmp_path, "gpt_oss", num_attention_heads=16, layers=2)
    script = f"""
import torch, offload
from offload.machine.system import peak_process_bytes
model = offload.load({str(tmp_path)!r}, dtype=torch.float32, gpu=0)
with torch.no_grad():
    model(torch.ones(1, 8, dtype=torch.long))
    before = peak_process_bytes()
    model(torch.randint(4, 200, (1, 3000)), logits_to_keep=1)
print(peak_process_bytes() - before)
"""
    assert int(python("-c", script).out) < 250e6
