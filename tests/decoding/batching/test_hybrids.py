"""Every hybrid that transformers has: prompts in chunks and in batches, and prefixes reused."""

import pytest
import torch
import transformers
from support import pressure
from support.batches import error_of, finish, request, start, tokens
from support.causal_lms import UNRUNNABLE, write_causal_lm
from support.hybrids import CASES, write_hybrid
from support.tiny import relative_error, token_ids
from support.versions import require_type, skip_unless_recent
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import offload
from offload.activations.context import CONTINUING
from offload.integrations.keywords import CACHE_NAMES
from offload.integrations.model_facts import default_cache_layers
from offload.kv_cache.recurrent import has_states

# These attend in ways of their own, or take no positions, so their requests take turns.
APART = ("zaya", "inkling_text", "inkling2_text", "inkling2_loop_text", "mamba2")
APART += ("mamba", "falcon_mamba")
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 20}
LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.fixture(scope="module", params=CASES)
def hybrid(request, tmp_path_factory):
    skip_unless_recent("recurrent layers forget their states")
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, write_hybrid(folder, request.param)


@torch.no_grad()
def test_a_prompt_in_chunks_gives_the_same_logits(hybrid, monkeypatch):
    folder, reference = hybrid
    model, ids, lengths = offload.load(folder, dtype=torch.float32), token_ids(2, 49), []
    pressure.split_prompts(monkeypatch)
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    whole, left, right = (torch.ones_like(ids) for _ in range(3))
    left[1, :20], right[1, 30:] = 0, 0
    given = {"position_ids": torch.arange(49)[None]} if model.config.sub_configs else {}
    for mask in (whole, left, right):
        given["attention_mask"] = mask
        ours, expected = (each(ids, **given).logits for each in (model, reference))
        assert relative_error(ours[:, 20:30], expected[:, 20:30]) < 1e-4
        assert relative_error(ours[0], expected[0]) < 1e-4
    assert lengths == [16, 16, 15, 2] * 3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("nemotron_h", {"time_step_limit": (0.0, 0.01)}),
        ("lfm2", {"rope_parameters": LONG_ROPE}),
    ],
)
@torch.no_grad()
def test_chunks_heed_what_goes_by_the_length_of_a_pass(tmp_path, monkeypatch, name, settings):
    skip_unless_recent("recurrent layers forget their states")
    kind, ids = write_causal_lm(tmp_path, name, lambda _: settings), token_ids(1, 33)
    expected = kind.from_pretrained(tmp_path, dtype=torch.float32)(ids).logits
    pressure.split_prompts(monkeypatch)
    assert relative_error(offload.load(tmp_path, dtype=torch.float32)(ids).logits, expected) < 1e-4


def test_prompts_ride_along_with_decoding(hybrid):
    folder, reference = hybrid
    _, batcher = start(folder)
    sizes = ((3, 12), (1, 12), (50, 6), (21, 4))
    done = finish(batcher, *(request(tokens(length, length), steps) for length, steps in sizes))
    assert max(error_of(each, reference) for each in done) < 1e-4
    if reference.config.model_type not in APART:
        assert batcher.counts.passes == 12  # as many as the longest answer takes alone


def test_states_serve_where_they_were_saved(hybrid, page_room):
    page_room(0)
    folder, reference = hybrid
    _, batcher = start(folder, chunk=64)
    prefix = tokens(70, 0)

    def cached(prompt):
        (done,) = finish(batcher, request(prompt))
        assert error_of(done, reference) < 1e-4
        return done.answerer.ending.cached_tokens

    (first,) = finish(batcher, request(prefix + tokens(50, 1), 12))
    assert cached(first.ids[:117] + tokens(3, 4)) == 112
    assert cached(first.ids + tokens(3, 3)) == 131
    assert cached(prefix + tokens(3, 2)) == 64
    assert cached(prefix[:50] + tokens(30, 2)) == 0
    assert cached(prefix[:50] + tokens(30, 5)) == 50


def test_a_prefix_has_the_layers_that_a_looping_model_adds_to_its_cache(tmp_path):
    require_type(name := "dory")
    reference, (_, batcher) = write_hybrid(tmp_path, name), start(tmp_path, chunk=64)
    finish(batcher, request(tokens(40, 0), 1))
    (done,) = finish(batcher, request(tokens(40, 0) + tokens(3, 1), 2))
    assert done.cached_tokens == 40
    assert error_of(done, reference) < 1e-4


def is_hybrid(name):
    try:
        return any(map(has_states, default_cache_layers(transformers.AutoConfig.for_model(name))))
    except Exception:  # Its defaults do not make a config.
        return False


@pytest.mark.slow
@torch.no_grad()
def test_no_hybrid_that_could_take_chunks_is_left_out(tmp_path):
    skip_unless_recent("recurrent layers forget their states")
    names = [e for e in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if e not in UNRUNNABLE and is_hybrid(e)]
    assert "jamba" in names
    for name in names:
        text = transformers.AutoConfig.for_model(name).get_text_config(decoder=True)
        if text.model_type not in CONTINUING:
            model, ids = write_hybrid(tmp_path / name, name), token_ids(1, 20)
            first = model(ids[:, :10], use_cache=True)
            cache = {key: first[key] for key in first if key in CACHE_NAMES}
            second = model(ids[:, 10:], **cache).logits
            assert relative_error(second, model(ids).logits[:, 10:]) > 1e-5, name
