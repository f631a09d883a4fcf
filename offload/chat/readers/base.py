"""The interface of a reader, and what the readers share."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Literal

from offload.chat.messages import Delta


class Phase(Enum):
    """The part of a reply that is being written. A grammar constrains only the answer."""

    OPEN = auto()  # Reasoning, the answer or a call may begin.
    BEFORE = auto()  # Reasoning or markup is under way, and must end before the answer.
    ANSWER = auto()
    CALL = auto()


class Reader:
    """Reads a reply that has no markup. However the text is cut into pieces, a reader's deltas
    add up to the same message."""

    tokens: frozenset[str] = frozenset()  # the special tokens that must be kept in its input

    @property
    def phase(self) -> Phase:
        return Phase.ANSWER

    @property
    def is_undecided(self) -> bool:
        """Whether it holds text back that may turn out to be markup or a call."""
        return False

    def openings(self, may_call: bool) -> list[str]:
        """Returns the markup with which something other than the answer's words may begin now."""
        return []

    def feed(self, text: str) -> Delta:
        return Delta(content=text)

    def finish(self, is_whole: bool) -> Delta:
        """Returns what was held back. The reply `is_whole` if the model ended it, not a limit."""
        return Delta()


class FieldWriter:
    """Passes on the stretches of one field, without the white space that borders on markup.

    The indentation of a stretch's first line stays, unless it is a single space.
    """

    def __init__(self, name: Literal["reasoning", "content"], keeps_indent: bool = False) -> None:
        """With `keeps_indent`, white space at the very start of the reply is kept."""
        self._name, self._is_at_border = name, not keeps_indent
        self._blanks: list[str] = []
        self.has_text = False

    def write(self, text: str, out: Delta) -> None:
        if self._is_at_border:
            self._blanks.append(text[: len(text) - len(text.lstrip())])
            if not (text := text.lstrip()):
                return
            indent = "".join(self._blanks).rpartition("\n")[2]
            self._blanks = ["\n\n" if self.has_text else "", "" if indent == " " else indent]
            self._is_at_border = False
        if words := text.rstrip():
            out.add(Delta(**{self._name: "".join([*self._blanks, words])}))  # type: ignore[arg-type]
            self._blanks, self.has_text = [], True
        self._blanks.append(text[len(words) :])

    def meet_markup(self) -> None:
        self._blanks, self._is_at_border = [], True

    def take_blanks(self) -> str:
        """Returns the white space that was held back in case markup followed."""
        blanks, self._blanks = "".join(self._blanks), []
        return "" if self._is_at_border else blanks


def cut_at(text: str, markers: Iterable[str]) -> tuple[str, str | None, str]:
    """Returns the text before the first marker, the marker, and the text after it.

    Without a marker, the last of these is the end of the text if that may yet become one.
    """
    markers = tuple(markers)
    if found := [(place, each) for each in markers if (place := text.find(each)) >= 0]:
        place, marker = min(found)
        return text[:place], marker, text[place + len(marker) :]
    for place in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(each.startswith(text[place:]) for each in markers):
            return text[:place], None, text[place:]
    return text, None, ""
