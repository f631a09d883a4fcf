"""Translates a request of Anthropic's Messages API into a chat."""

import json
import re
from collections.abc import Iterator
from typing import ClassVar, Self

from offload.chat.image_marks import image_part
from offload.chat.messages import Tool
from offload.serving.apis.fields import Fields
from offload.serving.apis.transcript import (
    Transcript,
    function_tool,
    schema_format,
    text_part,
)
from offload.serving.errors import RequestError
from offload.serving.json_writing import Json
from offload.serving.protocol import ChatBody, CountOrZero

_TRANSLATED = {
    *("messages", "system", "max_tokens", "stop_sequences", "tools", "tool_choice", "thinking"),
    *("output_config", "output_format"),
}
_HINTS = {
    *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
    *("context_management", "user_profile_id", "workspace_id"),
}
# Claude Code starts its system prompt with this line. It is not meant for the model, and differs
# between conversations, which would then share no prefix. A proxy may join it to the next block.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_CONTENT_TYPES = ("text", "image", "document", "search_result", "tool_reference")
_ASSISTANT_TYPES = ("text", "thinking", "redacted_thinking", "tool_use")
_SYSTEM_TYPES = ("text", "tool_addition", "tool_removal")


class MessagesBody(ChatBody):
    """A request to /v1/messages."""

    own_names: ClassVar = {"stop": "stop_sequences", "reasoning_effort": "output_config.effort"}

    max_tokens: CountOrZero | None = None  # 0 only puts the prompt in the cache

    @classmethod
    def of(cls, given: Json) -> Self:
        request = Fields(given)
        chat = request.shared(_TRANSLATED | _HINTS)
        conversation = _Conversation(request)
        messages, output = conversation.transcript.finish(), request.inner("output_config")
        chat |= {
            "messages": messages,
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
            "max_tokens": given.get("max_tokens"),
            "stop": request.get("stop_sequences", list),
            "tools": conversation.tools,
            "reasoning_effort": _effort(request.inner("thinking"), output),
        }
        for wanted in (request.inner("output_format"), output.inner("format")):
            if wanted.values:
                wanted.choice("type", ["json_schema"])
                chat["response_format"] = schema_format(wanted.require("schema", dict))
        return super().of(chat | _tool_choice(request.inner("tool_choice")))


class CountedMessagesBody(MessagesBody):
    """A request to /v1/messages/count_tokens."""

    is_answered = False


class _Conversation:
    """Reads a request's messages, and follows which tools they leave on offer."""

    def __init__(self, request: Fields) -> None:
        self.transcript = Transcript()
        self._defined: dict[str, Tool] = {}
        self._offered: dict[str, Tool] = {}
        for tool in request.each("tools"):
            name = self._define(tool)
            if not tool.get("defer_loading", bool):
                self._offered[name] = self._defined[name]
        texts = (_BILLING_HEADER.sub("", _text_of(each)) for each in request.each("system", "text"))
        if system := [text_part(each) for each in texts if each]:
            self.transcript.add("system", system)
        request.require("messages", list)
        if not (messages := list(request.each("messages"))):
            raise RequestError(400, "messages is empty.", "messages")
        roles = [each.choice("role", ("user", "assistant", "system")) for each in messages]
        last_question = max((n for n, role in enumerate(roles) if role == "user"), default=0)
        for index, (role, message) in enumerate(zip(roles, messages, strict=True)):
            if role == "user":
                self._read_user(message)
            elif role == "assistant":
                self._read_assistant(message)
            elif index > last_question or message.get("clear_at", str) != "next_user_message":
                self._read_system(message)

    @property
    def tools(self) -> list[Tool]:
        return list(self._offered.values())

    def _define(self, tool: Fields) -> str:
        tool.choice("type", ["custom"], "custom")  # The others run on Anthropic's machines.
        name: str = tool.require("name")
        schema = tool.require("input_schema", dict)
        self._defined[name] = function_tool(name, _description_of(tool), schema)
        return name

    def _offer(self, reference: Fields, key: str) -> None:
        if (name := reference.require(key)) not in self._defined:
            raise reference.refusal(key, "names a tool that is not in tools")
        self._offered[name] = self._defined[name]

    def _read_system(self, message: Fields) -> None:
        parts = []
        for block in message.parts("content", "text"):
            kind, tool = block.choice("type", _SYSTEM_TYPES), block.inner("tool")
            if kind == "text":
                parts.append(text_part(block.require("text")))
            elif kind == "tool_removal":
                self._offered.pop(tool.require("name"), None)
            elif tool.choice("type", ("tool_reference", "tool_definition")) == "tool_reference":
                self._offer(tool, "name")
            else:
                self._define(tool.inner("definition"))
                self._offer(tool.inner("definition"), "name")
        if parts:
            self.transcript.add("system", parts)

    def _read_user(self, message: Fields) -> None:
        """The results of tools are messages of their own, and whatever else it has follows them."""
        parts, has_results = list[Json](), False
        for block in message.parts("content", "text"):
            if block.choice("type", (*_CONTENT_TYPES, "tool_result")) != "tool_result":
                parts += self._parts_of(block)
                continue
            result = [text_part("The tool failed:")] if block.get("is_error", bool) else []
            result += self._parts_in(block)
            self.transcript.add_result(block.require("tool_use_id"), result)
            has_results = True
        if parts or not has_results:
            self.transcript.add("user", parts)

    def _read_assistant(self, message: Fields) -> None:
        transcript = self.transcript
        for block in message.parts("content", "text"):
            kind = block.choice("type", _ASSISTANT_TYPES)
            if kind == "text":
                transcript.add_answer(block.require("text"))
            elif kind == "thinking":
                transcript.add_reasoning(block.require("thinking"))
            elif kind == "tool_use":
                arguments = block.require("input", dict)
                transcript.add_call(block.require("name"), arguments, block.require("id"))

    def _parts_in(self, holder: Fields) -> Iterator[Json]:
        for block in holder.each("content", "text"):
            yield from self._parts_of(block)

    def _parts_of(self, block: Fields) -> Iterator[Json]:
        kind = block.choice("type", _CONTENT_TYPES)
        if kind == "text":
            yield text_part(block.require("text"))
        elif kind == "image":
            yield image_part(_url_of(block.inner("source")))
        elif kind == "tool_reference":
            self._offer(block, "tool_name")
            yield text_part(f"The tool {block.require('tool_name')} can now be called.")
        elif kind == "search_result":
            yield text_part(f"{block.require('title')} ({block.require('source')})")
            yield from self._parts_in(block)
        else:
            headings = (block.get(name, str) for name in ("title", "context"))
            yield from map(text_part, filter(None, headings))
            if (source := block.inner("source")).choice("type", ("text", "content")) == "text":
                yield text_part(source.require("data"))
            else:
                yield from self._parts_in(source)


def _description_of(tool: Fields) -> str | None:
    """Chat templates have no place of their own for a tool's examples."""
    description: str | None = tool.get("description", str)
    examples = [json.dumps(e.values, ensure_ascii=False) for e in tool.each("input_examples")]
    if not examples:
        return description
    return "\n".join([*filter(None, [description]), "Examples of its input:", *examples])


def _text_of(block: Fields) -> str:
    block.choice("type", ["text"])
    return str(block.require("text"))


def _url_of(source: Fields) -> str:
    source.choice("type", ["base64"])
    return f"data:{source.require('media_type')};base64,{source.require('data')}"


def _effort(thinking: Fields, output: Fields) -> str | None:
    effort: str | None = output.get("effort", str)
    if not thinking.values:
        return effort
    kind = thinking.choice("type", ("enabled", "adaptive", "between_tools", "disabled"))
    return "none" if kind == "disabled" else effort or "medium"


def _tool_choice(choice: Fields) -> Json:
    kind = choice.choice("type", ("auto", "any", "tool", "none"), "auto")
    named = function_tool(choice.require("name")) if kind == "tool" else None
    return {
        "tool_choice": named or ("required" if kind == "any" else kind),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use", bool),
    }
