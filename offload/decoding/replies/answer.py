"""One answer in a batch: it chooses its tokens, and sends out what they say."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from offload.decoding.batching.request import Ending, Token
from offload.decoding.detokenizing import Detokenizer
from offload.decoding.replies.calls import read_json
from offload.decoding.replies.choosing import Chooser
from offload.decoding.replies.grammar import Grammar
from offload.decoding.replies.markup import Markup, Text, cut_at


class Update(NamedTuple):
    text: Text
    tokens: list[Token]  # since the last one
    ending: Ending | None = None


class Limits(NamedTuple):
    ends: Collection[int]
    stops: Sequence[str] = ()  # which count in the answer, and not in its reasoning
    grammar: Grammar | None = None
    is_call: bool = False  # the grammar's JSON is a tool call
    has_one_call: bool = False


class Answer:
    def __init__(
        self,
        tokenizer: Any,
        chooser: Chooser,
        markup: Markup,
        limits: Limits,
        send: Callable[[Update], object],
        after: Sequence[int] = (),
    ) -> None:
        """Its text goes on from the tokens that it comes `after`."""
        self._chooser, self._markup, self._limits, self._send = chooser, markup, limits, send
        self.temperature = chooser.temperature
        self._detokenizer = Detokenizer(tokenizer, self._read, markup.tokens, after)
        self._text, self._tokens = Text(), list[Token]()
        self._held = ""  # it may become a stop string, or is a call's JSON
        self._has_stopped = self._is_json = False

    def choose(self, ids: list[int], logits: torch.Tensor) -> Token:
        grammar = self._limits.grammar
        allowed = grammar.allowed(self._markup, not self._limits.is_call) if grammar else None
        return self._chooser.choose(ids, logits, allowed)

    def accept(self, token: Token) -> bool:
        if token.id in self._limits.ends:
            return False
        grammar = self._limits.grammar
        if grammar and grammar.take(token.id) and not self._is_json:
            self._take(self._markup.finish(is_whole=True))
            self._is_json = True
        self._tokens.append(token)
        self._detokenizer.add([token.id])
        if self._text:
            self._flush()
        return not (self._has_stopped or (grammar and grammar.is_complete))

    def end(self, ending: Ending) -> None:
        if ending.reason not in ("cancelled", "error"):
            self._detokenizer.end()
            self._take(self._markup.finish(ending.reason == "stop"))
            with suppress(ValueError, RecursionError):
                if self._limits.is_call and self._is_json:
                    self._text.calls += read_json(self._held, {})
                    self._held = ""
            self._text.content += self._held
        self._flush(ending._replace(reason="stop") if self._has_stopped else ending)

    def _read(self, text: str) -> None:
        self._take(Text(content=text) if self._is_json else self._markup.feed(text))

    def _take(self, text: Text) -> None:
        limits = self._limits
        if self._has_stopped:
            return
        if limits.is_call and self._is_json:
            self._held, text.content = self._held + text.content, ""
        elif limits.stops:
            text.content, stop, rest = cut_at(self._held + text.content, limits.stops)
            self._held, self._has_stopped = "" if stop else rest, bool(stop)
        if limits.has_one_call and text.calls:
            text.calls, self._has_stopped = text.calls[:1], True
            text.content, self._held = text.content + self._held, ""
        self._text.add(text)

    def _flush(self, ending: Ending | None = None) -> None:
        update, self._text, self._tokens = Update(self._text, self._tokens, ending), Text(), []
        self._send(update)
