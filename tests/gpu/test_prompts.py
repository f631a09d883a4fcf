"""Prompts that run by one token's recording, for all their tokens at once."""

import pytest
import torch
from support.decoding import FAMILIES, HYBRIDS, write_decoder
from support.draft_chains import PROMPT, ROUNDS, TEXT, verify
from support.indexers import write_indexed
from support.pressure import split_prompts
from support.tiny import relative_error, token_ids
from support.versions import CACHE

import offload
from offload.graph.gpu.prompt_executor import PromptExecutor
from offload.graph.taps import tap_output
from offload.kv_cache.caches import new_cache

FLOAT32 = {"dtype": torch.float32}
QUICK = ("qwen3_moe", "gemma2", "gpt_oss", "qwen3_next", "granitemoehybrid", "deepseek_v3")
OWN_CODE = ("deepseek_v2", "deepseek_v3", "falcon_h1")


@pytest.fixture
def replayed(monkeypatch):
    """The tokens of each chunk that has run fused."""
    found, run = [], PromptExecutor.run
    monkeypatch.setattr(
        PromptExecutor, "run", lambda e, *a: found.append(e.tokens.new) or run(e, *a)
    )
    return found


@torch.no_grad()
def converse(model, lengths, masks=True, **options):
    """Gives the model turns of these lengths, and returns all their logits."""
    ids = (token_ids(1, sum(lengths)) % 190 + 4).to(model.device)
    cache, start, logits = new_cache(model.config), 0, []
    for length in lengths:
        end = start + length
        given = {CACHE: cache, "position_ids": torch.arange(start, end)[None].to(model.device)}
        given |= {"attention_mask": torch.ones_like(ids[:, :end])} if masks else {}
        logits.append(model(ids[:, start:end], **given, **options).logits.cpu())
        start = end
    return torch.cat(logits, 1)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
        for name in (*FAMILIES, *HYBRIDS, "gpt2", "cohere")
        if name != "jamba"  # The reference forgets its states in a later turn of several tokens.
    ],
)
def test_same_answer_in_turns_of_any_length(tmp_path, gpu, replayed, name):
    reference = write_decoder(tmp_path, name).from_pretrained(tmp_path, **FLOAT32)
    model, lengths = offload.load(tmp_path, **FLOAT32), (19, 1, 3, 12, 1)
    with torch.no_grad():
        expected = reference(token_ids(1, sum(lengths)) % 190 + 4).logits
    assert relative_error(converse(model, lengths), expected) < 1e-4
    obstacle = offload.stats(model).fusion.prompt_obstacle
    assert replayed == ([] if name in OWN_CODE else [19, 3, 12]), obstacle


@pytest.mark.slow
def test_first_states_follow_a_cast(tmp_path, gpu, replayed):
    reference = write_decoder(tmp_path, "qwen3_next").from_pretrained(tmp_path, **FLOAT32)
    converse(model := offload.load(tmp_path, dtype=torch.bfloat16), (5,))
    assert relative_error(converse(model.float(), (6, 1)), converse(reference, (6, 1))) < 1e-4
    assert (replayed, offload.stats(model).fusion.unfused) == ([5, 6], {})


def test_chunks_that_give_no_logits(tmp_path, gpu, monkeypatch, replayed):
    reference = write_decoder(tmp_path, "qwen3_next").from_pretrained(tmp_path, **FLOAT32)
    split_prompts(monkeypatch, 10)
    model, ids = offload.load(tmp_path, **FLOAT32), token_ids(1, 34) % 190 + 4
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True}
    ours, theirs = (
        e.generate(ids, **options, return_dict_in_generate=True) for e in (model, reference)
    )
    assert relative_error(torch.cat(ours.logits), torch.cat(theirs.logits)) < 1e-4
    assert replayed == [10, 10, 10, 4]


@pytest.mark.parametrize("seed", range(2))
def test_weights_in_every_place(gpu, force, streaming, replayed, llama, reference, seed):
    force(seed=seed)
    found = converse(offload.load(llama, **FLOAT32), (12, 5), masks=False, logits_to_keep=2)
    assert relative_error(found, converse(reference, (12, 5), logits_to_keep=2)) < 1e-4
    assert replayed == [12, 5]


@torch.no_grad()
def test_a_padded_prompt_runs_the_models_own_code(gpu, replayed, llama, reference):
    model, ids = offload.load(llama, **FLOAT32), token_ids(1, 12)
    given = {"attention_mask": (torch.arange(12) > 2).long()[None], "logits_to_keep": 3}
    ours, theirs = (
        e(ids, **given, **{CACHE: new_cache(e.config)}).logits for e in (model, reference)
    )
    assert relative_error(ours, theirs) < 1e-4
    assert (replayed, offload.stats(model).fusion.prompt_obstacle) == ([], "it is padded")


def test_code_that_treats_several_tokens_otherwise_is_noticed(tmp_path, gpu, replayed):
    """transformers' Mamba-2 limits the time step in a prompt, and not for one token."""
    model_class = write_decoder(tmp_path, "granitemoehybrid", time_step_limit=(0.0, 0.01))
    reference = model_class.from_pretrained(tmp_path, **FLOAT32)
    model = offload.load(tmp_path, **FLOAT32)
    assert relative_error(converse(model, (12, 1)), converse(reference, (12, 1))) < 1e-4
    assert not replayed
    assert "other values" in offload.stats(model).fusion.prompt_obstacle


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen4_moe_text", "kimi_linear"])
def test_states_that_do_not_start_as_zeros(tmp_path, gpu, name):
    reference, model = write_indexed(tmp_path, name), offload.load(tmp_path, **FLOAT32)
    with torch.no_grad():
        expected = reference(token_ids(1, 24) % 190 + 4).logits
    assert relative_error(converse(model, (13, 1, 10)), expected) < 1e-4


@pytest.mark.parametrize(
    "name",
    ["qwen3_next", *(pytest.param(e, marks=pytest.mark.slow) for e in QUICK if e != "qwen3_next")],
)
@torch.no_grad()
def test_chains_of_draft_tokens_in_graphs_with_a_tap(tmp_path, gpu, name):
    reference = write_decoder(tmp_path, name).from_pretrained(tmp_path, **FLOAT32)
    model, states = offload.load(tmp_path, **FLOAT32), []
    tap_output(model.model.norm, states.append)
    logits, fused = verify(model)
    assert fused == len(ROUNDS), offload.stats(model).fusion
    assert relative_error(logits, reference(TEXT).logits) < 1e-4
    counts = (PROMPT, *(right for _, right in ROUNDS), 1)
    kept = torch.cat([each[:, :count].cpu() for each, count in zip(states, counts, strict=True)], 1)
    assert relative_error(kept, reference.model(TEXT).last_hidden_state) < 1e-4
