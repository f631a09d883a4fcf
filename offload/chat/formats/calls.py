"""The format of tool calls: the markup around a call, and the notation within it.

A reply's calls are written as: head, body, closer, then a further head, body and closer for each
other call, and last a closer of the whole section. A head holds the tool's name, unless the body is
a JSON object that does.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from offload.chat import probes
from offload.chat.formats import markup
from offload.chat.formats.arguments import Notation, derive_notation
from offload.chat.formats.literals import read_literal, skip_space
from offload.chat.formats.markup import Pattern, compiled, pattern_of
from offload.chat.formats.schemas import Schema
from offload.chat.messages import Message, ToolCall

Schemas = Mapping[str, Any]  # the JSON Schema of each tool's parameters, by the tool's name
# Gives what a model writes for this message, without reasoning's markup and the end token.
WriteReply = Callable[[Message], str]

_DECODER = json.JSONDecoder(strict=False)
_ARGUMENTS = {probes.KEYS[0]: probes.NUMBER}


class NoCallError(ValueError):
    """The text is no call, whatever may follow it."""


class _Body(Protocol):
    start: str  # a pattern for its first characters
    closer: str  # the markup that it reads after the last argument

    def read(self, text: str, start: int, name: str, schemas: Schemas) -> tuple[ToolCall, int]: ...


class _JsonArguments:
    """The body is the arguments, as a JSON object."""

    start, closer = r"\s*\{", ""

    def read(self, text: str, start: int, name: str, schemas: Schemas) -> tuple[ToolCall, int]:
        arguments, end = _read_json(text, start)
        return ToolCall.of(name, arguments), end


@dataclass
class _JsonCall:
    """The body is a JSON object with the name and the arguments, in any order."""

    name_key: str | None  # None where the name is itself the key of the arguments
    arguments_key: str
    start: str = r"""\s*\{\s*["']"""
    closer: str = ""

    def read(self, text: str, start: int, name: str, schemas: Schemas) -> tuple[ToolCall, int]:
        call, end = _read_json(text, start)
        try:
            if self.name_key is None:
                ((name, arguments),) = call.items()
                return ToolCall.of(name, arguments), end
            keys = [key for key in (self.arguments_key, "arguments", "parameters") if key in call]
            if not keys and call.keys() - {self.name_key, "id", "type"}:
                raise ValueError("The arguments are under an unknown key.")
            return ToolCall.of(call.get(self.name_key), call[keys[0]] if keys else {}), end
        except ValueError as error:
            raise NoCallError from error


class _SeparateArguments:
    """The body has each argument in markup of its own."""

    def __init__(self, notation: Notation) -> None:
        self.notation, self.start, self.closer = notation, notation.start, notation.closer

    def read(self, text: str, start: int, name: str, schemas: Schemas) -> tuple[ToolCall, int]:
        arguments, end = self.notation.read(text, start, Schema.of(schemas.get(name)))
        return ToolCall.of(name, arguments), end


def _read_json(text: str, start: int) -> tuple[Any, int]:
    """Returns the JSON value at `start` and its end. Models also slip into Python's spelling."""
    try:
        return _DECODER.raw_decode(text, skip_space(text, start))
    except ValueError:
        return read_literal(text, start)


@dataclass(frozen=True)
class Head:
    """The markup that begins a call. The pattern's group `body` starts where the body does."""

    format: "CallFormat"
    markup: str
    pattern: Pattern
    is_first: bool  # whether it begins the first call of a reply, rather than a further one

    @property
    def may_follow_text(self) -> bool:
        """Whether it is distinct enough to be looked for within an answer."""
        before_name = self.markup.partition(probes.NAMES[0])[0]
        return self.is_first and len("".join(markup.lexemes(before_name))) > 2


class CallFormat:
    """Reads calls as `write` writes them. Making one raises ValueError if that is impossible."""

    def __init__(self, write: WriteReply) -> None:
        one = write(probes.reply(calls=1))
        json_body = _find_json_body(one)
        first, end = _locate(one, 0, json_body)
        closing, further = one[end:], None
        two = write(probes.reply(calls=2))
        if probes.NAMES[1] in two:
            end = _locate(two, 0, json_body)[1]
            second, second_end = _locate(two, 1, json_body)
            closing, further = two[second_end:], two[end:second]
        closer = closing if further is None else markup.common_prefix(closing, further)
        self.section_closer = closing[len(closer) :]
        further = None if further is None else markup.without_prefix(further, closer)
        self.body = json_body or self._derive_body(write, further)
        self.closers = [closer if json_body else "", self.section_closer]
        self.heads = [self._head(each, True) for each in _first_heads(write, json_body)]
        if further is not None:
            self.heads.append(self._head(further, False))
        self.markup = one + two + write(probes.reply(calls=1, arguments={"a": "<", "b": ["c"]}))
        self._check(write, first)

    def read(
        self, text: str, start: int, name: str, schemas: Schemas, is_last: bool
    ) -> tuple[ToolCall, int] | None:
        """Returns the call whose body is at `start` and its end, or None if it is not whole yet.

        If the text `is_last` in the reply, the model may have left out the outer closers.
        """
        endings = [self.section_closer, *markup.endings(self.body.closer)] if is_last else []
        for ending in ("", *endings):
            try:
                call, end = self.body.read(text + ending, start, name, schemas)
            except NoCallError:
                raise
            except (ValueError, RecursionError):
                continue
            return call, min(end, len(text))
        return None

    def _head(self, text: str, is_first: bool) -> Head:
        pattern = compiled(f"{pattern_of(text)}(?P<body>{self.body.start})")
        return Head(self, text, pattern, is_first)

    def _derive_body(self, write: WriteReply, further: str | None) -> _Body:
        def write_call(arguments: dict[str, Any]) -> str:
            return write(probes.reply(calls=1, arguments=arguments)).rpartition(probes.NAMES[0])[2]

        followers = [pattern_of(self.section_closer) or "$"]
        if further is not None:
            followers.append(pattern_of(further + write_call(_ARGUMENTS).split(probes.KEYS[0])[0]))
        notation = derive_notation(write_call, self.section_closer, "|".join(followers))
        return _SeparateArguments(notation)

    def _check(self, write: WriteReply, start: int) -> None:
        arguments = {probes.KEYS[0]: 'a "b"\nc', probes.KEYS[1]: [1, {"d": True}]}
        text = write(probes.reply(calls=1, arguments=arguments))
        found = self.read(text, start, probes.NAMES[0], {}, is_last=True)
        if not found or found[0] != ToolCall.of(probes.NAMES[0], arguments):
            raise ValueError("The template's own call is not read back.")


def _json_objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Yields every JSON object in a probe's text with its span, the outer before the inner."""
    for start in (index for index, character in enumerate(text) if character == "{"):
        with suppress(ValueError):
            value, end = _DECODER.raw_decode(text, start)
            yield value, start, end


def _find_json_body(text: str) -> _Body | None:
    for value, _, _ in _json_objects(text):
        if value == _ARGUMENTS:
            return _JsonArguments()
        keys = [key for key, each in value.items() if each in (_ARGUMENTS, json.dumps(_ARGUMENTS))]
        if keys == [probes.NAMES[0]]:
            return _JsonCall(None, "")
        if keys and (names := [key for key, each in value.items() if each == probes.NAMES[0]]):
            return _JsonCall(names[0], keys[0])
    return None


def _locate(text: str, index: int, json_body: _Body | None) -> tuple[int, int]:
    """Returns where the body of a probe's call starts, and where its one argument ends."""
    name, number = probes.NAMES[index], str(probes.NUMBER)
    value = text.index(number, text.index(name))
    if json_body is None:
        return text.rindex(name, 0, value) + len(name), value + len(number)
    around = [(a, b) for _, a, b in _json_objects(text) if a < value < b]
    if isinstance(json_body, _JsonCall):
        around = [(a, b) for a, b in around if name in text[a:b]]
    if not around:
        raise ValueError("The call is not JSON.")
    return around[-1]


def _first_heads(write: WriteReply, json_body: _Body | None) -> list[str]:
    """Returns the markup before the first call, both at the start of a reply and after text."""
    heads = []
    for has_content in (False, True):
        text = write(probes.reply(has_content=has_content, calls=1))
        with suppress(ValueError):
            heads.append(text[: _locate(text, 0, json_body)[0]].rpartition(probes.CONTENT)[2])
    return list({tuple(markup.lexemes(each)): each for each in heads}.values())


def write_generic(message: Message) -> str:
    """Writes calls as JSON in tags, for a template with no format. Most models have seen this."""
    blocks = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        for call in message.get("tool_calls", ())
    ]
    return "\n".join(filter(None, (message["content"], *blocks)))


def _write_tagged(opener: str, message: Message) -> str:
    blocks = []
    for function in (call["function"] for call in message["tool_calls"]):
        pairs = "".join(
            f"<parameter={key}>\n{each if isinstance(each, str) else json.dumps(each)}\n"
            "</parameter>\n"
            for key, each in function["arguments"].items()
        )
        blocks.append(f"{opener}<function={function['name']}>{pairs}</function></tool_call>")
    return message["content"] + "".join(blocks)


def _write_list(message: Message) -> str:
    return json.dumps([call["function"] for call in message["tool_calls"]])


GENERIC = CallFormat(write_generic)
# Models fall back on these whatever their template says, so they are always read. Qwen3-Coder
# often leaves out the outer tag's opener.
COMMON = (GENERIC, *(CallFormat(partial(_write_tagged, each)) for each in ("<tool_call>", "")))
# A model that is asked for the generic format may still write a bare list.
BARE_LIST = CallFormat(_write_list)
