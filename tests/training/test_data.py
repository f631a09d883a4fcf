"""Data files as people save them."""

import gzip
import json
import random
from datetime import datetime
from unittest import mock

import datasets
import pytest
import transformers

from offload.base.errors import UsageError
from offload.chat.dialect import Dialect
from offload.chat.template import ChatTemplate
from offload.training.data.corpus import Corpus, in_order
from offload.training.data.examples import Encoder

PAIRS = [("Où?", "Là, puis\nici."), ('Say "no"; why', "No")]
JSONL = "\n\n".join(
    json.dumps({"Prompt": a, "completion": b}, ensure_ascii=False) for a, b in PAIRS
)
ALPACA = [{"instruction": a, "input": "", "output": b} for a, b in PAIRS]
CSV = 'PROMPT{0}Completion\nOù?{0}"Là, puis\nici."\n\n"Say ""no""; why"{0}No\n'
CHATS = [[{"from": "human", "value": a}, {"from": "gpt", "value": b}] for a, b in PAIRS]
FILES = {
    "plain.jsonl": JSONL.encode(),
    "marked.JSONL": JSONL.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.jsonl": JSONL.encode("utf-16"),
    "unmarked.jsonl": JSONL.encode("utf-16-be"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL.encode(),
    "alpaca.json": json.dumps(ALPACA, indent=2).encode(),
    "misnamed.jsonl": json.dumps(ALPACA, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ALPACA}).encode(),
    "sharegpt.json": json.dumps([{"conversations": each} for each in CHATS]).encode(),
    "commas.csv": CSV.format(",").replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.csv": ("My data;\n;\n" + CSV.format(";")).encode("utf-32"),
    "titled.csv": ("Tickets, text, 2024\nText,,\n" + CSV.format(",")).encode(),
    "asked.jsonl": "\n".join(
        json.dumps({"question": a, "input": "", "output": b}) for a, b in PAIRS
    ).encode(),
    "listed.json": JSONL.replace("}", ', "examples": ["a"]}').encode(),
    "tabs.tsv": CSV.format("\t").replace("\n", "\r").encode("utf-16"),
    "compact.jsonl": json.dumps(ALPACA).encode(),
    "joined.json": "\n".join(json.dumps(each, indent=1) for each in ALPACA).encode(),
    "spaced.csv": CSV.format(", ").encode(),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    from support.tiny import write_tokenizer

    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    made = transformers.AutoTokenizer.from_pretrained(folder)
    made.add_tokens(list("ùà"))
    return made


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(name, contents=None, length=200, tokenizer=tokenizer, **options):
        if contents is not None:
            (tmp_path / name).write_bytes(contents)
        template = ChatTemplate(tokenizer, [tokenizer.eos_token_id], now=datetime(2001, 2, 3))
        return Corpus(str(tmp_path / name), Encoder(template, length), tmp_path, **options)

    return read


def scored(corpus, tokenizer):
    labels = (corpus.batch([index])["labels"][0] for index in range(len(corpus)))
    return [tokenizer.decode(each[each >= 0]) for each in labels]


@pytest.mark.parametrize("name", [*FILES, "table.parquet", "folder"])
def test_each_way_of_saving_gives_the_same_examples(name, read, tokenizer, tmp_path):
    if name not in FILES:
        table = datasets.Dataset.from_list(ALPACA)
        (table.save_to_disk if name == "folder" else table.to_parquet)(str(tmp_path / name))
    corpus = read(name, FILES.get(name))
    assert corpus.fingerprint == read("plain.jsonl", FILES["plain.jsonl"]).fingerprint
    texts = [tokenizer.decode(corpus.batch([i])["input_ids"][0]) for i in range(len(corpus))]
    assert texts == [f"[user]{a}[assistant]{b}</s>" for a, b in PAIRS]


@pytest.mark.parametrize("rewrites", [False, True])
def test_the_loss_is_on_the_assistants_turns(rewrites, read, from_hub):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    )
    if rewrites:  # as Qwen 3's does: only the last answer gets a place for thoughts
        thoughts = "{% if loop.last and m.role == 'assistant' %}<think></think>\n{% endif %}"
        tokenizer.chat_template = (
            "{% for m in messages %}<|im_start|>{{ m.role }}\n" + thoughts + "{{ m.content }}"
            "<|im_end|>\n{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        )
    turns = [("system", "Be brief."), ("user", "Yes"), ("assistant", "Yes"), ("user", "2+2")]
    messages = [{"role": role, "content": text} for role, text in [*turns, ("assistant", "4 😀")]]
    corpus = read("chat.jsonl", json.dumps({"messages": messages}).encode(), tokenizer=tokenizer)
    thoughts = "<think></think>\n" * rewrites
    assert scored(corpus, tokenizer) == [f"Yes<|im_end|>{thoughts}4 😀<|im_end|>"]


def test_system_history_and_weights_are_heeded_and_other_fields_named(read, tokenizer):
    turns = [("human", "a", 1), ("gpt", "b", 0), ("human", "c", 1), ("gpt", "d", 1)]
    chat = [dict(zip(("from", "value", "weight"), turn, strict=True)) for turn in turns]
    rows = [
        {"system": "s", "conversations": chat, "label": 3},
        {"system": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"},
    ]
    corpus = read("rows.json", json.dumps(rows).encode())
    texts = {tokenizer.decode(corpus.batch([index])["input_ids"][0]) for index in range(2)}
    assert texts == {
        "[system]s[user]a[assistant]b</s>",
        "[system]s[user]a[assistant]b[user]c[assistant]d</s>",
    }
    assert ["b" in each for each in scored(corpus, tokenizer)] == [False, True, False]
    assert "Not used: label." in str(corpus)


def test_a_template_prints_the_runs_date_and_must_print_the_answer(read, tokenizer, monkeypatch):
    dated = "{{ strftime_now('%Y') }}" + tokenizer.chat_template
    monkeypatch.setattr(tokenizer, "chat_template", dated)
    batch = read("a.jsonl", FILES["plain.jsonl"]).batch([0])
    assert tokenizer.decode(batch["input_ids"][0]).startswith("2001")
    monkeypatch.setattr(tokenizer, "chat_template", "{% for m in messages %}[]{% endfor %}")
    with pytest.raises(UsageError, match="leaves out"):
        read("a.jsonl")


def test_only_the_start_of_a_long_row_is_tokenized(read, tokenizer):
    row = json.dumps({"prompt": "a", "completion": "word " * 10**5}).encode()
    with mock.patch.object(
        type(tokenizer), "__call__", autospec=True, side_effect=type(tokenizer).__call__
    ) as call:
        corpus = read("long.jsonl", row, 40)
    assert max(len(each.args[1]) for each in call.call_args_list) < 10**4
    assert (corpus.cut, corpus.longest) == (1, 40)


def test_turns_past_the_length_are_not_rendered_and_the_row_counts_as_cut(read):
    def corpus(exchanges):
        row = {"prompt": "a", "completion": "b", "history": [["a", "b"]] * exchanges}
        with mock.patch.object(Dialect, "render", autospec=True, side_effect=Dialect.render) as spy:
            made = read("long.jsonl", json.dumps(row).encode(), 50)
        return made.fingerprint, made.cut, made.dropped, spy.call_count

    assert corpus(200) == corpus(20)
    assert corpus(200)[1:3] == (1, 0)


def test_columns_and_an_encoding_are_named(read):
    text = CSV.format(";").replace("PROMPT;Completion", "Frage;Antwort")
    columns = {"prompt": "Frage", "completion": "Antwort"}
    corpus = read("excel.csv", text.encode("cp1252"), columns=columns, encoding="cp1252")
    assert corpus.fingerprint == read("plain.jsonl", FILES["plain.jsonl"]).fingerprint


def test_a_long_text_is_cut_into_windows_that_lose_nothing(read, tokenizer):
    text = "".join(f"Line {n}\n\n" for n in range(11_000)) + "end"
    assert "".join(scored(read("book.txt", text.encode(), 5000), tokenizer)) == text


def test_rows_that_are_cut_or_dropped_are_counted(read):
    rows = [("a", "b"), ("a", "b" * 50), ("a" * 50, "b"), ("a", " "), ("a", None)]
    lines = "\n".join(json.dumps({"prompt": a, "completion": b}) for a, b in rows)
    said = str(read("rows.jsonl", lines.encode(), 40))
    assert "1 of 5 rows were cut short at 40" in said
    assert "3 of 5 rows were dropped" in said


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": }', "line 3, is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"words": "b"}', "line 2: it has words"),
        ("a.jsonl", b'{"text": "\xc3\xa9"}\n{"text": "\xff"}', "line 2, is not UTF-8.*--encoding"),
        ("a.jsonl", b'{"messages": [{"role": "narrator"}]}', "line 1: a message has the role"),
        ("a.jsonl", b"7", "line 1: a row must be an object"),
        ("a.json", b'[\n{"text": "a"},\n{"text": {}}]', "line 3: its text is not text"),
        ("a.json", b'[{"text": "a"},', "line 1, is not JSON: Unterminated list"),
        ("a.csv", b'title\n\ntext\n"a\nb"\nc,d', "line 6, has 2 cells"),
        ("a.csv", b'text\na\n"b', "line 3, has a quotation mark"),
        ("a.csv", b"x,y\n1,2", "no header"),
        ("a.txt", b" \n", "nothing to learn"),
        ("a.jsonl", b'{"prompt": "a", "completion": ""}', "have no answer within 200 tokens"),
        ("a.xlsx", b"PK", "not JSONL"),
        ("a.parquet", b"PAR1", "Cannot read"),
        ("a.jsonl.gz", b"no", "Cannot read"),
        ("absent.jsonl", None, "does not exist"),
    ],
)
def test_a_bad_file_is_explained(name, contents, message, read):
    with pytest.raises(UsageError, match=message):
        read(name, contents)


def test_damaged_files_give_examples_or_our_error(read):
    rng, refused = random.Random(0), 0
    for name in [*FILES] * 12:
        data = bytearray(FILES[name])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 3)] = rng.choice(
                [b"", b'"', b"[", b"\n", rng.randbytes(2)]
            )
        try:
            assert len(read(name, data))
        except UsageError:
            refused += 1
    assert 20 < refused < 11 * len(FILES)


def test_an_epoch_has_each_example_once_wherever_it_resumes():
    def steps(first, count):
        order = in_order(range(10), 4, seed=3, first_step=first)
        return [next(order) for _ in range(count)]

    whole = steps(0, 6)
    assert sorted(sum(whole[:3], [])) == sorted(sum(whole[3:], [])) == [*range(10)]  # noqa: RUF017
    assert whole[:3] != whole[3:]
    assert steps(4, 2) == whole[4:]


def test_the_examples_of_one_row_are_held_out_together(read):
    """This template has no end token, so each answer is an example of its own."""
    rows = (
        {"prompt": "c", "completion": "d", "history": [["a", "b"]] * (n % 3)} for n in range(100)
    )
    corpus = read("chats.jsonl", "".join(json.dumps(each) + "\n" for each in rows).encode())
    row_of = [n for n in range(100) for _ in range(1 + n % 3)]
    trained, held_out = corpus.split(seed=0)
    assert sorted([*trained, *held_out]) == list(range(len(row_of)))
    held_rows = {row_of[each] for each in held_out}
    assert len(held_rows) == 5
    assert held_rows.isdisjoint(row_of[each] for each in trained)
