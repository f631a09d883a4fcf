"""After Ctrl-C in any kind of pass, a hybrid's cache is right or else refused."""

import copy
import random
from contextlib import suppress

import pytest
import torch
import transformers
from support import pressure
from support.causal_lms import write_causal_lm
from support.interrupts import interrupt_at
from support.tiny import relative_error, token_ids
from support.versions import CACHE, skip_unless_recent

import offload
from offload.base.errors import UsageError


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    skip_unless_recent("recurrent layers forget their states")
    folder = tmp_path_factory.mktemp("hybrid")
    kind = write_causal_lm(folder, "qwen3_5_moe_text")
    return folder, kind.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize(
    ("past", "tokens", "fuse"),
    [(5, 1, True), (5, 1, False), (0, 3, True), pytest.param(5, 8, True, marks=pytest.mark.slow)],
    ids=["a fused step", "an unfused step", "the first pass", "chunks"],
)
@torch.no_grad()
def test_a_cache_is_right_or_refused(hybrid, monkeypatch, past, tokens, fuse):
    folder, reference = hybrid
    model, ids = offload.load(folder, dtype=torch.float32, fuse=fuse), token_ids(1, 16) % 190 + 4
    expected, start = reference(ids).logits, transformers.DynamicCache(config=model.config)

    def advance(cache, count):
        place = int(cache.get_seq_length())
        logits = model(ids[:, place : place + count], **{CACHE: cache}).logits
        return relative_error(logits, expected[:, place : place + count])

    if past:
        advance(start, past)
    if tokens > 4:
        pressure.split_prompts(monkeypatch, 4)
    advance(copy.deepcopy(start), tokens)
    with interrupt_at(0) as lines:
        advance(copy.deepcopy(start), tokens)
    refused = []
    for line in random.Random(0).sample(range(1, len(lines)), 20):
        cache = copy.deepcopy(start)
        with suppress(KeyboardInterrupt), interrupt_at(line):
            advance(cache, tokens)
        try:
            assert advance(cache, 1) < 2e-5
        except UsageError as error:
            refused.append((cache, str(error)))
    cache, message = refused[0]
    assert "interrupted" in message
    cache.reset()
    assert max(advance(cache, 7), advance(cache, 1)) < 2e-5
