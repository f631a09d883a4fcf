"""Collects the updates of a job's choices. A subclass words them as one API does."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from offload.chat.detokenizing import token_bytes
from offload.chat.messages import Delta
from offload.decoding.batching.request import Ending, Token
from offload.decoding.replies.answer import Update
from offload.serving.errors import RequestError
from offload.serving.json_writing import Json, event
from offload.serving.protocol import Body
from offload.serving.service import Job

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Usage(NamedTuple):
    """The tokens of a request. The cached ones are a part of the prompt's."""

    prompt_tokens: int
    cached_tokens: int
    answer_tokens: int


@dataclass
class Choice:
    """All that one answer has said so far."""

    text: Delta = field(default_factory=Delta)
    tokens: list[Token] = field(default_factory=list)  # kept only for their log-probabilities
    ending: Ending | None = None
    stop: str | None = None  # the request's stop string that ended it


class Reply(ABC):
    """The response to one request, whole or as a stream of events."""

    def __init__(self, body: Body, job: Job, model: str, tokenizer: Any) -> None:
        self.body, self.job, self.model, self._tokenizer = body, job, model, tokenizer
        self._created = int(time.time())
        self._has_logprobs = body.likeliest is not None
        self._keeps_tokens = self._has_logprobs and not body.stream
        self._choices = [Choice() for _ in job.requests]

    @property
    def is_done(self) -> bool:
        return all(each.ending for each in self._choices)

    @property
    def usage(self) -> Usage:
        """The tokens so far."""
        requests = self.job.requests
        return Usage(
            sum(len(each.ids) for each in self.job.prompts),
            sum(each.cached_tokens or 0 for each in requests[:: self.body.n]),
            sum(each.answered for each in requests),
        )

    def take(self, index: int, update: Update) -> None:
        """Records an update of one choice. Raises RequestError if an error ended that choice."""
        if update.ending and update.ending.reason == "error" and update.ending.error:
            raise RequestError.of(update.ending.error)
        choice = self._choices[index]
        choice.text.add(update.delta)
        choice.ending, choice.stop = update.ending, update.stop
        if self._keeps_tokens:
            choice.tokens += update.tokens
        else:
            self.job.memory.shrink(update.nbytes)

    @abstractmethod
    def whole(self) -> Json:
        """Returns the whole reply. Its long arrays may be iterators, so it is read only once."""

    def first_events(self) -> Iterable[str]:
        """Returns the pieces with which a stream starts."""
        return ()

    def events(self, index: int, update: Update) -> Iterable[str]:
        """Returns the stream's pieces for an update that `take` has recorded."""
        return ()

    def keep_alive_events(self) -> Iterable[str]:
        """Returns the pieces that a quiet stream is sent now and then."""
        return [": keep-alive\n\n"]

    def last_events(self) -> Iterable[str]:
        """Returns the pieces that follow the last update."""
        return ()

    def error_events(self, error: RequestError) -> Iterable[str]:
        """Returns the pieces with which a stream ends early."""
        return event(error.body)

    def _with_alternatives(self, token: Token) -> Json:
        others = [self._scored(*pair) for pair in token.likeliest]
        return self._scored(token.id, token.logprob) | {"top_logprobs": others}

    def _scored(self, token: int, logprob: float | None) -> Json:
        data = token_bytes(self._tokenizer, token)
        text = data.decode(errors="backslashreplace")
        finite = None if logprob is None else max(_LEAST_LOGPROB, logprob)
        return {"token": text, "logprob": finite, "bytes": list(data)}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
