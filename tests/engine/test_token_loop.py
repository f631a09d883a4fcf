"""What `generate` does between steps, beside transformers' own."""

import random

import pytest
import torch
from support.tiny import token_ids
from transformers import (
    AutoTokenizer,
    LogitsProcessor,
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    TopPLogitsWarper,
)

import offload
from offload.chat.detokenizing import Detokenizer
from offload.integrations.sampling import quicken

TEXT = (
    "Don't stop , it 's naïve…  日本語の文 🙂👩‍👩‍👧 Привет!\n\n\tdef f(x):\n        return x**2 . "
    "I 'm here ? ٱلسَّلَامُ � and 𝔘𝔫𝔦"  # noqa: RUF001
)


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9, 0.999])
@pytest.mark.parametrize("spread", [0.1, 3, 30])
def test_nucleus_sampling_keeps_the_same_tokens(top_p, spread):
    scores = spread * torch.randn(4, 5000, generator=torch.Generator().manual_seed(0))
    scores[1, 50:] = -torch.inf
    (ours,) = quicken(LogitsProcessorList([theirs := TopPLogitsWarper(top_p)]))
    assert ours is not theirs
    for own in (scores, *scores.split(1), *scores.bfloat16().float().split(1)):  # those have ties
        assert torch.equal(ours(None, own), theirs(None, own))


@pytest.mark.parametrize("ends", [3, [0, 49], [7, 50, 1000]])
@pytest.mark.parametrize("length", [4, 5, 6])
def test_an_end_is_forbidden_for_as_long(ends, length):
    ids, scores = torch.zeros(2, length, dtype=torch.long), torch.randn(2, 50)
    given = scores.clone()
    for theirs in MinLengthLogitsProcessor(5, ends), MinNewTokensLengthLogitsProcessor(2, 3, ends):
        ours = quicken(LogitsProcessorList([theirs]))
        assert ours[0] is not theirs
        assert torch.equal(ours(ids, scores), theirs(ids, scores))
        assert torch.equal(scores, given)


def test_a_processor_with_more_arguments_gets_them():
    class Shift(LogitsProcessor):
        def __call__(self, input_ids, scores, by):
            return scores + by

    processors = quicken(LogitsProcessorList([Shift()]))
    assert processors(None, torch.zeros(1), by=2) == 2
    with pytest.raises(ValueError, match="required parameters"):
        processors(None, torch.zeros(1))


def test_a_seed_gives_the_same_sample(llama, reference):
    found = []
    for model in (offload.load(llama, dtype=torch.float32), reference):
        torch.manual_seed(0)
        options = {"do_sample": True, "top_p": 0.8, "top_k": 0, "max_new_tokens": 20}
        found.append(model.generate(token_ids(2), **options))
    assert torch.equal(*found)


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small"]
)
def test_streamed_text_is_the_whole_text(from_hub, name):
    tokenizer, rng = AutoTokenizer.from_pretrained(from_hub(name)), random.Random(0)
    prose = tokenizer(TEXT).input_ids
    for ids in (prose * 3, *(rng.choices(prose, k=60) for _ in range(30))):
        streamer = Detokenizer(tokenizer, (pieces := []).append)
        for token in ids:
            streamer.put(torch.tensor([token]))
        assert len(pieces) > len(ids) / 5
        streamer.end()
        assert "".join(pieces) == tokenizer.decode(ids, skip_special_tokens=True)
