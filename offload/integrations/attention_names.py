"""Makes a model call offload's attention, by the name that its config gives to transformers."""

import inspect
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface

from offload.integrations.private import require

_IMPLEMENTATION = "_attn_implementation_internal"  # the attribute of a config that holds the name


class Alias(str):
    """The name of one of our functions. A model that compares it finds the name it replaces."""

    __slots__ = ()
    __hash__ = str.__hash__

    @property
    def original(self) -> str:
        return self.partition("_")[2]

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or self.original == other

    def __ne__(self, other: object) -> bool:
        return not self == other


class AttentionBackend:
    """Stands in for `sdpa` and `eager`. It is in transformers' tables only while it has a user."""

    def __init__(
        self, prefix: str, attend: Callable[..., Any], make_mask: Callable[..., Any] | None = None
    ) -> None:
        """Both functions take the name that they replace, and then transformers' arguments."""
        names = ("sdpa", "eager")
        self.aliases: dict[Any, Alias] = {name: Alias(f"{prefix}_{name}") for name in names}
        self._functions: dict[Any, Callable[..., Any]] = {AttentionInterface: attend}
        if make_mask:
            self._functions[AttentionMaskInterface] = make_mask
        self._users = 0
        self._lock = threading.RLock()  # A collection can release a user at any moment.

    def register_for(self, user: object) -> None:
        """Keeps the aliases registered until `user` is collected."""
        tables = [require(interface, "_global_mapping") for interface in self._functions]
        with self._lock:
            self._users += 1
            weakref.finalize(user, self._release, tables)
            for interface, function in self._functions.items():
                for name, alias in self.aliases.items():
                    interface.register(alias, partial(function, name))

    def _release(self, tables: list[dict[str, Any]]) -> None:
        """transformers has no public way to remove an entry."""
        with self._lock:
            self._users -= 1
            if not self._users:
                for table in tables:
                    for alias in self.aliases.values():
                        table.pop(alias, None)


def attention_name(config: Any) -> str | None:
    """Returns the config's `attn_implementation` as the user knows it, never an alias."""
    name = vars(config).get(_IMPLEMENTATION) or require(config, _IMPLEMENTATION)
    return name.original if isinstance(name, Alias) else name


def set_attention_name(config: Any, name: str | None) -> None:
    """Changes this config alone. transformers' setter would change its sub-configs too."""
    vars(config)[_IMPLEMENTATION] = name


def looks_attention_up(module: Any) -> bool:
    """Whether the module's `forward` takes its attention from transformers' table."""
    return "ALL_ATTENTION_FUNCTIONS" in names_in(module)


def names_in(module: Any) -> tuple[str, ...]:
    """Returns the globals and attributes that the module's `forward` mentions."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()
