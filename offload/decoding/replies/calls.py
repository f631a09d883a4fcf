"""Tool calls, as each family of models writes them."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Schemas = Mapping[str, Any]  # of each tool's parameters, by its name

_BAR, _SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_DSML = f"{_BAR}DSML{_BAR}"


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON

    @classmethod
    def of(cls, name: object, arguments: object) -> "ToolCall":
        """Raises ValueError, as all of these readers do, for what is no call."""
        if isinstance(arguments, str):
            arguments = json.loads(arguments or "{}", strict=False)
        if not (isinstance(name, str) and re.fullmatch(r"[\w.:/-]+", name.strip())):
            raise ValueError("no name")
        if not isinstance(arguments, dict):
            raise ValueError("no arguments")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        # Half of a surrogate pair can be written only as an escape.
        return cls(name.strip(), text.encode(errors="backslashreplace").decode())


def _deepseek(*words: str) -> str:
    return f"<{_BAR}{_SPACE.join(words)}{_BAR}>"


def read_json(body: str, _: Schemas) -> list[ToolCall]:
    if not isinstance(call := json.loads(body, strict=False), dict):
        raise ValueError("no object")
    return [ToolCall.of(call.get("name"), call.get("arguments", call.get("parameters", {})))]


def _read_tagged(body: str, schemas: Schemas) -> list[ToolCall]:
    """Qwen's JSON, Qwen's tags, or GLM's."""
    if (body := body.strip()).startswith("{"):
        return read_json(body, schemas)
    if found := re.fullmatch(r"<function=([^>]*)>(.*)</function>", body, re.DOTALL):
        name, rest = found.groups()
        pair = r"\s*<parameter=([^>]*)>\n?(.*?)\n?</parameter>"
    else:
        name, *parts = body.partition("<arg_key>")
        rest, pair = "".join(parts), r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>"
    known = (schemas.get(name.strip()) or {}).get("properties")
    known = known if isinstance(known, dict) else {}
    arguments = {key: _typed(text, known.get(key)) for key, text in _all_of(pair, rest)}
    return [ToolCall.of(name, arguments)]


def _read_deepseek(body: str, _: Schemas) -> list[ToolCall]:
    begin, end = _deepseek("tool", "call", "begin"), _deepseek("tool", "call", "end")
    calls = []
    for name, rest in _all_of(rf"\s*{begin}(.*?){_deepseek('tool', 'sep')}(.*?){end}", body):
        fenced = re.fullmatch(r"(.*?)\n```json\n(.*)```\s*", rest, re.DOTALL)  # before V3.1
        calls.append(ToolCall.of(*fenced.groups()) if fenced else ToolCall.of(name, rest))
    return calls


def _read_dsml(body: str, _: Schemas) -> list[ToolCall]:
    pair = rf'\s*<{_DSML} ?parameter name="([^"]*)" string="(\w+)">(.*?)</{_DSML} ?parameter>'
    calls = []
    for name, rest in _all_of(rf'\s*<{_DSML} ?invoke name="([^"]*)">(.*?)</{_DSML} ?invoke>', body):
        values = _all_of(pair, rest)
        arguments = {key: e if is_text == "true" else json.loads(e) for key, is_text, e in values}
        calls.append(ToolCall.of(name, arguments))
    return calls


def _all_of(pattern: str, text: str) -> list[tuple[str, ...]]:
    """The groups of each match, which together must be all of the text."""
    found, start, compiled = [], 0, re.compile(pattern, re.DOTALL)
    while match := compiled.match(text, start):
        found.append(match.groups())
        start = match.end()
    if text[start:].strip():
        raise ValueError("stray text")
    return found


def _typed(text: str, schema: object) -> object:
    """Tags do not tell 7 from "7", but the tool's schema does."""
    schema = schema if isinstance(schema, dict) else {}
    options = schema.get("anyOf") or schema.get("oneOf") or [schema]
    options = options if isinstance(options, list) else []
    kinds = [each.get("type") for each in options if isinstance(each, dict)]
    kinds = [kind for each in kinds for kind in (each if isinstance(each, list) else [each])]
    if "string" in kinds and not (text == "null" and "null" in kinds):
        return text
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


class Wrapping(NamedTuple):
    closing: str
    read: Callable[[str, Schemas], list[ToolCall]]


WRAPPINGS = {  # by their opening
    "<tool_call>": Wrapping("</tool_call>", _read_tagged),
    _deepseek("tool", "calls", "begin"): Wrapping(
        _deepseek("tool", "calls", "end"), _read_deepseek
    ),
    **{
        f"<{_DSML}{name}>": Wrapping(f"</{_DSML}{name}>", _read_dsml)
        for name in ("function_calls", "tool_calls", " calls")
    },
}
TOKENS = frozenset(  # which a tokenizer may count as special, and a reader needs
    {
        *WRAPPINGS,
        *(each.closing for each in WRAPPINGS.values()),
        *(_deepseek("tool", "call", "begin"), _deepseek("tool", "call", "end")),
        *(_deepseek("tool", "sep"), _DSML),
        *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    }
)


def describe_tools(template: str, tools: list[Any]) -> str | None:
    """For the system prompt, where a template writes DeepSeek's calls and leaves the tools out."""
    begin, end = (_deepseek("tool", "calls", word) for word in ("begin", "end"))
    if begin not in template:
        return None
    sep = _deepseek("tool", "sep")
    call = (
        f"function{sep}NAME\n```json\nARGUMENTS\n```"
        if "```json" in template
        else f"NAME{sep}ARGUMENTS"
    )
    call = _deepseek("tool", "call", "begin") + call + _deepseek("tool", "call", "end")
    listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
    return (
        f"## Tools\nYou may call these functions:\n{listed}\n\nWrite calls in exactly this form, "
        f"where ARGUMENTS is a JSON object:\n{begin}{call}{end}"
    )
