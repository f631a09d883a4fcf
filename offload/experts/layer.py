"""Experts and their layers, as descriptions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray

from offload.kernels.lora import ExpertsLora
from offload.kernels.matmul import Block, Matrix
from offload.kernels.mixture import ExpertShape
from offload.memory.cyclic import Span
from offload.memory.residency import Unit
from offload.storage.reader import lead


@dataclass(eq=False, slots=True)
class Expert:
    """Weights that are chosen together, and so are cached together."""

    number: int  # in the model
    index: int  # in its layer
    parts: Sequence[Span]
    shape: ExpertShape | None = None  # its layer's, but for the encodings
    units: list[Unit] = field(init=False)  # in the order in which they are read, and lie in a slot
    first_down: int = field(init=False)  # The units from here on serve only its second matmul.
    length: int = field(init=False)  # its bytes, as stored
    size: int = field(init=False)  # its bytes in RAM, with padding

    def __post_init__(self) -> None:
        last = () if not self.shape else (1, 3) if self.shape.bias_dtype else (1,)
        first = (part for place, part in enumerate(self.parts) if place not in last)
        self.units = [piece.unit for part in first for piece in part.pieces]
        self.first_down = len(self.units)
        self.units += [piece.unit for place in last for piece in self.parts[place].pieces]
        self.length = sum(part.length for part in self.parts)
        self.size = sum(unit.size for unit in self.units)

    def blocks(self, address: int) -> list[list[Block]]:
        """Returns where each part's rows are, in a slot at this address."""
        starts = {}
        for unit in self.units:
            starts[unit] = address + lead(unit.extent)
            address += unit.size
        return [[(starts[e.unit], e.first_row, e.rows) for e in part.pieces] for part in self.parts]

    def matrices(self, step: int) -> dict[int, Matrix]:
        """Returns the matrices of its first matmul or its second, by their places in `parts`."""
        assert self.shape is not None
        return {1: self.shape.down} if step else self.shape.first_matmul


@dataclass(eq=False)
class ExpertLayer:
    """The experts among which one router chooses."""

    number: int  # in the model
    experts: list[Expert]
    top_k: int  # for planning only
    shape: ExpertShape | None  # None if the model's own code multiplies by each part
    is_decoding: bool  # or else only a prompt uses it
    itemsize: float

    @cached_property
    def length(self) -> int:
        """The bytes of an average expert."""
        return sum(expert.length for expert in self.experts) // len(self.experts)

    @cached_property
    def shapes(self) -> dict[ExpertShape | None, NDArray[numpy.bool_]]:
        """Each shape that its experts have, with a mask of those that have it."""
        listed = [expert.shape for expert in self.experts]
        return {one: numpy.array([each == one for each in listed]) for one in dict.fromkeys(listed)}

    @property
    def numbers(self) -> slice:
        return slice(self.experts[0].number, self.experts[-1].number + 1)


class Steps(NamedTuple):
    """What follows each of an expert's matmuls: the model's own code, and any adapters."""

    activate: Callable[[torch.Tensor], torch.Tensor]
    finish: Callable[[torch.Tensor, int], torch.Tensor] | None  # also takes the expert's index
    lora: ExpertsLora | None = None  # Only the CPU applies it.
