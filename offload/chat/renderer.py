"""Runs a Jinja chat template, with each message spelled as that template expects it."""

import hashlib
import inspect
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

from offload.base.errors import UsageError, one_line
from offload.chat import probes
from offload.chat.image_marks import IMAGE_MARK, template_parts
from offload.chat.messages import Message, Tool, tool_call

_RESERVED = {"messages", "conversations", "chat_template"}
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
# GGUF files carry templates that were written for llama.cpp's engine. These rules say the same
# thing in the Jinja that transformers' sandbox allows, where lists cannot change and a message
# has no key for content that is None.
_PORTABLE = (
    (r"set \w+ = (\w+\.\w+)\.append\((.*?)\)(\s*-?%\})", r"set \1 = \1 + [\2]\3"),
    (r"set (\w+) = (\w+\.\w+)\.pop\(0\)(\s*-?%\})", r"set \1 = \2[0] %}{% set \2 = \2[1:]\3"),
    (r"(\|\s*map\([^()]*\))(\s*\|\s*tojson)", r"\1 | list\2"),
    (r"""(\w+)\[['"]content['"]\] is (not )?none""", r"\1.get('content') is \2none"),
)


class TemplateError(UsageError):
    """The template raised an exception."""


@dataclass(frozen=True)
class _Spelling:
    """The ways in which templates differ in what they take. The defaults are the usual ones."""

    content_as_parts: bool = False
    no_tools_as_list: bool = False
    tools_as_variable: bool = False
    reasoning_as_part: bool = False
    requires_reasoning: bool = False
    arguments_as_json: bool = False
    omits_empty_content: bool = False
    call_ids: Literal["given", "nine characters", "named"] = "given"


class Renderer:
    """Renders messages with one template and one set of its variables."""

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        variables: Mapping[str, Any],
        has_tools: bool,
        now: datetime | None = None,
    ) -> None:
        """With `now`, the template's clock is stopped, so that it always gives the same text."""
        reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() | _RESERVED
        if taken := reserved & variables.keys():
            raise UsageError(f"{min(taken)} is not a variable that the chat template may be given.")
        for pattern, replacement in _PORTABLE:
            source = re.sub(pattern, replacement, source)
        self._tokenizer, self._variables, self._now = tokenizer, variables, now
        self.source = with_stopped_clock(source, now)
        self._probe_tools = probes.TOOLS if has_tools else []
        self._spelling = self._find_call_spelling(self._find_text_spelling())

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], is_prompt: bool) -> str:
        """Returns the messages' text. A prompt ends with the opening of the assistant's turn."""
        try:
            return self._render(self._spelling, messages, tools, is_prompt)
        except TemplateError:
            completed = [_with_optional_fields(each) for each in tools]
            if completed == list(tools):
                raise
        return self._render(self._spelling, messages, completed, is_prompt)

    def probe(self, *messages: Message, is_prompt: bool = False) -> str:
        """Returns the text of these messages with the probes' tools, or "" if they are refused."""
        return self._probe(self._spelling, *messages, is_prompt=is_prompt)

    def _find_text_spelling(self) -> _Spelling:
        failure = None
        for as_parts, as_list, as_variable in itertools.product((False, True), repeat=3):
            spelling = _Spelling(as_parts, as_list, as_variable)
            try:
                tool_lists = (self._probe_tools, ())
                texts = [self._render(spelling, [probes.QUESTION], each) for each in tool_lists]
                if all(probes.USER in each for each in texts):
                    break
            except TemplateError as error:
                failure = failure or error
        else:
            raise failure or TemplateError("The chat template leaves out what the user says.")
        if not self._probe(spelling, probes.QUESTION, probes.reply(has_content=True)):
            spelling = replace(spelling, requires_reasoning=True)
        thought = (probes.QUESTION, probes.reply(has_reasoning=True, has_content=True))
        for candidate in (spelling, replace(spelling, reasoning_as_part=True)):
            text = self._probe(candidate, *thought)
            # A template that does not know parts may print the list of them.
            if probes.REASONING in text and not re.search(rf"['\"]{probes.REASONING}", text):
                return candidate
        return spelling

    def _find_call_spelling(self, usual: _Spelling) -> _Spelling:
        long_id = "call_" + "0" * 24
        arguments = {probes.KEYS[0]: probes.NUMBER}
        call = probes.reply() | {"tool_calls": [tool_call(probes.NAMES[0], arguments, long_id)]}
        styles: Any = ("given", "nine characters", "named")
        for call_ids, omits, as_json in itertools.product(styles, (False, True), (False, True)):
            spelling = replace(
                usual, call_ids=call_ids, omits_empty_content=omits, arguments_as_json=as_json
            )
            text = self._probe(spelling, probes.QUESTION, call).rpartition(probes.USER)[2]
            is_whole = probes.NAMES[0] in text and str(probes.NUMBER) in text
            if is_whole and repr(arguments) not in text:
                return spelling
        return usual

    def _probe(self, spelling: _Spelling, *messages: Message, is_prompt: bool = False) -> str:
        try:
            return self._render(spelling, messages, self._probe_tools, is_prompt)
        except TemplateError:
            return ""

    def _render(
        self,
        spelling: _Spelling,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        is_prompt: bool = True,
    ) -> str:
        variables = dict(self._variables)
        if spelling.tools_as_variable:
            today = (self._now or datetime.now()).strftime("%b %d %Y")
            listed = json.dumps(tools, ensure_ascii=False, indent=2) if tools else ""
            variables = {"functions": listed, "datetime": today} | variables
        ids = _new_call_ids(spelling, messages)
        try:
            text = self._tokenizer.apply_chat_template(
                [_spelled(spelling, each, ids) for each in messages],
                list(tools) if tools or spelling.no_tools_as_list else None,
                chat_template=self.source,
                add_generation_prompt=is_prompt,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template raises whatever its author chose.
            raise TemplateError(f"The chat template failed: {one_line(error)}.") from error
        return str(text)


def with_stopped_clock(source: str, now: datetime | None) -> str:
    """Returns the template with this time written in wherever it asks for the present one."""
    return _CLOCK.sub(lambda call: json.dumps(now.strftime(call[2])), source) if now else source


def _with_optional_fields(tool: Tool) -> Tool:
    """Fills in the fields that OpenAI's API lets a tool omit and that some templates require."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {key: each for key, each in defaults.items() if tool["function"].get(key) is None}
    return tool | {"function": tool["function"] | missing}


def _new_call_ids(spelling: _Spelling, messages: Sequence[Message]) -> dict[str, str]:
    """Maps the client's call ids to those that the template needs in their place."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if spelling.call_ids == "named":  # Kimi's template names a tool only through the id.
        return {e["id"]: f"functions.{e['function']['name']}:{n}" for n, e in enumerate(calls)}
    if spelling.call_ids == "given":
        return {}
    results = [each["tool_call_id"] for each in messages if "tool_call_id" in each]
    return {
        each: hashlib.sha256(each.encode(errors="replace")).hexdigest()[:9]
        for each in (*(call["id"] for call in calls), *results)
        if not re.fullmatch("[A-Za-z0-9]{9}", each)
    }


def _spelled(spelling: _Spelling, message: Message, ids: Mapping[str, str]) -> Message:
    own = dict(message)
    parts = [{"type": "text", "text": message["content"]}]
    if IMAGE_MARK in message["content"]:
        own["content"] = parts = template_parts(message["content"])
    if spelling.content_as_parts:
        own["content"] = parts
    if reasoning := message.get("reasoning_content"):
        own["thinking"] = own["reasoning"] = reasoning
        if spelling.reasoning_as_part:
            own["content"] = [{"type": "thinking", "thinking": reasoning}, *parts]
    elif spelling.requires_reasoning and message["role"] == "assistant":
        own["reasoning_content"] = ""
    if "tool_call_id" in own:
        own["tool_call_id"] = ids.get(own["tool_call_id"], own["tool_call_id"])
    if "tool_calls" in own:
        own["tool_calls"] = []
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if spelling.arguments_as_json and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            own["tool_calls"].append(tool_call(name, arguments, ids.get(call["id"], call["id"])))
        if spelling.omits_empty_content and not own["content"]:
            own["content"] = None
    return own
