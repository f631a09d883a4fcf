"""Greedy requests for a batch, and what transformers answers to each by itself."""

import pytest
import torch
from support.decoding import write_decoder
from support.drafts import ignore_the_clock
from support.tiny import token_ids

from offload import api
from offload.config import Options
from offload.decoding.batching.batcher import Batcher
from offload.decoding.batching.request import Request, Token
from offload.decoding.batching.reuse import ReuseSettings
from offload.hybrid.planning.pass_seconds import PassSeconds
from offload.loading.inspection import inspect_model
from offload.loading.planning import plan_load

QUICK = ("qwen3_moe", "gemma2", "gpt_oss", "deepseek_v3", "qwen3_5_text", "falcon_h1", "gpt2")


class Recorder:
    """Feeds the tokens of a script, so that a tie cannot send two models different ways."""

    temperature, ending = 0, None

    def __init__(self, script):
        self.script, self.logits = list(script), []

    def choose(self, ids, logits):
        self.logits.append(logits.float().clone())
        return Token(self.script[len(self.logits) - 1])

    def accept(self, token):
        return True

    def count_allowed(self, draft):
        return len(draft)

    def end(self, ending):
        assert self.ending is None
        self.ending = ending


def tokens(length, seed):
    return (token_ids(1, length, seed)[0] % 190 + 4).tolist()


def request(prompt, steps=5, seed=99):
    return Request(list(prompt), steps, Recorder(tokens(steps, seed)))


def start(folder, chunk=16, batch_size=8, prefix_bytes=None, reusing=None, **options):
    plan = plan_load(
        inspect_model(folder, Options.from_keywords({"dtype": torch.float32} | options))
    )
    costs = plan.pass_seconds()
    costs.chunk = lambda: chunk
    model = api.start(plan)
    reusing = reusing or ReuseSettings(prefix_bytes)
    return model, Batcher(model, costs, plan.inspection.context, batch_size, reusing)


def finish(batcher, *requests, between=lambda step: None):
    for each in requests:
        batcher.submit(each)
    with batcher.running():
        for step in range(1000):
            between(step)
            if not batcher.is_busy:
                return requests
            batcher.step()
    raise AssertionError("the batch never ends")


@torch.no_grad()
def error_of(done, reference):
    assert done.answerer.ending.reason == "length", done.answerer.ending
    ours = torch.stack(done.answerer.logits)
    expected = reference(torch.tensor([done.ids[:-1]])).logits[0, -len(ours) :]
    return ((ours - expected).abs().max() / expected.abs().max()).item()


def cases(names):
    slow = pytest.mark.slow
    return [each if each in QUICK else pytest.param(each, marks=slow) for each in names]


def open_pair(folder, name, **options):
    reference = write_decoder(folder, name).from_pretrained(folder, dtype=torch.float32)
    return reference, *start(folder, **options)


def editing(seed, length=24, changes=(11,)):
    """Returns a request whose answer is its prompt again, but for the tokens at these places."""
    made = request(text := tokens(length, seed), length)
    made.answerer.script = [3 if place in changes else each for place, each in enumerate(text)]
    return made


def price_passes(monkeypatch, seconds=lambda tokens: 1 + tokens / 1000):
    """Has the cost model give these times, and no measurement correct them."""
    monkeypatch.setattr(PassSeconds, "__call__", lambda _, tokens, *rest: seconds(tokens))
    monkeypatch.setattr(PassSeconds, "with_experts_cached", lambda _, tokens, **__: seconds(tokens))
    ignore_the_clock(monkeypatch)
