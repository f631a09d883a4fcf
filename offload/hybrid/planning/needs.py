"""A model, as far as planning goes. Sizes are in bytes."""

from dataclasses import dataclass

from offload.formats.encodings import QuantType
from offload.hybrid.planning.cost import MatrixWork
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.memory.resident_sets import Demand


@dataclass(frozen=True)
class Working:
    """Memory besides the weights, on the device that holds the activations."""

    cache: int = 0  # at the planned context
    step: int = 0  # the activations and logits of one token
    least: int = 0  # for any use that the least budget must allow, cache included
    usual: int = 0  # for a typical prompt and its answer


@dataclass(frozen=True)
class Needs:
    name: str
    architecture: str
    dtype: str
    itemsize: int
    weight_bytes: int
    demand: Demand
    matrices: tuple[MatrixWork, ...]  # those that every token multiplies by, in order
    prompt_bytes: int  # of matrices that only a prompt needs
    table_bytes: int  # that are read by row
    plain_bytes: int  # small tensors
    overhead: int  # those, Python objects and threads
    context: int
    in_ram: Working
    in_vram: Working
    returned_bytes: int  # the logits that the least budget can hand back in RAM
    token_bytes: int  # a token's input and output of the widest product
    experts: ExpertNeeds  # of which the figures above count only `weight_bytes`
    quant_types: tuple[QuantType, ...] = ()  # the model's own; those with the most bytes first
    unpacks: bool = False  # those, or the predictors of its neurons
    kv_block_ring_bytes: int = 0  # if the KV cache is in sheets from its first token
    fuses: bool = False  # as a whole, as far as can be told without trying

    def without_padding(self, length: int) -> int:
        """Units take a little more RAM than their weights, for alignment."""
        return min(
            length,
            length * (self.weight_bytes - self.experts.weight_bytes) // max(1, self.demand.total),
        )

    @property
    def tiered_bytes(self) -> int:
        dense = (
            sum(matrix.length for matrix in self.matrices) + self.prompt_bytes + self.table_bytes
        )
        return dense + self.experts.weight_bytes

    @property
    def whole_bytes(self) -> int:
        """The RAM that would hold every tiered weight."""
        return self.demand.total + self.experts.total

    @property
    def least(self) -> int:
        return self._beside_weights + self.demand.least + self.experts.least

    @property
    def enough(self) -> int:
        """To decode without the drive, but for rows of tables."""
        return self.while_decoding + self.demand.enough + self.experts.total

    @property
    def while_decoding(self) -> int:
        """The RAM besides the weights, at the planned context."""
        return self.overhead + self.in_ram.step + self.in_ram.cache

    @property
    def most(self) -> int:
        return self._beside_weights + self.whole_bytes

    @property
    def _beside_weights(self) -> int:
        return self.overhead + self.in_ram.least + self.kv_block_ring_bytes
