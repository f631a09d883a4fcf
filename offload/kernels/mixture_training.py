"""What the core takes to run a layer of frozen experts with gradients, forward or backward."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from offload.base import native
from offload.formats.native_table import format_number
from offload.kernels.gate import Gate
from offload.kernels.isa import Isa
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape, Routing, is_native, native_shape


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
    activate: Callable[[torch.Tensor], torch.Tensor] | None = None  # for a gate that has no kernel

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


def can_train(shape: ExpertShape) -> bool:
    """Whether `train_expert` can run such an expert."""
    return is_native(_with_any_gate(shape))


def train_expert(
    isa: Isa, shape: ExpertShape, work: TrainingWork, located: Any, read: Callable[[int, Any], None]
) -> None:
    """Runs one expert, of which only the biases need be where it is `located`. `read` is given a
    matrix's place among the expert's parts, and a matmul to which it must pass that one's rows."""
    assert isa.index is not None
    own = native_shape(_with_any_gate(shape), isa.rounds)
    gate = None if shape.gate else partial(_run_gate, shape, work)
    threads, routing = torch.get_num_threads(), work.routing.listed()
    native.core.train_expert(isa.index, threads, own, routing, work.core, located, read, gate)


def _with_any_gate(shape: ExpertShape) -> ExpertShape:
    """Gives a shape that has no gate a stand-in, from which the core takes only the widths."""
    if shape.gate:
        return shape
    width, outputs = shape.down.inputs, shape.up.outputs
    gate = Gate(has_up=outputs > width) if outputs in (width, 2 * width) else None
    return shape._replace(gate=gate, rotation=None)


def _run_gate(
    shape: ExpertShape, work: TrainingWork, first: int, second: int, rows: int, is_backward: bool
) -> None:
    """This is the ForeignGate of csrc/kernels/mixture_training.h."""
    assert work.activate
    products, activated = (
        native.tensor_at(address, 4 * rows * width).view(torch.float32).view(rows, width)
        for address, width in ((first, shape.up.outputs), (second, shape.down.inputs))
    )
    with torch.set_grad_enabled(is_backward), torch.autocast("cpu", enabled=False):
        given = products.detach().requires_grad_(is_backward)
        found = work.activate(given.to(work.routing.x.dtype, copy=True)).float()
    if is_backward:
        products.copy_(torch.autograd.grad(found, given, activated)[0])
    else:
        activated.copy_(found)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _listed(lora: TrainedLora | None) -> Any:
    if lora is None:
        return 0, 0.0, (0, 0, False), (0, 0, False)
    return lora.a.rows.shape[1], lora.scale, lora.a.listed(), lora.b.listed()
