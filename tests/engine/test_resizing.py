"""`resize_token_embeddings` gives transformers' result, and never holds a table twice."""

import pytest
import torch
from support.gguf_models import sample
from support.peaks import with_added_peak
from support.tiny import VOCABULARY, token_ids, write_tiny
from support.training import FLOAT32, assert_same_weights, ours, plain, torchs, train, values_of

import offload
from offload.engine import resizing
from offload.tensor.offloaded import OffloadedTensor


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(resizing, "_SLICE_ELEMENTS", 4096)


def new_rows(model, name="model.embed_tokens.weight"):
    return values_of(model)[name][VOCABULARY:]


@pytest.mark.parametrize("trains", [False, True], ids=["in memory", "in pages"])
@pytest.mark.parametrize(
    ("name", "is_tied", "arguments"),
    [
        ("llama", True, (VOCABULARY + 3,)),
        ("phi", False, (None, 64)),  # Its head has a bias.
        ("llama", False, (VOCABULARY - 50,)),
    ],
)
def test_the_model_is_transformers_own(name, is_tied, arguments, trains, tmp_path):
    write_tiny(tmp_path, name, tie_word_embeddings=is_tied)
    model, reference = offload.load(tmp_path, train=trains, **FLOAT32), plain(tmp_path)
    for each in (model, reference):
        table = each.eval().resize_token_embeddings(*arguments)
    size, head = table.num_embeddings, model.lm_head
    assert size == model.config.vocab_size == head.out_features != VOCABULARY
    assert (head.weight is model.get_input_embeddings().weight) == is_tied
    assert isinstance(head.weight, OffloadedTensor)
    assert head.weight.requires_grad == trains
    assert_same_weights(model, reference, 3e-5)
    ids = size - 1 - token_ids() % 100
    torch.testing.assert_close(model(ids).logits, reference(ids).logits, atol=2e-3, rtol=0)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))


@pytest.mark.parametrize(("added", "times"), [(50, 40), (2000, 1)], ids=["few", "many"])
def test_new_rows_have_the_old_ones_mean_and_covariance(added, times, llama, monkeypatch):
    monkeypatch.setattr(resizing, "_SPREAD", 1.0)
    model = offload.load(llama, **FLOAT32)
    weight = model.get_input_embeddings().weight
    weight[:, 0], weight[:, 2] = 3 * weight[:, 1] + weight[:, 0], weight[:, 2] + 1
    old, drawn = weight.read().clone(), []
    torch.manual_seed(0)
    for _ in range(times):
        model.resize_token_embeddings(VOCABULARY + added)
        drawn.append(new_rows(model))
        model.resize_token_embeddings(VOCABULARY)
    drawn, spread = torch.cat(drawn), old.std(0)
    assert ((drawn.mean(0) - old.mean(0)) / spread).abs().max() < 0.1
    assert ((drawn.t().cov() - old.t().cov()) / spread.outer(spread)).abs().max() < 0.15


def test_without_the_mean_new_rows_start_as_the_models_own(tmp_path):
    write_tiny(tmp_path, "phi", initializer_range=0.3)
    model = offload.load(tmp_path)
    model.resize_token_embeddings(VOCABULARY + 300, mean_resizing=False)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert new_rows(model, name).std() == pytest.approx(0.3, rel=0.05)
    assert new_rows(model, "lm_head.bias").tolist() == [0] * 300


def test_a_trained_table_is_resized_trained_further_and_saved(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(resizing, "_SPREAD", 0.0)
    model, reference = offload.load(llama, train=True, **FLOAT32), plain(llama)
    for each, optimizer in ((model, ours), (reference, torchs)):
        train(each, optimizer, steps=1)
        each.resize_token_embeddings(VOCABULARY + 5)
        train(each, optimizer, steps=2)
    assert_same_weights(model, reference, 1e-4)
    model.save_pretrained(tmp_path)
    assert_same_weights(plain(tmp_path), model, 0)


def test_packed_tables(tmp_path):
    model = offload.load(sample(tmp_path, "llama", "Q4_K_M"), **FLOAT32)
    before, size = values_of(model), model.config.vocab_size
    model.resize_token_embeddings(size + 2)
    model.save_pretrained(tmp_path / "saved")
    after = values_of(plain(tmp_path / "saved"))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert torch.equal(after[name][:size], before[name])
        torch.testing.assert_close(after[name][-1], before[name].mean(0), atol=1e-4, rtol=0)


def test_an_empty_vocabulary_is_refused(llama):
    with pytest.raises(offload.OffloadError, match="at least one token"):
        offload.load(llama).resize_token_embeddings(0)


@pytest.mark.slow
def test_tables_larger_than_the_budget(tmp_path, monkeypatch):
    monkeypatch.undo()
    write_tiny(tmp_path, vocab_size=600_000, tie_word_embeddings=False)

    def resize():
        model = offload.load(tmp_path, ram="180MB")
        model.resize_token_embeddings(600_010)
        return model(torch.tensor([[600_009]])).logits.shape

    shape, added = with_added_peak(resize)
    assert shape[-1] == 600_010
    assert added < 180e6
