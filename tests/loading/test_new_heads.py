"""Only a head that the user asks for starts at random, as transformers would start it."""

import numpy
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.gguf_models import sample
from support.tiny import token_ids, write_tiny
from support.training import FLOAT32, assert_same_weights, plain, with_lora

import offload
from offload.loading import skeleton

CLASSIFIER = {"model_class": transformers.AutoModelForSequenceClassification}
LABELS = {"num_labels": 3, "pad_token_id": 0}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    write_tiny(folder, auto="SequenceClassification", pad_token_id=0)
    return folder


def both(folder, auto, ours=None, **settings):
    """Loads it with offload and with transformers, each from the same seed."""
    model_class, found = getattr(transformers, f"AutoModelFor{auto}"), []
    for load in (
        lambda: offload.load(folder, model_class=model_class, **FLOAT32 | settings | (ours or {})),
        lambda: plain(folder, auto, **settings),
    ):
        torch.manual_seed(5)
        found.append((load().eval(), torch.rand(1)))
    assert found[0][1] == found[1][1]
    return found[0][0], found[1][0]


def learn(model, optimizer):
    for seed in range(2):
        model(input_ids=token_ids(3, seed=seed), labels=torch.tensor([0, 2, 1])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def without(name, source, folder):
    tensors = {k: v for k, v in load_file(source / "model.safetensors").items() if k != name}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_bytes((source / "config.json").read_bytes())
    return folder


@pytest.mark.parametrize(
    ("model_type", "saved_as", "auto", "named"),
    [
        ("llama", "CausalLM", "SequenceClassification", "score.weight"),
        ("qwen3_moe", "CausalLM", "TokenClassification", "score.bias, score.weight"),
        ("bert", "MaskedLM", "SequenceClassification", "bert.pooler.dense.weight, classifier.bias"),
    ],
)
def test_a_new_head_is_transformers_own(model_type, saved_as, auto, named, tmp_path, caplog):
    write_tiny(tmp_path, model_type, saved_as)
    model, reference = both(tmp_path, auto, **LABELS)
    assert sum(named in each and "at random" in each for each in caplog.messages) == 1
    assert_same_weights(model, reference, 0)
    torch.testing.assert_close(model(token_ids(2)).logits, reference(token_ids(2)).logits)


def test_it_trains_and_is_saved(llama, tmp_path, caplog):
    model, reference = both(llama, "SequenceClassification", {"train": True}, **LABELS)
    learn(model, offload.AdamW(model, 2e-3, eps=1e-6))
    learn(reference, torch.optim.AdamW(reference.parameters(), 2e-3, eps=1e-6))
    assert_same_weights(model, reference, 1e-4)
    model.save_pretrained(tmp_path)
    caplog.clear()
    assert_same_weights(offload.load(tmp_path), model, 0)
    assert not caplog.messages


def test_an_adapter_brings_its_head(llama, tmp_path):
    model = offload.load(llama, **CLASSIFIER, **LABELS, **FLOAT32)
    model = with_lora(model, task_type=peft.TaskType.SEQ_CLS)
    learn(model, offload.AdamW(model, 1e-2))
    model.save_pretrained(tmp_path)
    loaded = offload.load(llama, adapter=tmp_path, **CLASSIFIER, **LABELS, **FLOAT32)
    torch.testing.assert_close(loaded(token_ids()).logits, model(token_ids()).logits)


def test_over_a_gguf(tmp_path):
    path = sample(tmp_path, "llama", "Q4_K_M")
    model = offload.load(path, **CLASSIFIER, **LABELS, **FLOAT32)
    states = offload.load(path, **FLOAT32).model(token_ids()).last_hidden_state
    torch.testing.assert_close(model(token_ids()).logits, model.score(states[:, -1]))


def test_labels_by_name_reach_the_text_model_of_a_larger_config(tmp_path):
    write_tiny(tmp_path, "qwen3_5_text")
    text = transformers.AutoConfig.from_pretrained(tmp_path)
    model = offload.load(
        tmp_path,
        config=transformers.Qwen3_5Config(text_config=text.to_dict()),
        model_class=transformers.Qwen3_5TextForSequenceClassification,
        id2label={"0": "no", "1": "maybe", "2": "yes"},
    )
    assert model.config.label2id == {"no": 0, "maybe": 1, "yes": 2}
    assert len(model.score.weight) == 3


def test_the_labels_may_be_counted_by_numpy(llama):
    model = offload.load(llama, **CLASSIFIER, num_labels=numpy.array([0, 2, 1]).max() + 1)
    assert len(model.score.weight) == 3


def test_a_head_of_another_size_must_be_asked_for(classifier):
    with pytest.raises(offload.CheckpointError, match=r"score\.weight.*ignore_mismatched_sizes"):
        offload.load(classifier, **CLASSIFIER, num_labels=5)
    settings = {"num_labels": 5, "ignore_mismatched_sizes": True}
    assert_same_weights(*both(classifier, "SequenceClassification", **settings), 0)


def test_nothing_else_starts_at_random(llama, classifier, tmp_path):
    asked = CLASSIFIER | {"ignore_mismatched_sizes": True}
    with pytest.raises(offload.CheckpointError, match=r"embed_tokens\.weight with the shape"):
        offload.load(llama, **asked, vocab_size=300)
    with pytest.raises(offload.CheckpointError, match=r"lacks model\.norm\.weight,"):
        offload.load(without("model.norm.weight", llama, tmp_path), **asked)
    with pytest.raises(offload.CheckpointError, match=r"lacks score\.weight"):
        offload.load(without("score.weight", classifier, tmp_path), **asked)
    with pytest.raises(offload.CheckpointError, match=r"lacks lm_head\.weight"):
        offload.load(classifier, model_class=transformers.AutoModelForCausalLM)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_labels": 0}, "positive whole number"),
        ({"num_labels": 3, "id2label": {0: "a", 1: "b"}}, "id2label has 2"),
        ({"id2label": ["a", "b"]}, "numbers to their names"),
        ({"num_labels": 1000}, "fewer labels"),
    ],
)
def test_bad_labels_are_refused(settings, words, llama, monkeypatch):
    monkeypatch.setattr(skeleton, "MOST_COMPUTED_BYTES", 50_000)
    with pytest.raises(offload.OffloadError, match=words):
        offload.load(llama, **CLASSIFIER, **settings)
