"""The replies of OpenAI's Responses API, whole and as events."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from offload.decoding.batching.request import Token
from offload.serving.apis.blocks import Block, BlockReply
from offload.serving.apis.responses_body import FREE_TEXT, ResponsesBody
from offload.serving.errors import RequestError
from offload.serving.json_writing import Json, event
from offload.serving.reply import Reply, new_id
from offload.serving.service import Job

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesReply(BlockReply):
    """A response, in which each block is an item of the output."""

    body: ResponsesBody

    def __init__(self, body: ResponsesBody, job: Job, model: str, tokenizer: Any) -> None:
        super().__init__(body, job, model, tokenizer)
        self._id, self._numbers = new_id("resp_"), itertools.count()

    def whole(self) -> Json:
        output = [self._item(each) for each in self._blocks]
        done = {"output": output, "usage": self._usage()}
        if self._is_cut_short:
            done["incomplete_details"] = {"reason": "max_output_tokens"}
        return self._response("incomplete" if self._is_cut_short else "completed") | done

    def first_events(self) -> Iterator[str]:
        yield from self._event("created", response=self._response("in_progress"))
        yield from self.keep_alive_events()

    def keep_alive_events(self) -> Iterator[str]:
        """It is a real event, since a client's parser drops comments before its timer sees them."""
        return self._event("in_progress", response=self._response("in_progress"))

    def last_events(self) -> Iterator[str]:
        response = self.whole()
        return self._event(response["status"], response=response)

    def error_events(self, error: RequestError) -> Iterator[str]:
        told = {"code": _ERROR_CODES.get(error.status, "server_error"), "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": told})

    def _start_events(self, block: Block) -> Iterator[str]:
        item = self._item(block, is_filled=False)
        yield from self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            part = self._part(block, "", [])
            yield from self._event("content_part.added", **_place(block), part=part)

    def _delta_events(self, block: Block, text: str, tokens: list[Token]) -> Iterator[str]:
        if block.kind == "call":
            kind, _, text = self._input_of(block)
        else:
            kind = _TEXT_TYPES[block.kind]
        scores = self._scores(block, tokens)
        return self._event(f"{kind}.delta", **_place(block), delta=text, **scores)

    def _stop_events(self, block: Block) -> Iterator[str]:
        place = _place(block)
        if block.kind == "call":
            kind, key, text = self._input_of(block)
            yield from self._event(f"{kind}.done", **place, **{key: text})
        else:
            kind, scores = _TEXT_TYPES[block.kind], self._scores(block, block.tokens)
            yield from self._event(f"{kind}.done", **place, text=block.text, **scores)
            part = self._part(block, block.text, block.tokens)
            yield from self._event("content_part.done", **place, part=part)
        yield from self._event("output_item.done", output_index=block.index, item=self._item(block))

    @property
    def _is_cut_short(self) -> bool:
        ending = self._choices[0].ending
        return bool(ending and ending.reason != "stop")

    def _response(self, status: str) -> Json:
        head = {"id": self._id, "object": "response", "created_at": self._created}
        empty = dict.fromkeys(("error", "incomplete_details", "usage"))
        state = {"model": self.model, "status": status, "store": False, "output": []}
        return head | state | empty | self.body.repeated

    def _item(self, block: Block, is_filled: bool = True) -> Json:
        is_cut = self._is_cut_short and block.kind != "call" and block is self._blocks[-1]
        status = ("incomplete" if is_cut else "completed") if is_filled else "in_progress"
        item: Json = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            tool, (_, key, text) = self.body.tool_named(block.name), self._input_of(block)
            item["type"] = "custom_tool_call" if tool.is_custom else "function_call"
            item |= {"call_id": f"call_{block.id}", "name": tool.name}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
            return item | {key: text if is_filled else ""}
        item["content"] = [self._part(block, block.text, block.tokens)] if is_filled else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _input_of(self, call: Block) -> tuple[str, str, str]:
        """Returns the name that a call's input has in events and in its item, and its text."""
        if not self.body.tool_named(call.name).is_custom:
            return "function_call_arguments", "arguments", call.text
        text = json.loads(call.text).get(FREE_TEXT)
        return "custom_tool_call_input", "input", text if isinstance(text, str) else call.text

    def _part(self, block: Block, text: str, tokens: list[Token]) -> Json:
        part = {"type": _TEXT_TYPES[block.kind], "text": text} | self._scores(block, tokens)
        return part | {"annotations": []} if block.kind == "text" else part

    def _scores(self, block: Block, tokens: list[Token]) -> Json:
        if block.kind != "text":
            return {}
        return {"logprobs": map(self._with_alternatives, tokens) if self._has_logprobs else []}

    def _usage(self) -> Json:
        read, cached, written = self.usage
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": read + written,
        }

    def _event(self, kind: str, /, **fields: object) -> Iterator[str]:
        head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return event(head | fields, is_named=True)


class ResponsesCount(Reply):
    """The number of a prompt's tokens."""

    def whole(self) -> Json:
        return {"object": "response.input_tokens", "input_tokens": self.usage.prompt_tokens}


def _item_id(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.id


def _place(block: Block) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}
