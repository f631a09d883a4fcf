import json

import pytest
from support.batches import cases, error_of, finish, open_pair, request, start, tokens
from support.commands import invoke
from support.decoding import write_decoder
from support.tiny import write_tokenizer
from support.versions import skip_unless_recent

import offload
from offload.base.errors import OffloadError
from offload.kv_cache.layers import GrowingLayer
from offload.storage.scratch import WritableFile

PREFIX = tokens(70, 0)


def cached(batcher, prompt, reference):
    (done,) = finish(batcher, request(prompt))
    assert error_of(done, reference) < 2e-5
    return done.answerer.ending.cached_tokens


@pytest.mark.parametrize(
    "name", cases(["qwen3_moe", "gemma2", "gpt_oss", "mistral", "deepseek_v3"])
)
def test_a_prefix_comes_back_from_the_drive(tmp_path, name, page_room, small_kv_blocks):
    page_room(0)
    reference, model, batcher = open_pair(tmp_path, name)
    (first,) = finish(batcher, request(PREFIX + tokens(20, 1), 12))
    before = offload.stats(model).bytes_read
    assert cached(batcher, PREFIX + tokens(3, 2), reference) == 70
    assert offload.stats(model).bytes_read > before
    assert cached(batcher, first.ids + tokens(3, 3), reference) == 101
    assert cached(batcher, PREFIX[:47], reference) == 46
    assert cached(batcher, [9, *PREFIX], reference) == 0


def test_a_prefix_that_does_not_fit_stays_in_kv_blocks(llama, reference, in_kv_blocks, page_room):
    in_kv_blocks(20)
    page_room(0)
    _, batcher = start(llama)
    finish(batcher, request([*PREFIX, 5]))
    done = finish(batcher, *(request(PREFIX + tokens(4, seed)) for seed in (1, 2, 3)))
    assert all(error_of(each, reference) < 1e-5 for each in done)
    assert batcher.counts.cached_tokens == 210


def test_requests_that_come_together_compute_their_prefix_once(llama, reference):
    _, batcher = start(llama, chunk=256)
    done = finish(batcher, *(request(PREFIX + tokens(4, seed)) for seed in range(1, 7)))
    assert all(error_of(each, reference) < 1e-5 for each in done)
    assert batcher.counts.prompt_tokens == 70 + 6 * 4


def test_prefixes_take_no_room_from_weights_and_keep_to_their_limit(llama, reference):
    model, batcher = start(llama, chunk=256, prefix_bytes=200_000)
    for seed in range(12):
        finish(batcher, request(tokens(70, seed), 1))
    assert 100_000 < batcher.reuse.held_bytes <= 200_000
    assert offload.stats(model).bytes_written == 0
    assert [cached(batcher, tokens(70, seed), reference) for seed in (11, 0)] == [69, 0]


def test_where_weights_stream_prefixes_lie_on_the_drive(medium):
    model, batcher = start(medium, chunk=64, ram="130MB")
    finish(batcher, request(PREFIX, 1))
    stats = offload.stats(model)
    assert stats.scratch_bytes >= batcher.reuse.held_bytes > 0
    assert stats.peak_bytes <= stats.budget_bytes


def test_a_full_drive_costs_only_the_prefixes(llama, reference, page_room, monkeypatch, caplog):
    def refuse(*_):
        raise OffloadError("The drive is full.")

    page_room(0)
    _, batcher = start(llama)
    with monkeypatch.context() as patch:
        patch.setattr(WritableFile, "reserve", refuse)
        assert [cached(batcher, PREFIX, reference) for _ in range(2)] == [0, 0]
    assert "The drive is full." in caplog.text
    assert [cached(batcher, PREFIX, reference) for _ in range(2)] == [0, 69]


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5_text"])
def test_a_chat_reuses_its_turns_past_a_window_or_a_state(tmp_path, name):
    if name == "qwen3_5_text":
        skip_unless_recent("a state cannot be continued by several tokens")
    write_decoder(tmp_path, name)
    write_tokenizer(tmp_path)
    flags = "--json", "--dtype", "float32", "-n", 6
    outcome = invoke("run", tmp_path, "--chat", *flags, stdin=b"a" * 50 + b"\nb\n")
    first, second = map(json.loads, outcome.out.splitlines())
    assert second["cached_tokens"] >= first["prompt_tokens"] - 8
    prompt = f"[user]{'a' * 50}[assistant]{first['text']}[user]b[assistant]"
    alone = invoke("run", tmp_path, "--raw", *flags, stdin=prompt.encode())
    assert json.loads(alone.out)["token_ids"] == second["token_ids"]


def test_a_restored_prefix_is_copied_once(llama, reference, monkeypatch):
    _, batcher = start(llama, chunk=256)
    cached(batcher, PREFIX, reference)
    move, moved = GrowingLayer._move, []

    def watch(layer, *given):
        moved.append(layer.get_seq_length())
        move(layer, *given)

    monkeypatch.setattr(GrowingLayer, "_move", watch)
    assert cached(batcher, [*PREFIX, 5, 5], reference) == 70
    assert set(moved) == {0}
