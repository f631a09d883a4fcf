"""The server's picture of the tiers, with experts in VRAM, in RAM and on the drive."""

import pytest
from support.batches import start
from support.monitoring import report_after_answer, stored_bytes, weights_by_tier

from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.serving.monitor import Monitor


def test_an_expert_on_two_tiers_is_not_taken_from_the_drive_twice(gpu, mixture, slots, monkeypatch):
    slabs, (folder, _) = ExpertNeeds.slabs, mixture
    monkeypatch.setattr(ExpertNeeds, "slabs", lambda *given: min(8, slabs(*given)))
    slots(5)
    model, batcher = start(folder, draft="none")
    report = report_after_answer(batcher, Monitor(model, batcher), steps=4)
    letters, weights = "".join(report["experts"]), weights_by_tier(report)
    assert ([*weights], set(letters)) == (["VRAM", "RAM", "Drive"], set("vrd"))
    expert = stored_bytes(folder, ".experts.") / len(letters)
    assert weights["Drive"] == pytest.approx(letters.count("d") * expert)
    assert report["decoding"]["expert_hit_rates"]["vram"] > 0
    assert report["decoding"]["busy_shares"]["GPU"] > 0
