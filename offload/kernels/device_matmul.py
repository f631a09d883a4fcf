"""x @ weight on the GPU, for a weight that arrives in blocks of stored rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from offload.devices.interface import Gpu
from offload.devices.registry import gpu_of
from offload.formats.encodings import QuantType
from offload.kernels import on_device
from offload.kernels.cuda import matmul, matmul_check, trust
from offload.kernels.matmul import Matrix

Scratch = Callable[[], Tensor]  # returns bytes on the GPU that may be overwritten

# Expanding a weight costs about as much as multiplying 150 tokens by it. So a kernel that reaches
# four fifths of cuBLAS's rate wins up to about the first count, and one at half up to the second.
_TILED_TOKENS, _FEW_TILED_TOKENS = 512, 128
_WIDE_TENSOR_CORES = ((8, 0), (9, 0), (10, 0), (10, 3))  # Decoding cannot keep these busy.


class DeviceMatmul:
    """One matmul on the GPU. Pass each block to `multiply`, and then read `out`."""

    def __init__(
        self, x: Tensor, matrix: Matrix, rows: int, scratch: Scratch, out: Tensor | None = None
    ) -> None:
        """`x` has one row for each token, and the result covers this many stored rows. A block of
        another dtype is converted in the `scratch` bytes, a part at a time. A quantized one is
        given as bytes. `out` is used if the matrix is not transposed."""
        self._x, self._transposed, self._scratch = x, matrix.transposed, scratch
        self._quant_type = matrix.encoding if isinstance(matrix.encoding, QuantType) else None
        self._row_length = matrix.outputs if matrix.transposed else matrix.inputs
        self.launches = 0
        if matrix.transposed:  # blocks add up, and a narrow sum would round at each one
            wide = torch.promote_types(x.dtype, torch.float32)
            self.out = x.new_zeros((x.shape[0], matrix.outputs), dtype=wide)
        else:
            self.out = x.new_empty((x.shape[0], rows)) if out is None else out

    def multiply(self, block: Tensor, first_row: int) -> None:
        dtype = self._x.dtype
        if block.dtype is dtype:
            self._multiply(block, first_row)
            return
        if self._quant_type and self._multiply_packed(self._quant_type, block, first_row):
            self.launches += 1
            return
        scratch = self._scratch().view(dtype)
        length = self._row_length
        step = max(1, scratch.shape[0] // length)
        for start in range(0, block.shape[0], step):
            part = block[start : start + step]
            count = part.shape[0] * length
            room = scratch[:count] if count <= scratch.shape[0] else scratch.new_empty(count)
            converted = room.view(-1, length)
            if self._quant_type:
                on_device.expand(self._quant_type, part, converted)
            else:
                converted.copy_(part)
            self.launches += 1
            self._multiply(converted, first_row + start)

    def _multiply_packed(self, quant_type: QuantType, block: Tensor, first_row: int) -> bool:
        """Multiplies by packed rows as they are, unless expanding them for cuBLAS is faster."""
        x, out, taken = self._x, self.out, slice(first_row, first_row + len(block))
        matrix = Matrix(quant_type, self._row_length, len(block), transposed=False)
        if not self._transposed and on_device.multiply(quant_type, x, block, out[:, taken]):
            return True
        if not ((gpu := gpu_of(x.device)) and self._suits_tiles(gpu, matrix)):
            return False
        if x.stride(1) != 1 or out.stride(1) != 1 or not block.is_contiguous():
            return False
        path_of = matmul_check.transposed_path_of if self._transposed else matmul_check.path_of
        if trust.failure_of(gpu, path_of(quant_type, x.dtype)):
            return False
        if self._transposed:
            matrix = Matrix(quant_type, len(block), self._row_length, transposed=True)
            gpu.launch(matmul.add_transposed(gpu, x[:, taken], block, matrix, out))
        else:
            gpu.launch(matmul.multiply(gpu, x, block, matrix, out[:, taken]))
        return True

    def _suits_tiles(self, gpu: Gpu, matrix: Matrix) -> bool:
        x, is_fed_slowly = self._x, gpu.capability in _WIDE_TENSOR_CORES
        if not matmul.can_multiply(gpu, x.dtype, matrix):
            return False
        if len(x) <= (_FEW_TILED_TOKENS if is_fed_slowly or x.itemsize > 2 else _TILED_TOKENS):
            return True
        is_one_part = matrix.inputs * matrix.outputs * x.itemsize <= len(self._scratch())
        return not (is_one_part or is_fed_slowly)

    def _multiply(self, block: Tensor, first_row: int) -> None:
        taken = slice(first_row, first_row + block.shape[0])
        if self._transposed:
            self.out += torch.mm(self._x[:, taken], block)
        else:
            torch.mm(self._x, block.t(), out=self.out[:, taken])
        self.launches += 2 if self._transposed else 1


def multiply_into(out: Tensor, x: Tensor, stored: Tensor, matrix: Matrix, scratch: Scratch) -> int:
    """Multiplies by a whole weight that lies on the GPU, and returns the number of launches."""
    if matrix.encoding is x.dtype:
        torch.mm(x, stored if matrix.transposed else stored.t(), out=out)
        return 1
    product = DeviceMatmul(x, matrix, len(stored), scratch, out)
    product.multiply(stored, 0)
    if product.out is out:
        return product.launches
    out.copy_(product.out)
    return product.launches + 1
