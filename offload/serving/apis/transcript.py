"""Gathers the blocks or items of another API's conversation into a chat's messages and tools."""

from typing import Any

from offload.chat.messages import Message, Tool, tool_call
from offload.serving.json_writing import Json


class Transcript:
    """The messages so far. All that the assistant says in a row becomes one message."""

    def __init__(self) -> None:
        self._messages: list[Message] = []

    def finish(self) -> list[Message]:
        """Returns the messages, with the pieces of each of the assistant's texts joined."""
        for message in self._messages:
            if message["role"] == "assistant":
                texts = message.keys() & {"content", "reasoning_content"}
                message |= {key: "".join(message[key]) for key in texts}
        return self._messages

    def add(self, role: str, parts: list[Json]) -> None:
        self._messages.append({"role": role, "content": parts})

    def add_result(self, call_id: str | None, parts: list[Json]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def add_answer(self, text: str) -> None:
        self._extend("content", text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._extend("reasoning_content", text)

    def add_call(self, name: str, arguments: Any, call_id: str) -> None:
        self._turn().setdefault("tool_calls", []).append(tool_call(name, arguments, call_id))

    def _extend(self, key: str, text: str) -> None:
        """A later block of one of this server's own replies already starts with its blank line."""
        pieces = self._turn().setdefault(key, [])
        if pieces and pieces[-1][-1:].strip() and text[:1].strip():
            pieces.append("\n\n")
        pieces.append(text)

    def _turn(self) -> Message:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant"})
        return self._messages[-1]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def function_tool(name: str, description: str | None = None, parameters: Any = None) -> Tool:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
