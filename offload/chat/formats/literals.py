"""Reads the values that templates write as arguments: JSON, Python's literals, and mixtures of the
two, in which keys may be bare and a token of the model's may stand for the quotation mark."""

import json
import math
import re
from typing import Any

_CONSTANTS = {"true": True, "True": True, "false": False, "False": False}
_SCALAR = re.compile(r"[Tt]rue|[Ff]alse|null|None|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?")
_STRING = re.compile(r""""((?:[^"\\]++|\\.)*+)"|'((?:[^'\\]++|\\.)*+)'""", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPES = dict(zip("nrtbf\\'\"/", "\n\r\t\b\f\\'\"/", strict=True))
_BARE_KEY = re.compile(r"[^:,{}\[\]\n]+(?=:)")
_SPACE = re.compile(r"\s*")


def read_whole_literal(text: str) -> Any:
    """Returns the value that the text spells. Raises ValueError unless it is exactly one."""
    value, end = read_literal(text, 0)
    if text[end:].strip():
        raise ValueError("Text follows the value.")
    return value


def read_literal(text: str, start: int, quote: str | None = None) -> tuple[Any, int]:
    """Returns the value at `start` and its end. Nothing is escaped between two of `quote`."""
    start = skip_space(text, start)
    if found := _read_string(text, start, quote):
        return found
    if text.startswith(("[", "{"), start):
        return _read_container(text, start, quote)
    if not (scalar := _SCALAR.match(text, start)):
        raise ValueError("There is no value.")
    if scalar[0].isalpha():
        return _CONSTANTS.get(scalar[0]), scalar.end()
    number = json.loads(scalar[0])
    if isinstance(number, float) and not math.isfinite(number):
        raise ValueError("The number is too large.")
    return number, scalar.end()


def skip_space(text: str, start: int) -> int:
    found = _SPACE.match(text, start)
    return found.end() if found else start


def _read_string(text: str, start: int, quote: str | None) -> tuple[str, int] | None:
    if quote and text.startswith(quote, start):
        end = text.index(quote, start + len(quote))
        return text[start + len(quote) : end], end + len(quote)
    if found := _STRING.match(text, start):
        value = _ESCAPE.sub(_unescaped, found[1] or found[2] or "")
        # JSON escapes a character beyond the basic plane as a surrogate pair.
        joined = value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return joined, found.end()
    return None


def _unescaped(found: re.Match[str]) -> str:
    if len(escape := found[0]) > 2:
        return chr(int(escape[2:], 16))
    return _ESCAPES.get(escape[1], escape)


def _read_container(text: str, start: int, quote: str | None) -> tuple[Any, int]:
    is_object = text[start] == "{"
    closer = "}" if is_object else "]"
    keys = []
    values = []
    at = skip_space(text, start + 1)
    while not text.startswith(closer, at):
        if is_object:
            key, at = _read_key(text, at, quote)
            keys.append(key)
        value, at = read_literal(text, at, quote)
        values.append(value)
        at = skip_space(text, at)
        if text.startswith(",", at):
            at = skip_space(text, at + 1)
        elif not text.startswith(closer, at):
            raise ValueError("A comma is missing.")
    return (dict(zip(keys, values, strict=True)) if is_object else values), at + 1


def _read_key(text: str, start: int, quote: str | None) -> tuple[str, int]:
    """Returns an object's key, and the index at which its value starts."""
    if found := _read_string(text, start, quote):
        key, end = found
    elif bare := _BARE_KEY.match(text, start):
        key, end = bare[0].strip(), bare.end()
    else:
        raise ValueError("There is no key.")
    if not text.startswith(":", end := skip_space(text, end)):
        raise ValueError("A colon is missing.")
    return key, end + 1
