"""Prefixes that outlast their batch, in a folder. Every answer is checked against transformers."""

import errno
import os
import random
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from support import indexers
from support.batches import error_of, finish, request, start, tokens
from support.decoding import write_decoder
from support.hybrids import CASES, write_hybrid
from support.prompt_caches import TURN_END, cached, files_in, open_batch
from support.versions import skip_unless_recent

from offload.base.errors import UsageError
from offload.decoding.batching.boundaries import SPACING, choose_stops
from offload.decoding.batching.reuse import ReuseSettings, public_scope
from offload.kv_cache.stored import names, store, writing
from offload.kv_cache.stored.folder import SUBFOLDER, PromptFolder

TEXT = tokens(100, 0)


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    for module in (names, store):
        monkeypatch.setattr(module, "SEGMENT_TOKENS", 30)


def written(folder, name):
    if name == "qwen3_5_text":
        skip_unless_recent("a state cannot be continued by several tokens")
    return write_decoder(folder, name).from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma2", "deepseek_v3"])
def test_a_restart_keeps_every_shared_token(tmp_path, name, page_room, caplog):
    page_room(0)
    reference, folder = written(tmp_path, name), tmp_path / "cache"
    assert cached(open_batch(tmp_path, folder), TEXT, reference) == 0
    batcher = open_batch(tmp_path, folder)
    for length in (47, 90):  # The second reads only the segments that the first lacked.
        assert cached(batcher, [*TEXT[:length], 3, 3], reference) == length
    assert cached(open_batch(tmp_path, folder), [*TEXT, 3, 3], reference) == 100
    assert caplog.text == ""


def check_states(model, reference, folder):
    (first,) = finish(open_batch(model, folder), request(TEXT[:70]))
    assert cached(open_batch(model, folder), [*first.ids, 3], reference) == 74
    assert 62 <= cached(open_batch(model, folder), [*TEXT[:65], 3, 3], reference) <= 65


@pytest.mark.parametrize("name", CASES)
def test_recurrent_states_come_back(tmp_path, name, caplog):
    skip_unless_recent("recurrent layers forget their states")
    check_states(tmp_path, write_hybrid(tmp_path, name), tmp_path / "cache")
    assert "prefixes" not in caplog.text


@pytest.mark.parametrize("name", indexers.cases(indexers.TAKEN_OVER + indexers.OTHERS))
def test_an_indexer_comes_back(tmp_path, name):
    check_states(tmp_path, indexers.write_indexed(tmp_path, name), tmp_path / "cache")


def test_a_rewritten_history_starts_at_its_message(tmp_path, monkeypatch):
    monkeypatch.setattr("offload.decoding.batching.boundaries.SPACING", 32)
    monkeypatch.setattr("offload.decoding.batching.boundaries._LONGEST_OPENING", 16)
    reference, folder = written(tmp_path, "qwen3_5_text"), tmp_path / "cache"
    batcher, history, opening = open_batch(tmp_path, folder), [], [7] * 12
    for turn in range(6):
        before = len(history)
        history += [*tokens(34, turn), TURN_END]
        assert cached(batcher, history + opening, reference) == before
    for own, kept in ((batcher, 35), (open_batch(tmp_path, folder), 70)):
        assert cached(own, [*history[: kept + 9], 3, TURN_END, *opening], reference) == kept


def test_stops_are_few_and_keep_the_first_and_last_boundary():
    for seed in range(200):
        rng = random.Random(seed)
        ids = [t for _ in range(rng.randint(2, 60)) for t in [5] * rng.randint(1, 900) + [TURN_END]]
        ends = [place + 1 for place, each in enumerate(ids) if each == TURN_END]
        chunk = rng.choice([64, 512, 4096])
        stops = choose_stops([*ids, 5, 5], 0, 0, frozenset({TURN_END}), chunk)
        assert set(stops) <= set(ends)
        assert len(stops) <= 3 + (len(ids) + 2) // (2 * chunk)
        if len(ids) >= SPACING:
            assert (stops[0], stops[-1]) == (min(e for e in ends if e >= SPACING), len(ids))


def test_a_cancelled_prompt_is_not_read_again(llama, reference, tmp_path):
    batcher, asked = open_batch(llama, tmp_path, chunk=32), request(TEXT)
    finish(batcher, asked, between=lambda step: setattr(asked, "is_cancelled", step == 2))
    assert cached(open_batch(llama, tmp_path), TEXT, reference) == 64


def test_models_and_scopes_stay_apart_and_private(llama, reference, tmp_path):
    scope = b"the-secret-key", "the-secret-salt"
    cached(open_batch(llama, tmp_path), TEXT, reference, scope)
    for path in (tmp_path / SUBFOLDER).rglob("*"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
        assert path.is_dir() or b"secret" not in path.read_bytes() + os.fsencode(path.name)
    assert cached(open_batch(llama, tmp_path, "another"), TEXT, reference, scope) == 0
    batcher = open_batch(llama, tmp_path)
    others = [(b"other", scope[1]), (scope[0], None), (*scope, "adapter"), None]
    assert [cached(batcher, TEXT, reference, each) for each in (*others, scope)] == [0] * 4 + [99]
    cached(batcher, tokens(50, 1), reference, public_scope(None))
    assert [cached(batcher, tokens(50, 1), reference, e) for e in others] == [0, 49, 0, 49]


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5_text"])
def test_a_bad_file_is_dropped(tmp_path, name, caplog):
    reference, folder, rng = written(tmp_path, name), tmp_path / "cache", random.Random(0)
    batcher = open_batch(tmp_path, folder)

    def flipped(data, place):
        return data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]

    harms = [
        lambda data, other: flipped(data, rng.randrange(len(data))),
        lambda data, other: flipped(data, rng.randrange(200)),
        lambda data, other: data[: rng.randrange(len(data))],
        lambda data, other: data[:8] + bytes(4) + data[12:],  # an old version
        lambda data, other: other,
        lambda data, other: b"",
    ]
    for harm in 2 * harms:
        for each in files_in(folder):
            each.unlink()
        batcher.reuse.clear()
        cached(batcher, TEXT, reference, steps=1)
        batcher.reuse.clear()
        victim, other = rng.sample(files_in(folder), 2)
        victim.write_bytes(bad := harm(victim.read_bytes(), other.read_bytes()))
        caplog.clear()
        reused = cached(batcher, [*TEXT, 3], reference)
        if reused < 100:
            assert "is dropped" in caplog.text
            assert not victim.exists() or victim.read_bytes() != bad
        else:
            assert victim.name.endswith(".state")  # an earlier one, which was not read


def test_the_folder_keeps_to_its_limit_and_to_its_own_files(llama, reference, tmp_path):
    batcher = open_batch(llama, tmp_path)
    cached(batcher, TEXT, reference)
    limit = 3 * sum(each.stat().st_size for each in files_in(tmp_path))
    (notes := tmp_path / SUBFOLDER / "notes.kv").write_text("mine")
    batcher = open_batch(llama, tmp_path, limit=limit)
    for seed in range(1, 7):
        cached(batcher, tokens(100, seed), reference)
        assert sum(each.stat().st_size for each in files_in(tmp_path)) <= limit
    batcher = open_batch(llama, tmp_path, limit=limit // 2)
    assert [cached(batcher, tokens(100, seed), reference) for seed in (6, 0)] == [99, 0]
    cached(batcher, long := tokens(200, 9), reference)
    batcher.reuse.clear()
    assert 32 <= cached(batcher, long, reference) < 199  # The start of what cannot fit is kept.
    assert notes.exists()


def test_a_full_drive_costs_only_speed(llama, reference, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    batcher = open_batch(llama, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(writing, "write_piece", refuse)
        assert [cached(batcher, TEXT, reference) for _ in range(2)] == [0, 99]
    assert "No space left" in caplog.text
    assert not [each for each in tmp_path.rglob("*") if each.is_file()]
    cached(batcher, [*TEXT, 3], reference)
    assert cached(open_batch(llama, tmp_path), TEXT, reference) == 99


def test_decoding_goes_on_while_the_drive_hangs(llama, reference, tmp_path, monkeypatch):
    resume, write, queued = threading.Event(), writing.write_piece, []

    def hang(*given):
        assert resume.wait(60)
        return write(*given)

    def watch(step):
        if later.answerer.ending and not resume.is_set():
            queued.append(batcher.reuse._store._saving._queued_bytes)
            resume.set()
        time.sleep(0.002)

    monkeypatch.setattr(writing, "write_piece", hang)
    monkeypatch.setattr(writing, "QUEUED_BYTES", 1000)
    batcher, later = open_batch(llama, tmp_path), request(tokens(9, 1), 60)
    finish(batcher, request(TEXT, 1), later, between=watch)
    assert error_of(later, reference) < 1e-4
    assert queued[0] < max(each.stat().st_size for each in files_in(tmp_path))
    assert cached(open_batch(llama, tmp_path), TEXT, reference) == 99


def test_two_batches_share_a_folder(llama, reference, tmp_path):
    one, other = (open_batch(llama, tmp_path) for _ in range(2))
    assert cached(one, TEXT[:40], reference) == 0
    assert cached(other, TEXT[:80], reference) == 40
    assert cached(one, TEXT, reference) == 80


def test_a_folder_that_cannot_be_private_is_refused(llama, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / SUBFOLDER).symlink_to(llama)
    for folder in (tmp_path, tmp_path / "file"):
        with pytest.raises(UsageError, match=str(folder)):
            PromptFolder(folder)
    place = store.PromptCache(PromptFolder(tmp_path / "new"), "")
    with pytest.raises(UsageError, match="--prompt-cache cannot be used"):
        start(llama, reusing=ReuseSettings(0, prompt_cache=place))


_WRITER = """
import sys
from pathlib import Path
sys.path[:0] = sys.argv[3:]
from support.batches import finish, request, tokens
from support.prompt_caches import open_batch
from offload.kv_cache.stored import names, store, writing
import os, random, signal

names.SEGMENT_TOKENS = store.SEGMENT_TOKENS = 30
write = writing.write_piece
for line in sys.stdin:
    seed, pieces = map(int, line.split())
    if not (child := os.fork()):
        def write_or_die(output, piece, checksum, left=[pieces]):
            left[0] -= 1
            if left[0] < 0:
                output.write(piece[0][: len(piece[0]) // 2])
                output.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            return write(output, piece, checksum)

        writing.write_piece = write_or_die
        batcher = open_batch(Path(sys.argv[1]), Path(sys.argv[2]), chunk=32, gpu=0, threads=1)
        finish(batcher, request(tokens(100, seed), 1))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.parametrize("kills", [3, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.timeout(1200)
def test_a_kill_while_writing_gives_no_wrong_token(tmp_path, kills, monkeypatch, caplog):
    reference, folder = written(tmp_path, "qwen3_5_text"), tmp_path / "cache"
    batcher, write, pieces = open_batch(tmp_path, folder, chunk=32), writing.write_piece, []
    monkeypatch.setattr(writing, "write_piece", lambda *given: pieces.append(1) or write(*given))
    cached(batcher, TEXT, reference, steps=1)
    total, rng, reused = len(pieces), random.Random(0), []
    command = [sys.executable, "-c", _WRITER, tmp_path, folder, Path(__file__).parents[2]]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **streams) as writer:
        for seed in range(1, kills + 1):
            print(
                seed, rng.randrange(total) if seed > 1 else total - 1, file=writer.stdin, flush=True
            )
            assert int(writer.stdout.readline()) == -signal.SIGKILL
            assert any((folder / SUBFOLDER / "drafts").rglob("*-*-*"))
            reused.append(cached(batcher, [*tokens(100, seed), 3], reference))
            assert not any((folder / SUBFOLDER / "drafts").iterdir())
    assert 0 < max(reused) < 100
    assert "is dropped" not in caplog.text  # No file was ever seen unfinished.
