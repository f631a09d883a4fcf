"""Tokenizes a sample, and finds the tokens that the loss is on."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import NamedTuple

from offload.base.errors import UsageError
from offload.chat import probes
from offload.chat.dialect import Dialect
from offload.chat.loss_masks import ScoredText, score_chat
from offload.chat.template import ChatTemplate
from offload.chat.tokenizing import MARK, Span
from offload.training.data.rendered import Frame, without_markup
from offload.training.data.samples import Chat, Document, Pair, Sample, Tokenized

_SPARE_TOKENS = 64  # a cut in the text changes only the tokens near it
_CHARACTERS_PER_TOKEN = 16
_KEPT_FRAMES = 16

Tokens = tuple[list[int], list[Span]]  # the ids, and the characters of each


class Example(NamedTuple):
    """One training sequence: its tokens, and whether the loss is on each."""

    ids: list[int]
    is_scored: list[bool]


class Encoder:
    """Turns samples into examples with one chat template."""

    def __init__(
        self, template: ChatTemplate, length: int, is_raw: bool = False, rows: int | None = None
    ) -> None:
        """An example may be cut anywhere after `length` tokens, so the rest is not tokenized. With
        `is_raw`, nothing goes through the template. The model has `rows` embeddings."""
        self._template, self.length, self._is_raw, self._rows = template, length, is_raw, rows
        self.tokenizer, self._encoder = template.tokenizer, template.encoder
        self.end_tokens: set[int] = set()  # the end tokens that the examples so far teach
        self._frame = lru_cache(_KEPT_FRAMES)(self._make_frame)

    def encode(self, sample: Sample) -> list[Example]:
        """Returns a sample's examples: none if it teaches nothing, and several for some chats."""
        try:
            if isinstance(sample, Document):
                return self._document(sample)
            if isinstance(sample, Tokenized):
                return [self._checked(sample)]
            return self._pair(sample) if isinstance(sample, Pair) else self._chat(sample)
        except UsageError as error:
            raise UsageError(f"{sample.place}: {str(error).rstrip('.')}.") from None

    @cached_property
    def _usual_ends(self) -> set[int]:
        return self._template.usual_end_tokens

    @cached_property
    def _usual_frame(self) -> Frame | None:
        with suppress(UsageError):  # Plain text needs no template.
            return self._frame(self._template.dialect())
        return None

    @cached_property
    def _vocabulary(self) -> int:
        """The number of ids that both the tokenizer and the model have."""
        known = max(self.tokenizer.get_vocab().values()) + 1
        return min(known, self._rows or known)

    def _checked(self, sample: Tokenized) -> Example:
        if outside := [each for each in sample.ids if not 0 <= each < self._vocabulary]:
            raise UsageError(
                f"its input_ids has {outside[0]}, and this model's tokens go from 0 to "
                f"{self._vocabulary - 1}. Tokenize the rows with this model's tokenizer"
            )
        return self._noting_ends(Example(sample.ids, sample.is_scored))

    def _noting_ends(self, example: Example) -> Example:
        self.end_tokens |= self._usual_ends.intersection(compress(*example))
        return example

    def _make_frame(self, dialect: Dialect) -> Frame:
        return Frame(dialect, self.tokenizer.bos_token or "")

    def _document(self, document: Document) -> list[Example]:
        if not document.text.strip():
            return []
        if document.continues:
            ids = self.tokenizer(document.text, add_special_tokens=False, verbose=False).input_ids
        else:
            ids = self._whole_text(document.text).ids
        return [Example(ids, [True] * len(ids))]

    def _whole_text(self, text: str) -> Example:
        end = self.tokenizer.eos_token_id
        if (frame := self._usual_frame) and frame.is_around(text):
            return self._ended(frame.with_start(text), 0, end, adds_start=False)
        return self._plain(text, 0, end)

    def _pair(self, pair: Pair) -> list[Example]:
        if not pair.completion.strip():
            return []
        end = self.tokenizer.eos_token_id
        if self._is_raw or not self._template.exists:
            if self._is_raw and pair.tools:
                raise UsageError("it has tools, which only a chat template writes. Leave out --raw")
            prompt = pair.plain_prompt()
            return [self._plain(prompt + pair.completion, len(prompt), end)]
        dialect = self._template.dialect(False, pair.variables)
        frame = self._frame(dialect)
        if not frame.is_around(pair.prompt, pair.completion):
            return self._chat(pair.as_chat())
        if pair.system or pair.history or pair.tools:
            raise UsageError(
                "its prompt has already been through the chat template, so its system, history "
                "and tools cannot be added. Remove them, or give the prompt as plain text"
            )
        prompt = frame.with_start(pair.prompt)
        if (asked := frame.unanswered(prompt, pair.completion)) is not None:
            return [self._answer_after(asked, pair, dialect)]
        prompt = frame.with_last_space(prompt, pair.completion)
        end = dialect.control_tokens.get(dialect.format.turns.answer_end or "", end)
        return [self._ended(prompt + pair.completion, len(prompt), end, adds_start=False)]

    def _answer_after(self, asked: str, pair: Pair, dialect: Dialect) -> Example:
        """Goes on from the user's last word with what the template writes after any question."""
        chat = without_markup(replace(pair, prompt=probes.USER).as_chat(), dialect)
        texts = score_chat(self._template, chat.messages, chat.is_scored, (), chat.variables)
        if not texts:
            return Example([], [])
        (own,) = texts
        cut = own.text.rindex(probes.USER, 0, own.spans[0][0]) + len(probes.USER)
        spans = [(a - cut + len(asked), b - cut + len(asked)) for a, b in own.spans]
        return self._rendered(ScoredText(asked + own.text[cut:], spans, own.end_tokens))

    def _chat(self, chat: Chat) -> list[Example]:
        if self._is_raw:
            raise UsageError("it is a chat, which needs the chat template. Leave out --raw")
        if not self._template.exists:
            raise UsageError(
                "it is a chat, and this model has no chat template. Give it one with "
                "--chat-template, or use an instruct model"
            )
        dialect = self._template.dialect(bool(chat.tools), chat.variables)
        frame = self._frame(dialect)
        if any(e["role"] == "user" and frame.is_around(e["content"]) for e in chat.messages):
            raise UsageError(
                "a message has already been through the chat template. Give such a row as text, "
                "or as prompt and completion"
            )
        chat = without_markup(chat, dialect)
        tools, is_passed = chat.tools or (), self._length_check()
        texts = score_chat(
            self._template, chat.messages, chat.is_scored, tools, chat.variables, is_passed
        )
        return [self._rendered(each) for each in texts]

    def _length_check(self) -> Callable[[str], bool]:
        """Returns a test of whether a chat's growing prompts pass the length. It tokenizes few."""
        characters = 2 * self.length  # A shorter text is taken to fit, which can only cost time.

        def is_passed(text: str) -> bool:
            nonlocal characters
            if len(text) <= characters:
                return False
            count = len(self._tokenize(text, self._encoder.locate_rendered)[0])
            if count > self.length:
                return True
            characters = len(text) * self.length // max(count, 1)
            return False

        return is_passed

    def _plain(self, text: str, start: int, end_token: int | None) -> Example:
        """Tokenizes text that has no template, which starts as the tokenizer starts any text."""
        own = self._encoder.from_start(text)
        start = max(0, start - len(text) + len(own))
        return self._ended(own, start, end_token, self._encoder.lacks_start(own))

    def _ended(self, text: str, start: int, end_token: int | None, adds_start: bool) -> Example:
        """Scores the text from the character `start`, and adds the end token if it has none."""
        ids, places = self._tokenize(text, lambda own: self._encoder.locate(own, adds_start))
        is_scored = overlapping(places, [(start, len(text))])
        ends = self._usual_ends
        words = (e for e in reversed(ids) if e in ends or self.tokenizer.decode([e]).strip())
        if next(words, None) not in ends and end_token is not None:
            ids, is_scored = [*ids, end_token], [*is_scored, True]
        return self._noting_ends(Example(ids, is_scored))

    def _rendered(self, scored: ScoredText) -> Example:
        self.end_tokens |= scored.end_tokens
        text, spans = scored.text, scored.spans
        ids, places = self._tokenize(text, self._encoder.locate_rendered)
        # At inference the prompt is tokenized alone, so no token may reach from it into the reply.
        cuts = [start for start, _ in spans if any(a < start < b for a, b in places)]
        if cuts:
            pieces = zip([0, *cuts], [*cuts, len(text)], strict=True)
            text = MARK.join(text[a:b] for a, b in pieces)
            spans = [(a + bisect_right(cuts, a), b + bisect_right(cuts, a)) for a, b in spans]
            ids, places = self._tokenize(text, self._encoder.locate_rendered)
        return Example(ids, overlapping(places, spans))

    def _tokenize(self, text: str, locate: Callable[[str], Tokens]) -> Tokens:
        """Tokenizes only the start of a long text, as each character takes hundreds of bytes."""
        enough = self.length + _SPARE_TOKENS
        most = _CHARACTERS_PER_TOKEN * enough
        while True:
            ids, places = locate(text[:most])
            if most >= len(text) or len(ids) > enough:
                return ids, places
            most *= 2


def overlapping(places: list[Span], spans: list[Span]) -> list[bool]:
    """Whether each token has a character within one of the spans."""
    return [any(a < stop and start < b for start, stop in spans) for a, b in places]
