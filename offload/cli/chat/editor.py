"""The line editor of a chat in a terminal. Only this module imports prompt_toolkit."""

import re
import sys
import termios
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import (
    CompleteEvent,
    Completer,
    Completion,
    PathCompleter,
    get_common_complete_suffix,
)
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import Output, create_output

from offload.cli.chat.history import HistoryFile
from offload.cli.chat.keyboard import PROMPT, Keyboard
from offload.cli.chat.syntax import COMMANDS

_CONTINUATION = "... "
_INVITATION, _HOW_TO_LEAVE = "Send a message, or /help", "Ctrl-D or /exit leaves"


class Editor(Keyboard):
    """Takes entries of several lines, with editing, history and completion."""

    keys = (
        ("Enter", "Send. A paste is one message, however many lines it has"),
        ("Alt-Enter, Ctrl-J", "Start a new line, as does Enter after a backslash"),
        ("Up, Down, Ctrl-R", "Recall or search what you entered"),
        ("Tab", "Complete a command or a file's name"),
        ("Ctrl-C", "Clear the line, or stop the answer"),
        ("Ctrl-D", "Leave"),
    )

    def __init__(self, output: Output, history_file: HistoryFile | None) -> None:
        super().__init__(is_typed=True)
        self._output, self._history_file, self._hint = output, history_file, _INVITATION
        self._history = InMemoryHistory(history_file.entries() if history_file else None)
        self._session = PromptSession[str](
            FormattedText([("bold", PROMPT)]),
            multiline=True,
            prompt_continuation=lambda width, _, wraps: " " * width if wraps else _CONTINUATION,
            placeholder=self._placeholder,
            history=self._history,
            completer=_CommandCompleter(),
            complete_while_typing=Condition(lambda: get_app().current_buffer.text[:1] == "/"),
            key_bindings=self._bindings(),
            input_processors=[TabsProcessor(char1=" ", char2=" ")],
            enable_suspend=True,
            output=output,
        )

    def read(self) -> str:
        self._hint = _INVITATION
        try:
            entry = self._session.prompt()
        finally:
            _mark_pastes(self._output, True)  # prompt_toolkit turns that off.
        if self._history_file and entry.strip():
            self._history_file.add(entry)
        return entry

    def remember(self, entries: Sequence[str]) -> None:
        for entry in entries:
            self._history.append_string(entry)

    def _placeholder(self) -> FormattedText:
        return FormattedText([("ansibrightblack", "" if get_app().is_done else self._hint)])

    def _bindings(self) -> KeyBindings:
        bindings = KeyBindings()

        @bindings.add("enter", filter=~is_searching)
        def send(event: KeyPressEvent) -> None:
            buffer = event.current_buffer
            if (
                buffer.document.is_cursor_at_the_end
                and buffer.text.endswith("\\")
                and _typed(event)
            ):
                buffer.delete_before_cursor()
                buffer.insert_text("\n")
            else:
                buffer.validate_and_handle()

        @bindings.add("escape", "enter", filter=~is_searching)
        @bindings.add("c-j", filter=~is_searching)
        def start_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @bindings.add("tab", filter=~is_searching)
        def complete(event: KeyPressEvent) -> None:
            """Completes at once, where the library's own Tab would let later keys overtake it."""
            buffer = event.current_buffer
            if not buffer.text.startswith("/"):
                buffer.insert_text("\t")
                return
            document, state = buffer.document, buffer.complete_state
            found = list(buffer.completer.get_completions(document, CompleteEvent()))
            is_choosing = state is not None and state.complete_index is not None
            if not is_choosing and (common := get_common_complete_suffix(document, found)):
                buffer.insert_text(common)
            elif state:
                buffer.complete_next()
            else:
                buffer.start_completion()

        @bindings.add("c-c", filter=~is_searching)
        @bindings.add("<sigint>")
        def clear(event: KeyPressEvent) -> None:
            buffer = event.current_buffer
            self._hint = _INVITATION if buffer.text else _HOW_TO_LEAVE
            buffer.reset()

        return bindings


def _typed(event: KeyPressEvent) -> bool:
    """Whether the key before was a backslash. One that was pasted is part of the message."""
    return [press.key for press in event.previous_key_sequence] == ["\\"]


class _CommandCompleter(Completer):
    def __init__(self) -> None:
        self._paths = PathCompleter(expanduser=True)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        if not (found := re.fullmatch(r"/(\S*)(?: +(.*))?", document.text_before_cursor)):
            return
        name, argument = found.groups()
        if argument is None:
            for each in COMMANDS.values():
                if each.name.startswith(name):
                    text = f"{each.name} " if each.argument else each.name
                    yield Completion(text, -len(name), each.usage, display_meta=each.help)
        elif name in COMMANDS and "FILE" in COMMANDS[name].argument:
            for path in self._paths.get_completions(Document(argument), event):
                slash = "/" if path.display_text.endswith("/") else ""
                yield Completion(path.text + slash, path.start_position, path.display)


@contextmanager
def editing_on(screen: TextIO, history_file: HistoryFile | None) -> Iterator[Editor]:
    """Yields an editor that draws on `screen`. What is typed or pasted while the model loads or
    answers is not shown, and reaches the editor as it was typed."""
    keys, output = sys.stdin.fileno(), create_output(screen)
    before, quiet = termios.tcgetattr(keys), termios.tcgetattr(keys)
    quiet[0] &= ~termios.ICRNL
    quiet[3] &= ~(termios.ECHO | termios.ICANON)
    try:
        termios.tcsetattr(keys, termios.TCSANOW, quiet)
        _mark_pastes(output, True)
        yield Editor(output, history_file)
    finally:
        _mark_pastes(output, False)
        with suppress(termios.error):
            # What was typed for the model must not be left for the shell to run.
            termios.tcsetattr(keys, termios.TCSAFLUSH, before)


def _mark_pastes(output: Output, is_on: bool) -> None:
    """Has the terminal bracket what is pasted, so that its line breaks are not taken for Enter."""
    with suppress(OSError):  # The terminal may be gone.
        (output.enable_bracketed_paste if is_on else output.disable_bracketed_paste)()
        output.flush()
