"""x @ weight on the GPU, for a weight that arrives in blocks of stored rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from offload.formats.encodings import QuantType
from offload.kernels import on_device
from offload.kernels.matmul import Matrix

Scratch = Callable[[], Tensor]  # returns bytes on the GPU that may be overwritten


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
        if self._quant_type and not self._transposed:
            out = self.out[:, first_row : first_row + block.shape[0]]
            if on_device.multiply(self._quant_type, self._x, block, out):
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
    matmul = DeviceMatmul(x, matrix, len(stored), scratch, out)
    matmul.multiply(stored, 0)
    if matmul.out is out:
        return matmul.launches
    out.copy_(matmul.out)
    return matmul.launches + 1


def can_capture(x: Tensor, matrix: Matrix) -> bool:
    """Whether `multiply_into` allocates nothing."""
    if matrix.encoding is x.dtype or matrix.transposed:
        return matrix.encoding is x.dtype
    if isinstance(matrix.encoding, QuantType):
        return on_device.triton_for(matrix.encoding, x.device) is not None
    return True
