"""Keeps a drafter that nobody asked for from failing an answer."""

from collections.abc import Callable, Sequence
from typing import Any

from offload.base.errors import BudgetError, one_line
from offload.decoding.speculation.drafter import Drafter, TreeRequest
from offload.decoding.speculation.tree import Node


class DraftFailedError(Exception):
    """The answer must go on without the draft. The message is the reason."""


class UnaskedDrafter:
    """Holds a drafter's error back until the next `grow`, where the speculator can stop cleanly.
    The next answer tries the drafter again."""

    def __init__(self, drafter: Drafter) -> None:
        self.name, self._drafter = drafter.name, drafter
        self._has_failed = False  # in this answer
        self._reason = ""  # It stays the first one, so that it is said once.

    def begin(self, prompt: list[int]) -> None:
        self._has_failed = False
        self._attempt(self._drafter.begin, prompt)

    def append(self, token: int) -> None:
        self._attempt(self._drafter.append, token)

    def grow(self, root: Node, request: TreeRequest) -> None:
        try:
            if not self._has_failed:
                self._drafter.grow(root, request)
                return
        except BudgetError:  # That is no fault of the drafter's, and the speculator expects it.
            raise
        except Exception as error:
            self._note(error)
        raise DraftFailedError(self._reason)

    def note_pass(self, nodes: Sequence[Node]) -> None:
        self._attempt(self._drafter.note_pass, nodes)

    def forget(self) -> None:
        self._drafter.forget()

    def _attempt(self, method: Callable[[Any], None], argument: Any) -> None:
        try:
            if not self._has_failed:
                method(argument)
        except Exception as error:
            self._note(error)

    def _note(self, error: Exception) -> None:
        self._has_failed = True
        reason = f"the head failed ({type(error).__name__}: {one_line(error).rstrip('.')})"
        self._reason = self._reason or reason
