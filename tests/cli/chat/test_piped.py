"""The chat's commands, with piped input."""

import json
import random
import signal
from contextlib import nullcontext

import pytest
import torch
import transformers
from support.commands import invoke, python

from offload.base.errors import UsageError
from offload.cli.chat import commands
from offload.cli.chat.keyboard import Keyboard
from offload.cli.chat.syntax import COMMANDS, Call, parse, parse_path
from offload.decoding import conversation

FLAGS = "--chat", "-n", 6, "--dtype", "float32", "--json"


@pytest.fixture
def chat(llama, tmp_path, monkeypatch):
    """Runs a chat in an empty folder, and returns its replies."""
    monkeypatch.chdir(tmp_path)

    def run(*lines, flags=(), error=None):
        stdin, on_sigterm = "\n".join(lines).encode(), signal.getsignal(signal.SIGTERM)
        outcome = invoke("run", llama, *FLAGS, *flags, stdin=stdin, handles_signals=True)
        signal.signal(signal.SIGTERM, on_sigterm)
        assert outcome.status == (1 if error else 0), outcome.err
        assert not error or error in outcome.err
        return [json.loads(line) for line in outcome.out.splitlines()]

    return run


@pytest.fixture(scope="module")
def expected(llama, reference):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)

    def answer(prompt):
        ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])
        return reference.generate(ids, max_new_tokens=6)[0, ids.shape[1] :].tolist()

    return answer


def saved(name):
    with open(name) as file:
        return [(each["role"], each["content"]) for each in json.load(file)["messages"]]


@pytest.mark.parametrize(
    ("entry", "meaning"),
    [
        (" /HELP ", Call("help", "")),
        ("/quit", Call("exit", "")),
        ("/system Be\nbrief", Call("system", "Be\nbrief")),
        ("//no_think Why?", "/no_think Why?"),
        ("/usr/bin holds what?", "/usr/bin holds what?"),
        ("// a comment", "// a comment"),
        ("/* a comment */", "/* a comment */"),
        ("\n\n  a\n  b\n", "  a\n  b"),
    ],
)
def test_commands_are_told_from_messages(entry, meaning):
    assert parse(entry) == meaning


@pytest.mark.parametrize("entry", ["/", "/hlep", "/help.", "/reset now", "/load", "/été"])
def test_a_bad_command_is_no_message(entry):
    with pytest.raises(UsageError):
        parse(entry)


def test_any_text_can_be_sent():
    def sends(entry, text):
        try:
            return parse(entry) == text
        except UsageError:
            return False

    draw = random.Random(0)
    for _ in range(3000):
        text = "".join(draw.choices(["/", "/", " ", "*", "?", "help", "x", "!"], k=4)).strip()
        assert sends(text, text) or sends(f"/{text}", text), text


@pytest.mark.parametrize("argument", ["a b's", '"a b\'s"', "a\\ b\\'s"])
def test_a_name_as_it_is_typed_or_dropped(argument):
    assert str(parse_path(argument)) == "a b's"


def test_system_retry_and_undo_change_what_the_model_reads(chat, expected):
    lines = "/system S", "One", "Two", "/undo", "/system -", "/retry", "/undo", "//x", "/exit", "No"
    one, _, again, slash = chat(*lines)
    assert one["token_ids"] == expected("[system]S[user]One[assistant]")
    assert again["token_ids"] == expected("[user]One[assistant]")
    assert slash["token_ids"] == expected("[user]/x[assistant]")


def test_a_retry_reuses_the_cache_and_draws_anew_under_a_seed(chat):
    def texts():
        replies = chat("One", "/retry", "/retry 0", flags=("--seed", 1, "--temp", 2))
        assert replies[1]["cached_tokens"] == replies[1]["prompt_tokens"] - 1
        return [tuple(each["token_ids"]) for each in replies]

    assert len(set(first := texts())) == 3
    assert texts() == first


def test_a_loaded_chat_goes_on_as_the_saved_one_did(chat):
    first, second = chat("One", "/save a b", "Two", flags=("--system", "S"))
    assert saved("a b") == [("system", "S"), ("user", "One"), ("assistant", first["text"])]
    [resumed] = chat("/load a b", "Two", "/save", flags=("--system", "Other"))
    assert resumed["token_ids"] == second["token_ids"]
    assert len(saved("a b")) == 5


def test_a_long_list_loses_only_the_turns_that_do_not_fit(chat, expected, tmp_path):
    pairs = [(role, f"{n:03}") for n in range(200) for role in ("user", "assistant")][:-1]
    (tmp_path / "list").write_text(json.dumps([{"role": a, "content": b} for a, b in pairs]))
    [reply] = chat("/load list", "/retry", "/save whole", flags=("-c", 60, "--system", "S"))
    prompt = "[system]S[user]198[assistant]198[user]199[assistant]"
    assert (reply["prompt_tokens"], reply["token_ids"]) == (len(prompt), expected(prompt))
    assert saved("whole")[1:-1] == pairs


def test_no_other_file_is_overwritten(chat, tmp_path):
    text = '[{"role": "user", "content": "Hi"}]'
    (tmp_path / "mine").write_text(text)
    chat("/load mine", "/save mine", error="mine exists")
    assert (tmp_path / "mine").read_text() == text
    chat("One", "/save! mine", "/save mine", "/reset", "/save mine", error="mine exists")
    assert len(saved("mine")) == 2


def test_a_file_that_another_has_changed_is_not_overwritten(chat, tmp_path, monkeypatch):
    monkeypatch.setattr(commands.Chat, "_help", lambda _: (tmp_path / "a").write_text("theirs"))
    chat("/save a", "/help", "/save", error="a has changed")
    assert (tmp_path / "a").read_text() == "theirs"


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("/svae x", "Did you mean /save?"),
        ("/retry", "no question"),
        ("/retry nan", "takes a temperature"),
        ("/load absent", "Cannot read absent"),
        (f"/system {'x' * 2000}", "the context holds"),
    ],
    ids=lambda each: each[:12],
)
def test_a_bad_command_ends_a_piped_chat_unanswered(chat, line, error):
    assert chat(line, "One", error=error) == []


@pytest.mark.parametrize("uses_batcher", [False, True])
@pytest.mark.parametrize("presses", [1, 2])
def test_a_stopped_answer_keeps_its_question(chat, expected, monkeypatch, uses_batcher, presses):
    def put(streamer, tokens, put=conversation._Streamer.put):
        put(streamer, tokens)
        while len(streamer.token_ids) == 3 and left:
            left.pop()
            signal.raise_signal(signal.SIGINT)

    left, keyboard = [None] * presses, nullcontext(Keyboard(is_typed=True))
    monkeypatch.setattr(conversation._Streamer, "put", put)
    monkeypatch.setattr(conversation, "forgets_its_past", lambda _: uses_batcher)
    monkeypatch.setattr("offload.cli.chat.loop._open_keyboard", lambda _: keyboard)
    question = "One" * 100
    *stopped, second = chat(question, "/save a", "Two")
    (_, kept), (_, start) = saved("a")
    assert (kept, 3 <= len(start) <= 4) == (question, True)
    history = f"[user]{question}[assistant]{start}"
    assert second["token_ids"] == expected(f"{history}[user]Two[assistant]")
    if presses == 1:
        assert stopped[0]["finish_reason"] == "cancelled"
        assert second["cached_tokens"] >= 256


def test_help_lists_every_command(llama):
    shown = invoke("run", llama, "--chat", stdin=b"/help").err
    assert all(f"  /{name} " in shown for name in COMMANDS)


def test_a_history_needs_a_terminal(chat, tmp_path):
    chat("One", flags=("--history", "h"), error="typed in a terminal")
    assert not (tmp_path / "h").exists()


def test_only_the_editor_imports_prompt_toolkit():
    code = "import sys, offload.cli.main, offload.cli.chat.loop; print(*sys.modules)"
    modules = python("-c", code).out.split()
    assert ("offload.cli.chat.commands" in modules, "prompt_toolkit" in modules) == (True, False)
