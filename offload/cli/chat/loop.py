"""Takes turns with the user until the input ends."""

import contextlib
import sys

from offload.base.errors import BudgetError, UsageError
from offload.cli.answering import valid_text
from offload.cli.output import note, printable
from offload.cli.responder import Responder


def take_turns(responder: Responder) -> None:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Gives `input` editing and history.
        note("/reset starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    while True:
        try:
            text = valid_text(input(">>> " if is_typed and sys.stdout.isatty() else "")).strip()
        except EOFError:
            return
        if text in ("/exit", "/quit"):
            return
        try:
            if text == "/reset":
                responder.conversation.reset()
            elif text:
                responder.answer(text)
        except (KeyboardInterrupt, UsageError, BudgetError) as error:
            if not is_typed:
                raise
            is_stopped = isinstance(error, KeyboardInterrupt)
            note("\nStopped." if is_stopped else printable(f"error: {error}", sys.stderr))
