import itertools
import threading

import pytest
import torch
from support.commands import invoke
from support.traces import read_trace

import offload
from offload.base import native, tracing
from offload.storage import reader

IDS = torch.tensor([[5, 9, 2, 7]])


def decode(model, count=4):
    return model.generate(IDS, min_new_tokens=count, max_new_tokens=count, do_sample=False)


def total(events, name, figure):
    return sum(figure(each) for each in events if each["name"] == name)


@pytest.mark.parametrize("queue", ["native", "python"])
def test_a_trace_agrees_with_the_counters(
    llama, reference, streaming, tmp_path, monkeypatch, queue
):
    with monkeypatch.context() as patch:
        if queue == "python":
            patch.setattr(native.core, "ReadQueue", lambda *_: reader.ThreadQueue(4, 4))
        with offload.trace(tmp_path / "t.json") as path:
            model = offload.load(llama, dtype="float32", fuse=False)
            tokens = decode(model)
            offload.close(model)
    tracks, stats = read_trace(path), offload.stats(model)
    assert torch.equal(tokens, decode(reference))
    assert set(tracks) == {"Drive", "CPU"}
    assert total(tracks["Drive"], "read", lambda e: e["args"]["bytes"]) == stats.bytes_read
    assert total(tracks["CPU"], "pass", lambda e: 1) == stats.passes == 4
    for track, name, seconds in [
        ("CPU", "product", stats.kernel_seconds),
        ("Drive", "read", stats.read_seconds),
    ]:
        assert total(tracks[track], name, lambda e: e["dur"] / 1e6) == pytest.approx(seconds, 0.05)
    passes = [each for each in tracks["CPU"] if each["name"] == "pass"]
    assert any(passes[-1]["ts"] < each["ts"] for each in tracks["Drive"])


def test_training_shows_its_writes_and_updates(llama, page_room, tmp_path):
    page_room(0)
    model = offload.load(llama, dtype="float32", train=True, scratch=tmp_path)
    optimizer = offload.AdamW(model)
    with offload.trace(tmp_path / "t.json") as path:
        for _ in range(2):
            model(IDS, labels=IDS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    names = {each["name"] for each in itertools.chain(*read_trace(path).values())}
    assert names >= {"pass", "product", "gradient", "update", "read", "write"}


def test_the_command_writes_one(mixture, tmp_path):
    outcome = invoke("run", mixture[0], "Hi", "-n", 3, "--trace", tmp_path / "t.json")
    assert outcome.status == 0, outcome
    assert {"pass", "experts"} <= {each["name"] for each in read_trace(tmp_path / "t.json")["CPU"]}
    outcome = invoke("run", mixture[0], "Hi", "--trace", tmp_path / "none" / "t.json")
    assert outcome.err.startswith("error: Cannot write the trace")


def test_an_error_still_leaves_a_whole_trace(tmp_path):
    def fail():
        with offload.trace(tmp_path / "t.json"), tracing.span("pass"):
            offload.trace(tmp_path / "other.json").__enter__()

    with pytest.raises(offload.OffloadError, match="already"):
        fail()
    assert [each.name for each in tmp_path.iterdir()] == ["t.json"]
    assert len(read_trace(tmp_path / "t.json")["CPU"]) == 1
    assert tracing.active is None


def test_threads_have_a_track_each_and_the_length_has_a_limit(tmp_path, monkeypatch, caplog):
    def work():
        with tracing.span("pass"):
            pass

    monkeypatch.setattr(tracing, "MOST_EVENTS", 3)
    with offload.trace(tmp_path / "t.json") as path:
        work()
        (thread := threading.Thread(target=work)).start()
        thread.join()
        for _ in range(3):
            work()
    assert {track: len(own) for track, own in read_trace(path).items()} == {"CPU": 2, "CPU 2": 1}
    assert "first 3 of 5" in caplog.text
