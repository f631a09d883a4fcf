"""Tells a command from a message, and lists the commands."""

import re
import shlex
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from offload.base.errors import UsageError

# A first word with a second slash is a path, and `/*` starts a comment. Both are for the model.
_COMMAND = re.compile(r"/([\w?][^\s/]*|$)(?:\s+(.*))?", re.DOTALL)
_DOUBLED_SLASH = re.compile(r"//+[\w?][^\s/]*(\s|$)")


class Command(NamedTuple):
    """A command as `/help` and the completions show it."""

    name: str
    argument: str  # Brackets mark one that may be left out.
    help: str

    @property
    def usage(self) -> str:
        return f"/{self.name} {self.argument}".rstrip()


COMMANDS = {
    each.name: each
    for each in (
        Command("help", "", "List the commands and the keys"),
        Command("system", "[TEXT]", "Show or set the system prompt; `-` removes it"),
        Command("image", "FILE", "Add a picture to the next question"),
        Command("retry", "[TEMPERATURE]", "Answer the last question again"),
        Command("undo", "", "Take back the last question and its answer"),
        Command("reset", "", "Start again, with the same system prompt"),
        Command("save", "[FILE]", "Save the chat; by default, where it was last saved"),
        Command("save!", "FILE", "Save the chat over a file that exists"),
        Command("load", "FILE", "Go on from a saved chat, or a list of messages"),
        Command("exit", "", "Leave"),
    )
}
_ALIASES = {"?": "help", "clear": "reset", "quit": "exit", "bye": "exit"}


class Call(NamedTuple):
    """A command that was entered."""

    name: str
    argument: str


def parse(entry: str) -> Call | str:
    """Returns the command that was entered, or else the message. A bad command is a UsageError."""
    text = entry.strip()
    if found := _COMMAND.fullmatch(text):
        return _call(found[1], found[2] or "")
    if _DOUBLED_SLASH.match(text) or (text and not text.strip("/")):
        return text[1:]
    if "\n" in text:  # The first line of pasted code keeps its indentation.
        return re.sub(r"\A\s*\n", "", entry).rstrip()
    return text


def _call(word: str, argument: str) -> Call:
    name = _ALIASES.get(word.lower(), word.lower())
    if not (command := COMMANDS.get(name)):
        close = get_close_matches(name, COMMANDS, 1, cutoff=0.7)
        advice = f"Did you mean /{close[0]}?" if close else "/help lists them."
        sending = f" To send it to the model, start with //{word[:40]}." if word else ""
        raise UsageError(f"There is no command /{word[:40]}. {advice}{sending}")
    if argument and not command.argument:
        raise UsageError(f"/{word} takes nothing after it.")
    if not argument and command.argument[:1].isalpha():
        raise UsageError(f"Write it as {command.usage}.")
    return Call(name, argument)


def parse_path(argument: str) -> Path:
    """Returns the file that is named. Spaces need no quotes, but a terminal adds quotes or
    backslashes to the name of a file that is dropped on it."""
    if "\n" in argument:
        raise UsageError("A file's name takes one line.")
    if argument[0] in "'\"" or "\\ " in argument:
        with suppress(ValueError):
            [argument] = shlex.split(argument)
    try:
        return Path(argument).expanduser()
    except RuntimeError:  # There is no such user.
        return Path(argument)
