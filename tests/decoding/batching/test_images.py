"""Prompts with images in a batch, against transformers' processor and one pass of its model."""

import re
from dataclasses import replace

import pytest
import torch
from support.batches import Recorder, finish, price_passes, tokens
from support.image_batches import Bench
from support.loras import adapt, start_with_loras, using
from support.prompt_caches import reusing_in
from support.tiny import relative_error
from support.vision import (
    CONVERTED,
    NAMES,
    picture,
    said,
    their_inputs,
    their_logits,
    tiny_pair,
    write_pair,
    write_samples,
)

import offload
from offload.cli.chat_flags import ChatFlags
from offload.config import Options
from offload.decoding.batching.request import Request
from offload.engine.images.encoder import ImageEncoder
from offload.kv_cache.prefix_cache import PrefixCache
from offload.loading.inspection import inspect_model

QUICK = ("qwen3_vl", "qwen3_5", "gemma3", "idefics3")
ONE, TWO, TALL = picture(1), picture(2), picture(3, 60, 150)
LONG = "and here are enough words to be worth keeping as a prefix. "


def cases(names):
    return [e if e in QUICK else pytest.param(e, marks=pytest.mark.slow) for e in names]


@pytest.fixture
def encoded(monkeypatch):
    """Lists the images that go through a tower."""
    found, encode = [], ImageEncoder._encode
    monkeypatch.setattr(ImageEncoder, "_encode", lambda s, e: found.append(e) or encode(s, e))
    return found


@pytest.mark.parametrize("name", cases(NAMES))
def test_images_are_chunked_batched_and_cached(name, tmp_path, encoded, caplog):
    bench = Bench(tmp_path, write_pair(tmp_path, name))
    bench.answer((LONG, ONE, "then", TALL, "What are they?"))
    assert len(encoded) == 2
    if name != "qwen4_exp":
        assert offload.stats(bench.model).fusion.fused == (type(bench.model).__name__,)

    # Another picture of the same size has the same ids, and must not be taken for the first.
    bench.answer((LONG, TWO, "then", TALL, "What are they?"), ("Only text",), (TALL, ONE, "Hm"))
    assert len(encoded) == 3
    assert bench.batcher.counts.largest_batch > 1
    assert "failed" not in caplog.text
    assert "take turns" not in caplog.text

    bench.batcher._stepper.images.encoder.forget()
    (ending,) = bench.answer((LONG, ONE, "then", TALL, "What are they? And why?"))
    assert ending.cached_tokens > len(LONG) + 32
    assert len(encoded) == 3


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_restart_reuses_only_the_same_picture(name, tmp_path, encoded):
    pair = write_pair(tmp_path, name)

    def cached(image):
        bench = Bench(tmp_path, pair, reusing=reusing_in(tmp_path))
        end = bench.template.chat_prompt([said(LONG, image)]).images.end
        return bench.answer((LONG, image, "What is it?"))[0].cached_tokens > end

    assert [*map(cached, (ONE, TWO, ONE))] == [False, False, True]
    assert len(encoded) == 2


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_named_adapter_adapts_the_tower_for_its_own_requests(name, tmp_path):
    base, processor = write_pair(tmp_path, name)
    tuned = adapt(tiny_pair(name)[0], tmp_path / "tuned", 0, target_modules="all-linear")
    _, batcher = start_with_loras(tmp_path, {"tuned": tmp_path / "tuned"})
    template, references = ChatFlags().template(inspect_model(tmp_path, Options())), {}
    for adapter, reference in ((None, base), ("tuned", tuned)):
        prompt = template.chat_prompt([said(ONE, "Hm?")])
        made = Request(list(prompt.ids), 3, Recorder([50] * 3), images=prompt.images)
        references[using(adapter, made)] = reference
    for done in finish(batcher, *references):
        expected = their_logits(references[done], their_inputs(processor, ONE, "Hm?"), [50] * 3)
        assert relative_error(torch.stack(done.answerer.logits), expected) < 1e-4


@pytest.mark.parametrize("name", cases(CONVERTED))
def test_a_gguf_and_its_mmproj_are_the_model_that_was_converted(name, tmp_path):
    bench = Bench(write_samples(tmp_path, name), tiny_pair(name), mmproj="auto")
    bench.answer((ONE, "and", TALL, "What are they?"))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_pass_that_the_budget_splits_divides_its_images(name, tmp_path, monkeypatch):
    bench, chunks = Bench(tmp_path, write_pair(tmp_path, name), chunk=512), []
    monkeypatch.setattr(
        "offload.activations.budget.ActivationBudget.choose_chunk",
        lambda _, footprint, call, *rest: chunks.append(call.length) or min(7, call.length),
    )
    bench.answer(("Look", ONE, TALL, "What are they?"))
    assert max(chunks) > 50


def test_draft_tokens_follow_the_positions_after_an_image(tmp_path, monkeypatch):
    price_passes(monkeypatch)
    bench = Bench(tmp_path, write_pair(tmp_path, "qwen3_vl"), draft="ngram")
    text = "Say this very sentence once more."
    script = bench.processor.tokenizer.encode(text)
    bench.answer((ONE, text), script=script)
    bench.answer((TWO, text), (TALL, text), script=script)
    assert bench.batcher.counts.accepted_tokens


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_generate_gives_transformers_answer_in_a_small_budget(name, tmp_path, monkeypatch):
    reference, processor = write_pair(tmp_path, name)
    monkeypatch.setattr(
        "offload.activations.budget.ActivationBudget.choose_chunk",
        lambda _, footprint, call, *rest: min(7, call.length),
    )
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= their_inputs(processor, "Look", ONE, TALL, "What are they?")
    ours = offload.load(tmp_path, dtype=torch.float32).generate(**options).logits
    assert relative_error(torch.cat(ours), torch.cat(reference.generate(**options).logits)) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_prefix_may_end_inside_an_image(name, tmp_path, monkeypatch):
    bench = Bench(tmp_path, write_pair(tmp_path, name))
    bench.answer((LONG, ONE, "What is it?"))
    middle = bench.template.chat_prompt([said(LONG, ONE)]).images.end - 5
    find = PrefixCache.find
    monkeypatch.setattr(PrefixCache, "find", lambda s, ids, *rest: find(s, ids[:middle], *rest))
    assert bench.answer((LONG, ONE, "And now?"))[0].cached_tokens == middle


def test_an_image_that_the_budget_cannot_hold_ends_only_its_request(tmp_path):
    bench = Bench(tmp_path, write_pair(tmp_path, "qwen3_vl"), ram="200MB")
    large = bench.template.chat_prompt([said(ONE, "Hm?")])
    large.images.images = [replace(large.images.images[0], loading_bytes=10**9)]
    refused = Request(list(large.ids), 3, Recorder([50] * 3), images=large.images)
    text = Request(tokens(40, 1), 3, Recorder([50] * 3))
    finish(bench.batcher, refused, text)
    assert "--image-pixels" in str(refused.answerer.ending.error)
    assert text.answerer.ending.reason == "length"
    bench.answer((ONE, "Hm?"))


@pytest.mark.parametrize(("name", "inner"), [("qwen3_vl", 16384), ("gemma4", 4096)])
def test_the_first_refusal_of_an_image_names_a_budget_that_works(name, inner, tmp_path):
    pair, image = write_pair(tmp_path, name, intermediate_size=inner), picture(1, 400, 400)
    bench = Bench(tmp_path, pair, ram="90MB")
    prompt = bench.template.chat_prompt([said(image, "Hm?")])
    refused = Request(list(prompt.ids), 1, Recorder([50]), images=prompt.images)
    finish(bench.batcher, refused)
    named = re.search("at least (.*) of RAM", str(refused.answerer.ending.error))[1]
    Bench(tmp_path, pair, ram=named).answer((image, "Hm?"))
