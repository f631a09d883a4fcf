"""JSON values one at a time, from a text that is never held whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from offload.base.errors import UsageError
from offload.base.sizes import MB, format_size

MOST_VALUE_CHARACTERS = 1000 * MB
_LEAST_READ = 2**16
_LONGEST_WORD = 16  # a number, a constant or an escape that the buffer's end may have cut
_CONTENT = re.compile(r"[^\s,]")
_DECODER = json.JSONDecoder(strict=False)


class JsonStream:
    """Commas between values count as space."""

    def __init__(self, name: str, pieces: Iterator[str]) -> None:
        self._name, self._pieces = name, pieces
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """Goes to the next character that is not space. Gives none at the end."""
        while not (found := _CONTENT.search(self._text, self._at)):
            self._go_to(len(self._text))
            if not self._read():
                return ""
        self._go_to(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def take(self) -> Any:
        """The value that `peek` found."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._text) - _LONGEST_WORD
                line = self.line + self._text.count("\n", self._at, error.pos)
                if (is_near_end or error.msg.startswith("Unterminated")) and self._read():
                    continue
                raise UsageError(f"{self._name}, line {line}, is not JSON: {error.msg}.") from None
            except (ValueError, RecursionError):
                place = f"{self._name}, line {self.line}"
                raise UsageError(f"{place}, is nested too deeply, or has a huge number.") from None
            self._go_to(end)
            return value

    def _go_to(self, at: int) -> None:
        self.line += self._text.count("\n", self._at, at)
        self._at = at

    def _read(self) -> bool:
        """Doubles what is left of the buffer. False at the end."""
        parts = [self._text[self._at :]]
        if len(parts[0]) > MOST_VALUE_CHARACTERS:
            limit = format_size(MOST_VALUE_CHARACTERS)
            raise UsageError(f"{self._name}, line {self.line}, passes {limit}. Save it as JSONL.")
        wanted = max(_LEAST_READ, len(parts[0]))
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            wanted -= len(piece)
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1
