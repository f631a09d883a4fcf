"""The values in a row: what counts as empty, as text, and as a list or object held in a string."""

import ast
import json
import math
import re
import warnings
from typing import Any

from offload.base.errors import UsageError

# numpy prints an array of objects with no commas. Strings are matched so as to be passed over.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|\}\s+(?=\{)""")


def is_missing(value: Any) -> bool:
    """Whether it is null, or the NaN that pandas puts in an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return is_missing(value) or (isinstance(value, list | dict) and not value)


def is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


def as_text(value: Any, name: str) -> str:
    if is_missing(value):
        return ""
    if not isinstance(value, str | int | float):
        raise UsageError(f"its {name} is not text")
    # JSON that was cut by length can hold half of an emoji, which no tokenizer takes.
    return str(value).encode("utf-8", "replace").decode()


def as_flag(value: Any) -> bool | None:
    """Reads true or false as JSON, Python or a spreadsheet writes it, or else returns None."""
    word = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    if word in ("true", "yes", "1", "1.0"):
        return True
    return False if word in ("false", "no", "0", "0.0") else None


def without_padding(value: Any, feature: Any) -> Any:
    """Drops the nulls by which Arrow gives every object of a column the keys of all the others.

    A feature of `Json` is stored as text, so its nulls are the data's own.
    """
    if type(feature).__name__ == "Json":
        return value
    if isinstance(value, list):
        return [without_padding(each, getattr(feature, "feature", None)) for each in value]
    if isinstance(value, dict):
        inner = feature if isinstance(feature, dict) else {}
        return {k: without_padding(e, inner.get(k)) for k, e in value.items() if e is not None}
    return value


def parsed(value: Any, name: str) -> Any:
    """Returns the value that a string holds as JSON or as Python prints it, or None if empty."""
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False) if value.strip() else None
        except (ValueError, RecursionError):
            value = _python_literal(value, name)
    return None if is_missing(value) else value


def _python_literal(text: str, name: str) -> Any:
    text = _STRING_OR_GAP.sub(lambda found: found[1] or "}, ", text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes.
            tree = ast.parse(text, mode="eval")
        # The trip through JSON refuses what only Python has, such as sets, bytes and `...`.
        return json.loads(json.dumps(ast.literal_eval(_WithoutNumpy().visit(tree))))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UsageError(f"its {name} is neither JSON nor a Python literal") from None


class _WithoutNumpy(ast.NodeTransformer):
    """Turns `array([...], dtype=object)` into its list, and `nan` into None."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array"
        return self.visit(node.args[0]) if is_array and len(node.args) == 1 else node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(None) if node.id == "nan" else node
