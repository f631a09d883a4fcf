"""Translates a request of OpenAI's Responses API into a chat."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Self

from pydantic import PrivateAttr

from offload.chat.image_marks import image_part
from offload.chat.messages import Tool
from offload.serving.apis.fields import Fields
from offload.serving.apis.transcript import (
    Transcript,
    function_tool,
    schema_format,
    text_part,
)
from offload.serving.json_writing import Json
from offload.serving.protocol import HINTS, ChatBody

FREE_TEXT = "input"  # A custom tool is offered as a function with this one argument.

_TRANSLATED = {
    *("input", "instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("reasoning", "text", "include", "top_logprobs", "background"),
}
_HINTS = HINTS | {"client_metadata", "stream_options", "truncation", "max_tool_calls"}
_STORED = ("previous_response_id", "conversation", "prompt")
_REPEATED = (  # A response repeats these parameters of its request.
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "text", "tool_choice", "tools", "top_p"),
)
_ITEM_TYPES = (
    *("message", "reasoning", "function_call", "function_call_output", "custom_tool_call"),
    *("custom_tool_call_output", "additional_tools"),
)
# Codex offers the search in every request. This server has none, so the model is not told of it.
_SEARCHES = ("web_search", "web_search_preview")
_NOT_STORED = "is not supported, since this server stores nothing. Send the whole conversation"


class ToolName(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # whether it takes free text, rather than JSON

    @classmethod
    def of(cls, fields: Fields) -> "ToolName":
        return cls(fields.require("name"), fields.get("namespace", str))

    @property
    def flat(self) -> str:
        """The name that the model sees, since chat templates have no namespaces."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class ResponsesBody(ChatBody):
    """A request to /v1/responses."""

    source = "input"
    own_names: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }

    _repeated: Json = PrivateAttr()
    _tool_names: dict[str, ToolName] = PrivateAttr()

    @property
    def repeated(self) -> Json:
        """The parameters that the response gives back."""
        return {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []} | self._repeated

    def tool_named(self, flat: str) -> ToolName:
        return self._tool_names.get(flat, ToolName(flat))

    @classmethod
    def of(cls, given: Json) -> Self:
        request = Fields(given)
        for name in _STORED:
            if given.get(name) is not None:
                raise request.refusal(name, _NOT_STORED)
        if request.get("background", bool):
            raise request.refusal("background", "is not supported")
        chat, conversation = request.shared(_TRANSLATED | _HINTS), _Conversation(request)
        tool_choice = conversation.choose(request)
        has_logprobs = "message.output_text.logprobs" in request.get("include", list, [])
        chat |= {
            "messages": conversation.transcript.finish(),
            "max_tokens": given.get("max_output_tokens"),
            "tools": list(conversation.tools.values()),
            "tool_choice": tool_choice,
            "parallel_tool_calls": given.get("parallel_tool_calls"),
            "reasoning_effort": request.inner("reasoning").get("effort", str),
            "response_format": _format(request.inner("text").inner("format")),
            "logprobs": has_logprobs or bool(given.get("top_logprobs")),
            "top_logprobs": given.get("top_logprobs"),
        }
        body = super().of(chat)
        body._repeated = {name: given[name] for name in _REPEATED if given.get(name) is not None}
        body._tool_names = conversation.names
        return body


class CountedResponsesBody(ResponsesBody):
    """A request to /v1/responses/input_tokens."""

    is_answered = False


class _Conversation:
    """Reads a request's items and tools."""

    def __init__(self, request: Fields) -> None:
        self.transcript = Transcript()
        self.tools: dict[str, Tool] = {}
        self.names: dict[str, ToolName] = {}
        self._offer_all(request)
        if instructions := request.get("instructions", str):
            self.transcript.add("system", [text_part(instructions)])
        if isinstance(text := request.values.get("input"), str):
            self.transcript.add("user", [text_part(text)])
        else:
            request.require("input", list)
            for item in request.each("input"):
                self._read(item)

    def choose(self, request: Fields) -> str | Tool:
        """Returns the chat's `tool_choice`, and drops any tools that the request does not allow."""
        if not isinstance(request.values.get("tool_choice"), dict):
            return request.choice("tool_choice", ("auto", "none", "required"), "auto")
        choice = request.inner("tool_choice")
        if choice.choice("type", ("function", "custom", "allowed_tools")) != "allowed_tools":
            return function_tool(ToolName.of(choice).flat)
        allowed = {ToolName.of(e).flat for e in choice.each("tools") if "name" in e.values}
        self.tools = {name: each for name, each in self.tools.items() if name in allowed}
        return choice.choice("mode", ("auto", "required"))

    def _offer_all(self, holder: Fields) -> None:
        for tool in holder.each("tools"):
            kind = tool.choice("type", ("function", "custom", "namespace", *_SEARCHES))
            if kind == "namespace":
                for index, member in enumerate(tool.each("tools")):
                    about = None if index else tool.get("description", str)
                    self._offer(member, tool.require("name"), about)
            elif kind not in _SEARCHES:
                self._offer(tool)

    def _offer(self, tool: Fields, namespace: str | None = None, about: str | None = None) -> None:
        """`about` describes the namespace, and goes before the description of its first tool."""
        is_custom = tool.choice("type", ("function", "custom")) == "custom"
        name = ToolName(tool.require("name"), namespace, is_custom)
        if self.names.setdefault(name.flat, name) != name:
            raise tool.refusal("name", f"gives a second tool the name {name.flat[:200]}")
        description = tool.get("description", str)
        if about:
            description = f"{about}\n\n{description or ''}"
        parameters = _free_text(tool.inner("format")) if is_custom else tool.get("parameters", dict)
        self.tools[name.flat] = function_tool(name.flat, description, parameters)

    def _read(self, item: Fields) -> None:
        if item.get("type", str) == "item_reference":
            raise item.refusal("id", _NOT_STORED)
        kind, transcript = item.choice("type", _ITEM_TYPES, "message"), self.transcript
        if kind == "message":
            self._read_message(item)
        elif kind == "reasoning":
            parts = list(item.each("content")) or item.each("summary")
            transcript.add_reasoning("\n\n".join(each.require("text") for each in parts))
        elif kind == "additional_tools":
            self._offer_all(item)
        elif kind.endswith("_output"):
            transcript.add_result(item.get("call_id", str), list(_parts(item, "output")))
        else:
            is_custom = kind == "custom_tool_call"
            arguments = (
                {FREE_TEXT: item.require("input")} if is_custom else item.require("arguments")
            )
            transcript.add_call(ToolName.of(item).flat, arguments, item.require("call_id"))

    def _read_message(self, item: Fields) -> None:
        role = item.choice("role", ("user", "assistant", "system", "developer"))
        if role != "assistant":
            self.transcript.add(role, list(_parts(item, "content")))
            return
        for part in item.parts("content", "output_text"):
            is_text = part.choice("type", ("output_text", "input_text", "refusal")) != "refusal"
            self.transcript.add_answer(part.require("text" if is_text else "refusal"))


def _parts(item: Fields, name: str) -> Iterator[Json]:
    for part in item.parts(name, "input_text"):
        if part.choice("type", ("input_text", "output_text", "input_image")) == "input_image":
            yield image_part(part.require("image_url"))
        else:
            yield text_part(part.require("text"))


def _free_text(wanted: Fields) -> Json:
    """Returns the parameters of a custom tool. Its grammar is shown, and is not enforced."""
    about = "The tool's whole input, as plain text."
    if wanted.choice("type", ("text", "grammar"), "text") == "grammar":
        about += f" It follows this {wanted.require('syntax')} grammar:\n"
        about += wanted.require("definition")
    properties = {FREE_TEXT: {"type": "string", "description": about}}
    closed = {"required": [FREE_TEXT], "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def _format(wanted: Fields) -> Json:
    kind = wanted.choice("type", ("text", "json_object", "json_schema"), "text")
    return (
        schema_format(wanted.require("schema", dict)) if kind == "json_schema" else {"type": kind}
    )
