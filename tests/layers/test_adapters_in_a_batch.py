"""Each sequence of a batch gets the logits that PEFT gives it with its own adapter alone."""

import pytest
import torch
from support.batches import editing, error_of, finish, price_passes, request, tokens
from support.decoding import is_one_program, write_decoder
from support.loras import (
    mixed_requests,
    open_mixed,
    require_pefts_logits,
    start_with_loras,
    using,
    write_lora,
)
from support.tiny import relative_error
from support.training import FLOAT32
from support.versions import skip_unless_recent

import offload
from offload.activations.budget import ActivationBudget
from offload.decoding.batching.stepping import Stepper
from offload.experts.on_cpu import CpuExperts
from offload.graph import packs
from offload.layers.adapters import AdaptedLinear
from offload.layers.expert_forward import _Call

SLOW = pytest.mark.slow


@pytest.fixture
def passes(monkeypatch):
    """The adapters of each pass, and whether it ran as one fused packed batch."""
    seen, run, run_pack = [], Stepper.run, packs.PackRunner.run

    def record(stepper, parts):
        seen.append([{each.request.adapter for each in parts}, False])
        return run(stepper, parts)

    def record_pack(*arguments):
        seen[-1][1] = bool(result := run_pack(*arguments))
        return result

    monkeypatch.setattr(Stepper, "run", record)
    monkeypatch.setattr(packs.PackRunner, "run", record_pack)
    price_passes(monkeypatch, lambda tokens: 1 + tokens / 100 if tokens <= 12 else 100)
    return seen


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3_next", "gpt_oss"),
        *(
            pytest.param(name, marks=SLOW)
            for name in ("llama", "gpt2", "gemma2", "qwen3_moe", "granitemoehybrid", "nemotron_h")
        ),
    ],
)
def test_adapters_and_the_base_share_fused_passes(tmp_path, name, passes):
    skip_unless_recent("recurrent layers forget their states")
    references, model, batcher = open_mixed(tmp_path, name)
    require_pefts_logits(finish(batcher, *mixed_requests()), references)
    assert [{"all", "some", None}, True] in passes, offload.stats(model).fusion
    assert any(len(adapters) > 1 and not is_fused for adapters, is_fused in passes)
    assert batcher.counts.accepted_tokens


def test_a_lone_sequence_is_one_program_that_serves_every_adapter(tmp_path, monkeypatch):
    references, model, batcher = open_mixed(tmp_path, "qwen3_moe")
    lengths, add = [], AdaptedLinear.add
    monkeypatch.setattr(
        AdaptedLinear, "add", lambda *args: lengths.append(args[1].shape[1]) or add(*args)
    )
    for adapter in ("some", None, "all"):
        lengths.clear()
        done = finish(batcher, using(adapter, request(tokens(9, 3), 6)))
        require_pefts_logits(done, references)
        assert is_one_program(model)
        assert lengths.count(1) == 1  # Only the prompt ran in torch, and its head has one row.


@pytest.mark.parametrize("way", ["in chunks", "in steps", "own code"])
def test_every_way_to_run_experts(tmp_path, way, monkeypatch):
    if way == "in chunks":
        monkeypatch.setattr(ActivationBudget, "claim_experts", lambda _, x, up: min(len(x), 3))
    elif way == "in steps":
        monkeypatch.setattr(CpuExperts, "_is_fused", lambda *_: False)
    else:
        monkeypatch.setattr(_Call, "_is_usual", lambda *_: False)
    references, _, batcher = open_mixed(tmp_path, "qwen3_moe")
    require_pefts_logits(finish(batcher, *mixed_requests()), references)


def test_a_base_that_streams_is_read_once_for_all_the_adapters(tmp_path, passes):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096}
    reference = write_decoder(tmp_path, "llama", **sizes).from_pretrained(tmp_path, **FLOAT32)
    folders = {name: tmp_path / name for name in ("all", "some")}
    references = {name: write_lora(tmp_path, folders[name], len(name)) for name in folders}
    model, batcher = start_with_loras(tmp_path, folders, ram="68MB")

    def bytes_of_a_pass(*adapters):
        read = []
        made = [using(each, request(tokens(3, n), 12)) for n, each in enumerate(adapters)]
        finish(batcher, *made, between=lambda _: read.append(offload.stats(model).bytes_read))
        require_pefts_logits(made, references | {None: reference})
        return (read[11] - read[3]) / 8

    assert 0 < bytes_of_a_pass("all", None, "some") < 1.5 * bytes_of_a_pass(None)
    assert [{"all", "some", None}, True] in passes


def test_a_sequence_keeps_its_adapter_when_it_gives_up_the_models_draft(tmp_path, passes):
    skip_unless_recent("recurrent layers forget their states")
    references, _, batcher = open_mixed(tmp_path, "falcon_h1", draft="ngram")
    first, second = using("all", editing(1, 30, (5, 11, 19))), request(tokens(5, 4), 2)

    def join_midway(_):
        if first.answered == 12 and not second.answered and second not in batcher.active:
            batcher.submit(second)

    finish(batcher, first, between=join_midway)
    require_pefts_logits([first, second], references)
    assert batcher.counts.accepted_tokens


def test_16_bits(tmp_path, passes):
    references, _, batcher = open_mixed(tmp_path, "llama", dtype=torch.bfloat16)
    for each in finish(batcher, *mixed_requests()):
        assert error_of(each, references[each.adapter]) < 0.05
    assert [{"all", "some", None}, True] in passes


def test_an_adapter_of_the_latent_projection_takes_passes_of_its_own(tmp_path, passes):
    references, _, batcher = open_mixed(tmp_path, "deepseek_v3")
    require_pefts_logits(finish(batcher, *mixed_requests()), references)
    assert all(adapters == {"all"} for adapters, _ in passes if "all" in adapters)
    assert [{"some", None}, True] in passes


def test_adapters_on_attention_take_turns_where_the_cache_holds_inputs(tmp_path, passes, caplog):
    sizes = {"hidden_size": 128, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 16}
    kind = write_decoder(tmp_path, "llama", **sizes)
    references = {None: kind.from_pretrained(tmp_path, **FLOAT32)}
    folders = {name: tmp_path / name for name in ("all", "some")}
    references["all"] = write_lora(tmp_path, folders["all"], 1)
    references["some"] = write_lora(tmp_path, folders["some"], 2, lambda path: "mlp" in path)
    _, batcher = start_with_loras(tmp_path, folders, kv_cache="inputs")
    require_pefts_logits(finish(batcher, *mixed_requests()), references)
    assert "A pass failed" not in caplog.text
    assert all(adapters == {"all"} for adapters, _ in passes if "all" in adapters)
    assert [{"some", None}, False] in passes


def test_a_scored_prompt_gets_its_own_adapters_logits(tmp_path):
    references, _, batcher = open_mixed(tmp_path, "llama")
    made, rows = mixed_requests(), []
    made[1].score, prompt = lambda _, logits: rows.append(logits), made[1].ids[:-1]
    require_pefts_logits(finish(batcher, *made), references)
    expected = references["some"](torch.tensor([prompt])).logits[0].detach()
    assert relative_error(torch.cat(rows), expected) < 1e-4


@SLOW
@pytest.mark.parametrize("name", ["llama4_text", "jamba", "falcon_h1", "lfm2"])
def test_models_that_are_not_fused_whole(tmp_path, name):
    references, _, batcher = open_mixed(tmp_path, name)
    require_pefts_logits(finish(batcher, *mixed_requests()), references)
