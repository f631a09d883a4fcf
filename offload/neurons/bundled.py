"""Feed-forward blocks whose weights are stored neuron by neuron, as descriptions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from offload.neurons.profile import BlockProfile, BlockSize
from offload.tensor.weight import Weight


class Rows(NamedTuple):
    """One for each neuron, from this output of a child."""

    child: str
    first: int


class FeedForward(NamedTuple):
    path: str
    size: BlockSize
    inputs: tuple[Rows, ...]  # the gate's, and up's
    down: str

    @property
    def children(self) -> list[str]:
        return [*dict.fromkeys(each.child for each in self.inputs), self.down]

    def matrices(self, module: Any) -> list[Any]:
        """Views with a row for each neuron: gate, up and down."""
        inputs = [self._own(by_output(getattr(module, name)), first) for name, first in self.inputs]
        return [*inputs, by_output(getattr(module, self.down)).t()]

    def biases(self, module: Any) -> list[torch.Tensor | None]:
        """Of the gate and up."""
        found = ((getattr(module, name).bias, first) for name, first in self.inputs)
        return [None if bias is None else self._own(bias, first) for bias, first in found]

    def _own(self, tensor: torch.Tensor, first: int) -> torch.Tensor:
        return tensor[first : first + self.size.width]


@dataclass(frozen=True)
class Bundled:
    """A block of one model, with the weights that stand in for its own."""

    block: FeedForward
    profile: BlockProfile
    bundles: Weight
    predictor: Weight | None
    sparsity: float

    @property
    def is_exact(self) -> bool:
        """Its own gate says which neurons fire."""
        return not self.sparsity and self.block.size.gate.relu_power > 0

    @property
    def skips(self) -> bool:
        return bool(self.sparsity) or self.is_exact

    @property
    def active_share(self) -> float:
        return float(self.profile.uses.mean()) if self.is_exact else 1 - self.sparsity

    @property
    def replaced(self) -> list[str]:
        """The children whose weights are no longer multiplied."""
        kept = self.block.inputs[0].child if self.is_exact else None
        return [name for name in self.block.children if name != kept]


def by_output(linear: Any) -> Any:
    return linear.weight.t() if isinstance(linear, Conv1D) else linear.weight
