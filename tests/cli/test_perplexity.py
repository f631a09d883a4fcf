import json
import math

import pytest
import torch
import transformers
from support.commands import invoke
from support.gguf_models import sample
from support.tiny import token_ids, write_tiny

import offload
from offload.decoding import perplexity

TEXT = "The keeper wrote down the wind, and the café's </s> prices.\nThen she slept. " * 3


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


def measure(model, path, *flags):
    outcome = invoke("bench", model, "--perplexity", path, "-p", 64, "--json", *flags)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_it_is_the_loss_of_each_chunks_second_half(llama, reference, text):
    ids = transformers.AutoTokenizer.from_pretrained(llama)(
        TEXT, split_special_tokens=True
    ).input_ids
    chunks = torch.tensor(ids[:192]).view(3, 64)
    labels = chunks.masked_fill(torch.arange(64) <= 32, -100)
    result = measure(llama, text, "--dtype", "float32")
    assert (result["chunks"], result["scored_tokens"]) == (3, 93)
    assert result["perplexity"] == pytest.approx(
        math.exp(reference(chunks, labels=labels).loss), 1e-5
    )
    quantized = measure(llama, text, "--quantize", "q4_k")
    assert quantized["formats"]
    assert 0 < abs(quantized["perplexity"] / result["perplexity"] - 1) < 0.05


@pytest.mark.parametrize("name", ["mistral", "qwen3"])
def test_windows_of_text_give_the_ids_of_the_whole(name, tmp_path, monkeypatch):
    monkeypatch.setattr(perplexity, "WINDOW_CHARACTERS", 37)
    monkeypatch.setattr(perplexity, "OVERLAP_CHARACTERS", 20)
    tokenizer, text = offload.load_tokenizer(sample(tmp_path, name)), TEXT + "中文 the License " * 9
    ids = tokenizer(text, split_special_tokens=True).input_ids
    assert perplexity.cut_into_chunks(tokenizer, text, len(ids), None).tolist() == [ids]


def test_the_least_budget_scores_a_few_tokens_at_a_time(tmp_path):
    write_tiny(tmp_path, vocab_size=40000)
    chunks, options = token_ids(1, 512), {"ctx_size": 512, "dtype": torch.float32}
    least = offload.plan(tmp_path, **options).least_budget_bytes
    small, large = (
        perplexity.measure_perplexity(offload.load(tmp_path, ram=ram, **options), chunks, id)
        for ram in (least, None)
    )
    assert small.perplexity == pytest.approx(large.perplexity, 1e-5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_text_as_windows_saves_it(llama, text, encoding):
    expected = measure(llama, text, "--chunks", 2)
    text.write_text(TEXT, encoding, newline="\r\n")
    assert measure(llama, text, "--chunks", 2) == expected


def test_a_code_page_is_named(llama, text):
    expected = measure(llama, text, "--chunks", 2)
    text.write_text(TEXT, "cp1252")
    assert measure(llama, text, "--chunks", 2, "--encoding", "cp1252") == expected


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        (b"Too short.", (), "has 10 tokens, and a chunk takes 512"),
        (TEXT.encode("latin-1"), (), "line 1, is not UTF-8"),
        (b"", ("--against", "accelerate"), "without --against"),
    ],
)
def test_bad_input(llama, text, data, flags, cause):
    text.write_bytes(data)
    outcome = invoke("bench", llama, "--perplexity", text, *flags)
    assert outcome.status == 1
    assert cause in outcome.err
