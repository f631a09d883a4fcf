"""The replies of Anthropic's Messages API, whole and as events."""

import json
from collections.abc import Iterator
from functools import cached_property

from offload.decoding.batching.request import Token
from offload.serving.apis.blocks import Block, BlockReply
from offload.serving.errors import RequestError
from offload.serving.json_writing import Json, event
from offload.serving.reply import Reply, new_id

_DELTAS = {  # the type of each kind's delta, and the key of its text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_LIMITS = {"context": "model_context_window_exceeded"}


class MessagesReply(BlockReply):
    """The assistant's message."""

    def whole(self) -> Json:
        content = [_content(each, is_filled=True) for each in self._blocks]
        return self._head | self._ending() | {"content": content, "usage": self._usage()}

    def first_events(self) -> Iterator[str]:
        empty: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        return _event("message_start", message=self._head | empty)

    def keep_alive_events(self) -> Iterator[str]:
        return _event("ping")

    def last_events(self) -> Iterator[str]:
        yield from _event("message_delta", delta=self._ending(), usage=self._usage())
        yield from _event("message_stop")

    def error_events(self, error: RequestError) -> Iterator[str]:
        return event(error.anthropic_body, is_named=True)

    def _start_events(self, block: Block) -> Iterator[str]:
        empty = _content(block, is_filled=False)
        return _event("content_block_start", index=block.index, content_block=empty)

    def _delta_events(self, block: Block, text: str, tokens: list[Token]) -> Iterator[str]:
        kind, key = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def _stop_events(self, block: Block) -> Iterator[str]:
        if block.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": block.id}
            yield from _event("content_block_delta", index=block.index, delta=signed)
        yield from _event("content_block_stop", index=block.index)

    @cached_property
    def _head(self) -> Json:
        return {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}

    def _ending(self) -> Json:
        (choice,) = self._choices
        assert choice.ending
        if choice.ending.reason != "stop":
            reason = _LIMITS.get(choice.ending.reason, "max_tokens")
        elif choice.text.calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if choice.stop else "end_turn"
        stop = choice.stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Unlike OpenAI's, these input tokens do not include the cached ones."""
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.answer_tokens,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens},
        }


class MessagesCount(Reply):
    """The number of a prompt's tokens."""

    def whole(self) -> Json:
        return {"input_tokens": self.usage.prompt_tokens}


def _content(block: Block, is_filled: bool) -> Json:
    text = block.text if is_filled else ""
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":  # Clients expect a signature, which this server never checks.
        return {"type": "thinking", "thinking": text, "signature": block.id if is_filled else ""}
    call = {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name}
    return call | {"input": json.loads(text or "{}")}


def _event(kind: str, **fields: object) -> Iterator[str]:
    return event({"type": kind, **fields}, is_named=True)
