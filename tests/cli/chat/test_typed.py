"""The chat in a pseudo-terminal. Most tests share one process, since a start takes seconds."""

import json
import re
import shlex
import signal
import sys

import pytest
from support.terminal import ALT_ENTER, CTRL_C, CTRL_D, CTRL_J, CTRL_R, ENTER, TAB, UP, Terminal

from offload.base.folders import cache_folder

IDLE = ">>> Send a message, or /help"
ESCAPES = "\x1b]0;owned\x07\x1b[2J\x9b2J"
# The tiny model's words are replaced: it says the escapes, slowly enough to be stopped.
PROGRAM = f"""
import time
from offload.chat.messages import Delta
from offload.chat.reply_stream import ReplyStream
from offload.cli.main import main

def add(stream, token):
    stream.count = getattr(stream, "count", 0) + 1
    time.sleep(0.02)
    return Delta({ESCAPES!r}, {ESCAPES!r}) if stream.count == 1 else Delta(content=".")

ReplyStream.add = add
main()
"""
NEVER_ENDS = "--generation-config", '{"min_new_tokens": 60}', "-n", 60


class Chat(Terminal):
    def __init__(self, *command, folder, **variables):
        super().__init__(*command, cwd=folder, rows=400, HOME=str(folder), **variables)
        self.folder = folder

    def idle(self):
        self.wait(lambda: self.line == IDLE)

    def enter(self, keys, then):
        """Presses the keys and Enter, and waits for one more `then` and for the next prompt."""
        count = self.text.count(then)
        self.type(keys + ENTER)
        self.wait(lambda: self.text.count(then) > count)
        self.idle()

    def said(self, role="user"):
        self.enter("/save! now.json", then="Saved")
        messages = json.loads((self.folder / "now.json").read_text())["messages"]
        return [each["content"] for each in messages if each["role"] == role]


def command(llama, *flags):
    return sys.executable, "-c", PROGRAM, "run", llama, *NEVER_ENDS, *flags


@pytest.fixture(scope="module")
def shared(llama, tmp_path_factory):
    with Chat(*command(llama), folder=tmp_path_factory.mktemp("home")) as chat:
        chat.idle()
        yield chat


@pytest.fixture
def chat(shared):
    shared.enter("/reset", then="This is a new chat.")
    return shared


def test_a_paste_is_one_message_and_lines_can_be_typed(chat):
    chat.paste("  if a:\n\tb\n\n/exit \\")
    chat.enter("", then="Answer:")
    chat.enter(f"one{ALT_ENTER}two{CTRL_J}three\\{ENTER}four", then="Answer:")
    assert ">>> one\n... two\n... three\n... four\n" in chat.text
    assert chat.said() == ["  if a:\n\tb\n\n/exit \\", "one\ntwo\nthree\nfour"]


def test_ctrl_c_clears_the_line_and_history_recalls(chat):
    chat.enter("/system needle", then="is set")
    chat.enter("/system -", then="no system prompt")
    chat.type(f"half{CTRL_J}typed")
    chat.wait("... typed")
    chat.type(CTRL_C)
    chat.idle()
    assert "half" not in chat.text
    chat.type(CTRL_C)
    chat.wait(lambda: chat.line == ">>> Ctrl-D or /exit leaves")
    chat.type(UP)
    chat.wait(lambda: chat.line == ">>> /system -")
    chat.type(CTRL_C)
    chat.idle()
    chat.enter(f"{CTRL_R}needl{ENTER}", then="is set")
    assert (chat.said("system"), chat.said()) == (["needle"], [])
    chat.enter("/system -", then="no system prompt")


def test_ctrl_c_stops_an_answer_and_keeps_the_question(chat):
    chat.type(f"Why?{ENTER}")
    chat.wait(lambda: chat.line.endswith(".."))
    count = chat.text.count("Stopped.")
    chat.type(CTRL_C)
    chat.wait(lambda: chat.text.count("Stopped.") > count)
    assert chat.said() == ["Why?"]
    assert 2 <= chat.said("assistant")[0].count(".") < 59
    chat.enter("/retry", then="Answer:")
    assert [each.count(".") for each in chat.said("assistant")] == [59]


def test_what_is_pasted_during_an_answer_waits_unseen(chat):
    chat.type(f"First{ENTER}")
    chat.wait(lambda: chat.line.endswith(".."))
    chat.paste("early\nbird")
    chat.wait(">>> early\n... bird")
    assert chat.text.count("early") == 1
    chat.enter("", then="Answer:")
    assert chat.said() == ["First", "early\nbird"]


def test_an_unknown_command_is_not_sent(chat):
    chat.enter("/no_think", then="error: There is no command /no_think.")
    assert chat.said() == []


def test_commands_and_files_are_completed(chat):
    (chat.folder / "old chats").mkdir()
    (chat.folder / "old chats" / "paris.json").write_text('[{"role": "user", "content": "Où?"}]')
    chat.type("/re")
    chat.wait(lambda: "Answer the last question again" in chat.text and "Start again" in chat.text)
    chat.type(CTRL_C)
    chat.enter(f"/lo{TAB}~/ol{TAB}{TAB}", then="Loaded 1 message")
    chat.type(UP)
    chat.wait(lambda: chat.line == ">>> Où?")
    chat.type(CTRL_C)
    assert chat.said() == ["Où?"]


def test_neither_a_model_nor_a_file_drives_the_terminal(chat):
    chat.enter("Hi", then="Answer:")
    assert chat.said("assistant")[0].startswith(ESCAPES)
    roles = "system", "assistant", "user"
    messages = [{"role": role, "content": ESCAPES} for role in roles]
    (chat.folder / f"x{ESCAPES}").write_text(json.dumps(messages))
    chat.enter(f"/load x{TAB}", then="Loaded 3")
    chat.enter("/system", then="owned")
    chat.type(UP * 2)
    chat.wait(lambda: "owned" in chat.line)
    chat.type(CTRL_C)
    chat.enter("/system -", then="no system prompt")
    assert "\\x1b]0;owned\\x07\\x1b[2J\\x9b2J" in chat.text
    assert not re.search(rb"\x1b\]0;|\x1b\[2J|\xc2\x9b", chat.received)
    assert chat.screen.title == ""


def test_nothing_typed_stays_on_disk_unasked(chat):
    chat.enter("a secret", then="Answer:")
    folders = chat.folder, cache_folder()
    files = [each for folder in folders for each in folder.rglob("*") if each.is_file()]
    assert not [e for e in files if e.stat().st_size < 10**6 and b"a secret" in e.read_bytes()]


def test_a_history_file_and_a_chat_through_tee(llama, tmp_path):
    (tmp_path / "h").write_text('{"format": "offload.history", "version": 1}\n"Earlier"\n')
    line = shlex.join(map(str, command(llama, "--history", "h"))) + " | tee log"
    with Chat("sh", "-c", line, folder=tmp_path) as chat:
        chat.idle()
        chat.type(UP)
        chat.wait(">>> Earlier")
        chat.enter(" on", then="Answer:")
        chat.type(CTRL_D)
        assert chat.finish() == 0
        assert (chat.modes, chat.marks_pastes, chat.screen.title) == (chat.first_modes, False, "")
    assert (tmp_path / "h").read_text().endswith('"Earlier"\n"Earlier on"\n')
    assert re.fullmatch(r"\\x1b\S+\.{59}\n", (tmp_path / "log").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("is_answering", [False, True])
def test_sigterm_restores_the_terminal(llama, tmp_path, is_answering):
    with Chat(*command(llama), folder=tmp_path) as chat:
        chat.idle()
        if is_answering:
            chat.type(f"Hi{ENTER}")
            chat.wait(lambda: chat.line.endswith(".."))
        chat.process.terminate()
        assert chat.finish() == 128 + signal.SIGTERM
        assert (chat.modes, chat.marks_pastes) == (chat.first_modes, False)
        assert "Traceback" not in chat.text


@pytest.mark.slow
def test_a_dumb_terminal_gets_plain_lines(llama, tmp_path):
    with Chat(*command(llama), folder=tmp_path, TERM="dumb") as chat:
        chat.wait(">>>")
        chat.type(f"half{CTRL_C}")
        chat.wait(lambda: chat.text.count(">>>") == 2)
        chat.type(f"Hi{ENTER}/save a{ENTER}/exit{ENTER}")
        assert (chat.finish(), b"\x1b" in chat.received) == (0, False)
    assert json.loads((tmp_path / "a").read_text())["messages"][0]["content"] == "Hi"
