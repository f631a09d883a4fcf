"""One answer in a batch: it chooses its tokens, and sends out what they say."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import torch

from offload.chat.messages import Delta, ToolCall
from offload.chat.reply_stream import ReplyStream
from offload.decoding.batching.request import Ending, Token
from offload.decoding.batching.reservations import Reservation
from offload.decoding.replies.choosing import Sampler
from offload.decoding.replies.grammar import Grammar

_TEXT_BYTES = 200  # A token's id and text are held until its request ends.
_UPDATE_BYTES = 800  # A token is also held in an update, until that has been sent.
_PAIR_BYTES = 140  # An update holds this for each alternative that has a log-probability.


class Update(NamedTuple):
    """The part of an answer that is new since the last update."""

    delta: Delta
    tokens: list[Token]
    ending: Ending | None = None
    stop: str | None = None  # the request's stop string, if that is what ended the answer

    @property
    def nbytes(self) -> int:
        """The bytes that its receiver returns to the request's reservation once it is sent."""
        return sum(map(_unsent_bytes, self.tokens))


def _unsent_bytes(token: Token) -> int:
    return _UPDATE_BYTES + _PAIR_BYTES * len(token.likeliest)


class CallConstraints(NamedTuple):
    """What a request demands of its answer's tool calls."""

    is_call: bool = False  # whether the grammar's JSON is a forced tool call
    has_one_call: bool = False  # whether the answer ends with its first call


@dataclass(eq=False)
class Answer:
    """The `Answerer` of one sequence. It passes an `Update` to `send` when there is new text."""

    sampler: Sampler
    stream: ReplyStream
    grammar: Grammar | None
    calls: CallConstraints
    send: Callable[[Update], object]
    memory: Reservation

    def __post_init__(self) -> None:
        self.temperature = self.sampler.temperature
        self._delta, self._tokens = Delta(), list[Token]()
        self._forced_call = ""  # the JSON of a forced call so far
        self._has_called = self._is_json = False

    def score(self, ids: list[int], logits: torch.Tensor) -> None:
        """Sends out tokens of the prompt, with the log-probabilities that these rows give them."""
        for each, row in zip(ids, logits, strict=True):
            token = self.sampler.scored(Token(each), row)
            self.memory.charge(_unsent_bytes(token))
            self._tokens.append(token)
        self._flush()

    def choose(self, ids: list[int], logits: torch.Tensor) -> Token:
        grammar, may_call = self.grammar, not self.calls.is_call
        allowed = grammar.allowed(self.stream.reader, may_call) if grammar else None
        return self.sampler.choose(ids, logits, allowed)

    def accept(self, token: Token) -> bool:
        if self.stream.ends_at(token.id):
            return False
        grammar = self.grammar
        if grammar and grammar.take(token.id) and not self._is_json:
            self.stream.end_markup(keeps_stops=not self.calls.is_call)
            self._is_json = True
        self.memory.charge(_TEXT_BYTES + _unsent_bytes(token))
        self._tokens.append(token)
        self._take(self.stream.add(token.id))
        if self._delta:
            self._flush()
        return not (self._has_stopped or (grammar and grammar.is_complete))

    def count_allowed(self, draft: list[int]) -> int:
        ends = self.stream.end_tokens
        draft = list(takewhile(lambda token: token not in ends, draft))
        return self.grammar.count_allowed(self.stream.reader, draft) if self.grammar else len(draft)

    def end(self, ending: Ending) -> None:
        if self.grammar:
            self.grammar.close()
        if ending.reason not in ("cancelled", "error"):
            self._take(self.stream.finish(ending.reason == "stop"))
            self._take_forced_call()
        self._flush(ending._replace(reason="stop") if self._has_stopped else ending)

    @property
    def _has_stopped(self) -> bool:
        return self.stream.has_stopped or (self.calls.has_one_call and self._has_called)

    def _take(self, delta: Delta) -> None:
        if self.calls.has_one_call:
            delta.calls = [] if self._has_called else delta.calls[:1]
            self._has_called |= bool(delta.calls)
        if self.calls.is_call and self._is_json:
            self._forced_call, delta.content = self._forced_call + delta.content, ""
        self._delta.add(delta)

    def _take_forced_call(self) -> None:
        """Adds the forced call to the delta. One that a limit cut short goes out as text."""
        try:
            call = json.loads(self._forced_call, strict=False)
            self._delta.calls.append(ToolCall.of(call["name"], call["arguments"]))
        except (ValueError, RecursionError):
            self._delta.content += self._forced_call

    def _flush(self, ending: Ending | None = None) -> None:
        update = Update(self._delta, self._tokens, ending, self.stream.stop)
        self._delta, self._tokens = Delta(), []
        self.send(update)
