"""Rows of preferences, rows that are already tokenized, and pairs without the chat template."""

import csv
import random

import pytest
from support.finetuning import refusal, succeed, write_rows
from support.tiny import write_tokenizer
from transformers import AutoTokenizer

from offload.base.errors import UsageError
from offload.chat.template import ChatTemplate
from offload.training.data.corpus import CLOSE, OPEN, Corpus
from offload.training.data.examples import Encoder
from offload.training.data.preference_corpus import PreferenceCorpus

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ASK, GOOD, BAD = (
    {"role": role, "content": text}
    for role, text in (("user", "Sky?"), ("assistant", "It is blue"), ("assistant", "It is red"))
)
TEXTS = {"chosen": "It is blue", "rejected": "It is red"}
WHOLE = {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("rows"))
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE)
    template = ChatTemplate(tokenizer, {tokenizer.eos_token_id})

    def corpus(kind, rows, length=64, columns=None, is_raw=False, suffix="jsonl"):
        path = folder / f"rows.{suffix}"
        if suffix == "csv":
            with path.open("w") as file:
                csv.writer(file).writerows([rows[0], *(each.values() for each in rows)])
        else:
            write_rows(path, rows)
        return kind(str(path), Encoder(template, length, is_raw, 190), folder, columns)

    return corpus


def shown(corpus):
    return [e.replace(OPEN, "{").replace(CLOSE, "}") for e in corpus.preview().splitlines()[1::2]]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Sky?"} | TEXTS,
        {"system": "", "Question": "Sky?"} | TEXTS,
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [ASK]} | TEXTS,
        {"prompt": "Sky?", "chosen": [GOOD], "rejected": [BAD]},
        {"conversations": [{"from": "human", "value": "Sky?"}], "chosen": GOOD, "rejected": BAD},
        {"instruction": "Sky?", "chosen_response": "It is blue", "rejected_response": "It is red"},
        WHOLE,
        {"prompt": None} | WHOLE,
        {"prompt": "Sky? ", "messages": WHOLE["chosen"], "score_chosen": 8.5} | WHOLE,
        {"messages": WHOLE["chosen"]} | WHOLE,
        {"prompt": [ASK]} | WHOLE,
        {name: f"[user]Sky?</s>[assistant]{text}" for name, text in TEXTS.items()},
    ],
)
def test_each_form_of_a_preference_is_the_same_pair(row, suffix, read):
    start = "[user]Sky?</s>[assistant]It is "
    wanted = [start + "{blue</s>}", start + "{red</s>}"]
    assert shown(read(PreferenceCorpus, [row], suffix=suffix)) == wanted


@pytest.mark.parametrize("column", ["prompt", "messages"])
@pytest.mark.parametrize("first", ["system", "developer", "user"])
def test_each_turn_is_read_once_however_a_prompt_and_its_answers_overlap(column, first, read):
    roles = [first, *(["user"] if first != "user" else []), "assistant", "user"]
    turns = [{"role": role, "content": str(at)} for at, role in enumerate(roles)]
    wanted = shown(read(PreferenceCorpus, [{"prompt": turns} | TEXTS], length=99))
    for start in (at for at, role in enumerate(roles) if role != "assistant"):
        row = {"chosen": [*turns[start:], GOOD], "rejected": [*turns[start:], BAD]}
        for end in range(start, len(turns) + 2):
            given = {column: [*turns, GOOD][:end]}
            assert shown(read(PreferenceCorpus, [row | given], length=99)) == wanted


def test_whole_chats_may_open_with_the_assistants_greeting(read):
    row = {name: [{"role": "assistant", "content": "Hi"}, *each] for name, each in WHOLE.items()}
    assert shown(read(PreferenceCorpus, [row]))[1].startswith("[assistant]Hi</s>[user]Sky?")


def test_pairs_that_teach_nothing_are_dropped_whole(read):
    rows = [
        {"prompt": "Sky?", "chosen": "Blue", "rejected": "Blue"},
        {"prompt": "Sky?", "chosen": "Blue", "rejected": None},
        {"prompt": "Sky?", "chosen": "x" * 60 + "a", "rejected": "x" * 60 + "b"},
        {"prompt": "Sky?" * 30} | TEXTS,
        {"prompt": "Sky?", "chosen": "Blue" * 20, "rejected": "Red"},
    ]
    corpus = read(PreferenceCorpus, rows, length=40)
    assert (len(corpus), corpus.dropped, corpus.cut) == (1, 4, 1)
    assert corpus.batch([0])["attention_mask"].sum(1).tolist() == [40, 26]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"Frage": "Sky?", "chosen": "Blue", "rejected": "Red"}, "--columns prompt=COLUMN"),
        ({"Frage": "And the sky?"} | TEXTS, "--columns prompt=frage"),
        ({"context": [ASK]} | TEXTS, "--columns prompt=context"),
        ({"system": "Hi"} | TEXTS, "without its system"),
        ({"messages": [ASK, GOOD]} | TEXTS, "ends with an assistant's turn"),
        ({"prompt": "Sky?", "thinking": "Look up."} | TEXTS, "thinking, which may belong"),
        ({"prompt": ""} | TEXTS, "its prompt is empty"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
        (WHOLE | {"rejected": [ASK | {"content": "Sea?"}, BAD]}, "the same prompt"),
        ({"prompt": "Sky?", "completion": "Blue"}, "needs chosen and rejected"),
        (WHOLE | {"images": ["sky.png"]}, "only text"),
    ],
)
def test_a_preference_that_is_not_understood_names_its_line(row, words, read):
    with pytest.raises(UsageError, match=f"line 2.*{words}"):
        read(PreferenceCorpus, [WHOLE, row])


def test_raw_pairs_are_joined_as_they_are(read):
    row = {"prompt": "1+1=", "completion": "2"}
    assert shown(read(Corpus, [row], is_raw=True)) == ["1+1={2</s>}"]
    row, names = {"q": "1+1=", "a": "2", "b": "3"}, {"prompt": "q", "chosen": "a", "rejected": "b"}
    pairs = read(PreferenceCorpus, [row], columns=names, is_raw=True)
    assert shown(pairs) == ["1+1={2</s>}", "1+1={3</s>}"]
    with pytest.raises(UsageError, match="Leave out --raw"):
        read(Corpus, [{"messages": [ASK, GOOD]}], is_raw=True)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("mask", ["labels", "completion_mask", "assistant_masks", "loss_mask"])
def test_tokenized_rows_come_back_as_they_were(mask, suffix, read):
    draw, rows, wanted = random.Random(0), [], []
    for _ in range(20):
        ids = draw.choices(range(190), k=draw.randint(2, 30))
        flags = [*draw.choices((0, 1), k=len(ids) - 1), 1]
        labels = [token if flag else -100 for token, flag in zip(ids, flags, strict=True)]
        left, right = [0] * draw.randint(0, 3), [0] * draw.randint(0, 3)
        row = {"input_ids": ids, mask: labels if mask == "labels" else flags}
        row["attention_mask"] = [1] * len(ids)
        rows.append({name: left + values + right for name, values in row.items()})
        wanted.append({"input_ids": [ids], "labels": [labels]})
    corpus = read(Corpus, rows, suffix=suffix)
    batches = [corpus.batch([index]) for index in range(len(corpus))]
    assert [{name: e.tolist() for name, e in each.items()} for each in batches] == wanted


def test_an_array_as_numpy_prints_it_is_read(read):
    corpus = read(Corpus, [{"input_ids": "[  5 104\n   2]"}], suffix="csv")
    assert corpus.batch([0])["labels"].tolist() == [[5, 104, 2]]
    assert corpus.end_tokens == {2}


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"input_ids": [5, 190, 7]}, "has 190, and this model's tokens go from 0 to 189"),
        ({"input_ids": [5, -100, 7]}, "has -100"),
        ({"label_ids": [-100, 6, 7]}, "--columns labels=label_ids"),
        ({"assistant_mask": [0, 1, 1]}, "--columns loss_mask=assistant_mask"),
        ({"position_ids": [2, 3, 2]}, "packs several"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
        ({"input_ids": [[5, 6]]}, "whole numbers"),
        ({"input_ids": "[5 6 ... 8 9]"}, "without its middle"),
        ({"labels": [6, 7, -100]}, "not shifted"),
        ({"labels": []}, "0 values in labels"),
        ({"attention_mask": [1, 1, 2]}, "only 0 and 1"),
        ({"position_ids": [0, 1, 0]}, "packs several"),
        ({"seq_lengths": [2, 1]}, "packs several"),
        ({"pixel_values": [0.5]}, "only text"),
    ],
)
def test_a_tokenized_row_that_is_wrong_names_its_line(more, words, read):
    with pytest.raises(UsageError, match=f"line 1.*{words}"):
        read(Corpus, [{"input_ids": [5, 6, 7]} | more])


def test_a_dry_run_shows_both_answers(llama, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Sky? "} | TEXTS])
    job = "finetune", llama, "--data", data, "--dry-run", "--raw"
    shown = succeed(*job, "--method", "dpo").err
    assert f"Sky? It is {OPEN}blue</s>{CLOSE}" in shown
    assert f"Sky? It is {OPEN}red</s>{CLOSE}" in shown
    assert "--method dpo" in refusal(*job)
