"""Heads and draft models draft for each request of a shared pass, and the text is unchanged."""

import pytest
import torch
import transformers
from support.batches import Recorder, error_of, finish, start, tokens
from support.decoding import write_decoder
from support.drafts import ignore_the_clock, write_blurred
from support.eagles import write_eagle, write_target
from support.heads import draft_in_float32, reference_logits, write_with_head
from support.versions import skip_unless_recent

from offload.base.errors import BudgetError
from offload.decoding.batching.drafters import Drafters
from offload.decoding.batching.request import Request, Token
from offload.decoding.batching.stepping import Stepper
from offload.decoding.speculation.head import HeadDrafter
from offload.decoding.speculation.small_model import ModelDrafter
from offload.engine.runtime import runtime_of
from offload.hybrid.planning.pass_seconds import PassSeconds
from offload.loading.drafting import DraftModel


class Greedy(Recorder):
    def choose(self, ids, logits):
        self.logits.append(logits.float().clone())
        return Token(int(logits.argmax()))


def greedy(length, seed, steps=16):
    return Request(tokens(length, seed), steps, Greedy(()))


def price(monkeypatch, draft_seconds):
    def seconds(costs, tokens, *_, **__):
        name = costs._needs.name
        if name.endswith(("mtp", "draft", "eagle")) and " with " not in name:
            return draft_seconds
        return 1 + tokens / 1e5 if tokens <= 18 else 100

    for name in ("__call__", "with_experts_cached"):
        monkeypatch.setattr(PassSeconds, name, seconds)
    ignore_the_clock(monkeypatch)


@pytest.fixture
def shared(monkeypatch):
    """The draft tokens of each pass that several requests share. None comes from n-grams."""
    seen, run = [], Stepper.run

    def record(stepper, parts):
        if len(parts) > 1:
            seen.append({each.request: each.draft for each in parts if each.draft})
        return run(stepper, parts)

    monkeypatch.setattr(Stepper, "run", record)
    monkeypatch.setattr("offload.decoding.batching.chains._LONG_MATCH", 1000)
    price(monkeypatch, 1e-5)
    draft_in_float32(monkeypatch)
    return seen


def reference_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def with_small_model(folder, name):
    write_decoder(folder / "target", name)
    return folder / "target", str(write_blurred(folder / "target", folder / "draft", 0.03))


def with_head(folder, name):
    return write_with_head(folder, name), None


def with_eagle(folder, _):
    write_target(folder / "target")
    (folder / "eagle").mkdir()
    write_eagle(folder / "eagle")
    return folder / "target", str(folder / "eagle")


def come_and_go(batcher):
    """The first is alone at the start, the third is alone at the end, and its prompt is cut."""
    first, second, third = greedy(9, 1, 24), greedy(12, 2), greedy(40, 3, 40)
    late = {2: second, 4: third}
    finish(batcher, first, between=lambda step: step in late and batcher.submit(late[step]))
    return first, second, third


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (with_small_model, "llama"),
        (with_small_model, "qwen3_5_text"),
        (with_head, "qwen3_5_text"),
        (with_eagle, "llama"),
        pytest.param(with_head, "deepseek_v3", marks=pytest.mark.slow),
    ],
)
def test_each_request_has_draft_tokens_and_the_models_text(tmp_path, write, name, shared, caplog):
    skip_unless_recent("recurrent layers forget their states")
    folder, draft = write(tmp_path, name)
    model, batcher = start(folder, draft=draft)
    governor = runtime_of(model).parts.governor
    made, reference = come_and_go(batcher), reference_of(folder)
    assert max(error_of(each, reference) for each in made) < 1e-4
    assert max(map(len, shared)) > 1
    assert "without the draft" not in caplog.text
    if write is with_small_model:
        assert {request for each in shared for request in each} == {*made}
        assert batcher.counts.accepted_tokens > batcher.counts.answer_tokens / 2
    batcher._stepper.stop_fusing_packs()
    assert not [key for key, size in governor._claims.items() if type(key) is object and size]


def test_a_head_reads_each_requests_own_states(tmp_path, shared, monkeypatch):
    """Its logits after each token of the text are those of transformers' own MTP module."""
    skip_unless_recent("recurrent layers forget their states")
    folder, catch_up, found = write_with_head(tmp_path, "qwen3_5_text"), HeadDrafter._catch_up, []

    def record(drafter):
        if output := catch_up(drafter):
            found.append((drafter._text.copy(), output.logits.clone()))
        return output

    monkeypatch.setattr(HeadDrafter, "_catch_up", record)
    _, batcher = start(folder)
    made = finish(batcher, greedy(9, 1, 12), greedy(5, 2, 12), greedy(30, 3, 6))
    assert {tuple(text[:5]) for text, _ in found} == {tuple(each.ids[:5]) for each in made}
    for text, logits in found[:9]:
        expected = reference_logits(folder, torch.tensor([text]))[len(text) - 1]
        assert (logits - expected).abs().max() < 1e-4 * expected.abs().max()


def test_a_draft_that_costs_as_much_as_a_pass_is_not_run(tmp_path, shared, monkeypatch):
    price(monkeypatch, 1)
    folder, draft = with_small_model(tmp_path, "llama")
    monkeypatch.setattr(ModelDrafter, "_run", lambda *_: pytest.fail("the draft ran"))
    _, batcher = start(folder, draft=draft)
    finish(batcher, greedy(5, 1), greedy(6, 2))
    assert len(shared) > 10
    assert not any(shared)


def test_a_drafts_chain_is_cut_where_the_answer_says(tmp_path, shared):
    folder, draft = with_small_model(tmp_path, "llama")
    strict, free = greedy(5, 1, 20), greedy(6, 2, 60)
    strict.answerer.count_allowed = lambda draft: 1
    finish(start(folder, draft=draft)[1], strict, free)
    assert {len(each[strict]) for each in shared if strict in each} == {1}
    assert max(len(each.get(free, ())) for each in shared) > 1


@pytest.mark.parametrize("error", [BudgetError("No room."), RuntimeError("a fault")])
def test_a_fork_that_fails_costs_only_its_own_draft_tokens(tmp_path, shared, monkeypatch, error):
    cover = DraftModel.cover

    def fail_in_a_fork(draft, call):
        if draft.fork_owner:
            raise error
        cover(draft, call)

    monkeypatch.setattr(DraftModel, "cover", fail_in_a_fork)
    folder, draft = with_small_model(tmp_path, "llama")
    made = finish(start(folder, draft=draft)[1], greedy(5, 1), greedy(6, 2))
    assert max(error_of(each, reference_of(folder)) for each in made) < 1e-4
    assert {request for each in shared for request in each} == {made[0]}


def test_drafters_make_way_before_any_request_waits(tmp_path, shared, monkeypatch):
    run = Stepper._run_packed

    def need_their_room(stepper, parts):
        if stepper.drafters._loans and parts[0].request.answered > 3:
            raise BudgetError("No room.")
        return run(stepper, parts)

    monkeypatch.setattr(Stepper, "_run_packed", need_their_room)
    folder, draft = with_small_model(tmp_path, "llama")
    _, batcher = start(folder, draft=draft)
    stops, stop = [], Drafters.stop_lending
    monkeypatch.setattr(Drafters, "stop_lending", lambda each: stops.append(each) or stop(each))
    made = finish(batcher, greedy(5, 1, 30), greedy(6, 2, 30))
    assert max(error_of(each, reference_of(folder)) for each in made) < 1e-4
    assert (len(stops), batcher.counts.pauses) == (1, 0)
