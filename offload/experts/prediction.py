"""Decides which predictions of a later layer's experts are worth a read.

Each kind of prediction, by its depth and its rank, keeps a record of how often it was right.
"""

import time
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy
from numpy.typing import NDArray

from offload.experts.layer import Expert, ExpertLayer
from offload.experts.ram import RamCache

_MEMORY = 0.99  # of a record, at each prediction of its kind
# A prefetch needs a chance of being right that follows the drive's busy share, within these bounds.
LEAST_CHANCE, MOST_CHANCE = 0.3, 0.85
_REVIEW_LAYERS = 64
_IDLE_ENOUGH = 0.5  # A drive that is busier than this has no time to read two layers ahead.


class Prefetcher:
    """Starts reading the experts that later layers will probably choose."""

    def __init__(self, ram: RamCache) -> None:
        self._ram, self._reader = ram, ram.residency.reader
        self._records: dict[Hashable, tuple[float, float]] = {}  # right, and all
        self._open: dict[ExpertLayer, list[tuple[Expert, Hashable]]] = {}
        self._read: set[Expert] = set()
        self._least_chance = MOST_CHANCE
        self._reviewed = time.perf_counter(), 0.0
        self._layers = 0
        self.prefetches = self.right_prefetches = 0

    @property
    def depth(self) -> int:
        return 2 if self._least_chance < _IDLE_ENOUGH else 1

    def settle(self, layer: ExpertLayer, counts: NDArray[numpy.int64]) -> set[Expert]:
        """Compares predictions with the router's choice. Returns the right ones that were read."""
        right = set()
        for expert, kind in self._open.pop(layer, ()):
            is_right = bool(counts[expert.index])
            hits, total = self._records.get(kind, (0, 0))
            self._records[kind] = hits * _MEMORY + is_right, total * _MEMORY + 1
            if expert in self._read:
                self._read.remove(expert)
                self._ram.settle_prefetch(expert, is_right)
                self.prefetches += 1
                if is_right:
                    right.add(expert)
        self.right_prefetches += len(right)
        return right

    def look_ahead(self, tokens: int, routed: Sequence[tuple[ExpertLayer, list[int]]]) -> None:
        """Prefetches from what the following layers' routers would choose now, the surest first."""
        self._review()
        candidates = []
        for depth, (layer, indices) in enumerate(routed):
            votes = Counter(index for index in indices if 0 <= index < len(layer.experts))
            for rank, (index, count) in enumerate(votes.most_common()):
                kind = (depth, "rank", rank) if tokens == 1 else (depth, "votes", min(count, 3))
                candidates.append((layer, layer.experts[index], kind))
        self._ram.spared = [expert.number for _, expert, _ in candidates]
        for layer, expert, kind in candidates:
            if expert.views or expert in self._read or self._ram.has(expert):
                continue
            self._open.setdefault(layer, []).append((expert, kind))
            hits, total = self._records.get(kind, (0, 0))
            if (hits + 1) / (total + 2) >= self._least_chance and self._ram.prefetch_expert(expert):
                self._read.add(expert)

    def recover(self) -> None:
        self._open.clear()
        self._read.clear()

    def _review(self) -> None:
        """A right prefetch gains only where the drive would have idled, and a wrong one costs only
        where it would not. So one pays if its chance is above the drive's busy share."""
        self._layers += 1
        if self._layers % _REVIEW_LAYERS:
            return
        now = time.perf_counter(), self._reader.busy_seconds
        busy = (now[1] - self._reviewed[1]) / (now[0] - self._reviewed[0])
        self._least_chance += (min(MOST_CHANCE, max(LEAST_CHANCE, busy)) - self._least_chance) / 2
        self._reviewed = now
