"""Turns tokens into text as they are generated."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from offload.chat.tokenizing import special_tokens

_BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_MOST_WAITING = 8  # tokens to wait for the rest of a character, which has at most four bytes
_MOST_BROKEN = 64  # tokens kept after a bad byte, which in some decoders spoils later ones
_MOST_BLANKS = 4  # trailing characters that a later token can change, as in "it ' s"


class Detokenizer:
    """A streamer that decodes only the last few tokens, where transformers' decodes a whole line. A
    token's text can depend on its neighbours, so a trailing space waits for the next token."""

    def __init__(
        self,
        tokenizer: Any,
        on_text: Callable[[str], object],
        kept: Collection[str] = (),
        after: Sequence[int] = (),
    ) -> None:
        """Special tokens other than `kept` are left out. The text continues the tokens `after`."""
        self._tokenizer, self._on_text = tokenizer, on_text
        self._hidden = {id for id, text in special_tokens(tokenizer).items() if text not in kept}
        self._ids = [each for each in after[-_MOST_WAITING:] if each not in self._hidden]
        while self._decode(self._ids).startswith(_UNFINISHED):  # within a character
            del self._ids[0]
        self._shown = len(self._decode(self._ids))  # characters of their text already sent
        self._waiting = 0

    def put(self, tokens: Any) -> None:
        self.add(tokens.flatten().tolist())

    def add(self, ids: Sequence[int]) -> None:
        self._ids += [each for each in ids if each not in self._hidden]
        text = self._decode(self._ids)
        self._waiting = self._waiting + 1 if text.endswith(_UNFINISHED) else 0
        settled = text.rstrip(_UNFINISHED + " '") if self._waiting < _MOST_WAITING else text[:-3]
        self._show(settled if self._waiting else max(settled, text[:-_MOST_BLANKS], key=len))
        if len(self._ids) > 2 * _CONTEXT_TOKENS and not 0 < self._waiting < _MOST_BROKEN:
            self._drop_shown(text)

    def end(self) -> None:
        self._show(self._decode(self._ids))
        self._ids, self._shown = [], 0

    def _drop_shown(self, text: str) -> None:
        """Keeps the fewest recent tokens that decode to the same text without the earlier ones."""
        unshown = len(text) - self._shown
        for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS):
            recent = self._ids[-count:]
            tail = self._decode(recent)
            if 0 <= unshown < len(tail) and text.endswith(tail):
                self._ids, self._shown = recent, len(tail) - unshown
                return

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def _show(self, text: str) -> None:
        if new := text[self._shown :]:
            self._shown = len(text)
            self._on_text(new)


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Returns a token's bytes as it reads within a text. They may be part of a character."""
    anchor = _anchor(tokenizer)
    text = tokenizer.decode([*anchor, token], clean_up_tokenization_spaces=False)
    text = text.removeprefix(tokenizer.decode(anchor))
    if _UNFINISHED in text and (name := tokenizer.convert_ids_to_tokens(token)):
        if found := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(found[1])
        if all(each in _BYTES for each in name):
            return bytes(_BYTES[each] for each in name)
    return str(text).encode()


@lru_cache(maxsize=2)
def _anchor(tokenizer: Any) -> list[int]:
    return list(tokenizer.encode("a", add_special_tokens=False))
