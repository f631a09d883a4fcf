"""Saved chats, other lists of messages, and the history's file."""

import json
import os
import random
import stat
from pathlib import Path

import pytest

from offload.base.errors import UsageError
from offload.cli.chat.history import HistoryFile
from offload.cli.chat.saved import read_chat, write_chat

TURNS = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Là."}]
CHAT = [{"role": "system", "content": "Be brief."}, *TURNS]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_version_1_opens():
    system, turns, is_ours = read_chat(Path(__file__).with_name("version_1.json"))
    assert (system, is_ours) == ("You are terse.", True)
    assert turns == [
        {"role": "user", "content": "Où est Paris?\n\tSay it."},
        {"role": "assistant", "content": "In France.", "reasoning_content": "It is a capital."},
    ]


@pytest.mark.parametrize("name", ["chat.json", "chat", "chat.jsonl", "chat.csv", "chat.json.gz"])
def test_any_text_comes_back(tmp_path, name):
    draw = random.Random(name)
    pieces = [*'a é猫🐈"\\/{}[]\n\r\t\0\x1b\x85\u2028\ufeff', "\\ud83d", '[{"role": "user"}]']
    for _ in range(10):
        turns = [
            {"role": draw.choice(["user", "assistant"]), "content": "".join(text)}
            for text in (draw.choices(pieces, k=20) for _ in range(draw.randrange(5)))
        ]
        write_chat(tmp_path / name, "m", turns, replaces=True)
        assert read_chat(tmp_path / name) == (None, turns, True)
    assert (os.listdir(tmp_path), mode(tmp_path / name)) == ([name], 0o600)


SHARE_GPT = [
    {"from": who, "value": each["content"]}
    for who, each in zip(("system", "human", "gpt"), CHAT, strict=True)
]
IN_PARTS = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(CHAT),
        json.dumps(CHAT, indent=4),
        "\r\n".join(map(json.dumps, CHAT)),
        json.dumps({"model": "m", "messages": CHAT, "temperature": 1, "version": 7}),
        json.dumps({"system": "Be brief.", "messages": IN_PARTS[1:]}, indent=1),
        json.dumps([{"id": 1, "conversations": SHARE_GPT}]),
        json.dumps([CHAT]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_lists_that_people_have(tmp_path, text, encoding):
    (path := tmp_path / "chat.json").write_text(text, encoding)
    assert read_chat(path) == ("Be brief.", TURNS, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no messages"),
        ("[]", "has no messages"),
        ('{"messages": []}', "has no messages"),
        ("Dear diary", "not JSON"),
        ("7", "not a chat"),
        (json.dumps(CHAT)[:-20], "not JSON"),
        ('{"prompt": "Hi"}', "it has prompt. A chat is a list of messages"),
        ('[{"role": "pirate", "content": "Arr"}]', "the role 'pirate'"),
        (json.dumps([{"messages": CHAT}] * 2), "holds 2 chats"),
        (json.dumps({"format": "offload.chat", "version": 2, "messages": CHAT}), "version 2"),
        pytest.param("[" * 5000, "", id="deep"),
        pytest.param(f"{json.dumps(TURNS[0])}\n" * 20_001, "limit", id="long"),
    ],
)
def test_what_is_no_chat_is_refused(tmp_path, text, message):
    (path := tmp_path / "chat.json").write_text(text)
    with pytest.raises(UsageError, match=f"chat.json.*{message}"):
        read_chat(path)


def test_only_plain_files_are_used(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in (pipe, tmp_path):
        for use in (read_chat, HistoryFile, lambda path: write_chat(path, "m", CHAT, True)):
            with pytest.raises(UsageError, match="plain file"):
                use(path)
    with pytest.raises(UsageError, match="Cannot write"):
        write_chat(tmp_path / "absent" / "chat", "m", CHAT, False)


def test_a_failed_save_leaves_things_as_they_were(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (old := tmp_path / "old").write_text("mine")
    monkeypatch.setattr(os, "fsync", full)
    for path, replaces in ((old, True), (tmp_path / "new", False)):
        with pytest.raises(UsageError, match="No space"):
            write_chat(path, "m", CHAT, replaces)
    assert (os.listdir(tmp_path), old.read_text()) == (["old"], "mine")


def test_a_history_is_private_shared_and_outlives_a_cut_line(tmp_path):
    path = tmp_path / "history"
    first, second = HistoryFile(path), HistoryFile(path)
    first.add("a\nb")
    with path.open("a") as file:
        file.write('"cut sho')
    second.add("é")
    assert (HistoryFile(path).entries(), mode(path)) == (["a\nb", "é"], 0o600)
    assert path.read_text().startswith('{"format": "offload.history", "version": 1}\n"a\\nb"\n')


def test_another_file_does_not_become_a_history(tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    before = mode(path)
    with pytest.raises(UsageError, match="not a history"):
        HistoryFile(path)
    assert (path.read_text(), mode(path)) == ("mine", before)
