"""Divides the GPU's share of a layer's experts into waves, each of which shares its launches."""

from collections.abc import Callable

import numpy
from numpy.typing import NDArray

from offload.experts.layer import ExpertLayer
from offload.experts.policy import Numbers
from offload.experts.vram import VramCache
from offload.experts.vram_slots import NO_NUMBERS
from offload.kernels.mixture import ExpertShape

# Queues the kernels for experts of one shape, given their indices in the layer and their addresses.
RunAlike = Callable[[ExpertShape, Numbers, Numbers], None]


def sort_pairs(chosen: NDArray[numpy.int64], experts: int) -> Numbers:
    """Returns the places in the flattened choices, in the order of their experts. A choice that is
    no expert's is left out."""
    keys = numpy.minimum(chosen.ravel().view(numpy.uint64), experts)
    # numpy sorts short integers in linear time.
    order = keys.astype(numpy.min_scalar_type(experts)).argsort(kind="stable")
    return order[: numpy.count_nonzero(keys < experts)]


def pairs_of(pairs: Numbers, counts: Numbers, indices: Numbers) -> Numbers:
    """Returns these experts' part of the sorted pairs, given every expert's count."""
    is_wanted = numpy.zeros(len(counts), bool)
    is_wanted[indices] = True
    return pairs[is_wanted.repeat(counts)]


def most_copies(vram: VramCache) -> int:
    """A wave borrows half of the slots at most, so that the next can be copied meanwhile."""
    return max(1, vram.slots.count // 2)


class Waves:
    """One call of a layer. It is one wave, unless VRAM has too few slots to lend."""

    def __init__(
        self, vram: VramCache, layer: ExpertLayer, present: Numbers, run_alike: RunAlike
    ) -> None:
        """The first wave starts with the experts that are `present` in VRAM."""
        self._vram, self._layer, self._run_alike = vram, layer, run_alike
        self._waiting, self._copies = present, 0

    def add(self, numbers: Numbers) -> None:
        """Copies experts that RAM has just delivered, and runs each wave that they fill."""
        most = most_copies(self._vram)
        while numbers.size:
            room = most - self._copies
            asked, numbers = numbers[:room], numbers[room:]
            left = self._vram.bring(asked, self._waiting)
            self._waiting = numpy.union1d(self._waiting, numpy.setdiff1d(asked, left))
            self._copies += asked.size - left.size
            numbers = numpy.concatenate([left, numbers])
            if left.size or self._copies == most:
                self.run()

    def run(self) -> None:
        """Runs the experts that wait."""
        vram, numbers = self._vram, self._waiting
        self._waiting, self._copies = NO_NUMBERS, 0
        if not numbers.size:
            return
        slots, indices = vram.use(numbers), numbers - self._layer.numbers.start
        with vram.gpu.span("experts", vram.length_of(numbers)):
            for shape, has_shape in self._layer.shapes.items():
                if shape and (is_own := has_shape[indices]).any():
                    self._run_alike(shape, indices[is_own], slots[is_own])
