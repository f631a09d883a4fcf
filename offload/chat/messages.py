"""The messages of a chat and the parts of a reply, in the one form that every command uses.

A message is OpenAI's, with `content` as a string. An assistant's may also have `reasoning_content`
and `tool_calls`.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Message = dict[str, Any]
Tool = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}

INSTRUCTION_ROLES = ("system", "developer")
TOOL_NAME = r"[\w.:/-]{1,128}"


class ToolCall(NamedTuple):
    """A call that a model made to a tool."""

    name: str
    arguments: str  # the text of a JSON object

    @classmethod
    def of(cls, name: object, arguments: object) -> "ToolCall":
        """Raises ValueError unless these are a tool's name and an object, or the JSON of one."""
        if isinstance(arguments, str):
            arguments = json.loads(arguments or "{}", strict=False)
        if not (isinstance(name, str) and re.fullmatch(TOOL_NAME, name.strip())):
            raise ValueError("The call has no name.")
        if not isinstance(arguments, dict):
            raise ValueError("The call's arguments are not an object.")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        # Half of a surrogate pair can be written only as an escape.
        return cls(name.strip(), text.encode(errors="backslashreplace").decode())


@dataclass
class Delta:
    """The reasoning, answer and calls that a stretch of a reply adds to the assistant's message."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)

    def add(self, other: "Delta") -> None:
        self.reasoning += other.reasoning
        self.content += other.content
        self.calls += other.calls


def tool_call(name: str, arguments: Any, call_id: str) -> dict[str, Any]:
    """Returns an entry for a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_linked_calls(messages: Sequence[Message]) -> list[Message]:
    """Gives every call an id and parsed arguments, and every result its call's id and name.

    Templates look these up, while clients and data sets often leave them out. A result with no
    id answers the earliest call that has none yet.
    """
    linked = []
    unanswered = dict[str, str]()
    count = 0
    for message in messages:
        message = dict(message)
        if calls := message.pop("tool_calls", None):
            message["tool_calls"], unanswered = [], {}
            for call in calls:
                function = call["function"]
                count += 1
                call_id = call.get("id") or f"call{count:05}"
                arguments = _parsed(function.get("arguments"))
                message["tool_calls"].append(tool_call(function["name"], arguments, call_id))
                unanswered[call_id] = function["name"]
        elif message["role"] == "tool":
            named = (key for key, name in unanswered.items() if message.get("name") in (None, name))
            call_id = message.get("tool_call_id") or next(named, None) or f"call{count:05}"
            message["tool_call_id"] = call_id
            if name := unanswered.pop(call_id, None):
                message.setdefault("name", name)
        linked.append(message)
    return linked


def _parsed(arguments: Any) -> Any:
    """Arguments that are not JSON stay as they are, for the template to take or refuse."""
    if not isinstance(arguments, str):
        return arguments or {}
    try:
        return json.loads(arguments or "{}", strict=False)
    except (ValueError, RecursionError):
        return arguments
