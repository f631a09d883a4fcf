"""x @ weight + bias, for a weight that stays as stored and arrives in blocks of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from offload.base import native
from offload.formats.encodings import Encoding, QuantType, row_bytes
from offload.formats.native_table import format_number, has_kernel
from offload.kernels.isa import Isa
from offload.kernels.unpacking import unpack

Block = tuple[int, int, int]  # address, first stored row, number of rows

MATRIX_UNIT_TOKENS = 32
_REFERENCE_ELEMENTS = 2**18  # converted at a time, so that the copy stays in the cache


class Matrix(NamedTuple):
    """The shape and the encoding of a weight as it is stored."""

    encoding: Encoding
    inputs: int
    outputs: int
    transposed: bool  # stored [inputs, outputs] instead of nn.Linear's [outputs, inputs]

    @property
    def row_length(self) -> int:
        """The weights in a stored row."""
        return self.outputs if self.transposed else self.inputs

    @property
    def is_native(self) -> bool:
        """Whether it has kernels for one token too. Packed rows are transposed only in tiles."""
        is_quantized = isinstance(self.encoding, QuantType)
        return has_kernel(self.encoding) and not (is_quantized and self.transposed)


class NativeMatmul:
    """One matmul in the native kernels. See `start_matmul`."""

    def __init__(
        self, isa: Isa, x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None
    ) -> None:
        encoding, inputs, outputs, transposed = matrix
        assert isa.index is not None
        self._dtype = x.dtype
        narrows = x.dtype is torch.bfloat16 and not transposed
        out_dtype = torch.bfloat16 if narrows else torch.float32
        self._out = x.new_empty((*x.shape[:-1], outputs), dtype=out_dtype)
        x = self._x = x.contiguous()  # A transposed weight's tiles read it until the end.
        bias = None if bias is None else bias.contiguous()
        self._matmul = native.core.Matmul(
            isa.index,
            torch.get_num_threads(),
            x.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            self._out.data_ptr(),
            x.numel() // inputs,
            inputs,
            outputs,
            format_number(x.dtype),
            format_number(encoding),
            format_number(out_dtype),
            transposed,
            isa.rounds,
        )

    def multiply(self, blocks: Sequence[Block]) -> None:
        self._matmul.multiply(blocks)  # through `self`, which keeps the result's memory alive

    def result(self) -> torch.Tensor:
        return self._out if self._out.dtype is self._dtype else self._out.to(self._dtype)


class ReferenceMatmul:
    """One matmul in torch, which checks the native kernels and serves where there are none."""

    def __init__(
        self, isa: Isa, x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None
    ) -> None:
        self._isa, self._matrix = isa, matrix
        self._dtype = x.dtype
        self._shape = (*x.shape[:-1], matrix.outputs)
        keeps_bf16 = x.dtype is torch.bfloat16 and isa.has_bf16 and not matrix.transposed
        compute = x.dtype if keeps_bf16 else torch.promote_types(x.dtype, torch.float32)
        self._x = x.reshape(-1, matrix.inputs).to(compute)
        self._out = self._x.new_zeros((len(self._x), matrix.outputs))
        if bias is not None:
            self._out += bias

    def multiply(self, blocks: Sequence[Block]) -> None:
        encoding, _, _, transposed = self._matrix
        length = self._matrix.row_length
        nbytes = row_bytes(encoding, length)
        for address, first, count in blocks:
            stored = native.tensor_at(address, count * nbytes).view(count, nbytes)
            if not isinstance(encoding, QuantType) and address % encoding.itemsize:
                stored = stored.clone()
            step = count if encoding is self._x.dtype else max(1, _REFERENCE_ELEMENTS // length)
            for index, rows in enumerate(stored.split(step)):
                taken = slice(first + index * step, first + index * step + len(rows))
                rows = unpack(self._isa, rows, encoding, length).to(self._x.dtype)
                if transposed:
                    self._out.addmm_(self._x[:, taken], rows)
                else:
                    self._out[:, taken] += torch.nn.functional.linear(self._x, rows)

    def result(self) -> torch.Tensor:
        return self._out.view(self._shape).to(self._dtype)


def start_matmul(
    isa: Isa, x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None
) -> NativeMatmul | ReferenceMatmul:
    """Pass every stored row to `multiply`, in order, then take `result`.

    `x` is a plain CPU tensor whose last size is `matrix.inputs`; `bias` is a vector of its dtype.
    """
    is_native = has_kernel(matrix.encoding) and has_kernel(x.dtype)
    if isa.has_matrix_unit and x.dtype is matrix.encoding is torch.bfloat16:
        is_native = matrix.transposed or x.numel() < MATRIX_UNIT_TOKENS * matrix.inputs
    if is_native and isa.index is not None:
        return NativeMatmul(isa, x, matrix, bias)
    return ReferenceMatmul(isa, x, matrix, bias)
