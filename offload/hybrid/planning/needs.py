"""Describes a model to the planner. Sizes are in bytes."""

from dataclasses import dataclass, replace

from offload.formats.encodings import QuantType
from offload.hybrid.planning.cost import AttentionWork, MatrixWork
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.hybrid.planning.placement import least_ring
from offload.memory.gpu.staging_ring import RingShape
from offload.memory.resident_sets import Demand

USUAL_TOKENS = 512  # of the prompt that `Working.usual` is for


@dataclass(frozen=True)
class Working:
    """The memory besides the weights, on the device that holds the activations."""

    cache: int = 0  # the KV cache at the planned context
    step: int = 0  # the activations and logits of one token
    least: int = 0  # enough for any use that the least budget must allow, KV cache included
    usual: int = 0  # enough for a typical prompt and its answer

    def adding(self, nbytes: int) -> "Working":
        """Returns it with so many more bytes in every use."""
        return Working(self.cache, self.step + nbytes, self.least + nbytes, self.usual + nbytes)


@dataclass(frozen=True)
class Needs:
    """The sizes of a model's weights and of its working memory."""

    name: str
    architecture: str
    dtype: str
    itemsize: int
    weight_bytes: int
    demand: Demand
    matrices: tuple[MatrixWork, ...]  # those that every token multiplies by, in order
    prompt_bytes: int  # the matrices that only a prompt needs
    table_bytes: int  # the tables that are read by row
    plain_bytes: int  # the small tensors that are not offloaded
    overhead: int  # the small tensors, Python objects and threads
    context: int
    in_ram: Working
    in_vram: Working
    returned_bytes: int  # the logits that the least budget can hand back in RAM
    token_bytes: int  # a token's input and output of the widest matmul
    experts: ExpertNeeds  # Of the figures above, only `weight_bytes` counts them.
    quant_types: tuple[QuantType, ...] = ()  # the model's own; those with the most bytes first
    unpacks: bool = False  # whether it has quantized weights
    kv_block_ring_bytes: int = 0  # the pager's ring, if the KV cache is in blocks from the start
    unkept_bytes: int = 0  # the tables whose rows always come from the drive
    activation_traffic: int = 0  # what the model's own code writes for each token of a prompt
    fuses: bool = False  # whether the whole step fuses, as far as can be told without trying
    state_bytes: int = 0  # the part of a sequence's cache that is recurrent states
    attention: tuple[AttentionWork, ...] = ()

    def with_snapshot(self) -> "Needs":
        """Adds the copy of the recurrent states to which rejected draft tokens go back."""
        in_ram, in_vram = (each.adding(self.state_bytes) for each in (self.in_ram, self.in_vram))
        return replace(self, in_ram=in_ram, in_vram=in_vram)

    def prompt_working_bytes(self, working: Working, tokens: int, chunk: int) -> int:
        """Returns roughly the memory for a prompt's KV cache and for one chunk's activations."""
        state = self.state_bytes
        for_a_token = max(0, working.cache - state) / self.context
        activations = max(0, working.usual - state - for_a_token * USUAL_TOKENS) / USUAL_TOKENS
        return int(state + for_a_token * tokens + activations * chunk)

    def without_padding(self, nbytes: int) -> int:
        """Returns the dense weights in this much RAM, where units are padded for alignment."""
        dense = self.weight_bytes - self.experts.weight_bytes - self.unkept_bytes
        return min(nbytes, nbytes * dense // max(1, self.demand.total))

    @property
    def matrix_bytes(self) -> int:
        return sum(matrix.length for matrix in self.matrices)

    @property
    def tiered_bytes(self) -> int:
        tables = self.table_bytes + self.unkept_bytes
        return self.matrix_bytes + self.prompt_bytes + tables + self.experts.weight_bytes

    @property
    def least_ring(self) -> RingShape:
        return least_ring(self.demand.largest_unit)

    @property
    def whole_bytes(self) -> int:
        """The RAM that would hold every tiered weight."""
        return self.demand.total + self.experts.total

    @property
    def least(self) -> int:
        return self._beside_weights + self.demand.least + self.experts.least

    @property
    def enough(self) -> int:
        """The RAM with which decoding reads nothing from the drive but rows of tables."""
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
