"""Dividing the weights' RAM, and the CXL tier, between the cycle and a cache."""

from typing import NamedTuple, Protocol

from offload.memory.cxl.budget import CxlBudget
from offload.memory.resident_sets import Demand


class Chosen(Protocol):
    """Weights that are used by choice rather than in a cycle."""

    @property
    def least(self) -> int: ...

    @property
    def total(self) -> int: ...

    def dense_share(self, allowance: int, dense: Demand) -> int: ...


class Allowance(NamedTuple):
    total: int
    cxl: int = 0

    @property
    def ram(self) -> int:
        return self.total - self.cxl


def divide_weights(
    ram: int, demand: Demand, cache: Chosen | None, cxl: CxlBudget | None, cxl_taken: int = 0
) -> tuple[Allowance, Allowance]:
    """For the cycle and for the cache. Both have the same share on CXL, past their buffers."""
    least, total = (cache.least, cache.total) if cache else (0, 0)
    far = cxl.part_of(demand.total + total, demand.cycle + total, ram, cxl_taken) if cxl else 0
    dense = cache.dense_share(ram + far, demand) if cache else ram + far
    held = min(dense, demand.total)
    rest = ram + far - held
    own, other = max(0, held - demand.least), max(0, min(rest, total) - least)
    dense_far = min(own, far * own // max(1, own + other))
    cache_far = min(other, far - dense_far)
    rest = min(rest, ram - (held - dense_far) + cache_far)
    return Allowance(dense, dense_far), Allowance(rest, cache_far)
