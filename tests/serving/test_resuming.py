"""A resumed `run --prompts` never mixes the answers of two runs, and never keeps a failure."""

import hashlib
import json
import os
import shutil
import time

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.commands import invoke
from support.gguf_models import sample
from support.training import with_lora

from offload.base.errors import BudgetError
from offload.decoding.replies.answer import Answer
from offload.decoding.replies.choosing import Sampler
from offload.serving import row_files
from offload.storage import digests
from offload.storage.files import LocalFile


@pytest.fixture
def model(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture
def batch(model, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps({"prompt": "ab" * n}) + "\n" for n in range(1, 5)))

    def run(*flags, model=model):
        return invoke("run", model, "--prompts", source, "--output", output, "-n", 3, *flags)

    def keep(count):
        output.write_text("".join(output.read_text().splitlines(keepends=True)[:count]))

    run.source, run.output, run.keep = source, output, keep
    run.rows = lambda: [json.loads(each) for each in output.read_bytes().splitlines()]
    return run


def flip_last_bit(path):
    """The size and the modification time stay."""
    data, before = bytearray(path.read_bytes()), path.stat()
    data[-2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_model_is_known_by_its_contents(batch, model, tmp_path):
    batch()
    batch.keep(2)
    changes = {
        "config.json": {"rms_norm_eps": 0.5},
        "generation_config.json": {"repetition_penalty": 1.5},
        "tokenizer_config.json": {"padding_side": "left"},
        "tokenizer.json": {"normalizer": {"type": "Lowercase"}},
    }
    for name in (*changes, "chat_template.jinja", "model.safetensors"):
        before = (path := model / name).read_bytes()
        if name in changes:
            path.write_text(json.dumps(json.loads(before) | changes[name]))
        elif name.endswith("jinja"):
            path.write_bytes(b"!" + before)
        else:
            flip_last_bit(path)
        assert "another model" in batch().err, name
        path.write_bytes(before)
    (model / "notes.txt").write_text("mine")
    assert batch(model=model.rename(tmp_path / "moved")).status == 0
    assert len(batch.rows()) == 4


def test_a_gguf_is_known_by_its_own_bytes_alone(batch, tmp_path):
    (folder := tmp_path / "ggufs").mkdir()
    path = sample(folder, "llama")
    assert batch("--raw", model=path).status == 0
    (folder / "generation_config.json").write_text("{}")
    path = path.rename(folder / "other.gguf")
    assert batch("--raw", model=path).status == 0
    flip_last_bit(path)
    assert "another model" in batch("--raw", model=path).err


def test_an_adapter_is_known_by_its_contents(batch, model, tmp_path):
    adapter = tmp_path / "adapter"
    with_lora(transformers.AutoModelForCausalLM.from_pretrained(model)).save_pretrained(adapter)
    assert batch("--adapter", adapter).status == 0
    adapter = adapter.rename(tmp_path / "moved")
    assert batch("--adapter", adapter).status == 0
    assert "another adapter" in batch().err
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    save_file({name: torch.ones_like(each) for name, each in tensors.items()}, path)
    assert "another adapter" in batch("--adapter", adapter).err


def test_every_flag_that_changes_answers_counts_even_at_zero(batch):
    batch("--generation-config", '{"top_k": 5, "top_p": 0.9}')
    same = "--generation-config", '{"top_p":0.9,"top_k":5}'
    zeros = [("--seed", 0), ("--top-k", 0), ("--top-p", 0), ("--temperature", 0)]
    for flags in (*zeros, ("--dtype", "float16"), ("--ctx-size", 20), ("--chat-template", "{{1}}")):
        assert "other flags" in batch(*same, *flags).err, flags
    assert batch(*same, "--batch-size", 1, "--no-fuse").status == 0


def test_a_template_in_the_processors_files_counts(batch, model):
    template = (model / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").unlink()
    for start, is_refused in (("", False), ("!", True)):
        (model / "chat_template.json").write_text(json.dumps({"chat_template": start + template}))
        assert ("another model" in batch().err) == is_refused


def test_rows_of_version_1_stay_valid_when_the_model_moves_after_a_resume(batch, model, tmp_path):
    batch()
    flags = {"adapter": None, "max_tokens": 3, "model": str(model), "temperature": None}
    settings = hashlib.blake2b(json.dumps(flags).encode(), digest_size=8).hexdigest()
    first = {key: value for key, value in batch.rows()[0].items() if key != "sources"}
    batch.output.write_text(json.dumps(first | {"settings": settings, "version": 1}) + "\n")
    assert "other flags" in batch("--seed", 1).err
    resumed = batch()
    assert (resumed.status, resumed.err.count("today's rules")) == (0, 1)
    assert "today's rules" not in batch().err
    batch.keep(2)
    assert batch(model=model.rename(tmp_path / "moved")).status == 0
    assert [each["version"] for each in batch.rows()] == [1, 2, 2, 2]


def test_a_remembered_digest_is_dropped_when_the_file_changes(tmp_path, monkeypatch):
    path = tmp_path / "weights"
    path.write_bytes(os.urandom(3_000_000))
    os.truncate(path, 70_000_000)  # Only the digest of a large file is remembered,
    time.sleep(2.1)  # and only if the file has not just changed.

    def expected():
        return hashlib.sha256(hashlib.sha256(path.read_bytes()).hexdigest().encode()).hexdigest()

    assert digests.digest_of_files([LocalFile(path)]) == expected()
    with monkeypatch.context() as patch:
        patch.setattr(LocalFile, "read_into", None)
        assert digests.digest_of_files([LocalFile(path)]) == expected()
    changed = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == changed:
        os.chmod(path, 0o600)
    flip_last_bit(path)
    assert digests.digest_of_files([LocalFile(path)]) == expected()


def test_a_failure_of_the_model_fails_the_run_and_is_tried_again(batch, monkeypatch):
    batch()
    expected, choose = batch.output.read_bytes(), Sampler.choose
    batch.output.unlink()

    def fail_on_one(chooser, ids, *others):
        if len(ids) == batch_length:
            raise RuntimeError("no luck")
        return choose(chooser, ids, *others)

    batch_length = json.loads(expected.splitlines()[0])["usage"]["prompt_tokens"]
    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "choose", fail_on_one)
        outcome = batch()
    assert outcome.status == 1
    assert "failed on 1 of 4 rows" in outcome.err
    assert batch().status == 0
    assert [e["text"] for e in batch.rows()] == [
        json.loads(each)["text"] for each in expected.splitlines()
    ]


def test_an_answer_that_the_budget_cut_short_is_tried_again(batch, monkeypatch):
    def cut_the_first(answer, ending):
        patch.undo()
        answer.end(ending._replace(reason="budget", error=BudgetError("No room.")))

    with monkeypatch.context() as patch:
        patch.setattr(Answer, "end", cut_the_first)
        batch()
    assert sum("error" in each for each in batch.rows()) == 1
    batch()
    assert [each["usage"]["completion_tokens"] for each in batch.rows()] == [3] * 4


def test_long_rows_are_resumed_without_being_read_whole(batch, monkeypatch):
    rows = [{"prompt": "a", "id": "é" * 3000, "logprobs": True}, {"prompt": "", "id": "x" * 3000}]
    batch.source.write_text("\n".join(map(json.dumps, [*rows, {"prompt": "b"}])))
    batch()
    first, second, _ = whole = batch.output.read_bytes().splitlines(keepends=True)
    monkeypatch.setattr(row_files, "PIECE_BYTES", 500)
    monkeypatch.setattr(row_files, "TAIL_BYTES", 500)
    batch.output.write_bytes(second + first + first[:2000])
    assert json.loads(batch("--json").out)["answer_tokens"] == 3
    assert batch.output.read_bytes().splitlines(keepends=True) == whole
    assert len(batch.rows()[0]["logprobs"]) == 3


def test_answers_to_private_prompts_are_private(batch):
    batch.source.chmod(0o600)
    batch()
    assert batch.output.stat().st_mode & 0o777 == 0o600
