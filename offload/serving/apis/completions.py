"""The replies of OpenAI's /v1/chat/completions and /v1/completions, whole and in chunks."""

import codecs
from collections.abc import Iterator
from typing import Any

from offload.chat.detokenizing import token_bytes
from offload.chat.messages import Delta, ToolCall
from offload.decoding.batching.request import Token
from offload.decoding.replies.answer import Update
from offload.serving.json_writing import Json, event
from offload.serving.protocol import Body, ChatBody, TextBody
from offload.serving.reply import Choice, Reply, new_id
from offload.serving.service import Job


class _Cursor:
    """Finds where each of a choice's tokens starts in its text. Several may share a character."""

    def __init__(self) -> None:
        self.characters = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes) -> int:
        start = max(0, self.characters)
        self.characters += len(self._decoder.decode(data))
        return start


class Completion(Reply):
    """The completion of a chat, or of plain text."""

    def __init__(self, body: Body, job: Job, model: str, tokenizer: Any) -> None:
        super().__init__(body, job, model, tokenizer)
        self._is_chat = isinstance(body, ChatBody)
        prefix = "chatcmpl-" if self._is_chat else "cmpl-"
        self._head = {"id": new_id(prefix), "created": self._created, "model": model}
        self._begun = set[int]()  # the choices of which something has been written
        self._cursors = [_Cursor() for _ in job.requests]

    def whole(self) -> Json:
        choices = (self._shape(i, e.text, e.tokens, True) for i, e in enumerate(self._choices))
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, update: Update) -> Json:
        return self._streamed([self._shape(index, update.delta, update.tokens, is_whole=False)])

    def events(self, index: int, update: Update) -> Iterator[str]:
        return event(self.chunk(index, update))

    def last_events(self) -> Iterator[str]:
        if (options := self.body.stream_options) and options.include_usage:
            yield from event(self._streamed([]) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _streamed(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _usage(self) -> Json:
        read, cached, written = self.usage
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _shape(self, index: int, text: Delta, tokens: list[Token], is_whole: bool) -> Json:
        choice = self._choices[index]
        is_first = is_whole or index not in self._begun
        self._begun.add(index)
        shape: Json = {"index": index, "finish_reason": _finish_reason(choice), "logprobs": None}
        echoed = self._echo(index) if is_first else ""
        if self.body.scores_prompt and is_first:
            ids = self.job.prompts[index // self.body.n].ids
            tokens = [Token(ids[0]), *tokens]  # Nothing predicts the prompt's first token.
            self._cursors[index].characters = -self._surplus(ids, echoed)
        if self._has_logprobs and self._is_chat:
            shape["logprobs"] = {"content": map(self._with_alternatives, tokens)}
        elif self._has_logprobs:
            shape["logprobs"] = self._text_logprobs(index, tokens)
        if isinstance(self.body, TextBody):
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

    def _echo(self, index: int) -> str:
        if not (isinstance(body := self.body, TextBody) and body.echo):
            return ""
        given = body.prompt if isinstance(body.prompt, str) else body.prompt[index // body.n]
        ids = self.job.prompts[index // body.n].ids
        return given if isinstance(given, str) else str(self._tokenizer.decode(ids))

    def _surplus(self, ids: list[int], text: str) -> int:
        """Counts the characters that tokens have before their text: a start token, or a space."""
        data = b"".join(token_bytes(self._tokenizer, each) for each in ids)
        return max(0, data.decode(errors="replace").rfind(text))

    def _text_logprobs(self, index: int, tokens: list[Token]) -> Json:
        def own() -> Iterator[Json]:
            return (self._scored(each.id, each.logprob) for each in tokens)

        def alternatives(token: Token) -> Json | None:
            """The token itself is among them. Of those that read alike, the likeliest counts."""
            pairs = (token.id, token.logprob), *reversed(token.likeliest)
            scored = (self._scored(*pair) for pair in pairs)
            return None if token.logprob is None else {e["token"]: e["logprob"] for e in scored}

        return {
            "tokens": (each["token"] for each in own()),
            "token_logprobs": (each["logprob"] for each in own()),
            "top_logprobs": map(alternatives, tokens),
            "text_offset": (self._cursors[index].advance(bytes(each["bytes"])) for each in own()),
        }


def _finish_reason(choice: Choice) -> str | None:
    if choice.ending is None:
        return None
    if choice.ending.reason != "stop":
        return "length"
    return "tool_calls" if choice.text.calls else "stop"


def _call(call: ToolCall) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": call._asdict()}
