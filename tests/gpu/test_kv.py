"""Sheets and batches, with the activations on the GPU."""

import pytest
import torch
from support.batches import error_of, finish, request, start, tokens
from support.decoding import decode, write_decoder
from support.tiny import relative_error

import offload
from offload.engine.runtime import runtime_of
from offload.kv_cache import attention
from offload.machine.description import read_machine
from offload.memory.paging.pager import Pager


@pytest.fixture
def vram_for_kv_blocks(monkeypatch):
    plan = Pager.plan

    def hold(most):
        monkeypatch.setattr(Pager, "plan", lambda own, wanted, n: plan(own, wanted, min(n, most)))

    return hold


@pytest.mark.parametrize(
    ("name", "vram", "sends", "options"),
    [
        ("llama", 10**9, True, {}),
        ("llama", 20_000, False, {}),
        ("llama", 0, True, {"kv_cache": "int8"}),
        ("gpt_oss", 0, False, {}),
        ("deepseek_v3", 0, True, {}),
    ],
)
def test_kv_blocks_on_every_tier(
    tmp_path,
    force,
    in_kv_blocks,
    page_room,
    vram_for_kv_blocks,
    monkeypatch,
    name,
    vram,
    sends,
    options,
):
    reference = write_decoder(tmp_path, name).from_pretrained(tmp_path, dtype=torch.float32)
    force()
    in_kv_blocks(20)
    page_room(12_000)
    vram_for_kv_blocks(vram)
    monkeypatch.setattr(attention, "is_worth_sending", lambda *_: sends)
    model = offload.load(tmp_path, dtype=torch.float32, **options)
    error = relative_error(decode(model, 2, 17, 20), decode(reference, 2, 17, 20))
    assert error < (0.02 if options else 1e-4)
    stats, pager = offload.stats(model), runtime_of(model).parts.paging.pager
    assert bool(pager.vram_bytes) == bool(vram)
    assert stats.bytes_written or vram
    assert stats.gpu_peak_bytes <= stats.gpu_budget_bytes


def test_a_token_is_attended_where_the_kv_blocks_lie_and_a_prompt_on_the_gpu():
    rates, keys = read_machine("rtx4090").rates, torch.empty(256, 1, 8, 128, dtype=torch.bfloat16)
    queries = (torch.empty(1, 32, count, 128) for count in (1, 512))
    assert [attention.is_worth_sending(each, keys, rates) for each in queries] == [False, True]


@pytest.mark.parametrize("holds_activations", [True, False])
@pytest.mark.parametrize("name", ["qwen3_moe", "gemma2"])
def test_batches_and_prefixes(tmp_path, force, small_kv_blocks, name, holds_activations, caplog):
    reference = write_decoder(tmp_path, name).from_pretrained(tmp_path, dtype=torch.float32)
    force(holds_activations=holds_activations)
    _, batcher = start(tmp_path)
    done = finish(batcher, request(tokens(40, 0)), request(tokens(3, 1), 9), request(tokens(7, 2)))
    done += finish(batcher, request(tokens(40, 0) + tokens(3, 5)), request(tokens(5, 3)))
    assert all(error_of(each, reference) < 1e-4 for each in done)
    assert (batcher.counts.cached_tokens, caplog.text) == (40, "")
