"""Fused tokens of models with recurrent layers, whose states the steps update in place."""

import copy
import random

import pytest
import torch
import transformers
from support.causal_lms import write_causal_lm
from support.decoding import decode, is_one_program
from support.gguf_models import sample
from support.tiny import relative_error, token_ids
from support.versions import CACHE, require_type

import offload
from offload.graph import cache_states
from offload.graph.on_cpu import CpuExecutor
from offload.graph.recorder import Recorder

FLOAT32 = {"dtype": torch.float32}
QUICK = ("qwen3_5_moe_text", "nemotron_h")
WHOLE = (*QUICK, "qwen3_next", "kimi_linear", "granitemoehybrid", "lfm2_moe")


def write(folder, name):
    require_type(name)
    return write_causal_lm(folder, name).from_pretrained(folder, **FLOAT32)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, write(folder, QUICK[0])


def step(model, cache, ids):
    return model(ids, **{CACHE: cache}).logits


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in WHOLE]
)
def test_a_token_is_one_program(tmp_path, name):
    reference, model = write(tmp_path, name), offload.load(tmp_path, **FLOAT32)
    for batch in (2, 1):
        sizes = {"batch": batch, "steps": 20}
        assert relative_error(decode(model, **sizes), decode(reference, **sizes)) < 2e-5
        assert is_one_program(model), str(offload.stats(model).fusion)


@pytest.mark.parametrize(
    "name", ["qwen35moe_fused", pytest.param("qwen4exp", marks=pytest.mark.slow)]
)
def test_a_gguf_whose_heads_lie_in_another_order(tmp_path, name):
    require_type("qwen4_exp" if name == "qwen4exp" else "qwen3_5_moe_text")
    path = sample(tmp_path, name)
    fused, plain = (offload.load(path, fuse=fuse, **FLOAT32) for fuse in (True, False))
    assert relative_error(decode(fused), decode(plain)) < 2e-5
    assert is_one_program(fused)


def test_a_token_is_one_native_call(monkeypatch, hybrid):
    model, calls, advance = offload.load(hybrid[0], **FLOAT32), [], CpuExecutor.advance
    monkeypatch.setattr(CpuExecutor, "advance", lambda *args: calls.append(1) or advance(*args))
    for _ in range(2):  # The first run brings the weights into RAM.
        decode(model, between=lambda _: calls.clear())
    assert len(calls) == 1


def test_large_states_are_shared_only_in_dry_runs(monkeypatch, hybrid):
    monkeypatch.setattr(cache_states, "_SHARED_BYTES", 0)
    model = offload.load(hybrid[0], **FLOAT32)
    assert relative_error(decode(model), decode(hybrid[1])) < 2e-5
    assert is_one_program(model)


def test_while_weights_stream(streaming, slots, hybrid):
    slots(12)
    model = offload.load(hybrid[0], **FLOAT32)
    assert relative_error(decode(model), decode(hybrid[1])) < 2e-5
    assert is_one_program(model)
    assert offload.stats(model).hit_rate < 0.9


@torch.no_grad()
def test_the_steps_follow_caches_that_are_copied_and_reordered(hybrid):
    models, rng = (offload.load(hybrid[0], **FLOAT32), hybrid[1]), random.Random(0)
    ids = token_ids(3, 30) % 190 + 4
    pairs = [[model(ids[:, :5])[CACHE] for model in models]]
    for place in range(5, 30):
        pair = rng.choice(pairs)
        if place % 4 == 0:
            pairs.append(copy.deepcopy(pair))
        if place % 3 == 0:
            order = torch.tensor(rng.choices(range(3), k=3))
            for cache in pair:
                cache.reorder_cache(order)
        found = [step(*each, ids[:, place, None]) for each in zip(models, pair, strict=True)]
        assert relative_error(*found) < 2e-5
        assert is_one_program(models[0])
        assert int(pair[0].get_seq_length()) == int(pair[1].get_seq_length())


@torch.no_grad()
def test_a_cache_that_is_cropped(hybrid):
    if not hasattr(transformers.DynamicCache, "get_recurrent_states_to_keep"):
        pytest.skip("transformers cannot crop recurrent states")
    ids, found = token_ids(1, 12) % 190 + 4, []
    for model in (offload.load(hybrid[0], **FLOAT32), hybrid[1]):
        cache = model(ids[:, :5])[CACHE]
        logits = [step(model, cache, ids[:, 5:6])]
        cache.activate_past_recording(recurrent_states_to_keep=2)
        logits += [step(model, cache, ids[:, n, None]) for n in (6, 7, 8)]
        cache.crop(-2)
        found.append(torch.cat([*logits, step(model, cache, ids[:, 9:10])]))
    assert relative_error(*found) < 2e-5


def test_a_recording_that_forgets_a_state_is_refused(monkeypatch, hybrid):
    record = Recorder.record

    def forgetful(self, *args):
        recording = record(self, *args)
        writes = [e for e in recording.steps if e.outs and e.outs[0].buffer.state]
        recording.steps = [each for each in recording.steps if each not in writes[-1:]]
        return recording

    monkeypatch.setattr(Recorder, "record", forgetful)
    model = offload.load(hybrid[0], **FLOAT32)
    assert relative_error(decode(model), decode(hybrid[1])) < 2e-5
    assert "other values" in offload.stats(model).fusion.unfused[type(model).__name__]
