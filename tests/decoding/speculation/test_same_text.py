"""With a draft, `generate` gives what transformers gives without one."""

from collections import Counter

import pytest
import torch
from support.architectures import DECODERS
from support.decoding import FAMILIES, write_decoder
from support.drafts import GREEDY, price_passes, require_the_same, write_blurred
from support.mixtures import MIXTURES
from support.tiny import token_ids, write_tiny
from transformers import AutoTokenizer, TextIteratorStreamer

import offload
from offload.integrations.keywords import CACHE_NAMES
from offload.kv_cache import layers as kv_layers

SHAPES = {"llama": "tree", "qwen3_moe": "tree", "deepseek_v3": "tree", "gpt2": "tree"}
SHAPES |= {"gpt_oss": "chain", "gemma2": "chain", "qwen3_next": "chain"}
NAMES = sorted({*DECODERS.split(), *MIXTURES, *FAMILIES})


def speculation(model):
    return offload.stats(model).speculation


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in SHAPES)) for name in NAMES]
)
def test_every_decoder(tmp_path, monkeypatch, draft, name, caplog):
    price_passes(monkeypatch)
    monkeypatch.setattr(kv_layers, "PAGE_TOKENS", 4)
    monkeypatch.setattr(kv_layers, "LEAST_PAGE_TOKENS", 4)
    folder = tmp_path / "model"
    reference = write_decoder(folder, name).from_pretrained(folder, dtype=torch.float32)
    noise = 0.05 if name == "qwen3_next" else 0.15  # Its states add up a draft's errors.
    own = write_blurred(folder, tmp_path / "draft", noise) if name in SHAPES else draft
    model = offload.load(folder, draft=own, dtype=torch.float32)
    require_the_same(model, reference, token_ids() % 190 + 4)
    found = speculation(model)
    assert found.shape == SHAPES.get(name, found.shape), found
    assert found.shape == "tree" or found.reason in caplog.text
    assert own is draft or found.tokens_per_pass > 1.5


@pytest.mark.parametrize("wide_pass", [1e-4, 1])
def test_the_draft_continues_several_lines_at_once_or_one(llama, reference, monkeypatch, wide_pass):
    """A model's own guesses are right only if its cache and masks are."""
    price_passes(monkeypatch, draft=lambda size: 1e-4 if size == 1 else wide_pass)
    model = offload.load(llama, draft=llama, dtype=torch.float32)
    for seed in range(2):
        require_the_same(
            model, reference, token_ids(seed=seed), max_new_tokens=60, min_new_tokens=0
        )
    assert speculation(model).tokens_per_pass > 3


def test_ngrams_copy_from_the_text(llama, reference, monkeypatch, streaming):
    price_passes(monkeypatch)
    model = offload.load(llama, draft="ngram", dtype=torch.float32)
    ids = token_ids(length=20)
    copying = {"prefix_allowed_tokens_fn": lambda _, text: [int(text[-20])]}
    require_the_same(model, reference, ids, **copying)
    assert speculation(model).tokens_per_pass > 4


def test_a_seed_gives_the_same_sample(model, reference):
    for seed in range(4):
        found = []
        for each in (model, reference):
            torch.manual_seed(seed)
            options = {"do_sample": True, "temperature": 0.3, "top_k": 4, "repetition_penalty": 1.2}
            found.append(each.generate(token_ids(), max_new_tokens=30, **options))
        assert torch.equal(*found)
    assert speculation(model).tokens_per_pass > 1.3


def test_samples_follow_the_targets_distribution(model, reference):
    """Over the 27 texts of three tokens, by Pearson's test."""
    ids, count, chances = token_ids(length=4), 300, {(): 1.0}
    for _ in range(3):
        longer = {}
        for text, chance in chances.items():
            logits = reference(torch.cat([ids, ids.new_tensor([text])], 1)).logits[0, -1]
            best, tokens = logits.topk(3)
            shares = zip(tokens.tolist(), best.softmax(0).tolist(), strict=True)
            longer |= {(*text, token): chance * share for token, share in shares}
        chances = longer
    torch.manual_seed(0)
    options = {"do_sample": True, "top_k": 3, "max_new_tokens": 3, "eos_token_id": -1}
    seen = Counter(tuple(model.generate(ids, **options)[0, 4:].tolist()) for _ in range(count))
    assert seen.keys() <= chances.keys()
    statistic = sum((seen[text] - count * p) ** 2 / (count * p) for text, p in chances.items())
    assert statistic < 54.05  # one run in 1,000 would pass it
    assert speculation(model).tokens_per_pass > 1.3


def test_stop_strings_and_streamers(model, reference, llama):
    tokenizer, ids = AutoTokenizer.from_pretrained(llama), token_ids()
    allowed = {"prefix_allowed_tokens_fn": lambda *_: list(range(101, 127))}
    allowed["no_repeat_ngram_size"] = 2
    whole = reference.generate(ids, **GREEDY, **allowed)[0, 12:]
    options = GREEDY | allowed | {"stop_strings": [tokenizer.decode(whole[9:12])]}
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    found = model.generate(ids, streamer=streamer, tokenizer=tokenizer, **options)
    assert torch.equal(found[0, 12:], whole[:12])
    assert "".join(streamer) == tokenizer.decode(whole[:12])
    assert speculation(model).guesses


def test_the_cache_that_is_returned_goes_on(model, reference):
    first = require_the_same(model, reference, token_ids())
    cache = {name: first[name] for name in first if name in CACHE_NAMES}
    assert next(iter(cache.values())).get_seq_length() == 12 + 29
    ids = torch.cat([first.sequences, token_ids(length=5, seed=1)], 1)
    assert torch.equal(model.generate(ids, **GREEDY, **cache), reference.generate(ids, **GREEDY))


def test_a_padded_prompt_and_guidance(model, reference):
    mask = torch.tensor([[0, 0, 0] + [1] * 9])
    require_the_same(model, reference, token_ids(), attention_mask=mask)
    require_the_same(model, reference, token_ids(), guidance_scale=1.5)
    assert speculation(model).shape == "tree"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "several sequences"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"cache_implementation": "static"}, "StaticCache"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
    ],
)
def test_what_cannot_take_guesses_says_so(model, reference, caplog, options, reason):
    ours, theirs = (each.generate(token_ids(), **GREEDY, **options) for each in (model, reference))
    assert torch.equal(ours, theirs)
    assert reason in speculation(model).reason
    assert reason in caplog.text
    model.generate(token_ids(), **GREEDY)
    assert speculation(model).shape == "tree"


def test_a_prompt_in_chunks(model, reference):
    require_the_same(model, reference, token_ids(), prefill_chunk_size=4)
    assert speculation(model).shape == "tree"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"max_position_embeddings": 20}),
        ("gpt2", {"max_position_embeddings": 20}),
        ("bloom", {}),
    ],
)
def test_a_draft_with_a_short_context_or_no_masks(
    llama, reference, tmp_path, monkeypatch, caplog, name, settings
):
    price_passes(monkeypatch)
    write_tiny(tmp_path, name, **settings)
    model = offload.load(llama, draft=tmp_path, dtype=torch.float32)
    require_the_same(model, reference, token_ids())
    assert speculation(model).guesses
    assert ("past its 20 positions" in caplog.text) == bool(settings)


def test_a_model_that_ignores_positions_gets_a_chain(model, reference):
    forward = model.model.forward
    model.model.forward = lambda **given: forward(**given | {"position_ids": None})
    require_the_same(model, reference, token_ids())
    assert speculation(model).shape == "chain"


def test_an_interrupt_in_a_pass_leaves_the_model_usable(model, reference, monkeypatch):
    mlp = type(model.model.layers[1].mlp)
    forward = mlp.forward

    def interrupted(module, x):
        if x.shape[1] not in (1, 12):
            raise KeyboardInterrupt
        return forward(module, x)

    with monkeypatch.context() as patches:
        patches.setattr(mlp, "forward", interrupted)
        with pytest.raises(KeyboardInterrupt):
            model.generate(token_ids(), **GREEDY)
    require_the_same(model, reference, token_ids())
