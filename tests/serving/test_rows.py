"""`run --prompts`."""

import hashlib
import json
import random
import signal
from pathlib import Path

import datasets
import pytest
import transformers
from support.commands import invoke

from offload.base.errors import UsageError
from offload.decoding.batching.batcher import Batcher
from offload.serving.prompt_rows import PromptFile, digest_of
from offload.serving.row_files import Answers, Origin
from offload.serving.service import Service

ROWS = [{"prompt": "ab" * n, "id": n, "label": "x", "max_tokens": 9 - n} for n in range(1, 8)]
# As version 1 wrote it.
STORED = (
    '{"line": 1, "text": "kept", "finish_reason": "stop", "usage": {}, "model": "MODEL", '
    '"settings": "FLAGS", "digest": "112ee32be6c15704", "version": 1}\n'
)


@pytest.fixture
def batch(llama, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out" / "out.jsonl"

    def run(*flags, text=None, encoding="utf-8", **options):
        source.write_bytes(
            (text or "\n".join(map(json.dumps, ROWS))).encode(encoding, "surrogateescape")
        )
        files = "--prompts", source, "--output", output
        return invoke("run", llama, *files, "--dtype", "float32", "-n", 5, *flags, **options)

    run.source, run.output = source, output
    run.rows = lambda: [json.loads(each) for each in output.read_bytes().splitlines()]
    return run


def test_rows_get_transformers_answers_in_their_order(batch, llama, reference):
    assert json.loads(batch("--json").out)["largest_batch"] == 7
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    for asked, row in zip(ROWS, batch.rows(), strict=True):
        ids = tokenizer(f"[user]{asked['prompt']}[assistant]", return_tensors="pt").input_ids
        new = reference.generate(ids, max_new_tokens=asked["max_tokens"])[0, ids.shape[1] :]
        assert (row["id"], row["text"]) == (
            asked["id"],
            tokenizer.decode(new, skip_special_tokens=True),
        )


def test_a_bad_row_gets_an_error_row(batch):
    good = '{"messages": [{"role": "user", "content": "a"}]}'
    bad = ["{", "[1]", '{"text": "a"}', '{"prompt": " "}', '{"prompt": {}}']
    bad += ['{"prompt": "a", "top_p": 7}', json.dumps({"prompt": "a" * 2000})]
    outcome = batch(text="\n".join([good, "", *bad, good]))
    assert (outcome.status, "7 of them errors" in outcome.err) == (0, True)
    assert [(e["line"], "error" in e) for e in batch.rows()] == [
        (n, 1 < n < 10) for n in (1, *range(3, 11))
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(batch, encoding):
    batch(text='{"prompt": "é\u2028"}\r\n{"prompt": "b"}\r\n\r\n', encoding=encoding)
    assert [each["usage"]["prompt_tokens"] for each in batch.rows()] == [19, 18]


def test_it_resumes_from_wherever_a_kill_cut_the_file(batch):
    flags, rng = ("--temperature", 1, "--seed", 3), random.Random(0)
    batch(*flags)
    whole = batch.output.read_bytes()
    shuffled = b"".join(rng.sample(whole.splitlines(keepends=True), 7))
    for length in (3, shuffled.index(b"\n"), *rng.sample(range(len(whole)), 3), len(whole)):
        batch.output.write_bytes(shuffled[:length])
        assert batch(*flags).status == 0
        assert batch.output.read_bytes() == whole


def test_a_signal_stops_it_between_passes(batch, monkeypatch):
    step = Batcher.step

    def step_and_signal(batcher):
        step(batcher)
        if batcher.counts.passes == 4:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Batcher, "step", step_and_signal)
        handler = signal.getsignal(signal.SIGTERM)
        assert batch(handles_signals=True).status == 143
        signal.signal(signal.SIGTERM, handler)
    assert [each["id"] for each in batch.rows()] == [7, 6, 5]
    assert json.loads(batch("--json").out)["answer_tokens"] == 8 + 7 + 6 + 5
    assert [each["id"] for each in batch.rows()] == [*range(1, 8)]


def test_a_file_of_version_1_resumes(batch, llama):
    batch.output.parent.mkdir()
    flags = {"adapter": None, "max_tokens": 5, "model": str(llama), "temperature": None}
    digest = hashlib.blake2b(json.dumps(flags).encode(), digest_size=8).hexdigest()
    batch.output.write_text(STORED.replace("MODEL", llama.name).replace("FLAGS", digest))
    batch(text='{"prompt": "a"}\n{"prompt": "b"}')
    assert [each["text"] == "kept" for each in batch.rows()] == [True, False]


@pytest.mark.parametrize(
    ("before", "message"),
    [
        ("my notes", "holds something else"),
        ('{"prompt": "a"}\n', "holds something else"),
        (STORED, "its answers are from MODEL"),
        (STORED.replace("MODEL", "NAME").replace("112e", "0000"), "line 1 of the prompts has"),
        (STORED.replace(": 1}", ": 3}"), "a newer offload"),
    ],
    ids=range(5),
)
def test_another_file_is_left_as_it_is(batch, llama, before, message):
    batch.output.parent.mkdir()
    batch.output.write_text(before := before.replace("NAME", llama.name))
    assert message in batch(text='{"prompt": "a"}').err
    assert batch.output.read_text() == before


def test_other_flags_do_not_resume_but_another_budget_does(batch):
    batch()
    assert "other flags" in batch("--system", "In French.").err
    assert "other flags" in batch("--kv-cache", "int8").err
    assert batch("--ram", "90%").status == 0


def test_an_unforeseen_error_is_an_error_row(batch, monkeypatch):
    monkeypatch.setattr(Service, "prepare", lambda *_, **__: "\ud83d".encode())
    assert batch(text='{"prompt": "a"}').status == 1
    assert "surrogate" in batch.rows()[0]["error"]["message"]


def test_mistakes_are_named(batch, llama):
    assert "line 1, is not JSON" in batch(text="prompt,id\nHello,1\n").err
    assert "has no rows" in batch(text="\n").err
    assert "a file of its own" in batch("--output", batch.source).err
    assert "is not a file" in batch("--prompts", "nowhere.jsonl").err
    assert "--output FILE" in invoke("run", llama, "--prompts", batch.source).err


def requests(path, **options):
    return [each.names | each.request() for each in list(PromptFile(path, **options))]


def user(text):
    return [{"role": "user", "content": text}]


TABLE = [{"prompt": "Où, ça?", "max_tokens": 3}, {"prompt": "b", "max_tokens": None}]
SAVED = {
    "a.csv": ',Prompt,Max Tokens\n0,"Où, ça?",3.0\n1,b,\n',
    "a.tsv": "question\tmax_tokens\nOù, ça?\t3\nb\tnan\n",
    "list.json": json.dumps(TABLE, indent=1),
    "list.jsonl": json.dumps(TABLE),
    "held.json": json.dumps({"prompts": TABLE}),
    "pandas.txt": "\n".join(map(json.dumps, TABLE)).replace("null", "NaN"),
    "chats.csv": f'messages,max_tokens\n"{user("Où, ça?")}",3\n"{user("b")}",\n',
}


@pytest.mark.parametrize("name", [*SAVED, "a.parquet"])
def test_each_kind_of_file_gives_the_same_requests(name, tmp_path):
    if name in SAVED:
        (tmp_path / name).write_text(SAVED[name], "utf-16")
    else:
        datasets.Dataset.from_list(TABLE).to_parquet(tmp_path / name)
    expected = [{"messages": user("Où, ça?"), "max_tokens": 3}, {"messages": user("b")}]
    assert requests(tmp_path / name) == expected


def test_columns_are_mapped_and_cells_get_their_types(tmp_path):
    text = "Nr;Frage;System;stop;logprobs;tool_choice;Ton\n7;Grüß;Kurz;1;TRUE;none;0.5\n"
    (path := tmp_path / "a.csv").write_text(text, "cp1252")
    with pytest.raises(UsageError, match=r"line 2, is not UTF-8.*--encoding"):
        requests(path)
    with pytest.raises(UsageError, match=r"Nr, Frage, System.*--columns prompt="):
        requests(path, encoding="cp1252")
    columns = {"prompt": "frage", "id": "Nr", "temperature": "Ton"}
    assert requests(path, encoding="cp1252", columns=columns) == [
        {"id": "7", "messages": [{"role": "system", "content": "Kurz"}, *user("Grüß")]}
        | {"stop": "1", "logprobs": True, "tool_choice": "none", "temperature": 0.5}
    ]


def test_other_columns_beside_a_prompt_are_left_alone(tmp_path):
    row = {"prompt": "a", "context": "b", "Temperature": 300, "stop": "\n", "label": False}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert requests(path) == [{"messages": user("a"), "stop": "\n"}]


def test_openais_batch_format_is_answered(batch):
    rows = [
        ("/v1/chat/completions", {"messages": user("ab")}),
        ("/v1/completions", {"prompt": "[user]ab[assistant]"}),
        ("/v1/embeddings", {"input": "ab"}),
    ]
    lines = [
        json.dumps({"custom_id": url, "method": "POST", "url": url, "body": body | {"model": "m"}})
        for url, body in rows
    ]
    assert batch(text="\n".join([*lines, '{"prompt": "ab"}'])).status == 0
    chat, completion, embedding, plain = batch.rows()
    assert chat["text"] == completion["text"] == plain["text"] != ""
    assert chat["custom_id"] == "/v1/chat/completions"
    assert "/v1/embeddings" in embedding["error"]["message"]


def test_a_file_with_no_answer_fails_and_can_be_tried_again(batch):
    outcome = batch(text='{"words": "a"}\n{"words": "b"}')
    assert (outcome.status, batch.output.exists()) == (1, False)
    assert "line 1: It has words" in outcome.err
    for _ in range(2):
        outcome = batch(text='{"prompt": "a", "top_p": 7}')
        assert (outcome.status, len(batch.rows())) == (1, 1)
        assert "line 1: top_p" in outcome.err


def test_a_bad_row_is_answered_once_it_is_corrected(batch):
    batch(text='{"prompt": "a"\n{"prompt": "b"}')
    failed, kept = batch.rows()
    assert "error" in failed
    assert json.loads(batch("--json", text='{"prompt": "a"}\n{"prompt": "b"}').out)["errors"] == 0
    assert [each == kept for each in batch.rows()] == [False, True]


def test_what_the_first_release_wrote_resumes(tmp_path):
    """The sample has a mark, CRLF, padding, a blank line, a broken line and one in Latin-1."""
    samples, output = Path(__file__).parent / "rows-v1", tmp_path / "out.jsonl"
    output.write_bytes((samples / "out.jsonl").read_bytes())
    mended = (samples / "in.jsonl").read_bytes().replace(b"\xe9", "é".encode())
    (source := tmp_path / "in.jsonl").write_bytes(mended)
    answers = Answers(output, PromptFile(source))
    answers.resume(Origin("tiny", {}, "", digest_of('{"max_tokens": 5}')))
    assert [number for number, _ in answers.unanswered()] == [5, 7]
    answers.close()
