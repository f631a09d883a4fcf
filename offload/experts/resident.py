"""Layers whose experts all lie in RAM, so that a fused step runs them without asking the cache."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from offload.experts.layer import ExpertLayer
from offload.experts.ram import blocks_of
from offload.experts.runner import ExpertRunner
from offload.kernels.mixture import can_fuse, locate


class ResidentLayers:
    """The step leaves each layer's choices in a log, from which their use is noted afterwards."""

    def __init__(
        self, runner: ExpertRunner, layers: Sequence[ExpertLayer], tokens: int, top_k: int
    ) -> None:
        self._runner, self._layers = runner, layers
        self._log = numpy.zeros((len(layers), tokens, top_k), numpy.int64)
        self._numbers = slice(layers[0].numbers.start, layers[-1].numbers.stop)
        self._count = len(layers[0].experts)
        self._firsts = self._count * numpy.arange(len(layers))[:, None, None]
        self._lengths = numpy.array([each.length for layer in layers for each in layer.experts])

    @classmethod
    def of(
        cls,
        runner: ExpertRunner,
        layers: Sequence[ExpertLayer],
        choices: Sequence[tuple[int, ...]],
        dtype: torch.dtype,
    ) -> "ResidentLayers | None":
        """Returns None unless the layers are alike, follow one another, and can all go to the
        native kernel. `choices` has the shape of each layer's routing."""
        count, first = len(layers[0].experts), layers[0].numbers.start
        for index, (layer, shape) in enumerate(zip(layers, choices, strict=True)):
            own = layer.experts[0].shape
            if layer.numbers != slice(first + index * count, first + (index + 1) * count):
                return None
            if shape != choices[0] or not (own and can_fuse(runner.cpu.isa, own, dtype, shape[0])):
                return None
            if not all(expert.is_ready and expert.shape == own for expert in layer.experts):
                return None
        return cls(runner, layers, *choices[0])

    def located(self, index: int) -> list[Any]:
        experts = self._layers[index].experts
        return [locate(each.index, [blocks_of(part) for part in each.parts]) for each in experts]

    def log(self, index: int) -> int:
        """Returns the address at which the step leaves this layer's choices."""
        return self._log[index].ctypes.data

    def note(self, seconds: float) -> None:
        """Notes the logged uses as one wide layer, whose scores decay as each of these would."""
        runner, log = self._runner, self._log
        chosen = numpy.where(log.view(numpy.uint64) < self._count, log + self._firsts, -1)
        by_token = chosen.swapaxes(0, 1).reshape(log.shape[1], -1)
        used = self._lengths[runner.usage.note(self._numbers, by_token) > 0]
        counts, nbytes = runner.counts, int(used.sum())
        counts.uses += len(used)
        counts.in_ram += len(used)
        counts.bytes_used += nbytes
        runner.cpu.bytes += nbytes
        runner.cpu.seconds += seconds
