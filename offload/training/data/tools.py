"""Converts tools and calls from the forms that data sets use to the one that templates take."""

from typing import Any

from offload.base.errors import UsageError
from offload.chat.messages import Tool
from offload.training.data.values import as_text, is_empty, is_missing, parsed

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = ("name", "id", "call_id", "tool_call_id", "type", "index", *_ARGUMENTS)


def read_tools(value: Any) -> list[Tool] | None:
    """Gives [{"type": "function", "function": {...}}], or None if there are no tools."""
    return [_tool(each) for each in _objects(value, "list of tools")] or None


def read_calls(value: Any) -> list[dict[str, Any]]:
    """Gives [{"id"?: str, "type": "function", "function": {"name": str, "arguments": dict}}]."""
    return [_call(each) for each in _objects(value, "tool call")]


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = parsed(value, name)
    if is_empty(value):
        return []
    objects = [parsed(each, name) for each in (value if isinstance(value, list) else [value])]
    if not all(isinstance(each, dict) for each in objects):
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
            if key not in _CALL_KEYS and not is_empty(value):
                raise UsageError(f"the call to {name} has {key} in place of arguments")
    # Some data sets encode the arguments twice.
    arguments = parsed(parsed(arguments, f"call to {name}"), f"call to {name}")
    if not isinstance(arguments, dict | None):
        raise UsageError(f"the arguments of the call to {name} are not an object")
    call = {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
    ids = (as_text(given.get(key), key) for key in ("call_id", "id", "tool_call_id"))
    own_id = next(filter(None, ids), None)
    return {"id": own_id} | call if own_id else call
