"""The opt-in ways to make the KV cache smaller."""

from typing import NamedTuple

from offload.base.errors import UsageError


class KvCacheMode(NamedTuple):
    """The option `kv_cache`, parsed."""

    is_rounded: bool = False  # whether KV blocks are stored in 8 bits
    keeps_inputs: bool = False  # whether attention's input is cached instead of keys and values

    @classmethod
    def parse(cls, name: object) -> "KvCacheMode":
        parts = set(str(name or "auto").split("+"))
        if parts != {"auto"} and not parts <= {"int8", "inputs"}:
            raise UsageError(f"kv_cache={name!r} is not one of auto, int8, inputs and inputs+int8.")
        return cls("int8" in parts, "inputs" in parts)
