"""Real budgets, which the KV cache outgrows."""

import gc

import pytest
import torch
import transformers
from support.tiny import token_ids, write_tiny

import offload
from offload.base.errors import OffloadError
from offload.engine.runtime import runtime_of
from offload.kv_cache import blocks
from offload.memory.paging.page import Role
from offload.storage.scratch import WritableFile

SETTINGS = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
LENGTH = 900  # 59 MB of keys and values


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """With the expected tokens."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"num_hidden_layers": 16, "head_dim": 128, "num_key_value_heads": 4}
    write_tiny(folder, max_position_embeddings=4096, **sizes)
    reference = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return folder, reference.generate(token_ids(1, LENGTH), **SETTINGS)


@pytest.fixture
def tight(wide, monkeypatch):
    monkeypatch.setattr(blocks, "PAGE_BYTES", 2**18)
    return offload.load(wide[0], ram="75MB", dtype=torch.float32, ctx_size=1024)


def test_the_budget_holds_and_the_room_comes_back(wide, tight):
    assert torch.equal(tight.generate(token_ids(1, LENGTH), **SETTINGS), wide[1])
    stats, pager = offload.stats(tight), runtime_of(tight).parts.paging.pager
    assert stats.peak_bytes <= stats.budget_bytes
    assert stats.scratch_bytes > 20e6
    assert stats.bytes_written < 1.1 * 59e6  # no KV block is written twice
    gc.collect()
    tight.generate(token_ids(1, 5), **SETTINGS)
    assert pager.live_bytes(Role.KEYS) == pager.resident_slots.held_bytes == 0


def test_a_cache_that_fits_is_left_whole(wide):
    model = offload.load(wide[0], ram="300MB", dtype=torch.float32)
    assert torch.equal(model.generate(token_ids(1, LENGTH), **SETTINGS), wide[1])
    assert runtime_of(model).parts.paging.pager_if_any is None


def test_a_full_drive_fails_that_call_alone(wide, tight, monkeypatch):
    def refuse(*_):
        raise OffloadError("The drive is full.")

    with monkeypatch.context() as patch:
        patch.setattr(WritableFile, "reserve", refuse)
        with pytest.raises(OffloadError, match="full"):
            tight.generate(token_ids(1, LENGTH), **SETTINGS)
    gc.collect()
    assert torch.equal(tight.generate(token_ids(1, LENGTH), **SETTINGS), wide[1])


def test_the_plan_says_what_spills(wide):
    small, large = (
        offload.plan(wide[0], ram=ram, dtype=torch.float32, ctx_size=4096)
        for ram in ("200MB", "1GB")
    )
    assert 0 < small.kv_cache_bytes - small.kv_spilled_bytes < 200e6
    assert "the rest of the KV cache" in str(small)
    assert large.kv_spilled_bytes == 0
