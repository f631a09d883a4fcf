"""The opt-in ways to make the KV cache smaller."""

from typing import NamedTuple

from offload.base.errors import UsageError


class KvCacheMode(NamedTuple):
    is_rounded: bool = False  # sheets are in 8 bits
    keeps_inputs: bool = False  # of attention, in the place of its keys and values

    @classmethod
    def parse(cls, name: object) -> "KvCacheMode":
        parts = set(str(name or "auto").split("+"))
        if parts != {"auto"} and not parts <= {"int8", "inputs"}:
            raise UsageError(f"kv_cache={name!r} is not one of auto, int8, inputs and inputs+int8.")
        return cls("int8" in parts, "inputs" in parts)
