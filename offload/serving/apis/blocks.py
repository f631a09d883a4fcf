"""A reply as a row of blocks, as Anthropic's Messages and OpenAI's Responses both give it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from offload.chat.detokenizing import token_bytes
from offload.chat.messages import Delta
from offload.decoding.batching.request import Token
from offload.decoding.replies.answer import Update
from offload.serving.protocol import Body
from offload.serving.reply import Reply, new_id
from offload.serving.service import Job

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """An unbroken stretch of reasoning or of the answer, or one call."""

    kind: Kind
    index: int
    name: str = ""  # the tool's, for a call
    text: str = ""  # the arguments' JSON, for a call
    tokens: list[Token] = field(default_factory=list)  # kept only for their log-probabilities
    id: str = field(default_factory=lambda: new_id(""))


class BlockReply(Reply):
    """A stream opens, fills and closes one block after another, and they add up to the whole."""

    def __init__(self, body: Body, job: Job, model: str, tokenizer: Any) -> None:
        super().__init__(body, job, model, tokenizer)
        self._keeps_tokens = self._has_logprobs
        self._blocks: list[Block] = []
        self._reasoning_tokens = 0
        self._added: list[tuple[Block, str, list[Token]]] = []  # what the latest update has added
        self._open: Block | None = None  # the block that the stream is in

    def take(self, index: int, update: Update) -> None:
        super().take(index, update)
        if update.delta.reasoning:
            self._reasoning_tokens += len(update.tokens)
        self._added = []
        for kind, name, text in _stretches(update.delta):
            tokens = update.tokens if kind == "text" and self._has_logprobs else []
            if kind == "call" or not self._blocks or self._blocks[-1].kind != kind:
                self._blocks.append(Block(kind, len(self._blocks), name))
                tokens = self._without_markup(tokens, text)
            block = self._blocks[-1]
            block.text += text
            block.tokens += tokens
            self._added.append((block, text, tokens))

    def events(self, index: int, update: Update) -> Iterator[str]:
        for block, text, tokens in self._added:
            if block is not self._open:
                yield from self._close()
                self._open = block
                yield from self._start_events(block)
            yield from self._delta_events(block, text, tokens)
            if block.kind == "call":  # It is whole, so the client can start on it.
                yield from self._close()
        if update.ending:
            yield from self._close()

    def _without_markup(self, tokens: list[Token], text: str) -> list[Token]:
        """Drops the tokens before a text's first one, such as those that end the reasoning."""
        wanted, tail = text.encode(), b""
        for start in reversed(range(len(tokens))):
            tail = token_bytes(self._tokenizer, tokens[start].id) + tail
            if wanted in tail:
                return tokens[start:]
        return tokens

    def _close(self) -> Iterator[str]:
        block, self._open = self._open, None
        if block:
            yield from self._stop_events(block)

    @abstractmethod
    def _start_events(self, block: Block) -> Iterator[str]: ...

    @abstractmethod
    def _delta_events(self, block: Block, text: str, tokens: list[Token]) -> Iterator[str]: ...

    @abstractmethod
    def _stop_events(self, block: Block) -> Iterator[str]: ...


def _stretches(delta: Delta) -> Iterator[tuple[Kind, str, str]]:
    """Yields the kind, the tool's name and the text of each part of a delta."""
    if delta.reasoning:
        yield "reasoning", "", delta.reasoning
    if delta.content:
        yield "text", "", delta.content
    for call in delta.calls:
        yield "call", call.name, call.arguments
