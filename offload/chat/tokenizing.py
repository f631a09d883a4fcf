"""Tokenizes text, and keeps a user's text from becoming the template's control tokens.

A control token is one that gives a chat its structure, such as `<|im_start|>`. Where a user's text
spells one, `escape` puts a mark inside it. The mark passes through the template, and `encode` then
tokenizes the two sides apart, so that they can only become ordinary tokens.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, lru_cache
from typing import Any

from offload.base.errors import UsageError

MARK = "\ufdd0"  # Unicode keeps this noncharacter for a program's own use.
# A template that writes a value as JSON or as Python's repr spells the mark as an escape.
_ESCAPED_MARK = r"\ufdd0"
_MARKS = re.compile(f"{MARK}|{re.escape(_ESCAPED_MARK)}")
_SLICE_CHARACTERS = 4000
# While a tokenizer works, it takes up to this many bytes for each byte of text and each token.
_BYTE_BYTES, _TOKEN_BYTES = 130, 330
_MOST_SKIPPED = 64  # characters of white space before a token

Span = tuple[int, int]
Borrow = Callable[[int, str], AbstractContextManager[None]]


class TooLongError(UsageError):
    """A prompt does not fit in the model's context."""

    @classmethod
    def of(cls, tokens: object, context: int) -> "TooLongError":
        return cls(
            f"The prompt has {tokens} tokens, and the context holds {context}, answer included. "
            "Shorten it."
        )


class UnsupportedError(UsageError):
    """The model's tokens or template cannot do what a request's `parameter` asks for."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(message)
        self.parameter = parameter


@lru_cache(maxsize=2)
def special_tokens(tokenizer: Any) -> dict[int, str]:
    """Returns the text of each special token, by its id."""
    added = tokenizer.added_tokens_decoder.items()
    named = zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False)
    return {token_id: token.content for token_id, token in added if token.special} | dict(named)


def control_tokens(tokenizer: Any, template: str) -> dict[str, int]:
    """Returns the ids, by text, of the special tokens and the added ones that the template uses."""
    found = {text: token_id for token_id, text in special_tokens(tokenizer).items()}
    for token_id, token in tokenizer.added_tokens_decoder.items():
        if re.search(r"[^\w\s]", token.content) and token.content in template:
            found[token.content] = token_id
    return {text: token_id for text, token_id in found.items() if len(text.strip()) > 1}


class Escaper:
    """Marks every spelling of the given tokens, of which there can be thousands."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = {*tokens, _ESCAPED_MARK}
        self._lengths = sorted({len(each) for each in self._tokens})
        starts = {f"{re.escape(each[0])}(?={re.escape(each[1])})" for each in self._tokens}
        self._starts = re.compile("|".join(sorted(starts)))

    def escape(self, value: Any) -> Any:
        """Returns a copy of a JSON value in which every string and every key is escaped."""
        if isinstance(value, str):
            return self._starts.sub(self._marked, value)
        if isinstance(value, list):
            return [self.escape(each) for each in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return value

    def _marked(self, found: re.Match[str]) -> str:
        text, start = found.string, found.start()
        if any(text[start : start + length] in self._tokens for length in self._lengths):
            return found[0] + MARK
        # What the template writes after this text could complete a token that it begins.
        if len(text) - start < 2 * self._lengths[-1]:
            rest = text[start:].rstrip()
            if any(each.startswith(rest) for each in self._tokens):
                return found[0] + MARK
        return found[0]


class TextEncoder:
    """Tokenizes plain text, and text that a template has rendered from escaped messages."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._borrow: Borrow | None = None

    @contextmanager
    def borrowing_from(self, borrow: Borrow) -> Iterator[None]:
        """Within this block, each call of the tokenizer runs inside `borrow(nbytes, purpose)`."""
        self._borrow = borrow
        try:
            yield
        finally:
            self._borrow = None

    def borrow(self, nbytes: int, purpose: str) -> AbstractContextManager[None]:
        """Takes memory for other work on a prompt from where the tokenizer's comes."""
        return self._borrow(nbytes, purpose) if self._borrow else nullcontext()

    def encode_plain(self, text: str, adds_special: bool = True) -> list[int]:
        """Adds the tokens that the tokenizer puts around a text, unless it has its start token."""
        if not adds_special:
            return self._encode(text)
        text = self.from_start(text)
        return self._encode(text, add_special_tokens=self.lacks_start(text))

    def encode_cut(self, text: str, most: int) -> list[int]:
        """Returns up to `most` tokens, among which are those that the tokenizer puts around."""
        return list(self._call(text, True, truncation=True, max_length=most)["input_ids"])

    def from_start(self, text: str) -> str:
        """Drops the white space before a text's own start token."""
        return text if self.lacks_start(text.lstrip()) else text.lstrip()

    def lacks_start(self, text: str) -> bool:
        start = self._tokenizer.bos_token
        return not (start and text.startswith(start))

    def encode_rendered(self, text: str, is_within: bool = False) -> list[int]:
        """A text that `is_within` another one is not tokenized as the start of a text is."""
        first, *others = _MARKS.split(text)
        ids = self.encode_within(first) if is_within else self._encode(first)
        for piece in others:
            ids += self.encode_within(piece)
        return ids

    def encode_within(self, piece: str) -> list[int]:
        """Returns the tokens of a piece from the middle of a text."""
        return self._continue(piece)[0]

    def locate(self, text: str, add_special_tokens: bool = False) -> tuple[list[int], list[Span]]:
        """Returns the tokens of a text, and the span of characters that each stands for."""
        if self._tokenizer.is_fast:
            found = self._call(text, add_special_tokens, return_offsets_mapping=True)
            return found["input_ids"], found["offset_mapping"]
        ids = self._encode(text, add_special_tokens)
        return ids, self._find_tokens(text, ids)

    def locate_rendered(self, text: str) -> tuple[list[int], list[Span]]:
        """Returns the tokens of `encode_rendered`, and the span of characters of each."""
        ids, spans, start = list[int](), list[Span](), 0
        for end, following in [*(e.span() for e in _MARKS.finditer(text)), (len(text), 0)]:
            piece = text[start:end]
            prefix = self._continue(piece)[1] if start else ""
            own, places = self.locate(prefix + piece)
            skipped = len(self._anchor_ids) if prefix else 0
            shift = start - len(prefix)
            ids += own[skipped:]
            spans += [(a + shift, b + shift) for a, b in places[skipped:]]
            start = following
        return ids, spans

    def refuse_far_too_long(self, text: str, context: int | None) -> None:
        """Counts in slices, since tokenizing megabytes at once takes more than many a budget."""
        if not context or len(text) <= _SLICE_CHARACTERS:
            return
        for count in itertools.accumulate(self._counts_of_slices(text)):
            if count > 2 * context:
                raise TooLongError.of(f"over {count}", context)

    def _counts_of_slices(self, text: str) -> Iterator[int]:
        for start in range(0, len(text), _SLICE_CHARACTERS):
            yield len(self._encode(text[start : start + _SLICE_CHARACTERS]))

    def _find_tokens(self, text: str, ids: list[int]) -> list[Span]:
        """Finds spans without offsets. A token whose text is not found gets the next character."""
        spans, start, skipped = [], 0, 0
        for token in ids:
            word = self._tokenizer.decode([token]).strip()
            window = len(word) + skipped + _MOST_SKIPPED
            if word and (place := text.find(word, start, start + window)) >= 0:
                spans.append((place, place + len(word)))
                start, skipped = place + len(word), 0
            else:
                spans.append((start, start + 1))
                skipped += 1
        return spans

    def _continue(self, piece: str) -> tuple[list[int], str]:
        """Returns the tokens of a piece from the middle of a text, and the prefix used for them.

        SentencePiece puts a space before a text. After a line break, it does not.
        """
        if anchor := self._anchor_ids:
            ids = self._encode("\n" + piece)
            if ids[: len(anchor)] == anchor:
                return ids[len(anchor) :], "\n"
        return self._encode(piece), ""

    @cached_property
    def _anchor_ids(self) -> list[int]:
        """The tokens of a line break, or none where the start of a text is like any other place."""
        anchor = self._encode("\n")
        return [] if self._encode("\na") == anchor + self._encode("a") else anchor

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._call(text, add_special_tokens)["input_ids"])

    def _call(self, text: str, add_special_tokens: bool = False, **options: int) -> Any:
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            message = "The prompt has half of a surrogate pair, which is not text."
            raise UsageError(message) from None
        with self._room_for(text, size):
            return self._tokenizer(
                text, add_special_tokens=add_special_tokens, verbose=False, **options
            )

    def _room_for(self, text: str, size: int) -> AbstractContextManager[None]:
        if not self._borrow:
            return nullcontext()
        is_long = len(text) > 2 * _SLICE_CHARACTERS
        tokens = sum(self._counts_of_slices(text)) if is_long else size
        return self._borrow(_BYTE_BYTES * size + _TOKEN_BYTES * tokens, "Tokenizing this prompt")
