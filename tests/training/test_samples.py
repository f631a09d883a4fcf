"""What rows mean, in the forms that data sets use."""

import csv
import json
import random
from dataclasses import replace

import datasets
import pandas
import pytest

from offload.base.errors import UsageError
from offload.training.data import files, json_files
from offload.training.data.columns import parse_columns
from offload.training.data.reader import SampleReader
from offload.training.data.row import RowLimit
from offload.training.data.samples import Chat, Document, Pair

NAN = float("nan")
ASKED, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
FUNCTION = {
    "name": "find",
    "parameters": {"type": "object", "properties": {"q": {"type": "string"}}},
}
TOOL = {"type": "function", "function": FUNCTION}
CALLED = {"name": "find", "arguments": {"q": "it's } {"}}
AS_STRING = CALLED | {"arguments": json.dumps(CALLED["arguments"])}
CALLING = ANSWER | {"content": "", "tool_calls": [{"type": "function", "function": CALLED}]}
RESULT = {"role": "tool", "content": '{"n": 1}'}
WITH_TOOLS = Chat("", [ASKED, CALLING, RESULT, ANSWER], [False, True, False, True], [TOOL])


@pytest.fixture
def read(tmp_path):
    def read(contents, name="a.jsonl", columns=None):
        if isinstance(contents, dict):
            contents = json.dumps(contents)
        if contents is not None:
            (tmp_path / name).write_text(contents, "utf-8")
        samples = SampleReader(str(tmp_path / name), parse_columns(columns and [columns]))
        return [replace(each, place="") for each in samples]

    return read


def chat(*messages):
    return {"messages": [*messages]}


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize(
    "row",
    [
        chat(ASKED, {"role": "assistant", "tool_calls": [{"function": AS_STRING}]}, RESULT, ANSWER)
        | {"tools": json.dumps([TOOL])},
        chat(ASKED, CALLING | {"tool_calls": str([CALLED]), "content": NAN}, RESULT, ANSWER)
        | {"tools": [json.dumps(FUNCTION)]},
        chat(
            ASKED,
            {"role": "assistant", "content": None, "function_call": AS_STRING},
            {"role": "function", "content": {"n": 1}},
            ANSWER,
        )
        | {"functions": [FUNCTION]},
        {
            "conversations": sharegpt(
                ("human", "Hi"),
                ("function_call", json.dumps(CALLED)),
                ("observation", RESULT["content"]),
                ("gpt", "Yo"),
            ),
            "tools": json.dumps([FUNCTION | {"parameters": json.dumps(FUNCTION["parameters"])}]),
        },
        chat(
            ASKED,
            ANSWER
            | {"content": [{"type": "tool_use", "name": "find", "input": CALLED["arguments"]}]},
            ASKED | {"content": [{"type": "tool_result", "content": RESULT["content"]}]},
            ANSWER,
        )
        | {"tools": [{"name": "find", "input_schema": FUNCTION["parameters"]}]},
        {"prompt": "Hi", "completion": [CALLING, RESULT, ANSWER], "tools": [TOOL]},
    ],
    ids=["strings", "flat", "legacy", "sharegpt", "parts", "completion"],
)
def test_each_form_of_tool_use_is_the_same_chat(row, read):
    assert read(row) == [WITH_TOOLS]


@pytest.mark.parametrize("name", ["arrow.parquet", "pandas.csv", "numpy.csv", "pandas.json"])
def test_a_table_of_chats_reads_as_the_same_rows_in_json(name, read, tmp_path):
    rows = [{"messages": WITH_TOOLS.messages, "tools": [TOOL]}]
    if name != "numpy.csv":  # It prints Arrow's nulls, which are then the data's own.
        other = json.dumps(rows[0]).replace('"q"', '"r"')
        rows += [json.loads(other), {"messages": [ASKED, ANSWER], "tools": None}]
    if name == "arrow.parquet":
        pandas.DataFrame(rows).to_parquet(tmp_path / name)
    elif name == "numpy.csv":
        datasets.Dataset.from_list(rows).to_csv(tmp_path / name)
    elif name == "pandas.csv":
        pandas.DataFrame(rows).to_csv(tmp_path / name)
    else:
        pandas.DataFrame(rows).to_json(tmp_path / name, orient="table", indent=1, index=False)
    assert read(None, name) == read("\n".join(map(json.dumps, rows)))
    assert read(None, name)[0] == WITH_TOOLS


def test_a_null_argument_stays_and_parallel_calls_are_one_turn(read):
    call = {"name": "find", "arguments": {"q": None}}
    turns = [("human", "Hi"), *[("function_call", json.dumps(call))] * 2]
    (sample,) = read({"conversations": sharegpt(*turns)})
    assert sample.messages[1]["tool_calls"] == [{"type": "function", "function": call}] * 2


@pytest.mark.parametrize(
    "given",
    [
        ANSWER | {"reasoning_content": "Hm"},
        ANSWER | {"thinking": "Hm", "reasoning": None},
        ANSWER
        | {"content": [{"type": "thinking", "thinking": "Hm", "text": None}, {"text": "Yo"}]},
        {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "Yo"}]},
        {"role": "assistant", "content": None, "refusal": "Yo", "reasoning": "Hm"},
        ANSWER | {"reasoning_details": [{"type": "reasoning.text", "text": "Hm"}, {"data": "x"}]},
        ANSWER | {"reasoningContent": "Hm", "thinking": True},
        ANSWER | {"tool_plan": "Hm"},
    ],
)
def test_reasoning_has_one_name(given, read):
    assert read(chat(ASKED, given))[0].messages == [ASKED, ANSWER | {"reasoning_content": "Hm"}]


@pytest.mark.parametrize(
    "flag",
    [{"weight": 0.0}, {"train": False}, {"training": "false"}, {"loss": 0}, {"masked": True}],
)
def test_a_turn_can_be_switched_off(flag, read):
    (sample,) = read(chat(ASKED, ANSWER | flag, ASKED, ANSWER | dict.fromkeys(flag, NAN)))
    assert (sample.messages[1], sample.is_scored) == (ANSWER, [False, False, False, True])


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": json.dumps([ASKED]), "completion": str([ANSWER])}, None),
        ({"prompt": [ASKED], "completion": "Yo"}, None),
        ({"text": json.dumps([ASKED, ANSWER])}, None),
        ({"messages": {"role": ["user", "assistant"], "content": ["Hi", "Yo"]}}, None),
        (chat({"role": "user", "text": "Hi"}, ANSWER) | {"label": True}, None),
        (chat(ASKED, ANSWER) | {"chosen": [ASKED, ANSWER], "rejected": [ASKED]}, None),
        ({"prompt": "Hi", "chosen": [ASKED, ANSWER], "rejected": [ASKED]}, "completion=chosen"),
        ({"Turns, all": [ASKED, ANSWER], "label": 0}, "messages=Turns, all,label="),
    ],
)
def test_forms_of_a_plain_chat(row, columns, read):
    assert read(row, columns=columns) == [Chat("", [ASKED, ANSWER], [False, True])]


def test_metadata_and_the_keys_of_unscored_messages_are_passed_over(read):
    metadata = {
        **{
            "message_id": "a b c d",
            "createdAt": "Mon 1 Jan 2024 10:00",
            "model": "Our big new one",
        },
        **{"finish_reason": "stop", "reasoning_tokens": 7, "language": "English", "toxic": False},
        **{"usage": {"output_tokens": 3}, "split": "train", "text": "Yo", "has_code": "false"},
        "metadata": {"answer": "Another"},
    }
    assert read(chat(ASKED, ANSWER | metadata))[0].messages == [ASKED, ANSWER]
    row = {"prompt": [ASKED, ANSWER | {"plan": "Hm"}, ASKED], "completion": "Yo"}
    assert read(row)[0].is_scored == [False, False, False, True]


def test_columns_that_hold_what_the_assistant_said_are_read(read):
    assert read(chat(ASKED, ANSWER, ASKED) | {"completion": "Yo"}) == read(
        chat(ASKED, ANSWER, ASKED, ANSWER)
    )
    pair = {"prompt": "Hi", "completion": "Yo"}
    thinking = chat(ASKED, ANSWER | {"reasoning_content": "Hm"})
    assert read(pair | {"reasoning_content": "Hm"}) == read(thinking)
    assert read(pair | {"reasoning": "Hm"}, columns="reasoning=reasoning") == read(thinking)
    assert read(pair | {"reasoning": "Hm"}, columns="reasoning=") == read(pair)
    for row in (
        pair | {"completion": None, "tool_calls": [CALLED]},
        chat(ASKED, {"role": "assistant", "toolCalls": [CALLED]}),
    ):
        assert read(row) == read(chat(ASKED, CALLING))
    whole = chat(ASKED, ANSWER)
    assert read(whole | {"response": "Yo", "answer": "A reference"}) == read(whole)


@pytest.mark.parametrize("label", [0, 1, -1, "bad", True])
def test_the_label_of_a_text_is_its_class(label, read):
    assert read({"text": "a", "label": label}) == [Document("", "a")]


def test_pairs_keep_their_strings_and_lose_their_empty_cells(read):
    dialogue = json.dumps([ASKED, ANSWER])
    assert read({"prompt": f"{dialogue} Go on. ", "completion": dialogue}) == [
        Pair("", f"{dialogue} Go on. ", dialogue)
    ]
    row = {"instruction": "a", "input": NAN, "output": 4, "chat_template_kwargs": '{"on": true}'}
    assert read(row) == [Pair("", "a", "4", separator="\n\n", variables={"on": True})]
    assert read("prompt,context,completion\na,nan,None\nb,,NaN", "a.csv") == [
        Pair("", "a", "None"),
        Pair("", "b", ""),
    ]


def test_a_pair_as_a_chat_and_as_plain_text():
    pair = Pair("", "c", "d", system="s", history=(("a", "b"),), separator="\n\n")
    assert pair.plain_prompt() == "s\n\na\n\nb\n\nc\n\n"
    assert [each["content"] for each in pair.as_chat().messages] == [*"sabcd"]
    assert pair.as_chat().is_scored == [False, False, True, False, True]


def test_a_mapping_overrules_known_names_and_the_rest_are_listed(read, tmp_path):
    row = {"prompt": "a", "completion": "b", "Body": "c", "notes": None}
    assert read(row, columns="text=body") == [Document("", "c")]
    [*(samples := SampleReader(str(tmp_path / "a.jsonl"), {"text": "body"}))]
    assert samples.unused_columns == ["completion", "prompt"]
    row = {"question": "Hi", "why": "Hm", "answer": "Yo"}
    assert read(row, columns="reasoning=why")[0].messages[1]["reasoning_content"] == "Hm"


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, None, "its label is False"),
        (chat(ASKED, ANSWER) | {"kto_tag": "0"}, None, "its kto_tag"),
        ({"prompt": "a", "response": "b", "rejected": "c"}, None, "it has rejected"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, None, "chosen, rejected.*--columns"),
        ({"prompt": NAN, "completion": "b"}, None, "its prompt is empty"),
        ({"prompt": str([ASKED])[:-4], "completion": "b"}, None, "not a whole one"),
        ({"messages": "[print('ran')]"}, None, "neither JSON nor"),
        (chat({"role": "user", "utterance": "a"}, ANSWER), None, "but has utterance"),
        (chat(ASKED, {"role": "assistant", "reply": "a"}), None, "but has reply"),
        (chat({"role": "user", "content": None}, ANSWER), None, "has no content"),
        (chat(ASKED | {"content": " "}, ANSWER), None, "before its first answer is empty"),
        (chat(ASKED | {"content": [{"type": "input_audio"}]}, ANSWER), None, "input_audio"),
        (chat(ASKED, ANSWER) | {"images": ["a.png"]}, None, "it has images"),
        (chat(ASKED, ANSWER | {"weight": 0.5}), None, "weight is 0.5"),
        (chat(ASKED, ANSWER | {"train_detail": [{}]}), None, "train_detail"),
        (chat(ASKED, ANSWER | {"tool_calls": [CALLED | {"arguments": "{"}]}), None, "call to find"),
        (chat(ASKED, ANSWER | {"tool_calls": [{"name": "f", "with": {"a": 1}}]}), None, "has with"),
        (chat(ASKED, ANSWER | {"innerThoughts": "Hm"}), None, "has innerThoughts"),
        (chat(ASKED, ANSWER | {"aside": "Let me see about that"}), None, "has aside"),
        (chat(ASKED, ANSWER | {"kwargs": {"tool_calls": [CALLED]}}), None, "has kwargs"),
        (chat(ASKED, ANSWER | {"refusal": "Never"}), None, "has refusal"),
        (chat(ASKED, ANSWER) | {"completion": "Other"}, None, "--columns completion="),
        (chat(ASKED) | {"answer": "Yo"}, None, "--columns completion=answer"),
        ({"prompt": "a", "completion": "b", "reasoning": "c"}, None, "reasoning=reasoning"),
        ({"text": "a", "response": "b"}, None, "prompt=text,completion=response"),
        ({"text": "a", "label": False}, None, "its label is False"),
        ({"text": "a", "weight": 0}, None, "its weight is 0"),
        ({"Frage": "a", "answer": "b"}, "prompt=Fraeg", "but not Fraeg"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(row, columns, message, read):
    with pytest.raises(UsageError, match=f"a.jsonl, line 1: .*{message}"):
        read(row, columns=columns)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("prompt", "takes OURS=YOURS"),
        ("prompt=a,prompt=b", "names prompt twice"),
        ("Frage=prompt", "frage is not one of offload's"),
        ("system=Rolle", "it has text, but not Rolle"),
    ],
)
def test_a_wrong_mapping_is_named(columns, message, read):
    with pytest.raises(UsageError, match=message):
        read({"text": "a"}, columns=columns)


@pytest.mark.parametrize(
    "table",
    [
        "Frage,Typ,Antwort\nHi,number,Yo\nWer,text,Ich",
        ",Frage,Typ,Antwort\n0,Hi,,Yo\n\n1,Wer,text,Ich",
        "Frage;Antwort\nHi;a, text, b",
        "Frage,Antwort\nquestion,answer\nHi,Yo",
        'Frage,Antwort\nHi,"Write\n\nprompt,completion\nfirst"',
        "Frage,Typ,Antwort\nWer,text",
        "Frage\nHi\ntext\nWer",
    ],
)
def test_a_row_of_data_is_never_the_header(table, read):
    with pytest.raises(UsageError, match=r"line 1, is no header.* it has Frage.*--columns prompt="):
        read(table, "a.csv")


@pytest.mark.parametrize("title", ["sep=,\n", "# Exported today\n", "Notes\n\n"])
def test_a_single_column_may_have_a_title(title, read):
    assert read(f"{title}text\nHi\ntext", "a.csv") == [Document("", "Hi"), Document("", "text")]


def test_tables_read_as_they_were_written(read, tmp_path):
    rng = random.Random(0)

    def cell(letters):
        return "".join(rng.choices(letters, k=rng.randrange(5))) + "x"

    for _ in range(150):
        rows = [(cell('a ,;"\né'), cell('a ,;"\né')) for _ in range(rng.randint(1, 4))]
        with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter=rng.choice(",;\t|"))
            writer.writerows([("prompt", "completion"), *rows])
        assert read(None, "a.csv") == [Pair("", *row) for row in rows]


@pytest.mark.parametrize("cells", [('"To be" is', '"or"'), ('"a', "b")])
def test_quotation_marks_are_text_in_a_tsv_that_does_not_quote(cells, read):
    table = "prompt\tcompletion\n" + "".join(f"Say\t{cell}\n" for cell in cells)
    assert read(table, "a.tsv") == [Pair("", "Say", cell) for cell in cells]


def test_a_tsv_that_reads_two_ways_is_refused(read):
    with pytest.raises(UsageError, match="line 3, is either a row or the end of a quoted cell"):
        read('prompt\tcompletion\nSay\t"Hello\nSay\tworld"', "a.tsv")


def test_json_rows_are_whole_and_have_their_lines_wherever_a_piece_ends(tmp_path, monkeypatch):
    texts = ["😀\\ud83d" * n + "\ud83d é" for n in range(12)]
    rows = [json.dumps({"text": text, "n": [NAN, -float("inf"), 10**30]}) for text in texts]
    (path := tmp_path / "a.json").write_text("[\n" + ",\n".join(rows) + "]")
    for size in range(2, 40):
        monkeypatch.setattr(json_files, "PIECE_CHARACTERS", size)
        assert [*SampleReader(str(path))] == [
            Document(f"{path}, line {line}", text.replace("\ud83d", "?"))
            for line, text in enumerate(texts, 2)
        ]


def test_the_limit_is_on_a_row_of_a_list_that_has_one_line(read, monkeypatch):
    monkeypatch.setattr(json_files, "PIECE_CHARACTERS", 60)
    monkeypatch.setattr(files, "RowLimit", lambda: RowLimit(1000))
    assert read(json.dumps(["中文" * 50] * 50), "a.json") == [Document("", "中文" * 50)] * 50
    with pytest.raises(UsageError, match="a row passes the limit"):
        read(json.dumps(["中文" * 100]), "a.json")


@pytest.mark.parametrize("opening", ["[", '{"data": ['])
def test_a_json_file_is_streamed_and_a_late_fault_has_its_line(opening, tmp_path):
    rows = (opening + '{"text": "a"},\n' * 100).encode()
    for end, message in [(b'{"text": }', "is not JSON"), (b'"\xe9"', "is not UTF-8")]:
        (path := tmp_path / "a.json").write_bytes(rows + end)
        samples = iter(SampleReader(str(path)))
        assert next(samples).text == "a"
        with pytest.raises(UsageError, match=f"line 101, {message}"):
            list(samples)
