"""Which experts a cache keeps: those that the router has favoured lately, in any layer.

csrc/experts/slots.cpp follows the same rules for the experts in RAM.
"""

from collections.abc import Collection, Sequence
from enum import IntEnum

import numpy
from numpy.typing import NDArray

HALF_LIFE = 4  # in uses of an average expert, so a sparser model has a longer memory
MOST_EVIDENCE = 8  # a pass counts as this many tokens at most, so that no prompt flushes a cache
NONE = -1  # for no expert, or no slot

_PROMPT_WORTH = 0.05
_OVERSIZED = 1e6
# An expert with this score is the last to lose its slot, whatever the slot's size.
HELD_SCORE = 1e8


Numbers = NDArray[numpy.int64]  # of experts, or of slots
Mask = NDArray[numpy.bool_]
Fit = NDArray[numpy.float64]  # how unwilling an expert is to take each slot


class Sweep(IntEnum):
    """How a pass goes through the layers, as in csrc/experts/cache.h."""

    INFERENCE = 0
    FORWARD = 1
    BACKWARD = 2


def fit_among(sizes: Sequence[int], size: int) -> Fit:
    """Returns a penalty for each slot, so that a larger one than is needed is taken last."""
    slots = numpy.array(sizes)
    return numpy.where(slots < size, numpy.inf, _OVERSIZED * (slots > slots[slots >= size].min()))


class Usage:
    """Each expert's score, which is its decayed uses, and where it is. The core shares these."""

    def __init__(self, count: int) -> None:
        self.scores = numpy.zeros(count + 1)
        self.scores[NONE] = -2  # so that an empty slot is taken first
        self.totals = numpy.zeros(count)  # not decayed
        self.is_in_vram = numpy.zeros(count + 1, dtype=bool)
        self.ready_slots = numpy.full(
            count, NONE, numpy.int64
        )  # the slot in RAM that has all of it
        self.copies = numpy.zeros(count + 1, numpy.int32)  # to the GPU, which may still read that

    def listed(self) -> tuple[int, ...]:
        """Returns it as the core takes it."""
        arrays = self.scores, self.totals, self.is_in_vram, self.ready_slots, self.copies
        return tuple(each.ctypes.data for each in arrays)

    def note(self, numbers: slice, chosen: NDArray[numpy.int64]) -> NDArray[numpy.int64]:
        """Notes a layer's routing, which has a row for each token. Returns each expert's tokens."""
        scores, (tokens, top_k) = self.scores[numbers], chosen.shape
        count, evidence = len(scores), min(tokens, MOST_EVIDENCE)
        # Some routers mark a token that goes to no expert with an index out of range.
        indices = numpy.minimum(chosen.ravel().view(numpy.uint64), count).view(numpy.int64)
        counts = numpy.bincount(indices, minlength=count + 1)[:count]
        uses = counts if tokens == evidence else counts * (evidence / tokens)
        scores *= 0.5 ** (evidence * top_k / count / HALF_LIFE)
        scores += uses
        self.totals[numbers] += uses
        return counts

    def note_one(self, numbers: slice, number: int) -> None:
        """Notes a use in a layer whose routing shows only in the experts that are asked for."""
        self.scores[numbers] *= 0.5 ** (1 / (numbers.stop - numbers.start) / HALF_LIFE)
        self.scores[number] += 1
        self.totals[number] += 1

    def discount(self, numbers: slice) -> None:
        """Caps the scores of a layer that only prompts use, which would not decay in an answer."""
        self.scores[numbers] = self.scores[numbers].clip(max=_PROMPT_WORTH)


class Slots:
    """Which expert each of a cache's slots holds. Both are known by their numbers."""

    def __init__(self, usage: Usage, capacity: int) -> None:
        self._scores, self._copies = usage.scores, usage.copies
        self._owners = numpy.full(capacity, NONE)
        self.count = 0  # the slots that there is memory for
        self.slot_of: dict[int, int] = {}

    def owner(self, slot: int) -> int | None:
        return None if (number := int(self._owners[slot])) == NONE else number

    def weakest(
        self,
        held: Collection[int] = (),
        fit: Fit | None = None,
        is_redundant: NDArray[numpy.bool_] | None = None,
    ) -> int | None:
        """Returns the slot to fill next: never that of an expert that is `held` or being copied.
        Redundant experts go first, from the one that is surest to stay in VRAM."""
        owners, slot_of = self._owners[: self.count], self.slot_of
        worth = self._scores[owners]
        if is_redundant is not None:
            redundant = is_redundant[owners]
            worth[redundant] = 1 / (2 + worth[redundant]) - 1
        if fit is not None:
            worth += fit[: self.count]
        worth[[slot_of[number] for number in held if number in slot_of]] = numpy.inf
        worth[self._copies[owners] > 0] = numpy.inf
        return int(slot) if self.count and worth[slot := worth.argmin()] < numpy.inf else None

    def assign(self, slot: int, number: int | None) -> None:
        self.slot_of.pop(int(self._owners[slot]), None)
        self._owners[slot] = NONE if number is None else number
        if number is not None:
            self.slot_of[number] = slot

    def keep_only(self, numbers: Collection[int]) -> None:
        """Empties the other experts' slots, and repairs an `assign` that was cut short."""
        self.slot_of = {n: slot for n, slot in self.slot_of.items() if n in numbers}
        self._owners[:] = NONE
        self._owners[list(self.slot_of.values())] = list(self.slot_of)
