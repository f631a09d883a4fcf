"""Text from tokens as they come."""

from collections.abc import Callable
from typing import Any

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_MOST_WAITING = 8  # a character has at most four bytes


class Detokenizer:
    """A streamer that decodes only the last few tokens, where transformers' decodes the whole line
    for each. A token's text can depend on its neighbours, so a last space waits for the next."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], object]) -> None:
        self._tokenizer, self._on_text = tokenizer, on_text
        self._ids: list[int] = []
        self._shown = 0  # characters of their text
        self._waiting = 0

    def put(self, tokens: Any) -> None:
        self._ids += tokens.flatten().tolist()
        text = self._decode(self._ids)
        self._waiting = self._waiting + 1 if text.endswith(_UNFINISHED) else 0
        settled = text.rstrip(_UNFINISHED + " '") if self._waiting < _MOST_WAITING else text[:-3]
        self._show(settled)
        if self._shown == len(text) and len(self._ids) > 2 * _CONTEXT_TOKENS:
            tail = self._decode(recent := self._ids[-_CONTEXT_TOKENS:])
            if tail.strip() and text.endswith(tail):
                self._ids, self._shown = recent, len(tail)

    def end(self) -> None:
        self._show(self._decode(self._ids))
        self._ids, self._shown = [], 0

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _show(self, text: str) -> None:
        if new := text[self._shown :]:
            self._shown = len(text)
            self._on_text(new)
