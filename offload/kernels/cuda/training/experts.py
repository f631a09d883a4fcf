"""The launches that run a group of frozen experts forward or backward, with LoRA inside them.

Their number does not depend on the group: with LoRA on both stacks, five forward and eleven
backward, and one more if the gate's rows lie apart.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from offload.devices.interface import Gpu
from offload.devices.launches import Launch
from offload.kernels.cuda import matmul
from offload.kernels.cuda.building import FLOATS, WARP, Long, launch_of
from offload.kernels.cuda.training import grouped
from offload.kernels.cuda.training.grouped import NO_BIAS, Bias, Group, LowRank, Operand, Stack
from offload.kernels.mixture import ExpertShape


class DeviceLora(NamedTuple):
    """Adds scale * (x @ a.T) @ b to the products of each of a stack's matrices. The tensors are
    float32 with contiguous rows, and the backward pass adds to the gradients that are given."""

    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, rank, outputs]
    scale: float
    for_a: Tensor | None = None
    for_b: Tensor | None = None


class LayerPass(NamedTuple):
    """A layer's pass, as contiguous tensors on the GPU. The backward pass has a `gradient`."""

    x: Tensor  # [tokens, hidden]
    routing: Tensor  # the float32 weights of the choices, [tokens, top_k]
    products: Tensor  # the first matmul's results in x's dtype, which the forward pass writes
    sums: Tensor  # float32, to which the output is added, or in backward the gradient of x
    up: DeviceLora | None
    down: DeviceLora | None
    gradient: Tensor | None = None  # of the output, in x's dtype
    for_routing: Tensor | None = None  # float32, set for the group's pairs


class Scratch(NamedTuple):
    """What passes between the launches. Each has a row for each pair, in x's dtype."""

    inner: Operand
    for_products: Operand
    low: Operand
    for_low: Operand

    @classmethod
    def allocate(cls, shape: ExpertShape, work: LayerPass) -> "Scratch":
        rank = max((each.a.shape[1] for each in (work.up, work.down) if each), default=0)
        outputs = 0 if work.gradient is None else shape.up.outputs
        widths = shape.down.inputs, outputs, rank, rank
        return cls(*(Operand(work.x.new_empty((work.routing.numel(), each))) for each in widths))


def can_run(gpu: Gpu, shape: ExpertShape, dtype: torch.dtype) -> bool:
    if shape.gate is None or shape.rotation or shape.bias_dtype not in (None, *FLOATS):
        return False
    stored = (each._replace(transposed=False) for each in shape.matrices)
    return all(matmul.can_multiply(gpu, dtype, each) for each in stored)


def run(
    shape: ExpertShape, offsets: Sequence[int], group: Group, work: LayerPass, scratch: Scratch
) -> list[Launch]:
    """Adds a group's share to the pass. `offsets` say where an expert's parts lie in its slot."""
    steps = _Steps(shape, offsets, group, work, scratch)
    return [*(steps.forward() if work.gradient is None else steps.backward(work.gradient))]


class _Steps:
    def __init__(
        self,
        shape: ExpertShape,
        offsets: Sequence[int],
        group: Group,
        work: LayerPass,
        scratch: Scratch,
    ) -> None:
        self._shape, self._offsets, self._group = shape, offsets, group
        self._work, self._scratch, self._top_k = work, scratch, work.routing.shape[1]
        self._x, self._sums = Operand(work.x, self._top_k), Operand(work.sums, self._top_k)
        self._down = Stack.by_members(shape.down, offsets[1])

    def forward(self) -> Iterator[Launch]:
        group, work, x = self._group, self._work, self._x
        products = Operand(work.products.view(-1, self._shape.up.outputs))
        inner, low = self._scratch.inner, self._scratch.low
        if up := work.up:
            yield self._narrow(x, up.a, up.scale, low)
        for start, stack in self._first_matmul():
            count = stack.matrix.outputs
            added = _low_rank(low, up.b[..., start : start + count]) if up else None
            out, bias = products.columns(start, count), self._bias(2, start)
            yield grouped.product(group, x, stack, out, bias=bias, low_rank=added)
        yield self._gate("gate", x)
        if down := work.down:
            yield self._narrow(inner, down.a, down.scale, low)
        yield grouped.product(
            *(group, inner, self._down, self._sums),
            adds=True,
            routing=work.routing,
            bias=self._bias(3),
            low_rank=_low_rank(low, down.b) if down else None,
        )

    def backward(self, gradient: Tensor) -> Iterator[Launch]:
        group, work, given = self._group, self._work, Operand(gradient, self._top_k)
        inner, for_products, _, for_low = self._scratch
        if down := work.down:
            yield self._narrow(given, down.b, down.scale, for_low)
        added = _low_rank(for_low, down.a) if down else None
        yield grouped.product(group, given, self._down.turned(), inner, low_rank=added)
        yield self._gate("gate_backward", given)
        if down:
            yield from self._factor_gradients(down, inner, given)
        if up := work.up:
            yield self._narrow(for_products, up.b, up.scale, for_low)
            yield from self._factor_gradients(up, self._x, for_products)
        for start, stack in self._first_matmul():
            own = for_products.columns(start, stack.matrix.outputs)
            added = _low_rank(for_low, up.a) if up and not start else None
            yield grouped.product(group, own, stack.turned(), self._sums, adds=True, low_rank=added)

    def _first_matmul(self) -> Iterator[tuple[int, Stack]]:
        """Yields each of its matrices, after the first column that it has of the products."""
        for number, (part, matrix) in enumerate(self._shape.first_matmul.items()):
            yield number * matrix.outputs, Stack.by_members(matrix, self._offsets[part])

    def _bias(self, part: int, start: int = 0) -> Bias:
        dtype = self._shape.bias_dtype
        return Bias(self._offsets[part] + start * dtype.itemsize, dtype) if dtype else NO_BIAS

    def _narrow(self, x: Operand, factor: Tensor, scale: float, low: Operand) -> Launch:
        """Sets the first columns of `low` to scale * x @ factor.T."""
        out = low.columns(0, factor.shape[1])
        return grouped.product(self._group, x, Stack.of(factor), out, scale=scale)

    def _factor_gradients(self, lora: DeviceLora, x: Operand, given: Operand) -> Iterator[Launch]:
        """Takes a matmul's input and its result's gradient, which `for_low` has narrowed."""
        rank, low, for_low = lora.a.shape[1], self._scratch.low, self._scratch.for_low
        if lora.for_a is not None:
            yield grouped.add_outer(self._group, for_low.columns(0, rank), x, Stack.of(lora.for_a))
        if lora.for_b is not None:
            yield self._narrow(x, lora.a, lora.scale, low)
            yield grouped.add_outer(self._group, low.columns(0, rank), given, Stack.of(lora.for_b))

    def _gate(self, step: str, gradient: Operand) -> Launch:
        work, gate, bias = self._work, self._shape.gate, self._bias(3)
        assert gate is not None
        blocks = matmul.tile_tokens(work.x.dtype) * WARP // matmul.THREADS
        fields = (
            *(*self._group.fields(), work.products),
            *(self._scratch.inner.values, self._scratch.for_products.values, *gradient.fields()),
            *(work.routing, work.for_routing, Long(bias.offset)),
            *(self._shape.down.inputs, blocks, FLOATS.index(bias.dtype)),
            *map(int, gate[:3]),
            *map(float, gate[3:]),
        )
        kernel = grouped.kernel_for(step, "GroupedGate", work.x.dtype)
        return launch_of(kernel, self._group.tiles * blocks, *fields)


def _low_rank(low: Operand, factor: Tensor) -> LowRank:
    return LowRank(low.columns(0, factor.shape[1]), factor)
