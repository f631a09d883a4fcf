"""Packed rows give what plain torch gives for padded ones, and take no whole mask."""

import random
from functools import cache

import pytest
import torch
import transformers
from support.causal_lms import write_causal_lm
from support.finetuning import logged, succeed, write_rows
from support.tiny import token_ids, write_tiny, write_tokenizer
from support.training import FLOAT32, plain, with_lora
from torch.nn.utils.rnn import pad_sequence

import offload
from offload.base.errors import UsageError
from offload.training.packing import attention
from offload.training.runner import training_runner_of
from offload.training.steps.batches import MicroBatch

LENGTHS = 5, 61, 1, 30, 2
SAFE = ["llama", "gemma2", "gpt_oss", "qwen3_moe", "qwen3_5_moe_text"]
MORE = "gpt2 opt mistral gemma3_text gemma4_text phi3 deepseek_v3 llama4_text "
MORE += "qwen3_next falcon_h1 granitemoehybrid nemotron_h lfm2 kimi_linear mamba2"


def slow(names):
    return [pytest.param(each, marks=pytest.mark.slow) for each in names.split()]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def write(kind):
        write_causal_lm(folder := tmp_path_factory.mktemp(kind), kind)
        return folder

    return write


@pytest.fixture(autouse=True)
def small_masks(monkeypatch):
    monkeypatch.setattr(attention, "LEAST_PAIRS", 0)
    monkeypatch.setattr(attention, "LEAST_BAND", 5)


def sequences(lengths=LENGTHS):
    return [token_ids(1, length, seed)[0] for seed, length in enumerate(lengths)]


def padded(parts):
    labels = pad_sequence(parts, batch_first=True, padding_value=-100)
    is_real = labels >= 0
    return {"input_ids": labels * is_real, "labels": labels, "attention_mask": is_real.long()}


def flattened(parts, **options):
    collate = transformers.DataCollatorWithFlattening(**options)
    return collate([{"input_ids": each.tolist()} for each in parts])


def gradients(model, inputs):
    model.zero_grad()
    (loss := model.eval()(**inputs).loss).backward()
    named = ((name, each.grad) for name, each in model.named_parameters() if each.grad is not None)
    return {"loss": loss.detach()} | {name: torch.tensor(each.tolist()) for name, each in named}


def assert_same(found, wanted, atol=2e-5):
    torch.testing.assert_close(found, wanted, atol=atol, rtol=1e-4)


@pytest.mark.parametrize("kind", SAFE + slow(MORE))
def test_a_packed_row_gives_the_gradients_of_padded_ones(kind, folder_of):
    model = offload.load(folder_of(kind), train=True, **FLOAT32)
    options = (
        {"output_router_logits": True}
        if kind in ("qwen3_moe", "gpt_oss", "qwen3_5_moe_text")
        else {}
    )
    row = flattened(sequences(), return_flash_attn_kwargs=True)
    found = gradients(model, row | options)
    # Plain torch's own gradients of this Gemma 4 lie 1.4e-4 from those in float64.
    atol = 4e-4 if kind == "gemma4_text" else 2e-5
    assert_same(found, gradients(plain(folder_of(kind)), padded(sequences()) | options), atol)
    # One sequence is longer than a chunk of Llama 4's attention, which is no sliding window.
    assert training_runner_of(model).packer.squares == (kind == "llama4_text")


@pytest.mark.parametrize("seed", range(3))
def test_any_packed_rows_give_each_sequence_its_own_logits(seed, tmp_path):
    draw = random.Random(seed)
    window, length = draw.randint(1, 12), draw.randint(20, 40)
    write_tiny(tmp_path, "mistral", sliding_window=window, num_hidden_layers=1)
    cuts = [sorted(draw.sample(range(1, length), count)) for count in (3, 0, 6)]
    rows = [ids.tensor_split(at) for ids, at in zip(token_ids(3, length), cuts, strict=True)]
    positions = torch.stack([torch.cat([torch.arange(len(e)) for e in row]) for row in rows])
    model, reference = with_lora(offload.load(tmp_path, **FLOAT32)), plain(tmp_path)
    with torch.no_grad():
        found = model(input_ids=token_ids(3, length), position_ids=positions).logits
        wanted = [reference(each[None]).logits[0] for row in rows for each in row]
    assert_same(found.flatten(0, 1), torch.cat(wanted))


def test_a_packed_row_may_come_with_other_columns(folder_of):
    model = offload.load(folder_of("qwen3_5_moe_text"), train=True, **FLOAT32)
    row = flattened(sequences())
    found = model(**row, token_type_ids=torch.zeros_like(row["input_ids"])).loss
    assert_same(found, plain(folder_of("qwen3_5_moe_text"))(**padded(sequences())).loss)


def test_a_frozen_model_scores_a_packed_row_as_a_trained_one_does(folder_of):
    model, reference = offload.load(folder_of("llama"), **FLOAT32), plain(folder_of("llama"))
    row = flattened(sequences())
    with torch.no_grad():
        assert_same(model(**row).loss, reference(**padded(sequences())).loss)
        del row["labels"]
        assert_same(model(**row).logits, reference(**row).logits)  # It is a prompt, with a cache.
        adapted = with_lora(model, init_lora_weights=False).eval()
        with adapted.disable_adapter():
            wanted = [reference(each[None]).logits for each in sequences()]
            assert_same(adapted(**row).logits, torch.cat(wanted, 1))


@pytest.mark.parametrize(
    ("kind", "lengths", "side", "squares"),
    [
        ("llama", LENGTHS, "right", 0),
        ("llama", LENGTHS, "left", 1),
        ("mistral", (70, 70), "right", 0),
    ],
)
def test_padding_and_windows_take_no_whole_mask(kind, lengths, side, squares, folder_of):
    inputs = padded(sequences(lengths))
    inputs = {name: each.flip(1) if side == "left" else each for name, each in inputs.items()}
    if side == "right":  # Even what the padding computes is as in transformers.
        inputs["labels"] = inputs["input_ids"]
    model = offload.load(folder_of(kind), train=True, **FLOAT32)
    assert_same(gradients(model, inputs), gradients(plain(folder_of(kind)), inputs))
    assert training_runner_of(model).packer.squares == squares


def test_a_model_that_looks_into_its_mask_gets_the_whole(folder_of):
    def look(_, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].clone()}

    model = offload.load(folder_of("llama"), train=True, **FLOAT32)
    model.model.layers[1].self_attn.register_forward_pre_hook(look, with_kwargs=True)
    wanted = gradients(plain(folder_of("llama")), padded(sequences()))
    assert_same(gradients(model, flattened(sequences())), wanted)
    assert not training_runner_of(model).packer.is_worth_packing(model, 99)


@pytest.mark.parametrize(
    ("kind", "dtype", "words"),
    [
        ("jamba", torch.float32, "JambaMambaMixer lets a sequence see the one before"),
        ("jamba", torch.bfloat16, "JambaMambaMixer lets a sequence see the one before"),
        ("bloom", torch.float32, "BloomAttention lets a sequence see"),
    ],
)
def test_a_model_that_would_mix_sequences_refuses_them(kind, dtype, words, folder_of):
    model = offload.load(folder_of(kind), train=True, dtype=dtype)
    with pytest.raises(UsageError, match=words):
        model(**flattened(sequences()))
    assert model(**padded(sequences())).loss.isfinite()


def test_a_model_that_ignores_the_positions_refuses_them(folder_of):
    model = offload.load(folder_of("gpt2"), train=True, **FLOAT32)
    model.transformer.wpe.register_forward_pre_hook(
        lambda _, args: torch.arange(args[0].shape[1])[None]
    )
    with pytest.raises(UsageError, match="goes by a token's place in the row"):
        model(**flattened(sequences((5, 9))))


@pytest.mark.parametrize(
    ("kind", "packs"),
    [("qwen3_5_moe_text", True), pytest.param("jamba", False, marks=pytest.mark.slow)],
)
def test_finetune_packs_and_makes_the_updates_of_padded_batches(kind, packs, tmp_path, monkeypatch):
    write_causal_lm(source := tmp_path / "model", kind)
    write_tokenizer(source)
    rows = ({"text": f"{n}" + "ab" * (n * 7 % 11)} for n in range(12))
    batches, packed, make, pack = [], [], MicroBatch.padded, MicroBatch.packed
    monkeypatch.setattr(MicroBatch, "padded", lambda *e: batches.append(make(*e)) or batches[-1])
    monkeypatch.setattr(MicroBatch, "packed", lambda each: packed.append(each) or pack(each))
    flags = "--steps", 2, "--batch-size", 3, "--accumulate", 2, "--lr", 1e-3, "--dtype", "float32"
    files = "--data", write_rows(tmp_path / "data.jsonl", rows), "--output", tmp_path / "out"
    succeed("finetune", source, *files, *flags)
    assert bool(packed) == packs

    steps = zip(*(logged(tmp_path / "out", e) for e in ("lr", "loss", "grad_norm")), strict=True)
    reference = plain(source)
    optimizer = torch.optim.AdamW(reference.parameters(), weight_decay=0)
    for step, (rate, *reported) in enumerate(steps):
        own = [each.inputs for each in batches[2 * step : 2 * step + 2]]
        counts = torch.tensor([(each["labels"][:, 1:] >= 0).sum() for each in own])
        losses = torch.stack([reference(**each, output_router_logits=True).loss for each in own])
        (loss := (losses * counts).sum() / counts.sum()).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
        assert reported == pytest.approx([loss.item(), norm.item()], 1e-4)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    found = plain(tmp_path / "out").state_dict()
    torch.testing.assert_close(found, reference.state_dict(), atol=1e-4, rtol=0)
