"""The draft's place in the budget, and drafts that cannot be."""

import gc
import json
import shutil
import weakref

import pytest
import torch
from support.drafts import GREEDY, price_passes
from support.tiny import token_ids, write_tiny

import offload
from offload.activations.footprint import Footprint
from offload.engine.runtime import open_runtimes


def draft_runtimes():
    return [each for each in open_runtimes() if each.settings.is_draft]


def test_the_budget_holds_both(llama, draft, reference, monkeypatch):
    price_passes(monkeypatch)
    alone, both = offload.plan(llama), offload.plan(llama, draft=draft)
    assert both.draft_bytes > offload.plan(draft).weight_bytes
    assert both.least_budget_bytes > alone.least_budget_bytes + 0.9 * both.draft_bytes
    assert "the draft" in str(both)
    with pytest.raises(offload.BudgetError, match="with the draft") as refusal:
        offload.load(llama, draft=draft, ram=alone.least_budget_bytes, dtype="float32")
    model = offload.load(llama, draft=draft, ram=refusal.value.least_bytes, dtype="float32")
    assert torch.equal(*(each.generate(token_ids(), **GREEDY) for each in (model, reference)))


def test_with_no_room_for_the_draft_the_answer_goes_on(model, reference, monkeypatch, caplog):
    of_drafts, with_cache = (
        [each.parts.footprint for each in draft_runtimes()],
        Footprint.with_cache,
    )

    def huge_for_drafts(self, *arguments):
        return 10**15 if any(self is each for each in of_drafts) else with_cache(self, *arguments)

    monkeypatch.setattr(Footprint, "with_cache", huge_for_drafts)
    assert torch.equal(*(each.generate(token_ids(), **GREEDY) for each in (model, reference)))
    assert "no room" in caplog.text


def test_the_draft_goes_with_the_model(llama, draft):
    gc.collect()
    before = len(open_runtimes())
    offload.close(offload.load(llama, draft=draft))
    assert len(open_runtimes()) == before
    others = draft_runtimes()
    model = offload.load(llama, draft=draft)
    model.generate(token_ids(), **GREEDY)
    (companion,) = [weakref.ref(each) for each in draft_runtimes() if each not in others]
    del model
    gc.collect()
    assert companion() is None


def test_another_vocabulary_of_the_same_size(llama, draft, tmp_path):
    path = shutil.copytree(draft, tmp_path / "other") / "tokenizer.json"
    stored = json.loads(path.read_text())
    names = list(stored["model"]["vocab"])
    stored["model"]["vocab"] = {name: n for n, name in enumerate(names[:4] + names[:3:-1])}
    path.write_text(json.dumps(stored))
    with pytest.raises(offload.OffloadError, match="another vocabulary, in which 196 of the 200"):
        offload.load(llama, draft=path.parent)


def test_bad_drafts(llama, tmp_path):
    write_tiny(tmp_path / "wide", vocab_size=300)
    write_tiny(tmp_path / "t5", "t5", "Seq2SeqLM")
    write_tiny(tmp_path / "rwkv", "rwkv")
    for draft, cause in [
        (tmp_path / "rwkv", "cannot give a wrong guess back"),
        (tmp_path / "wide", "300 tokens, not 200"),
        (tmp_path / "t5", "not a causal language model"),
        (tmp_path / "missing", "missing"),
        (3, "draft must be"),
    ]:
        with pytest.raises(offload.OffloadError, match=cause):
            offload.load(llama, draft=draft)
    with pytest.raises(offload.OffloadError, match="Leave it out to train"):
        offload.load(llama, draft="ngram", train=True)


def test_none_asks_for_no_draft(llama):
    assert offload.plan(llama, draft="none").draft is None
    assert offload.stats(offload.load(llama, draft="none", train=True)).speculation is None
