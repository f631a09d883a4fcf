"""Takes turns with the user until the input ends."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from offload.base.errors import BudgetError, UsageError
from offload.cli.answering import valid_text
from offload.cli.chat.commands import Chat
from offload.cli.chat.history import HistoryFile
from offload.cli.chat.keyboard import Keyboard
from offload.cli.chat.syntax import Call, parse
from offload.cli.output import note, spelled_out
from offload.cli.responder import Responder


def hold_chat(
    load: Callable[[], Responder],
    model_name: str,
    first_question: str | None,
    history_file: HistoryFile | None,
) -> None:
    """Opens the keyboard before it loads the model, so that the plan counts the editor's memory."""
    with _open_keyboard(history_file) as keyboard:
        _take_turns(Chat(load(), keyboard, model_name), keyboard, first_question)


def _open_keyboard(history_file: HistoryFile | None) -> AbstractContextManager[Keyboard]:
    """Returns a context with the best way to read entries that the streams allow."""
    screen = next((each for each in (sys.stderr, sys.stdout) if each.isatty()), None)
    can_draw = os.environ.get("TERM", "").lower() not in ("dumb", "unknown")
    if not (sys.stdin.isatty() and screen and can_draw):
        if history_file:
            raise UsageError("--history needs a terminal that can edit a line.")
        return nullcontext(Keyboard(is_typed=sys.stdin.isatty()))
    from offload.cli.chat.editor import editing_on

    return editing_on(screen, history_file)


def _take_turns(chat: Chat, keyboard: Keyboard, first_question: str | None) -> None:
    """An error or Ctrl-C ends a piped chat, whose later lines would count on the failed one."""
    while not chat.has_ended:
        try:
            question, first_question = first_question, None
            entry = question or parse(valid_text(keyboard.read()))
            if not entry:
                continue
            if isinstance(entry, Call):
                chat.run(entry)
            else:
                chat.ask(entry)
        except EOFError:
            return
        except (KeyboardInterrupt, UsageError, BudgetError) as error:
            if not keyboard.is_typed:
                raise
            if not isinstance(error, KeyboardInterrupt):
                note(spelled_out(f"error: {error}"))
        if keyboard.is_typed and not chat.has_ended:
            note("")
