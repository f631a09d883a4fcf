"""The blocks of one model that skip neurons, as the weight inventory and the planner see them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from offload.kernels.neurons import Limits, scratch_bytes
from offload.neurons.feed_forward import FeedForward
from offload.neurons.profile import BlockProfile, at_sparsity
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.weight import Weight


@dataclass(frozen=True)
class SparseBlock:
    """A block with its profile."""

    block: FeedForward
    profile: BlockProfile
    sparsity: float
    skips_outputs: bool  # If not, it skips only up rows, since the last matrix is needed whole.
    columns: OffloadedTensor | None  # a copy of the last matrix, with a row for each neuron

    def limits(self, sparsity: float) -> Limits:
        of_gate, of_whole = self.profile.limits(sparsity)
        return Limits(of_gate, of_whole if self.skips_outputs else of_whole.zero_())

    @property
    def up_share(self) -> float:
        """The share of its up rows that calibration's tokens needed."""
        return at_sparsity(self.profile.up_shares, self.sparsity)

    @property
    def down_share(self) -> float:
        """The same for its outputs. A ReLU may turn off more than the sparsity asks for."""
        if not self.skips_outputs:
            return 1
        are_off = float((self.profile.thresholds[1:] == 0).float().mean())
        return 1 - max(self.sparsity, are_off)


class SparseBlocks:
    """A model's blocks that skip neurons, with their paths and the memory that they need."""

    def __init__(self, blocks: Sequence[SparseBlock]) -> None:
        self._blocks = blocks
        # These modules' weights stay offloaded, however small.
        self.paths = {f"{e.block.path}.{child}" for e in blocks for child in e.block.children}
        # These modules' own weights serve only prompts, since decoding uses the copy.
        self.copies = {e.block.down_path: _weight_of(e.columns) for e in blocks if _has_copy(e)}
        # Each block holds its profile, and two limits for each neuron.
        self.plain_bytes = sum(2 * vector.nbytes for each in blocks for vector in each.profile)
        self.buffer_bytes = max((scratch_bytes(*e.block.size[:2]) for e in blocks), default=0)

    def __iter__(self) -> Iterator[SparseBlock]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)

    def originals(self, model: Any) -> dict[Weight, Weight]:
        """Returns the weight that each copy was made from."""
        return {
            copy: _weight_of(model.get_submodule(path).weight) for path, copy in self.copies.items()
        }

    def rate_weights(self, model: Any) -> None:
        """Tells each weight what share of its rows a token needs."""
        for each in self._blocks:
            module, block = model.get_submodule(each.block.path), each.block
            if block.size.gate.has_up:
                up = _weight_of(getattr(module, block.inputs[1].child).weight)
                up.active_share = 1 - (1 - each.up_share) * block.size.width / up.rows
            down = each.columns if _has_copy(each) else getattr(module, block.down).weight
            if _has_copy(each) or block.matrices(module)[-1].stride(0) == 1:
                _weight_of(down).active_share = each.down_share


def _has_copy(block: SparseBlock) -> bool:
    return block.columns is not None


def _weight_of(tensor: Any) -> Weight:
    return tensor.offloaded_storage.weight
