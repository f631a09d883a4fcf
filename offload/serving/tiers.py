"""Says what lies on each tier of memory, for the server's page."""

from typing import NamedTuple

import numpy

from offload.engine.parts import Parts
from offload.engine.stats import Stats
from offload.machine.system import process_bytes

_LETTERS = numpy.frombuffer(b"drvv", numpy.uint8)  # by "in RAM" plus twice "in VRAM"


class Tier(NamedTuple):
    """The bytes on one tier."""

    name: str
    weight_bytes: int  # On the drive, these are the weights that no other tier holds.
    kv_cache_bytes: int = 0  # that of the running sequences
    used_bytes: int | None = None  # all that the process holds there, where that is known
    budget_bytes: int | None = None


class Placement(NamedTuple):
    """The tiers, fastest first, and where a mixture's experts are."""

    tiers: list[Tier]
    experts: list[str]  # A layer has a letter for each expert: v for VRAM, r for RAM, d for drive.


class TierReader:
    """Reads a model's placement. Nothing may move meanwhile."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        experts = parts.mixture.ram.experts if parts.mixture else ()
        self._expert_bytes = numpy.array([each.length for each in experts], numpy.int64)

    def read(self, stats: Stats, kv_cache_bytes: int) -> Placement:
        parts = self._parts
        experts, held_twice = self._experts()
        kv_in_vram = 0 if parts.activation_budget.ledger is parts.governor else kv_cache_bytes
        on_cxl, tiers = parts.governor.weights.far_bytes, []
        if stats.gpu:
            tiers.append(Tier("VRAM", stats.vram_bytes, kv_in_vram, None, stats.gpu_budget_bytes))
        in_ram = stats.resident_bytes, kv_cache_bytes - kv_in_vram
        tiers.append(Tier("RAM", *in_ram, process_bytes() - stats.cxl_bytes, stats.budget_bytes))
        if stats.cxl_budget_bytes:
            tiers.append(Tier("CXL", on_cxl, 0, stats.cxl_bytes, stats.cxl_budget_bytes))
        in_memory = sum(each.weight_bytes for each in tiers) - held_twice
        tiers.append(Tier("Drive", max(0, stats.weight_bytes - in_memory)))
        return Placement(tiers, experts)

    def _experts(self) -> tuple[list[str], int]:
        """Returns the letters of each layer, and the bytes that are in both VRAM and RAM."""
        if not (mixture := self._parts.mixture):
            return [], 0
        count = len(self._expert_bytes)
        in_ram, in_vram = mixture.ram.are_ready()[:count], mixture.ram.usage.is_in_vram[:count]
        letters = _LETTERS[in_ram + 2 * in_vram].tobytes().decode()
        layers = [letters[layer.numbers] for layer in self._parts.expert_layers]
        return layers, int(self._expert_bytes[in_ram & in_vram].sum())
