"""EAGLE-3 drafters, from safetensors and from llama.cpp's converter, against their formulas."""

import pytest
import torch
from support.drafts import GREEDY, price_passes
from support.eagles import SAMPLED, TOKENS, reference, write_eagle, write_target
from support.gguf_models import rewrite
from support.heads import draft_in_float32, head_sample, record_logits, worst_error
from support.tiny import token_ids

import offload
from offload.decoding.speculation.head import HeadDrafter


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


@pytest.mark.parametrize("is_gguf", [False, True])
@pytest.mark.parametrize("name", ["eagle3", pytest.param("eagle3-normed", marks=pytest.mark.slow)])
def test_the_drafts_follow_the_formulas(target, tmp_path, monkeypatch, name, is_gguf):
    layer, settings, kind = SAMPLED[name]
    draft = head_sample(tmp_path, name, kind.upper()) if is_gguf else tmp_path
    weights, ids, roots = write_eagle(tmp_path, layer, **settings), token_ids(), []
    price_passes(monkeypatch)
    draft_in_float32(monkeypatch)
    found, grow = record_logits(monkeypatch), HeadDrafter.grow
    monkeypatch.setattr(HeadDrafter, "grow", lambda *a: (roots.append(a[1]), grow(*a)))
    text = offload.load(target, draft=draft, dtype="float32").generate(ids, **GREEDY)
    assert torch.equal(text, offload.load(target, dtype="float32").generate(ids, **GREEDY))
    assert worst_error(found, dict(enumerate(reference(target, weights, settings, text), 1))) < 1e-3
    node, line = roots[0], []
    while node.children:
        line.append((node := next(iter(node.children.values()))).token)
    logits = reference(target, weights, settings, text[:, : ids.shape[1] + 1], line[:-1])
    assert len(line) > 1
    assert line == TOKENS[logits[-len(line) :].argmax(-1)].tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_size": 300}, "its vocab_size is 300, not 200"),
        ({"num_hidden_layers": 2}, "its num_hidden_layers is 2"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 4, 8]}, "which has 8 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 4]}, "fc.weight with the shape"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}}, "in different ways"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(target, tmp_path, settings, message):
    write_eagle(tmp_path, **settings)
    with pytest.raises(offload.OffloadError, match=message):
        offload.plan(target, draft=tmp_path)


def test_a_folder_of_drafters_is_chosen_from_as_any(target, tmp_path):
    head_sample(tmp_path, "eagle3")
    plain = offload.plan(target, draft=tmp_path).draft_bytes
    head_sample(tmp_path, "eagle3-normed", "Q8_0")
    assert offload.plan(target, draft=f"{tmp_path}:Q8_0").draft_bytes != plain
    with pytest.raises(offload.CheckpointError, match="has 2 GGUF models"):
        offload.plan(target, draft=tmp_path)


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (None, {"eagle3.target_hidden_size": 96}, "its target_hidden_size is 96"),
        (None, {"eagle3.vocab_size": 300}, "its vocab_size is 300"),
        (None, {"eagle3.target_layers": [1, 4, 8]}, "which has 8 layers"),
        (None, {"eagle3.target_layers": None}, "lacks the key .*target_layers"),
        (None, {"eagle3.novel": 1}, "cannot follow its novel"),
        (lambda each: each.pop("d2t"), {}, "needs the tensor d2t"),
        (lambda each: each.pop("output.weight"), {}, "no output.weight"),
        (lambda each: each.pop("fc.weight"), {}, "lacks fc.weight"),
        (lambda each: each.update({"novel.weight": each["fc.weight"]}), {}, "novel.weight"),
    ],
)
def test_a_gguf_that_does_not_fit_is_refused(target, tmp_path, change, keys, message):
    path = rewrite(head_sample(tmp_path, "eagle3"), tmp_path / "changed.gguf", change, keys)
    with pytest.raises(offload.OffloadError, match=message):
        offload.plan(target, draft=path)
