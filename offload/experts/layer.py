"""Experts and their layers, as descriptions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from offload.devices.interface import Event
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape
from offload.memory.cyclic import Span
from offload.memory.residency import Unit, in_requests


@dataclass(eq=False, slots=True)
class Expert:
    """Weights that are chosen together, and so are cached together."""

    number: int  # in the model
    index: int  # in its layer
    parts: Sequence[Span]
    shape: ExpertShape | None = None  # its layer's, but for the encodings
    units: list[Unit] = field(init=False)
    requests: list[list[Unit]] = field(init=False)
    length: int = field(init=False)  # its bytes, as stored
    size: int = field(init=False)  # its bytes in RAM, with padding
    is_ready: bool = False  # all of it is in RAM
    located: Any = None  # its addresses for the native kernel, while it is ready
    copied: Event | None = None  # after the latest copy from its place in RAM
    views: list[torch.Tensor] | None = None  # its parts' bytes, while VRAM keeps it

    def __post_init__(self) -> None:
        self.units = [piece.unit for part in self.parts for piece in part.pieces]
        self.requests = in_requests(self.units)
        self.length = sum(part.length for part in self.parts)
        self.size = sum(unit.size for unit in self.units)

    def matrices(self, step: int) -> dict[int, Matrix]:
        """Returns the matrices of its first matmul or its second, by their places in `parts`."""
        assert self.shape is not None
        return {1: self.shape.down} if step else self.shape.first_matmul


@dataclass(eq=False)
class ExpertLayer:
    """The experts among which one router chooses."""

    experts: list[Expert]
    top_k: int  # for planning only
    shape: ExpertShape | None  # None if the model's own code multiplies by each part
    is_decoding: bool  # or else only a prompt uses it
    itemsize: float

    @cached_property
    def length(self) -> int:
        """The bytes of an average expert."""
        return sum(expert.length for expert in self.experts) // len(self.experts)

    @property
    def numbers(self) -> slice:
        return slice(self.experts[0].number, self.experts[-1].number + 1)


class Steps(NamedTuple):
    """The model's own code for what follows each of an expert's matmuls."""

    activate: Callable[[torch.Tensor], torch.Tensor]
    finish: Callable[[torch.Tensor, int], torch.Tensor] | None  # also takes the expert's index
