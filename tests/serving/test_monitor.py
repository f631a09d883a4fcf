"""The figures of /status, against the checkpoint's own sizes and the requests that were made."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.batches import request, start, tokens
from support.monitoring import report_after_answer, stored_bytes, weights_by_tier

from offload.engine.runtime import runtime_of
from offload.serving import monitor as monitoring
from offload.serving.monitor import Monitor


def watch(folder):
    model, batcher = start(folder, draft="none")
    return model, batcher, Monitor(model, batcher)


def test_a_model_in_ram_reads_nothing(llama):
    _, batcher, monitor = watch(llama)
    before = monitor.report()
    assert before["decoding"] is before["totals"]["weight_hit_rate"] is None
    report = report_after_answer(batcher, monitor)
    weights = weights_by_tier(report)
    assert weights == {"RAM": pytest.approx(stored_bytes(llama), rel=0.01), "Drive": 0}
    assert (report["totals"]["prompt_tokens"], report["totals"]["answer_tokens"]) == (40, 12)
    assert (report["decoding"]["tokens"], report["decoding"]["drive_read_bytes"]) == (11, 0)
    assert (report["totals"]["weight_hit_rate"], report["experts"]) == (1, [])


def test_what_lies_on_the_drive_is_read_for_each_token(llama, streaming):
    _, batcher, monitor = watch(llama)
    report = report_after_answer(batcher, monitor, steps=41)
    weights, decoding = weights_by_tier(report), report["decoding"]
    assert sum(weights.values()) == pytest.approx(stored_bytes(llama), rel=0.01)
    assert weights["Drive"] > 1.5 * weights["RAM"]
    # Reads are whole blocks, which for so small a model may double them.
    assert 0.9 < decoding["drive_read_bytes"] / decoding["tokens"] / weights["Drive"] < 2.5


def test_the_map_of_experts_agrees_with_the_tiers(mixture, slots):
    slots(6)
    folder, reference = mixture
    _, batcher, monitor = watch(folder)
    report = report_after_answer(batcher, monitor)
    letters = "".join(report["experts"])
    assert {len(layer) for layer in report["experts"]} == {reference.config.num_experts}
    assert (letters.count("r"), letters.count("d")) == (6, 18)
    assert weights_by_tier(report)["Drive"] == stored_bytes(folder, ".experts.") * 18 // 24
    assert 0 <= report["decoding"]["expert_hit_rates"]["ram"] < 1


def test_decoding_is_judged_by_its_latest_work_alone(llama, monkeypatch):
    monkeypatch.setattr(monitoring, "SNAPSHOT_SECONDS", 0)
    _, batcher, monitor = watch(llama)
    assert report_after_answer(batcher, monitor, steps=9)["decoding"]["tokens"] == 8
    assert report_after_answer(batcher, monitor, steps=4)["decoding"]["tokens"] == 3
    monkeypatch.setattr(monitoring, "WINDOW_SECONDS", 0)
    assert report_after_answer(batcher, monitor)["decoding"]["tokens"] == 1


def test_a_report_does_not_wait_for_a_pass(llama):
    model, batcher, monitor = watch(llama)
    asked, reports = request(tokens(8, 0), steps=1), []
    choose = asked.answerer.choose

    def choose_after_a_report(*arguments):
        with runtime_of(model).parts.governor.alone():
            reports.append(reader.submit(monitor.report).result(timeout=20))
        return choose(*arguments)

    asked.answerer.choose = choose_after_a_report
    batcher.submit(asked)
    with ThreadPoolExecutor(1) as reader, batcher.running():
        monitor.step()
    assert [each["running_sequences"] for each in reports] == [1]
