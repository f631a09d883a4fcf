"""The prefix cache's former names, until its users import it from kv_cache."""

from typing import Any

from offload.kv_cache.prefix_cache import LEAST_TOKENS, Prefix, PrefixCache, can_keep, shared_length

__all__ = ["LEAST_TOKENS", "Prefix", "Prefixes", "can_keep", "shared_length"]


class Prefixes(PrefixCache):
    def __init__(self, keys: Any, activation_budget: Any, itemsize: int, limit: int) -> None:
        super().__init__(keys, itemsize, limit)
