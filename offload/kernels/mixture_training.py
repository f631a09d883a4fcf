"""What the core takes to run a layer of frozen experts with gradients, forward or backward."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from offload.base import native
from offload.formats.native_table import format_number
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import Routing


class FactorRows(NamedTuple):
    """One of LoRA's factors for a stack, as contiguous tables [experts, rank] of the addresses of
    float32 rows."""

    rows: torch.Tensor
    gradient: torch.Tensor | None = None
    is_blank: bool = False  # whether the gradient is overwritten, instead of being added to

    def listed(self) -> tuple[int, int, bool]:
        return self.rows.data_ptr(), _address(self.gradient), self.is_blank


class TrainedLora(NamedTuple):
    """Adds scale * (x @ a.T) @ b to the products of each of a stack's matrices."""

    a: FactorRows
    b: FactorRows
    scale: float

    def clear_gradients(self, experts: list[int], matrix: Matrix) -> None:
        """Zeroes these experts' rows in the gradients that are blank."""
        for factor, length in ((self.a, matrix.inputs), (self.b, matrix.outputs)):
            if factor.gradient is not None and factor.is_blank:
                table = factor.gradient[experts]
                native.core.clear_rows(table.data_ptr(), table.numel(), length)


@dataclass(frozen=True)
class TrainingWork:
    """A layer's pass, as contiguous CPU tensors. The backward pass has a `gradient`, and adds that
    of x to the routing's sums."""

    routing: Routing
    # The results of the first matmul, [tokens, top_k, outputs] in `products_dtype`. The forward
    # pass writes them, so that the backward pass computes nothing again.
    products: torch.Tensor | None
    up: TrainedLora | None
    down: TrainedLora | None
    gradient: torch.Tensor | None = None  # of the output, in x's dtype
    for_weights: torch.Tensor | None = None  # float32 zeros, which get the weights' gradient

    @cached_property
    def core(self) -> Any:
        """The same for the native core, which points into it."""
        x, gradient = self._wide
        return native.core.Training(
            _address(self.products),
            format_number(products_dtype(self.routing.x.dtype)),
            _address(x),
            _listed(self.up),
            _listed(self.down),
            _address(self.gradient),
            _address(gradient),
            _address(self.for_weights),
        )

    @cached_property
    def _wide(self) -> list[torch.Tensor | None]:
        return [each if each is None else each.float() for each in (self.routing.x, self.gradient)]


def products_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which the products of such activations wait for the backward pass."""
    return dtype if dtype is torch.bfloat16 else torch.float32


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _listed(lora: TrainedLora | None) -> Any:
    if lora is None:
        return 0, 0.0, (0, 0, False), (0, 0, False)
    return lora.a.rows.shape[1], lora.scale, lora.a.listed(), lora.b.listed()
