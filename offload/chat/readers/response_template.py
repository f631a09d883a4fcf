"""Reads a reply with transformers' parser, for a tokenizer that has a `response_template`."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from offload.base.errors import CheckpointError, one_line
from offload.chat.formats.calls import Schemas
from offload.chat.formats.schemas import Schema
from offload.chat.messages import Delta, ToolCall
from offload.chat.readers.base import FieldWriter, Phase, Reader

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CALLS_FIELD = "tool_calls"

Event = dict[str, Any]


def declared_tokens(response_template: Any, special_tokens: Iterable[str]) -> frozenset[str]:
    """Returns the special tokens that a response template's delimiters and patterns mention."""
    text = json.dumps(response_template, ensure_ascii=False).replace("\\", "")
    return frozenset(each for each in special_tokens if each in text)


class ResponseTemplateReader(Reader):
    """Runs transformers' parser, and beside it the reader derived from the chat template.

    The latter tells a grammar what may come next, and finishes a reply on which the parser raises.
    Where both find the same calls, its arguments are used, because it follows references and
    combinators in a schema, and knows that an argument may hold a closing tag. So calls, and the
    text that follows them, are given only at the end.
    """

    def __init__(
        self,
        tokenizer: Any,
        tokens: frozenset[str],
        derived: Reader,
        prompt: str,
        schemas: Schemas | None,
    ) -> None:
        try:
            self._parser = tokenizer.get_response_parser(prefix=prompt)
        except ValueError as error:
            message = f"The tokenizer's response_template cannot be used: {one_line(error)}"
            raise CheckpointError(message) from error
        self._derived = derived
        self._schemas = schemas
        self.tokens = tokens | derived.tokens
        self._reasoning, self._content = FieldWriter("reasoning"), FieldWriter("content")
        self._sent, self._held, self._derived_message = Delta(), Delta(), Delta()
        self._calls: list[ToolCall] = []
        self._field: str | None = None
        self._has_failed = False
        # What the prompt has already written is no part of the reply.
        self._parse(lambda: [e for e in self._parser.initial_events if e["type"] != "region_chunk"])

    @property
    def phase(self) -> Phase:
        if self._field in _REASONING_FIELDS:
            return Phase.BEFORE
        return Phase.CALL if self._field == _CALLS_FIELD else self._derived.phase

    def openings(self, may_call: bool) -> list[str]:
        return self._derived.openings(may_call)

    def feed(self, text: str) -> Delta:
        self._derived_message.add(self._derived.feed(text))
        self._parse(lambda: self._parser.feed(text))
        if self._derived.is_undecided or self._derived_message.calls:
            return Delta()
        out, self._held = self._held, Delta()
        self._sent.add(out)
        return out

    def finish(self, is_whole: bool) -> Delta:
        derived, sent, last_field = self._derived_message, self._sent, self._field
        derived.add(self._derived.finish(is_whole))
        self._has_failed |= last_field == _CALLS_FIELD and not is_whole
        self._parse(lambda: self._parser.finalize()[1])
        agrees = [each.name for each in derived.calls] == [each.name for each in self._calls]
        if self._calls and not (agrees or self._has_failed):
            return Delta(self._held.reasoning, self._held.content, self._calls)
        knows_reasoning = last_field in _REASONING_FIELDS or (
            derived.reasoning == sent.reasoning + self._held.reasoning
        )
        if not (self._has_failed or (derived.calls and knows_reasoning)):
            return Delta(self._held.reasoning, self._held.content, derived.calls)
        reasoning = _rest_of(derived.reasoning, sent.reasoning)
        return Delta(reasoning, _rest_of(derived.content, sent.content), derived.calls)

    def _parse(self, events: Callable[[], list[Event]]) -> None:
        try:
            for event in [] if self._has_failed else events():
                self._take(event)
        except Exception:  # Its content parsers raise all kinds of errors for a malformed call.
            self._has_failed, self._field = True, None
        # The patterns of many response templates swallow the indentation of the first line.
        first, derived = self._held.content, self._derived_message.content
        if first and not self._sent.content and derived.lstrip().startswith(first):
            self._held.content = derived[: derived.index(first)].rpartition("\n")[2] + first

    def _take(self, event: Event) -> None:
        field, kind = event["field"], event["type"]
        writer = self._reasoning if field in _REASONING_FIELDS else self._content
        self._field = None if kind == "region_close" else field
        if field != _CALLS_FIELD:
            if kind == "region_chunk":
                writer.write(event["text"], self._held)
            else:
                writer.meet_markup()
        elif kind == "region_close":
            value = event["value"]
            self._calls += map(self._call_of, value if isinstance(value, list) else [value])

    def _call_of(self, value: dict[str, Any]) -> ToolCall:
        if self._schemas is None:
            raise ValueError("No tool was offered.")
        function = value.get("function", value)
        call = ToolCall.of(function["name"], function.get("arguments", {}))
        schema = Schema.of(self._schemas.get(call.name))
        arguments = json.loads(call.arguments).items()
        return ToolCall.of(call.name, {k: schema.of_key(k).conform(e) for k, e in arguments})


def _rest_of(text: str, sent: str) -> str:
    """Returns the text not yet sent. The two readers may differ in the leading white space."""
    return text.lstrip().removeprefix(sent.lstrip()) if sent else text
