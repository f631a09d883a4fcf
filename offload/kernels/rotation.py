"""The Hadamard rotation that some quantizers fold into weights, to spread their outliers."""

from functools import cache
from typing import NamedTuple

import torch

_MOST_AT_ONCE = 128  # A larger block's matrix is applied as the Kronecker product of two.


class Rotation(NamedTuple):
    """Flips some signs, and then multiplies each block by Sylvester's normalised Hadamard matrix.

    A weight W is stored as `apply(W)`, so W @ x is `apply(W) @ apply(x)`.
    """

    block: int  # a power of two
    signs: bytes = b""  # an int8 for each element of a row, or none if all are 1

    def apply(self, rows: torch.Tensor) -> torch.Tensor:
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
        return self._mix(self._flip(wide)).to(rows.dtype)

    def undo(self, rows: torch.Tensor) -> torch.Tensor:
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
        return self._flip(self._mix(wide)).to(rows.dtype)

    def _flip(self, rows: torch.Tensor) -> torch.Tensor:
        return rows * _signs(self.signs, rows.dtype, rows.device) if self.signs else rows

    def _mix(self, rows: torch.Tensor) -> torch.Tensor:
        is_small = self.block <= _MOST_AT_ONCE
        inner = self.block if is_small else 1 << self.block.bit_length() // 2
        mixed = rows.reshape(-1, inner) @ _hadamard(inner, rows.dtype, rows.device)
        if (outer := self.block // inner) > 1:
            mixed = _hadamard(outer, rows.dtype, rows.device) @ mixed.view(-1, outer, inner)
        return mixed.view(rows.shape)


@cache
def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    rows = [[(-1) ** (i & j).bit_count() * size**-0.5 for j in range(size)] for i in range(size)]
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=dtype, device=device)


@cache
def _signs(signs: bytes, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(memoryview(signs).cast("b").tolist(), dtype=dtype, device=device)
