"""A feed-forward block that skips neurons. csrc/kernels/neurons.h describes the rule."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from offload.base import native
from offload.formats.encodings import QUANT_TYPES, QuantType
from offload.formats.native_table import format_number
from offload.kernels.gate import Gate
from offload.kernels.isa import Isa
from offload.kernels.matmul import Block, Matrix

COLUMN_QUANT_TYPE = QUANT_TYPES["Q8_0"]  # the only one whose rows the kernels add up
DTYPES = (torch.float32, torch.bfloat16)

_SHARES = 32  # as in csrc/kernels/neurons.cpp
_TOKENS_AT_ONCE = 8  # in torch, which bounds its temporaries


class Part(IntEnum):
    """The matrices of a block, in the order of their use."""

    GATE = 0
    UP = 1
    DOWN = 2


class Limits(NamedTuple):
    """For each neuron, in float32, the sizes up to which a value counts as zero."""

    of_gate: Tensor  # the gate's activation, which decides whether the up row is multiplied
    of_whole: Tensor  # the whole activation, which decides whether the down column is


class NeuronCounts:
    """What has run so far. The native blocks add to it, as to the struct of this name."""

    def __init__(self) -> None:
        self.table = numpy.zeros(4, numpy.int64)

    def add(self, neurons: int, active: int, dense_bytes: int, used_bytes: int) -> None:
        self.table += neurons, active, dense_bytes, used_bytes


class Neurons(NamedTuple):
    """Describes a block to the kernels. A block without up has no such part."""

    gate: Gate
    matrices: dict[Part, Matrix]
    biases: dict[Part, Tensor | None]  # contiguous, and in the activations' dtype
    limits: Limits
    counts: NeuronCounts

    @property
    def is_native(self) -> bool:
        def has_kernel(part: Part, matrix: Matrix) -> bool:
            if part is Part.DOWN and matrix.encoding is COLUMN_QUANT_TYPE:
                return True
            return matrix.is_native and not (part is Part.UP and matrix.transposed)

        return all(has_kernel(*each) for each in self.matrices.items())

    def for_core(self, isa: Isa) -> "native.core.Neurons":
        """The result points into this object's tensors."""
        listed = [(0, False, 0)] * len(Part)
        for part, matrix in self.matrices.items():
            address = 0 if (bias := self.biases[part]) is None else bias.data_ptr()
            listed[part] = format_number(matrix.encoding), matrix.transposed, address
        first = self.matrices[Part.GATE]
        return native.core.Neurons(
            *(first.inputs, first.outputs, native.core.Gate(*self.gate), listed),
            *(self.limits.of_gate.data_ptr(), self.limits.of_whole.data_ptr()),
            *(isa.rounds, self.counts.table.ctypes.data),
        )


class NativeBlock:
    """One token on the CPU. Pass it all the rows of each part in turn, and then take `result`."""

    def __init__(self, isa: Isa, x: Tensor, neurons: Neurons) -> None:
        assert isa.index is not None
        self._neurons, self._x = neurons, x.contiguous()
        self._out = torch.empty_like(self._x)
        self._block = native.core.SparseBlock(
            *(isa.index, torch.get_num_threads(), neurons.for_core(isa)),
            *(self._x.data_ptr(), self._out.data_ptr(), format_number(x.dtype)),
        )

    def multiply(self, part: Part, blocks: Sequence[Block]) -> None:
        self._block.multiply(part, blocks)

    def result(self) -> Tensor:
        self._block.finish()
        return self._out


def scratch_bytes(hidden: int, width: int) -> int:
    """Returns the memory that a native block keeps."""
    return 4 * (3 * width + (_SHARES + 1) * hidden)


def can_add_rows(encoding: torch.dtype | QuantType, length: int) -> bool:
    """Whether a matrix has a form with a row for each input that is no larger, and as precise."""
    if not isinstance(encoding, QuantType):
        return encoding in (*DTYPES, torch.float16)
    is_whole = length % COLUMN_QUANT_TYPE.block == 0
    return is_whole and encoding.itemsize >= COLUMN_QUANT_TYPE.itemsize


def activate(gate: Gate, values: Sequence[Tensor], limits: Limits) -> Tensor:
    """Returns in torch the activations that a native block keeps, and zero for the others. `values`
    has the results of the gate and of any up matrix, as [tokens, width]."""
    out = torch.empty_like(values[0])
    for target, first, *up in zip(*(e.split(_TOKENS_AT_ONCE) for e in (out, *values)), strict=True):
        found = gate._replace(has_up=False).apply(first.to(limits.of_gate.dtype))
        if up:
            found.masked_fill_(found.abs() <= limits.of_gate, 0)
            found *= gate.up_factor(up[0].to(found.dtype))
        target.copy_(found.masked_fill_(found.abs() <= limits.of_whole, 0))
    return out
