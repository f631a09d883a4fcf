"""Converts messages, tools and calls from the forms that data sets use to one canonical form.

A canonical message has a `role` (system, developer, user, assistant or tool) and a string as its
`content`. It has `reasoning_content`, `name`, `tool_call_id` and `tool_calls` only where they are
not empty.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from offload.base.errors import UsageError
from offload.chat.messages import Message, Tool
from offload.training.data.stray_words import all_text, holds_words
from offload.training.data.values import as_flag, as_text, is_empty, is_list_of, is_missing, parsed

MEDIA = ("image", "images", "image_url", "audio", "audios", "input_audio", "video", "videos")

_CALL_ROLES = ("function_call", "tool_call")  # The content of such a message is the call.
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(_CALL_ROLES, "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_CONTENT = ("value", "content", "text", "parts", "refusal")
_REASONING = ("reasoning_content", "thinking", "reasoning", "thought")
_REASONING_KEYS = (*_REASONING, "thoughts", "reasoning_text", "tool_plan")
_REASONING_BLOCKS = ("reasoning_details", "thinking_blocks")  # OpenRouter's and LiteLLM's
CALL_KEYS = ("tool_calls", "function_call")
_CAMEL_CASE = {
    key.replace("_", ""): key
    for key in (*_REASONING_KEYS, *_REASONING_BLOCKS, *CALL_KEYS, "tool_call_id")
}
_SWITCHES = ("weight", "train", "training", "loss", "loss_mask", "loss_weight", "trainable")
_REVERSED_SWITCHES = ("masked",)
# Each of these says what to learn in a way that offload does not follow.
_REFUSED = ("train_detail", "training_detail", "function_calls", "chosen", "rejected", "mask")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_STARTS_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_TEXT_AFTER_LIST = re.compile(r"\}\s*\]\s*[^\s,}\])]")
_STARTS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|from|content)\1\s*:""")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_KEYS_OF_A_CALL = ("name", "id", "call_id", "tool_call_id", "type", "index", *_ARGUMENTS)


class Turn(NamedTuple):
    """A canonical message, and whether the loss is on it."""

    message: Message
    is_scored: bool
    tools: list[Tool]  # Some data sets put the tools in the system message.
    stray_key: str = ""  # A key that was not read, and may hold what the assistant said.


def is_chat(value: Any) -> bool:
    """Whether it is a list of messages, rather than of rows or of a message's parts."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    names = {name.lower() for name in value[0]}
    has_words = not names.isdisjoint((*_CONTENT, *CALL_KEYS))
    return has_words and not names.isdisjoint(("role", "from"))


def messages_in(value: Any, name: str) -> list[Any] | None:
    """Returns a field's messages, even if they are written as a string, or None if it is text."""
    if isinstance(value, str) and _STARTS_OBJECTS.match(value):
        try:
            value = parsed(value, name)
        except UsageError:
            if _STARTS_MESSAGES.match(value) and not _TEXT_AFTER_LIST.search(value):
                raise UsageError(f"its {name} is a list of messages, but not a whole one") from None
    value = [value] if isinstance(value, dict) else value
    return value if is_chat(value) else None


def read_turns(value: Any) -> list[Turn]:
    value = parsed(value, "list of messages") or []
    if isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):
        # `datasets` can store a list of objects as an object of lists.
        if len({len(each) for each in value.values()}) > 1:
            raise UsageError("the lists that make up its messages differ in length")
        value = [dict(zip(value, e, strict=True)) for e in zip(*value.values(), strict=True)]
    if not is_list_of(dict, value):
        raise UsageError("its messages are not a list of objects")
    turns: list[Turn] = []
    for given in value:
        own = {key_of(key): each for key, each in given.items() if not is_missing(each)}
        role = str(own.pop("role", None) or own.pop("from", "")).strip().lower()
        for turn in _turns(role, own):
            if turn.is_scored:
                turn = turn._replace(stray_key=_stray_key(given, turn.message))
            if role in _CALL_ROLES and turns and _can_take_calls(turns[-1], turn):
                turns[-1].message.setdefault("tool_calls", []).extend(turn.message["tool_calls"])
                turns[-1] = turns[-1]._replace(stray_key=turns[-1].stray_key or turn.stray_key)
            else:
                turns.append(turn)
    return turns


def key_of(name: str) -> str:
    """Returns our spelling of a message's key, such as `tool_calls` for `toolCalls`."""
    name = name.strip().lower()
    return _CAMEL_CASE.get(name, name)


def text_of(value: Any, name: str) -> str:
    """Returns the text of a field, which may be a list of text parts."""
    if not is_list_of(dict, value):
        return as_text(value, name)
    parts = _Parts.of(value)
    if parts.thoughts or parts.calls or parts.results:
        raise UsageError(f"its {name} has parts other than text. Write the row as messages")
    return "\n".join(parts.texts)


def _can_take_calls(turn: Turn, calling: Turn) -> bool:
    """Whether a message of calls goes on with this turn, as parallel calls do."""
    return turn.message["role"] == "assistant" and turn.is_scored == calling.is_scored


@dataclass
class _Parts:
    """A message's content, sorted by kind."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)

    @classmethod
    def of(cls, content: Any) -> "_Parts":
        parts = cls()
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict):
                parts._add({key: each for key, each in part.items() if not is_missing(each)})
            elif not is_missing(part):
                parts.texts.append(as_text(part, "content"))
        return parts

    def _add(self, part: dict[str, Any]) -> None:
        kind = part.get("type") or ("text" if "text" in part else next(iter(part), "text"))
        keys = (str(kind), "text", "value", "content", *_REASONING)
        words = next((part[key] for key in keys if key in part), None)
        if kind in ("tool_use", *_CALL_ROLES):
            self.calls += _read_calls(part if "name" in part or "function" in part else words)
        elif kind == "tool_result":
            result = {"role": "tool", "content": _result_text(words)}
            self.results.append(result | _strings(tool_call_id=part.get("tool_use_id")))
        elif kind not in (*_TEXT_PARTS, *_REASONING):
            raise UsageError(f"a message has a part of the type {kind!r}, and only text is taken")
        elif words is None:
            _refuse_hidden_text(part, known=("type",))
        elif kind in _REASONING or part.get("thought") is True:
            self.thoughts.append(text_of(words, "reasoning"))
        else:
            self.texts.append(as_text(words, "content"))


def _turns(given_role: str, own: dict[str, Any]) -> list[Turn]:
    """Returns one message's turn, after a turn for each tool's result among its parts."""
    if (role := _ROLES.get(given_role)) is None:
        raise UsageError(
            f"a message has the role {given_role!r}, not system, user, assistant or tool"
        )
    _refuse_unfollowed(own)
    contents = [own[key] for key in _CONTENT if key in own]
    content = next((each for each in contents if not is_empty(each)), next(iter(contents), None))
    if given_role in _CALL_ROLES:
        parts = _Parts(calls=_read_calls(content))
    else:
        parts = _Parts.of(_result_text(content) if role == "tool" else content)
    calls = parts.calls + _read_calls(own.get("tool_calls")) or _read_calls(
        own.get("function_call")
    )
    reasoning = _reasoning(own) or "\n".join(parts.thoughts)
    text = "\n".join(parts.texts)
    if given_role in _CALL_ROLES and not calls:
        raise UsageError(f"a message with the role {given_role} has no call")
    if role != "assistant" and (calls or reasoning.strip()):
        raise UsageError(f"a {role} message has tool calls or reasoning, as only the assistant may")

    message: Message = {"role": role, "content": text}
    message |= _strings(
        reasoning_content=reasoning, name=own.get("name"), tool_call_id=own.get("tool_call_id")
    )
    if calls:
        message["tool_calls"] = calls
    turns = [Turn(result, False, []) for result in parts.results]
    has_words = bool(text.strip() or reasoning.strip() or calls)
    if not has_words:
        if turns:
            return turns
        known = ("name", "id", "tool_call_id", "tools", "functions", *_CONTENT, *_SWITCHES)
        _refuse_hidden_text(own, (*known, *CALL_KEYS))
        if role == "user" and not parts.texts:
            raise UsageError("a user message has no content")
    is_scored = role == "assistant" and has_words and _is_switched_on(own)
    tools = read_tools(own.get("tools")) or read_tools(own.get("functions")) or []
    return [*turns, Turn(message, is_scored, tools)]


def _reasoning(own: dict[str, Any]) -> str:
    for key in _REASONING_KEYS:
        if not is_empty(own.get(key)) and not isinstance(own[key], bool):
            return text_of(own[key], key)
    for key in _REASONING_BLOCKS:
        blocks = parsed(own.get(key), key) or []
        if not is_list_of(dict, blocks):
            raise UsageError(f"a message's {key} is not a list of objects")
        # A summary stands in where the reasoning itself is withheld. Encrypted blocks have neither.
        for name in ("text", "thinking", "summary"):
            if texts := [text_of(e[name], key) for e in blocks if not is_empty(e.get(name))]:
                return "\n".join(texts)
    return ""


def _stray_key(given: dict[str, Any], message: Message) -> str:
    keys = {key: key_of(key) for key in given if not is_empty(given[key])}
    read = {"tools", "functions", *CALL_KEYS, *_REASONING_BLOCKS}
    # Of the keys that mean the same, the first is read, and the others may only repeat it.
    for kind in (_CONTENT, _REASONING_KEYS):
        read.update([key for key in kind if key in keys.values()][:1])
    others = [key for key in keys if keys[key] not in read]
    said = all_text(message) if others else ""
    return next((key for key in others if holds_words(key, given[key], said)), "")


def _strings(**values: Any) -> dict[str, str]:
    return {key: as_text(value, key) for key, value in values.items() if not is_empty(value)}


def _result_text(content: Any) -> str:
    """A tool's result is text, parts of text, or any other value, which the model sees as JSON."""
    if not isinstance(content, list | dict):
        return as_text(content, "content")
    kinds = [e.get("type") if isinstance(e, dict) else None for e in content]
    if kinds and all(kind in (*_TEXT_PARTS, *MEDIA) for kind in kinds):
        return text_of(content, "content")
    return as_text(json.dumps(content, ensure_ascii=False, default=str), "content")


def _refuse_unfollowed(own: dict[str, Any]) -> None:
    for key in (*MEDIA, *_REFUSED):
        if not is_empty(own.get(key)) and own[key] is not False:
            reason = "only text is taken" if key in MEDIA else "offload does not follow that key"
            raise UsageError(f"a message has {key}, and {reason}")
    if as_flag(own.get("label")) is False:
        raise UsageError(
            "a message has a label that marks it as bad. Give it a weight of 0 in its place"
        )
    if own.get("channel") not in (None, "", "final"):
        raise UsageError(
            f"a message has the channel {own['channel']!r}. Write it as reasoning_content or "
            "tool_calls"
        )


def _refuse_hidden_text(own: dict[str, Any], known: tuple[str, ...]) -> None:
    for key, value in own.items():
        if key not in known and isinstance(value, str | list | dict) and not is_empty(value):
            raise UsageError(f"a message has no content, but has {key}. Rename that to content")


def _is_switched_on(own: dict[str, Any]) -> bool:
    is_on = True
    for key in (*_SWITCHES, *_REVERSED_SWITCHES):
        if is_empty(own.get(key)):
            continue
        if (flag := as_flag(own[key])) is None:
            raise UsageError(
                f"a message's {key} is {str(own[key])[:40]}, where only 0 and 1, or false and "
                "true, are taken"
            )
        is_on &= not flag if key in _REVERSED_SWITCHES else flag
    return is_on


def read_tools(value: Any) -> list[Tool] | None:
    """Returns [{"type": "function", "function": {...}}], or None if there are no tools."""
    return [_tool(each) for each in _objects(value, "list of tools")] or None


def _read_calls(value: Any) -> list[dict[str, Any]]:
    """Returns [{"id"?: str, "type": "function", "function": {"name": str, "arguments": dict}}]."""
    return [_call(each) for each in _objects(value, "tool call")]


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = parsed(value, name)
    if is_empty(value):
        return []
    objects = [parsed(each, name) for each in (value if isinstance(value, list) else [value])]
    if not is_list_of(dict, objects):
        raise UsageError(f"its {name} holds something other than objects")
    return objects


def _function(given: dict[str, Any], what: str) -> dict[str, Any]:
    """Returns the object with the function's name: that under `function`, or else the whole."""
    function = parsed(given.get("function"), what) or given
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f"a {what} has no function with a name")
    if not function["name"].strip():
        raise UsageError(f"a {what} has an empty name")
    return function


def _tool(given: dict[str, Any]) -> Tool:
    function = _function(given, "tool")
    is_flat = function is given
    function = {
        "parameters" if key in ("input_schema", "inputSchema") else key: value
        for key, value in function.items()
        if not is_missing(value) and not (is_flat and key == "type")
    }
    if "parameters" in function:
        function["parameters"] = parsed(function["parameters"], "tool's parameters") or {}
    return {"type": "function", "function": function}


def _call(given: dict[str, Any]) -> dict[str, Any]:
    function = _function(given, "tool call")
    name = function["name"]
    arguments = next((function[key] for key in _ARGUMENTS if not is_empty(function.get(key))), None)
    if arguments is None:
        for key, value in function.items():
            if key not in _KEYS_OF_A_CALL and not is_empty(value):
                raise UsageError(f"the call to {name} has {key} in place of arguments")
    # Some data sets encode the arguments twice.
    arguments = parsed(parsed(arguments, f"call to {name}"), f"call to {name}")
    if not isinstance(arguments, dict | None):
        raise UsageError(f"the arguments of the call to {name} are not an object")
    call = {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
    ids = (as_text(given.get(key), key) for key in ("call_id", "id", "tool_call_id"))
    own_id = next(filter(None, ids), None)
    return {"id": own_id} | call if own_id else call
