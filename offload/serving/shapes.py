"""Builds the JSON of OpenAI's replies, whole and in chunks."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from offload.chat.detokenizing import token_bytes
from offload.chat.messages import Delta, ToolCall
from offload.decoding.batching.request import Ending, Token
from offload.decoding.replies.answer import Update
from offload.serving.errors import RequestError
from offload.serving.protocol import Body, ChatBody, TextBody
from offload.serving.service import Job

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_TEXT_SLICE = 16_384

Json = dict[str, Any]


@dataclass
class _Choice:
    text: Delta = field(default_factory=Delta)
    tokens: list[Token] = field(default_factory=list)
    ending: Ending | None = None
    has_begun: bool = False
    offset: int = 0  # the character at which the next token's text starts

    @property
    def finish_reason(self) -> str | None:
        if self.ending is None:
            return None
        if self.ending.reason != "stop":
            return "length"
        return "tool_calls" if self.text.calls else "stop"


class Reply:
    """Collects the updates of a job's choices, and gives them as JSON for `json_pieces`."""

    def __init__(self, body: Body, job: Job, model: str, tokenizer: Any) -> None:
        self.body, self.job, self._tokenizer = body, job, tokenizer
        self._is_chat = isinstance(body, ChatBody)
        self._has_logprobs = body.likeliest is not None
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = model
        self._choices = [_Choice() for _ in job.requests]

    @property
    def is_done(self) -> bool:
        return all(each.ending for each in self._choices)

    def take(self, index: int, update: Update) -> None:
        """Records an update of one choice. Raises RequestError if an error ended that choice."""
        if update.ending and update.ending.reason == "error" and update.ending.error:
            raise RequestError.of(update.ending.error)
        choice = self._choices[index]
        choice.text.add(update.delta)
        choice.ending = update.ending
        if self._has_logprobs and not self.body.stream:
            choice.tokens += update.tokens
        else:
            self.job.memory.shrink(update.nbytes)

    def chunk(self, index: int, update: Update) -> Json:
        """Returns the stream's chunk for an update that `take` has recorded."""
        return self._streamed([self._shape(index, update.delta, update.tokens, is_whole=False)])

    def usage_chunk(self) -> Json:
        return self._streamed([]) | {"usage": self._usage()}

    def whole(self) -> Json:
        """Returns the whole reply. Its long arrays are iterators, so it can be read only once."""
        choices = (self._shape(i, e.text, e.tokens, True) for i, e in enumerate(self._choices))
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def _streamed(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _usage(self) -> Json:
        endings = [each.ending for each in self._choices if each.ending]
        read = sum(len(each.ids) for each in self.job.prompts)
        written = sum(each.tokens for each in endings)
        cached = sum(each.cached_tokens for each in endings[:: self.body.n])
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _shape(self, index: int, text: Delta, tokens: list[Token], is_whole: bool) -> Json:
        choice = self._choices[index]
        is_first = is_whole or not choice.has_begun
        choice.has_begun = True
        shape: Json = {"index": index, "finish_reason": choice.finish_reason, "logprobs": None}
        if self._has_logprobs:
            shape["logprobs"] = self._logprobs(choice, tokens)
        if isinstance(self.body, TextBody):
            echoed = self._prompt_text(self.body, index) if self.body.echo and is_first else ""
            return shape | {"text": echoed + text.content}
        message: Json = {"role": "assistant", "content": ""} if is_first else {}
        if text.content or (is_whole and text.calls):
            message["content"] = text.content or None
        if text.reasoning:
            message["reasoning_content"] = text.reasoning
        if text.calls:
            numbered = enumerate(text.calls, len(choice.text.calls) - len(text.calls))
            message["tool_calls"] = [
                _call(e) | ({} if is_whole else {"index": n}) for n, e in numbered
            ]
        return shape | {"message" if is_whole else "delta": message}

    def _prompt_text(self, body: TextBody, index: int) -> str:
        given = body.prompt if isinstance(body.prompt, str) else body.prompt[index // body.n]
        ids = self.job.prompts[index // body.n].ids
        return given if isinstance(given, str) else str(self._tokenizer.decode(ids))

    def _logprobs(self, choice: _Choice, tokens: list[Token]) -> Json:
        def own() -> Iterator[Json]:
            return (self._scored(each.id, each.logprob or 0) for each in tokens)

        def offsets() -> Iterator[int]:
            for each in own():
                yield choice.offset
                choice.offset += len(each["token"])

        others = ([self._scored(*pair) for pair in each.likeliest] for each in tokens)
        if self._is_chat:
            pairs = zip(own(), others, strict=True)
            return {"content": (each | {"top_logprobs": top} for each, top in pairs)}
        return {
            "tokens": (each["token"] for each in own()),
            "token_logprobs": (each["logprob"] for each in own()),
            "top_logprobs": ({e["token"]: e["logprob"] for e in reversed(top)} for top in others),
            "text_offset": offsets(),
        }

    def _scored(self, token: int, logprob: float) -> Json:
        data = token_bytes(self._tokenizer, token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(data)}


def json_pieces(value: Any) -> Iterator[str]:
    """Yields a value's JSON in short pieces, with iterators as arrays. It is in ASCII, since some
    clients of a stream take other characters for the end of a line."""
    if isinstance(value, str) and len(value) > _TEXT_SLICE:
        slices = (value[i : i + _TEXT_SLICE] for i in range(0, len(value), _TEXT_SLICE))
        yield from itertools.chain('"', (json.dumps(each)[1:-1] for each in slices), '"')
    elif not _is_lazy(value):
        yield json.dumps(value, separators=(",", ":"))
    elif isinstance(value, dict):
        for place, (key, each) in enumerate(value.items()):
            yield ("," if place else "{") + json.dumps(key) + ":"
            yield from json_pieces(each)
        yield "}"
    else:
        yield "["
        for place, each in enumerate(value):
            yield "," if place else ""
            yield from json_pieces(each)
        yield "]"


def _is_lazy(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_lazy, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Iterator) or (isinstance(value, str) and len(value) > _TEXT_SLICE)


def _call(call: ToolCall) -> Json:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
