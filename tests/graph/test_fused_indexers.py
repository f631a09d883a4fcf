"""Fused tokens of models with sparse attention, at contexts beyond their indexers' budgets."""

import copy

import pytest
import torch
from support.decoding import decode, is_one_program
from support.indexers import TAKEN_OVER, cases, write_indexed
from support.tiny import relative_error, token_ids
from support.versions import CACHE

import offload

FLOAT32 = {"dtype": torch.float32}


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("indexed")
    return folder, write_indexed(folder, "qwen4_moe_text")


@pytest.mark.parametrize("name", cases(TAKEN_OVER))
def test_a_token_is_one_program(tmp_path, name):
    reference, model = write_indexed(tmp_path, name), offload.load(tmp_path, **FLOAT32)
    for batch in (2, 1):
        sizes = {"batch": batch, "prompt": 14, "steps": 18}
        assert relative_error(decode(model, **sizes), decode(reference, **sizes)) < 5e-5
        assert is_one_program(model), str(offload.stats(model).fusion)


@torch.no_grad()
def test_the_steps_follow_caches_that_are_copied_and_reordered(indexed):
    model, ids, found = offload.load(indexed[0], **FLOAT32), token_ids(2, 40) % 190 + 4, []
    for each in (model, indexed[1]):
        cache, logits = each(ids[:, :25])[CACHE], []
        for place in range(25, 40):
            cache = copy.deepcopy(cache) if place % 5 == 0 else cache
            if place % 3 == 0:
                cache.reorder_cache(torch.tensor([1, place % 2]))
            logits.append(each(ids[:, place, None], **{CACHE: cache}).logits)
        found.append(torch.cat(logits))
    assert relative_error(*found) < 5e-5
    assert is_one_program(model)


@torch.no_grad()
def test_any_number_but_zero_in_a_mask_is_one_token(indexed):
    """Its sums say where native code writes."""
    model, ids = offload.load(indexed[0], **FLOAT32), token_ids(1, 21) % 190 + 4
    cache, mask = model(ids[:, :20])[CACHE], torch.full_like(ids, -(2**30))
    found = model(ids[:, 20:], attention_mask=mask, **{CACHE: cache}).logits
    assert relative_error(found, indexed[1](ids).logits[:, 20:]) < 5e-5
    assert is_one_program(model)


def test_while_weights_stream(streaming, slots, indexed):
    slots(12)
    model, sizes = offload.load(indexed[0], **FLOAT32), {"prompt": 22, "steps": 6}
    assert relative_error(decode(model, **sizes), decode(indexed[1], **sizes)) < 5e-5
    assert is_one_program(model)
    assert offload.stats(model).hit_rate < 0.9
