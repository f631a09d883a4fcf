"""Guessing which experts a later layer will choose, and whether a guess is worth a read.

A guess comes from that layer's own router, applied early, or from what has followed this layer's
choices before. Each kind of guess keeps a record of how often it was right.
"""

import time
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy
from numpy.typing import NDArray

from offload.experts.layer import Expert, ExpertLayer
from offload.experts.ram import RamCache

MOST_DEPTH = 2  # layers ahead

_MEMORY = 0.99  # of a record, at each guess of its kind
_LEAST_CHANCE, _MOST_CHANCE = 0.3, 0.85
_REVIEW_LAYERS = 64
_AFFINITY_STEPS = 3
_TRIAL_PERIOD = 8  # the deepest look is taken in one review of these, even if it has not paid


class Affinity:
    """How often each expert of a layer was chosen after each of the layer before."""

    def __init__(self, before: int, after: int) -> None:
        self._together = numpy.zeros((before, after), dtype=numpy.float32)
        self._seen = numpy.ones((before, 1), dtype=numpy.float32)

    def note(self, before: NDArray[numpy.int64], after: NDArray[numpy.int64]) -> None:
        self._together[before[:, None], after] += 1
        self._seen[before] += 1

    def chances(self, before: NDArray[numpy.int64]) -> NDArray[numpy.float32]:
        return (self._together[before] / self._seen[before]).mean(axis=0)


class Prefetcher:
    def __init__(self, ram: RamCache) -> None:
        self._ram, self._reader = ram, ram.residency.reader
        self._next: dict[ExpertLayer, ExpertLayer] = {}  # while decoding
        self._affinities: dict[ExpertLayer, Affinity] = {}  # by the earlier layer
        self._last: tuple[ExpertLayer, NDArray[numpy.int64]] | None = None
        self._records: dict[Hashable, tuple[float, float]] = {}  # right, and all
        self._open: dict[ExpertLayer, list[tuple[Expert, Hashable]]] = {}
        self._read: set[Expert] = set()
        self._least_chance = _MOST_CHANCE
        self._reviewed = time.perf_counter(), 0.0
        self._layers = self._deep_reads = 0
        self.depth = MOST_DEPTH
        self.guesses = self.right_guesses = 0

    def settle(self, layer: ExpertLayer, counts: NDArray[numpy.int64]) -> set[Expert]:
        """Compares the guesses with the router's choice. Gives the right ones that were read."""
        right = set()
        for expert, kind in self._open.pop(layer, ()):
            is_right = bool(counts[expert.index])
            hits, total = self._records.get(kind, (0, 0))
            self._records[kind] = hits * _MEMORY + is_right, total * _MEMORY + 1
            if expert in self._read:
                self._read.remove(expert)
                self._ram.settle_guess(expert, is_right)
                self.guesses += 1
                right |= {expert} if is_right else set()
        self.right_guesses += len(right)
        return right

    def look_ahead(
        self,
        layer: ExpertLayer,
        chosen: NDArray[numpy.int64],
        tokens: int,
        routed: Sequence[tuple[ExpertLayer, list[int]]],
    ) -> None:
        """`routed` has what the following layers' routers would choose now, the surest first."""
        self._review()
        chances = self._learn(layer, chosen) if tokens == 1 else None
        self._last = self._last if tokens == 1 else None
        candidates: list[tuple[ExpertLayer, int, Hashable]] = []
        for depth, (later, indices) in enumerate(routed):
            votes = Counter(index for index in indices if 0 <= index < len(later.experts))
            for rank, (index, count) in enumerate(votes.most_common()):
                step = -1 if depth or chances is None else int(chances[index] * _AFFINITY_STEPS)
                kind: Hashable = (depth, rank, step) if tokens == 1 else (depth, min(count, 3))
                candidates.append((later, index, kind))
        if not routed and chances is not None:
            likeliest = numpy.argsort(-chances)[: len(chosen)].tolist()
            candidates = [(self._next[layer], i, int(chances[i] * 10)) for i in likeliest]
        self._ram.spared = [later.experts[index].number for later, index, _ in candidates]
        for later, index, kind in candidates:
            self._consider(
                later, later.experts[index], kind, bool(routed) and later is not routed[0][0]
            )

    def recover(self) -> None:
        self._open.clear()
        self._read.clear()

    def _consider(self, layer: ExpertLayer, expert: Expert, kind: Hashable, is_deep: bool) -> None:
        if expert.views or expert in self._read or self._ram.has(expert):
            return
        self._open.setdefault(layer, []).append((expert, kind))
        hits, total = self._records.get(kind, (0, 0))
        if (hits + 1) / (total + 2) >= self._least_chance and self._ram.guess(expert):
            self._read.add(expert)
            self._deep_reads += is_deep

    def _learn(
        self, layer: ExpertLayer, chosen: NDArray[numpy.int64]
    ) -> NDArray[numpy.float32] | None:
        """Gives the chances of the next layer's experts."""
        last, self._last = self._last, (layer, chosen)
        if last:
            if self._next.get(last[0]) is not layer:
                self._affinities[last[0]] = Affinity(len(last[0].experts), len(layer.experts))
                self._next[last[0]] = layer
            self._affinities[last[0]].note(last[1], chosen)
        affinity = self._affinities.get(layer)
        return affinity.chances(chosen) if affinity and len(chosen) else None

    def _review(self) -> None:
        """A right guess gains only where the drive would have idled, and a wrong one costs only
        where it would not. So a guess pays if its chance is above the drive's busy share."""
        self._layers += 1
        reviews, rest = divmod(self._layers, _REVIEW_LAYERS)
        if rest:
            return
        now = time.perf_counter(), self._reader.busy_seconds
        busy = (now[1] - self._reviewed[1]) / (now[0] - self._reviewed[0])
        self._least_chance += (min(_MOST_CHANCE, max(_LEAST_CHANCE, busy)) - self._least_chance) / 2
        self.depth = MOST_DEPTH if self._deep_reads or reviews % _TRIAL_PERIOD == 0 else 1
        self._reviewed, self._deep_reads = now, 0
