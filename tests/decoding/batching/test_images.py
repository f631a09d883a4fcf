"""Prompts with images in a batch, against transformers' processor and one pass of its model."""

import pytest
import torch
from support.batches import Recorder, finish, price_passes, tokens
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
from offload import api
from offload.cli.chat_flags import ChatFlags
from offload.config import Options
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.request import Request
from offload.engine.images.encoder import ImageEncoder
from offload.loading.inspection import inspect_model
from offload.loading.planning import plan_load

QUICK = ("qwen3_vl", "qwen3_5", "gemma3", "idefics3")
ONE, TWO, TALL = picture(1), picture(2), picture(3, 60, 150)
LONG = "and here are enough words to be worth keeping as a prefix. "


def cases(names):
    return [e if e in QUICK else pytest.param(e, marks=pytest.mark.slow) for e in names]


class Bench:
    """A model in a batch, beside the same one in transformers."""

    def __init__(self, path, pair, chunk=24, **options):
        self.reference, self.processor = pair
        inspection = inspect_model(path, Options(dtype=torch.float32, **options))
        self.template, plan = ChatFlags().template(inspection), plan_load(inspection)
        costs = plan.pass_seconds()
        costs.chunk = lambda: chunk
        self.model = api.start(plan)
        self.batcher = Batcher(self.model, costs, inspection.context, 8)

    def answer(self, *turns):
        """Answers these turns together, and checks their tokens and logits."""
        requests = []
        for seed, pieces in enumerate(turns):
            prompt = self.template.chat_prompt([said(*pieces)])
            script = [each + 40 for each in tokens(6, seed)]
            requests.append(Request(list(prompt.ids), 6, Recorder(script), images=prompt.images))
        for request, pieces in zip(finish(self.batcher, *requests), turns, strict=True):
            answerer, inputs = request.answerer, their_inputs(self.processor, *pieces)
            assert answerer.ending.reason == "length", answerer.ending
            assert request.ids[:-6] == inputs["input_ids"][0].tolist()
            expected = their_logits(self.reference, inputs, answerer.script)
            assert relative_error(torch.stack(answerer.logits), expected) < 1e-4
        return [each.answerer.ending for each in requests]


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
    said_before = bench.processor.tokenizer.decode([each + 40 for each in tokens(6, 0)])
    bench.answer((ONE, said_before * 3))
