"""A layer's experts in one native call: both matmuls, the gate and the weighted sum."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from offload.base import native
from offload.formats.encodings import Encoding
from offload.formats.native_table import format_number, has_kernel
from offload.kernels.gate import Gate
from offload.kernels.isa import Isa
from offload.kernels.matmul import MATRIX_UNIT_TOKENS, Block, Matrix
from offload.kernels.rotation import Rotation


class ExpertShape(NamedTuple):
    """The matrices and the activation that each expert of a layer has.

    An expert's parts are up, down, any biases of the two, and the gate's rows if they lie apart.
    """

    up: Matrix  # with the gate's rows, if there are any
    down: Matrix
    bias_dtype: torch.dtype | None
    gate: Gate | None  # None where only the model's own code can do what follows a matmul
    rotation: Rotation | None = None  # follows the gate, if one is folded into `down`
    gate_encoding: Encoding | None = None  # if it is not up's, so that the gate's rows lie apart

    @property
    def first_matmul(self) -> dict[int, Matrix]:
        """The matrices whose outputs, side by side, are up's. The keys index an expert's parts."""
        if self.gate_encoding is None:
            return {0: self.up}
        half = self.up._replace(outputs=self.up.outputs // 2)
        return {-1: half._replace(encoding=self.gate_encoding), 0: half}

    @property
    def matrices(self) -> list[Matrix]:
        return [*self.first_matmul.values(), self.down]


class Routing(NamedTuple):
    """A layer's inputs, choices and outputs, as contiguous CPU tensors with a row per token."""

    x: torch.Tensor
    chosen: torch.Tensor  # int64; a number that is no expert's is passed over
    weights: torch.Tensor  # float32
    sums: torch.Tensor  # float64

    @classmethod
    def of(cls, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> "Routing":
        """Returns these in the dtypes that the core takes, with sums of zero."""
        sums = x.new_zeros(x.shape, dtype=torch.float64)
        return cls(x.contiguous(), chosen.long().contiguous(), weights.float().contiguous(), sums)

    def listed(self) -> tuple[int, int, int, int, int, int, int]:
        """Returns it as the core takes it."""
        x, chosen, weights, sums = (each.data_ptr() for each in self)
        tokens, top_k = self.chosen.shape
        return x, format_number(self.x.dtype), tokens, top_k, chosen, weights, sums


def can_fuse(isa: Isa, shape: ExpertShape, dtype: torch.dtype, tokens: int) -> bool:
    """Whether `run_experts` is the way to run an expert that has this many tokens."""
    is_large = isa.has_matrix_unit and tokens >= MATRIX_UNIT_TOKENS
    if is_large and dtype is shape.up.encoding is torch.bfloat16 and not shape.up.transposed:
        return False  # torch's matmuls use the matrix unit
    return isa.index is not None and has_kernel(dtype) and is_native(shape)


def locate(index: int, parts: Sequence[list[Block]]) -> Any:
    """Returns an expert for `run_experts`. Its parts are as `ExpertShape` says."""
    up, down, *biases = parts
    gate = biases.pop() if len(biases) % 2 else []
    up_bias, down_bias = [blocks[0][0] for blocks in biases] or (0, 0)
    return native.core.Expert(index, up, down, up_bias, down_bias, gate)


def run_experts(isa: Isa, shape: ExpertShape, routing: Routing, experts: list[Any]) -> None:
    """Adds these experts' weighted outputs to `routing.sums`."""
    assert isa.index is not None
    own = native_shape(shape, isa.rounds)
    native.core.run_experts(isa.index, torch.get_num_threads(), own, routing.listed(), experts)


@cache
def is_native(shape: ExpertShape) -> bool:
    """Whether the core has kernels for all that such an expert does."""
    has_bias_kernel = shape.bias_dtype is None or has_kernel(shape.bias_dtype)
    has_kernels = has_bias_kernel and all(each.is_native for each in shape.matrices)
    return has_kernels and shape.gate is not None


@cache
def native_shape(shape: ExpertShape, rounds: bool) -> Any:
    up, down, bias_dtype, gate, rotation, gate_encoding = shape
    assert gate is not None
    return native.core.ExpertShape(
        up.inputs,
        down.inputs,
        format_number(up.encoding),
        format_number(down.encoding),
        format_number(bias_dtype or torch.float32),
        up.transposed,
        down.transposed,
        native.core.Gate(*gate),
        rounds,
        rotation.block if rotation else 0,
        memoryview(rotation.signs).cast("b").tolist() if rotation else [],
        format_number(gate_encoding or up.encoding),
    )
