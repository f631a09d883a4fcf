"""The names under which a model looks its attention up in transformers' tables."""

import inspect
from typing import Any

IMPLEMENTATION = "_attn_implementation_internal"  # the attribute of a config that holds the name


class Alias(str):
    """Finds our functions in transformers' tables. A model that compares it sees the old name."""

    __slots__ = ()
    __hash__ = str.__hash__

    @property
    def original(self) -> str:
        return self.partition("_")[2]

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or self.original == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def aliases(prefix: str) -> dict[str, Alias]:
    """One for `sdpa` and one for `eager`."""
    return {name: Alias(f"{prefix}_{name}") for name in ("sdpa", "eager")}


def looks_attention_up(module: Any) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in names_in(module)


def names_in(module: Any) -> tuple[str, ...]:
    """The globals and attributes that its `forward` mentions."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()
