"""Reads an argument's type from a tool's JSON Schema, since many formats write 7 and "7" alike."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import regex

from offload.chat.formats.literals import read_whole_literal

_MOST_BRANCHES = 1000  # References may form a cycle, or multiply.
_PATTERN_SECONDS = 0.05
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


@dataclass(frozen=True)
class Schema:
    """The schemas that may apply to one value, within the `root` that references point into."""

    root: Any
    options: tuple[Any, ...]

    @classmethod
    def of(cls, parameters: Any) -> "Schema":
        return cls(parameters, (parameters,))

    def of_key(self, key: str) -> "Schema":
        named, others = [], []
        for branch in self._branches():
            if key in _mapping(branch, "properties"):
                named.append(branch["properties"][key])
            for pattern, schema in _mapping(branch, "patternProperties").items():
                with suppress(regex.error, TimeoutError):
                    if regex.search(pattern, key, timeout=_PATTERN_SECONDS):
                        named.append(schema)
            others.append(branch.get("additionalProperties"))
        return Schema(self.root, tuple(named or others))

    def of_item(self, index: int) -> "Schema":
        options = []
        for branch in self._branches():
            first = branch.get("prefixItems", branch.get("items"))
            listed = first[index : index + 1] if isinstance(first, list) else []
            options += listed or [branch.get("items")]
        return Schema(self.root, tuple(options))

    def keys(self) -> set[str]:
        return {key for branch in self._branches() for key in _mapping(branch, "properties")}

    def allows(self, value: Any) -> bool:
        """Whether a branch names this value or its type, or no branch names any."""
        verdicts = [_verdict(branch, value) for branch in self._branches()]
        return True in verdicts or False not in verdicts

    def value_of(self, text: str) -> Any:
        """Returns the value of an argument that was written without quotation marks.

        If the schema allows both the string and the value that it spells, that value wins.
        """
        try:
            value = read_whole_literal(text)
        except (ValueError, RecursionError):
            return text
        if self.allows(text) and (isinstance(value, str) or not self.allows(value)):
            return text
        return value

    def conform(self, value: Any) -> Any:
        """Converts between a string and the JSON that it spells, if the schema wants the other."""
        if self.allows(value):
            return value
        if isinstance(value, str):
            return self.value_of(value)
        text = json.dumps(value, ensure_ascii=False)
        return text if self.allows(text) else value

    def _branches(self) -> Iterator[dict[str, Any]]:
        """Yields the options, and all that they include by reference or by a combinator."""
        waiting = list(self.options)
        for _ in range(_MOST_BRANCHES):
            if not waiting:
                return
            if not isinstance(schema := waiting.pop(), dict):
                continue
            yield schema
            waiting += [self._target(schema.get("$ref")), schema.get("then"), schema.get("else")]
            for combinator in ("anyOf", "oneOf", "allOf"):
                if isinstance(schema.get(combinator), list):
                    waiting += schema[combinator]

    def _target(self, reference: Any) -> Any:
        """Only references within the tool's own schema are followed."""
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        target = self.root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): each for index, each in enumerate(target)}
            if not isinstance(target, dict):
                return None
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        return target


def _mapping(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    found = schema.get(keyword)
    return found if isinstance(found, dict) else {}


def _verdict(schema: dict[str, Any], value: Any) -> bool | None:
    """Whether this one schema allows the value, or None if it says nothing of types."""
    kind = "null" if value is None else _TYPES.get(type(value), "object")
    if value is None and schema.get("nullable"):
        return True
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(listed, list):
        return any(each == value and (type(each) is bool) == (kind == "boolean") for each in listed)
    if not (named := schema.get("type")):
        return None
    names = {str(each).lower() for each in (named if isinstance(named, list) else [named])}
    if kind == "integer" or (kind == "number" and value.is_integer()):
        return not names.isdisjoint(("integer", "number"))
    return kind in names
