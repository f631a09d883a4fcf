"""Feed-forward blocks whose weights are stored neuron by neuron, as descriptions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from offload.neurons.profile import BlockProfile, BlockSize
from offload.neurons.recent import least_bytes
from offload.tensor.weight import Weight


class Rows(NamedTuple):
    """A row for each neuron in a child's weight, starting at its output `first`."""

    child: str
    first: int


class FeedForward(NamedTuple):
    """A feed-forward block: its module's path, and which child has which matrix."""

    path: str
    size: BlockSize
    inputs: tuple[Rows, ...]  # the gate's, and up's
    down: str

    @property
    def children(self) -> list[str]:
        return [*dict.fromkeys(each.child for each in self.inputs), self.down]

    def matrices(self, module: Any) -> list[Any]:
        """Returns views with a row for each neuron: gate, up and down."""
        inputs = [self._own(by_output(getattr(module, name)), first) for name, first in self.inputs]
        return [*inputs, by_output(getattr(module, self.down)).t()]

    def biases(self, module: Any) -> list[torch.Tensor | None]:
        """Returns the biases of gate and up."""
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
        """Whether its own gate says which neurons fire, so that skipping changes no answer."""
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


class BundledBlocks:
    """A model's bundled feed-forward blocks, with their paths and the memory that they need."""

    def __init__(self, blocks: Sequence[Bundled]) -> None:
        self._blocks = blocks
        self.skips = any(each.skips for each in blocks)
        self.predictors = {each.predictor for each in blocks if each.predictor}
        # These modules' weights stay offloaded, however small, and the second are never multiplied.
        self.paths = {f"{e.block.path}.{child}" for e in blocks for child in e.block.children}
        self.replaced = {f"{e.block.path}.{child}" for e in blocks for child in e.replaced}
        self.plain_bytes = sum(vector.nbytes for each in blocks for vector in each.profile)
        # The least ring for cold neurons, and two tables of addresses for each block.
        self.buffer_bytes = max((least_bytes(e.bundles.row_bytes) for e in blocks), default=0)
        self.buffer_bytes += sum(16 * each.bundles.rows for each in blocks)
        self._by_last_matmul = {f"{each.block.path}.{each.block.down}": each for each in blocks}

    def __iter__(self) -> Iterator[Bundled]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)

    def weights_at(self, path: str) -> dict[Weight, str]:
        """Returns the weights, with their roles, that are used where this module would run."""
        if (block := self._by_last_matmul.get(path)) is None:
            return {}
        predictor = {block.predictor: "predictor"} if block.predictor else {}
        return predictor | {block.bundles: "neurons"}

    def rate_units(self) -> None:
        """Tells each weight, once it has units, how often its neurons are used."""
        for each in self._blocks:
            each.bundles.rate_rows(each.profile.uses, each.active_share)


def by_output(linear: Any) -> Any:
    return linear.weight.t() if isinstance(linear, Conv1D) else linear.weight
