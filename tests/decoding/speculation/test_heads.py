"""MTP heads, against transformers' own and against plain decoding."""

import gc
import itertools
import pkgutil
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import batches
from support.drafts import GREEDY, price_passes
from support.heads import record_logits, reference_logits, worst_error, write_with_head
from support.tiny import VOCABULARY, token_ids
from support.versions import CACHE

import offload
from offload.activations.context import has_indexer
from offload.base.errors import UsageError
from offload.decoding.speculation import head as head_drafter
from offload.engine.runtime import runtime_of
from offload.hybrid.planning.pass_seconds import PassSeconds

_QUICK = ("qwen3_5_text",)
_SLOW = ("qwen3_5_moe_text", "qwen3_next", "glm4_moe", "glm4_moe_lite", "deepseek_v32")
_SLOW += ("deepseek_v3", "glm_moe_dsa", "qwen4_text", "qwen4_moe_text", "qwen4_exp_text")
TYPES = [*_QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in _SLOW)]
SAMPLED = GREEDY | {"do_sample": True, "temperature": 0.3}


def answer(model, ids, **settings):
    torch.manual_seed(3)
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)


@pytest.mark.parametrize("model_type", TYPES)
def test_the_head_is_transformers_own_and_the_text_is_the_models(tmp_path, monkeypatch, model_type):
    folder, ids = write_with_head(tmp_path, model_type), token_ids()
    price_passes(monkeypatch)
    found = record_logits(monkeypatch)
    model = offload.load(folder, draft="mtp", dtype=torch.float32)
    plain = offload.load(folder, draft="none", dtype=torch.float32)
    for settings in (GREEDY, SAMPLED):
        found.clear()
        text = answer(model, ids, **settings)
        assert torch.equal(text, answer(plain, ids, **settings))
        assert worst_error(found, reference_logits(folder, text)) < 1e-3
    stats = offload.stats(model).speculation
    assert stats.draft == "mtp"
    assert stats.passes < stats.tokens < stats.passes + stats.guesses  # Some were right, some not.
    head = runtime_of(model).draft
    assert head.stats().fusion.fused[0].endswith("Head")
    assert not head.stats().fusion.unfused or has_indexer(model.config)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("head"), "glm4_moe", num_hidden_layers=2)


@pytest.fixture(scope="module")
def plain(folder):
    return offload.load(folder, draft="none", dtype=torch.float32)


@pytest.fixture
def model(folder, monkeypatch):
    price_passes(monkeypatch)
    return offload.load(folder, draft="mtp", dtype=torch.float32)


def test_only_the_first_steps_of_a_head_are_ordinary_passes(folder, model, monkeypatch):
    found, ids = record_logits(monkeypatch), token_ids()
    budget = runtime_of(model).draft.parts.activation_budget
    answer(model, ids, **GREEDY)
    found.clear()
    before = budget.passes
    text = answer(model, token_ids(seed=1), **GREEDY)
    assert budget.passes == before + 1  # It has read the prompt.
    assert worst_error(found, reference_logits(folder, text)) < 1e-3


def test_tokens_that_were_cut_from_the_vocabulary_are_not_drafted(folder, model):
    plain, ids = offload.load(folder, draft="none", dtype=torch.float32), token_ids() % 40
    for each in (model, plain):
        each.resize_token_embeddings(40)
    assert torch.equal(answer(model, ids, **GREEDY), answer(plain, ids, **GREEDY))
    assert offload.stats(model).speculation.guesses


@pytest.mark.slow
def test_the_head_follows_chunks_and_a_reused_cache(folder, model, monkeypatch):
    found, ids = record_logits(monkeypatch), token_ids(length=150)
    first = answer(model, ids, **GREEDY, return_dict_in_generate=True, prefill_chunk_size=64)
    assert worst_error(found, reference_logits(folder, first.sequences)) < 1e-3
    found.clear()
    getattr(first, CACHE).crop(160 - getattr(first, CACHE).get_seq_length())
    edited = torch.cat([first.sequences[:, :160], token_ids(seed=1)], 1)
    text = answer(model, edited, **GREEDY, **{CACHE: getattr(first, CACHE)})
    # The state before the first new token came in a pass that is long past.
    assert worst_error(found, reference_logits(folder, text, without=160)) < 1e-3


@pytest.mark.slow
def test_of_a_long_prompt_the_head_reads_the_end(folder, plain, monkeypatch):
    monkeypatch.setattr("offload.loading.heads.model.KEPT_STATES", 20)
    price_passes(monkeypatch)
    found, ids = record_logits(monkeypatch), token_ids(length=50)
    model = offload.load(folder, draft="mtp", dtype=torch.float32)
    text = answer(model, ids, **GREEDY, prefill_chunk_size=16)
    assert torch.equal(text, answer(plain, ids, **GREEDY))
    assert worst_error(found, reference_logits(folder, text, first=31)) < 1e-3


@pytest.mark.parametrize("most_missed", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_tokens_past_the_listed_ones_are_scored_by_the_targets_rows(
    folder, monkeypatch, most_missed
):
    monkeypatch.setattr("offload.loading.heads.model._LISTED_TOKENS", 32)
    monkeypatch.setattr("offload.loading.heads.model._SEEN_TOKENS", 6)
    monkeypatch.setattr("offload.decoding.speculation.shortlist._MOST_MISSED", most_missed)
    price_passes(monkeypatch)
    scored, add_children = [], head_drafter.add_children

    def recording(nodes, logits, request, token_of):
        if not nodes[0].depth:
            scored.append({token_of(n): each for n, each in enumerate(logits[0].tolist())})
        add_children(nodes, logits, request, token_of)

    monkeypatch.setattr(head_drafter, "add_children", recording)
    found, model = record_logits(monkeypatch), offload.load(folder, draft="mtp", dtype="float32")
    text = answer(model, token_ids(), **GREEDY)
    expected = reference_logits(folder, text)
    for place, scores in zip(found, scored, strict=True):
        assert [*scores.values()] == pytest.approx(expected[place][[*scores]].tolist(), abs=1e-3)
        assert text[0, place].item() in scores
    assert len(scored[-1]) == (32 + 6 if most_missed else VOCABULARY)


def test_the_plan_shows_the_head_within_the_budget(folder):
    plan, plain = (offload.plan(folder, draft=each, ram="1GB") for each in ("mtp", "none"))
    assert (plan.draft, plain.draft) == ("mtp", None)
    assert plan.draft_bytes > 0
    least = [_least(folder, draft=each) for each in ("mtp", "none")]
    assert least[0] - least[1] == pytest.approx(plan.draft_bytes, abs=2e6)


def _least(folder, **options):
    with pytest.raises(offload.BudgetError) as raised:
        offload.plan(folder, ram="1MB", **options)
    return raised.value.least_bytes


def _price(monkeypatch, second_token):
    def seconds(self, tokens):
        return 0.01 if self._needs.name == "mtp" else 1 + second_token * (tokens - 1)

    monkeypatch.setattr(PassSeconds, "of_chain", seconds)


def test_a_head_is_used_unasked_where_it_pays_and_fits(folder, plain, monkeypatch, caplog):
    _price(monkeypatch, second_token=0.9)
    assert offload.plan(folder).draft is None
    _price(monkeypatch, second_token=0.1)
    assert offload.plan(folder).draft == "mtp"
    assert offload.plan(folder, train=True).draft is None
    assert offload.plan(folder, ram=_least(folder) + 2_000_000).draft is None
    price_passes(monkeypatch)
    model, ids = offload.load(folder, dtype=torch.float32), token_ids()
    assert torch.equal(answer(model, ids, **GREEDY), answer(plain, ids, **GREEDY))
    assert offload.stats(model).speculation.guesses
    answer(model, token_ids(batch=2), max_new_tokens=2)
    assert not [each for each in caplog.records if each.name == "offload" and each.levelno > 20]


@pytest.mark.parametrize(
    ("place", "first_call"),
    [
        ("head.HeadDrafter._run", 4),
        ("tapped.TappedStates._keep", 1),
        pytest.param("tapped.TappedStates._keep", 3, marks=pytest.mark.slow),
        pytest.param("head.HeadDrafter.begin", 1, marks=pytest.mark.slow),
        pytest.param("head.HeadDrafter.append", 5, marks=pytest.mark.slow),
        pytest.param("head.HeadDrafter.note_pass", 2, marks=pytest.mark.slow),
    ],
)
def test_an_unasked_head_that_fails_leaves_the_answer_alone(
    tmp_path, monkeypatch, caplog, place, first_call
):
    folder, ids = write_with_head(tmp_path, "qwen3_5_text"), token_ids()
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    _price(monkeypatch, second_token=0.1)
    price_passes(monkeypatch)
    model, calls = offload.load(folder, dtype=torch.float32), itertools.count(1)
    path = f"offload.decoding.speculation.{place}"
    original = pkgutil.resolve_name(path)

    def failing(*given):
        if (call := next(calls)) >= first_call:
            raise ValueError(f"call {call} of {place}")
        return original(*given)

    with monkeypatch.context() as patch:
        patch.setattr(path, failing)
        for settings in (GREEDY, SAMPLED):
            assert torch.equal(answer(model, ids, **settings), answer(reference, ids, **settings))
        with pytest.raises(ValueError, match=place):
            answer(offload.load(folder, draft="mtp", dtype=torch.float32), ids, **GREEDY)
    (said,) = [e.message for e in caplog.records if e.levelno > 20 and "failed" in e.message]
    stats = offload.stats(model).speculation
    assert f"ValueError: call {first_call} of" in stats.reason
    assert stats.reason in said
    assert torch.equal(answer(model, ids, **GREEDY), answer(reference, ids, **GREEDY))
    assert offload.stats(model).speculation.guesses > stats.guesses


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enorm.weight": None}, "lacks enorm.weight"),
        ({"gate.weight": torch.ones(4)}, "unknown tensor .*gate.weight"),
        ({"eh_proj.weight": torch.ones(64, 64)}, r"eh_proj.weight with the shape \[64, 64\]"),
    ],
)
def test_an_unknown_head_is_refused_or_left_alone(folder, tmp_path, monkeypatch, change, message):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"model.layers.2.{name}": each for name, each in change.items()}
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
    with pytest.raises(offload.CheckpointError, match=message):
        offload.plan(tmp_path, draft="mtp")
    _price(monkeypatch, second_token=0.1)
    assert offload.plan(tmp_path).draft is None


def test_asking_for_a_head_that_is_not_there_is_refused(llama):
    with pytest.raises(UsageError, match="has no multi-token-prediction"):
        offload.plan(llama, draft="mtp")


@pytest.mark.slow
def test_a_model_with_a_head_is_trained_and_saved_as_any(folder, plain, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    price_passes(monkeypatch)
    model, ids = offload.load(folder, draft="mtp", dtype=torch.float32), token_ids()
    with torch.inference_mode():
        text = answer(model, ids, **GREEDY)
    assert torch.equal(text, answer(model, ids, **GREEDY))
    model.save_pretrained(tmp_path)
    assert torch.equal(text, answer(offload.load(tmp_path, dtype="float32"), ids, **GREEDY))
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    loss = tuned.train()(input_ids=ids, labels=ids).loss
    loss.backward()
    assert loss.item() == pytest.approx(plain(ids, labels=ids).loss.item(), abs=1e-4)
    assert torch.equal(text, answer(tuned.eval(), ids, **GREEDY))


@pytest.mark.slow
def test_the_head_goes_with_its_model(folder, monkeypatch):
    price_passes(monkeypatch)
    model = offload.load(folder, draft="mtp")
    answer(model, token_ids(), **GREEDY)
    head = weakref.ref(runtime_of(model).draft)
    del model
    gc.collect()
    assert head() is None


@pytest.mark.slow
def test_a_server_drafts_with_the_head_for_a_request_that_is_alone(tmp_path, monkeypatch):
    folder = write_with_head(tmp_path, "qwen3_5_text")
    price_passes(monkeypatch)
    found, (_, batcher) = record_logits(monkeypatch), batches.start(folder, draft="mtp")
    first, second = (batches.request(batches.tokens(*each), 24) for each in ((40, 0), (30, 1)))
    second.most_tokens = 4
    batches.finish(batcher, first, between=lambda step: step == 8 and batcher.submit(second))
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert max(batches.error_of(each, reference) for each in (first, second)) < 1e-3
    # It has seen all the prompt's chunks, and takes the text up again after the other request.
    before = {place: each for place, each in found.items() if 40 <= place < 44}
    assert worst_error(before, reference_logits(folder, torch.tensor([first.ids]))) < 1e-3
    assert max(found) > 55
