"""What all the offloaded tensors of one model share.

A model's tensors exist before its memory does, since the plan is made from them. Until `start`
they can only be read, straight from the files.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from offload.kernels.isa import Isa
from offload.tensor.matmul import WeightMatmul
from offload.tensor.memory import TensorMemory
from offload.tensor.reading import WeightReader, read_from_files, unpack_elements
from offload.tensor.weight import Weight


class Operators(NamedTuple):
    """How torch's operators run on offloaded tensors."""

    dispatch: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    with_gradients: Mapping[Any, Callable[..., torch.Tensor | None]]  # by torch's function


class TensorContext:
    """The state of a model's offloaded tensors, and what serves them once it is loaded."""

    def __init__(self, isa: Isa, operators: Operators, has_data: bool) -> None:
        """Without `has_data`, as in a plan, every weight reads as zeros."""
        self.isa, self.operators, self.has_data = isa, operators, has_data
        self.is_started = False
        self.is_recording = False
        self.is_converting = False
        self.changes = 0  # how many times a weight has come to differ from its file

    def start(self, matmul: WeightMatmul, reader: WeightReader, memory: TensorMemory) -> None:
        """From now on the tensors are multiplied, read and written within the budget."""
        self.matmul, self.reader, self.memory = matmul, reader, memory
        self.is_started = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        """While transformers converts a checkpoint, operators are written down instead of run."""
        try:
            self.is_recording = True
            yield
        finally:
            self.is_recording = False

    @contextmanager
    def converting(self) -> Iterator[None]:
        """While the whole model changes its dtype, casts stay lazy."""
        try:
            self.is_converting = True
            yield
        finally:
            self.is_converting = False

    @property
    def gpu_device(self) -> torch.device | None:
        return self.memory.gpu_device if self.is_started else None

    @property
    def is_between_passes(self) -> bool:
        return self.is_started and self.memory.is_between_passes

    @property
    def pages_writes(self) -> bool:
        """Whether a weight that is written to goes into pages, rather than into memory."""
        return self.is_started and self.memory.pages_writes

    def read(self, weight: Weight, start: int, stop: int, device: torch.device) -> torch.Tensor:
        """Returns a flat copy of these elements, in the weight's dtype."""
        if not self.has_data or start == stop:
            return torch.zeros((), dtype=weight.dtype, device=device).expand(stop - start)
        if self.is_started:
            stored = self.reader.read(weight, start, stop, device)
        else:
            stored = read_from_files(weight, start, stop)
        return unpack_elements(self.isa, weight, stored, start, stop).to(device)
