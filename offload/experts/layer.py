"""Experts and their layers, as descriptions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from offload.devices.interface import Event
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape
from offload.memory.cyclic import Span
from offload.memory.residency import in_requests


class Expert:
    """Weights that are chosen together, and so are cached together."""

    __slots__ = (
        "copied",
        "index",
        "is_ready",
        "length",
        "located",
        "number",
        "parts",
        "requests",
        "shape",
        "size",
        "units",
        "views",
    )

    def __init__(
        self, number: int, index: int, parts: Sequence[Span], shape: ExpertShape | None = None
    ) -> None:
        self.number = number  # in the model
        self.index = index  # in its layer
        self.parts = parts
        self.shape = shape  # its layer's, but for the encodings
        self.units = [piece.unit for part in parts for piece in part.pieces]
        self.requests = in_requests(self.units)
        self.length = sum(part.length for part in parts)
        self.size = sum(unit.size for unit in self.units)  # its bytes in RAM, with padding
        self.is_ready = False  # all of it is in RAM
        self.located: Any = None  # its addresses for the native kernel, while it is ready
        self.copied: Event | None = None  # after the latest copy from its place in RAM
        self.views: list[torch.Tensor] | None = None  # its parts' bytes, while VRAM keeps it

    def matrix(self, part: int) -> Matrix:
        assert self.shape is not None
        return self.shape.down if part else self.shape.up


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
