"""A layer of experts whose weights are pages, as one autograd function.

The choices are sorted by expert, so that each page takes one run of them. Only the input and the
results of the first matmul wait for the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload.base.accumulating import is_accumulating
from offload.base.first_order import first_order
from offload.hybrid import paged_stacks
from offload.hybrid.gpu_stacks import GpuStacks
from offload.hybrid.paged_matmul import Rows
from offload.tensor.gradients import gradient_rows, require_unchanged, trained_owner
from offload.tensor.matmul import WeightMatmul
from offload.tensor.offloaded import OffloadedTensor

_GATE_ELEMENTS = 2**18  # A CPU activates so many at a time, so that the temporaries stay in cache.


class Choices(NamedTuple):
    """A layer's routing, sorted by expert."""

    places: Tensor  # among the flat choices
    tokens: Tensor
    experts: Tensor
    counts: list[int]  # for each expert

    @classmethod
    def of(cls, chosen: Tensor, count: int) -> "Choices":
        """Passes over the numbers that are no expert's."""
        flat = chosen.flatten().cpu().long()
        experts, places = flat.where(flat >= 0, count).sort(stable=True)
        counts = experts.clamp(max=count).bincount(minlength=count)[:count].tolist()
        table = torch.stack([places, places // chosen.shape[1], experts])[:, : sum(counts)]
        places, tokens, experts = table.to(chosen.device)
        return cls(places, tokens, experts, counts)


class PagedStack(NamedTuple):
    """A stack whose pages hold each expert's matrix as whole rows."""

    parameter: OffloadedTensor
    transposed: bool  # whether a matrix is stored [inputs, outputs]
    bias: OffloadedTensor | None

    @classmethod
    def of(cls, stack: Any, bias: Any, takes_rows: bool) -> "PagedStack | None":
        """`takes_rows` says that the model multiplies by [inputs, outputs]. Returns None unless the
        stack is in pages, and its gradient may go straight to pages too."""
        if type(stack) is not OffloadedTensor or stack.ndim != 3:
            return None
        if stack.requires_grad and torch.is_grad_enabled() and trained_owner(stack) is not stack:
            return None
        storage, layout = stack.offloaded_storage, stack.view_of
        if not (storage.pages and stack.is_whole) or storage.borrows or layout.storage_order[0]:
            return None
        if storage.pages.row_length != layout.in_storage_order().shape[2] or 1 in layout.shape:
            return None
        if bias is not None and type(bias) is not OffloadedTensor:
            return None
        return cls(stack, takes_rows == (layout.stride[2] == 1), bias)

    def forward(self, x: Tensor, choices: Choices) -> Tensor:
        array = self.parameter.paged()
        out = self._matmuls(x, choices).multiply(x, array, choices.counts, self.transposed)
        return out if self.bias is None else out.add_(self.biases_for(choices, x.device))

    def biases_for(self, choices: Choices, device: torch.device) -> Tensor:
        assert self.bias is not None
        return self.bias.read(device).index_select(0, choices.experts)

    def for_input(self, gradient: Tensor, choices: Choices) -> Tensor:
        array, matmuls = self.parameter.paged(), self._matmuls(gradient, choices)
        return matmuls.multiply(gradient, array, choices.counts, not self.transposed)

    def add_gradient(self, x: Tensor, gradient: Tensor, choices: Choices) -> None:
        array = self.parameter.paged()
        self.parameter.offloaded_storage.context.memory.trim_heap_if_due()
        with array.pager.working():
            target = gradient_rows(self.parameter, Rows(array, 0, array.rows)).array
            sides = (x, gradient) if self.transposed else (gradient, x)
            self._matmuls(x, choices).add_outer(target, choices.counts, *sides)

    def for_bias(self, gradient: Tensor, choices: Choices) -> Tensor:
        return _sums(gradient, choices.experts, len(choices.counts))

    def _matmuls(self, x: Tensor, choices: Choices) -> Any:
        """Returns the GPU's grouped kernels where they serve, and else the loops of torch's."""
        exchange = self.parameter.offloaded_storage.context.matmul.exchange
        return GpuStacks.for_tokens(x, choices.counts, exchange) or paged_stacks


class TrainedExperts(NamedTuple):
    """A layer's two stacks, and the model's own activation, in which nothing is trained."""

    matmul: WeightMatmul
    up: PagedStack
    down: PagedStack
    activate: Callable[[Tensor], Tensor]

    def run(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Returns each token's weighted sum over its `chosen` experts."""
        up, down = self.up, self.down
        choices = Choices.of(chosen, len(up.parameter))
        weights = weights.flatten().index_select(0, choices.places)[:, None]
        parameters = up.parameter, up.bias, down.parameter, down.bias
        with torch.autocast(x.device.type, enabled=False):
            return _Function.apply(self, choices, x, weights, *parameters)

    @property
    def versions(self) -> list[int]:
        return [each.parameter.paged().version for each in (self.up, self.down)]

    def forward(self, x: Tensor, choices: Choices, weights: Tensor) -> Sequence[Tensor]:
        """Returns the sums, and the results of the first matmul."""
        self.up.parameter.offloaded_storage.context.memory.trim_heap_if_due()
        products = self.up.forward(x.index_select(0, choices.tokens), choices)
        activated = torch.cat([self.activate(products[run].clone()) for run in _runs(products)])
        outputs = self.down.forward(activated, choices)
        return _sums(outputs.mul_(weights), choices.tokens, len(x)), products

    def pass_gate(self, products: Tensor, gradient: Tensor, weights: Tensor) -> list[Tensor]:
        """Takes the gradient of the activated products, without the routing's weights, and replaces
        it with those products. Returns the gradients of the products and of the weights."""
        for_products, for_weights = torch.empty_like(products), []
        for run in _runs(products):
            given = products[run].detach().requires_grad_()
            with torch.enable_grad():
                activated = self.activate(given.clone())
            for_weights.append(_dots(gradient[run], activated))
            weighted = gradient[run].mul_(weights[run])
            for_products[run] = torch.autograd.grad(activated, given, weighted)[0]
            gradient[run] = activated
        return [for_products, torch.cat(for_weights)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, experts: TrainedExperts, choices: Choices, x: Tensor, weights: Tensor, *_: Any
    ) -> Tensor:
        out, products = experts.matmul.run_or_restore_experts(
            lambda: experts.forward(x, choices, weights)
        )
        ctx.experts, ctx.choices, ctx.versions = experts, choices, experts.versions
        ctx.save_for_backward(x, weights, products)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weights, products), choices = ctx.saved_tensors, ctx.choices
        up, down = ctx.experts.up, ctx.experts.down
        _, trains_up_bias, _, trains_down_bias = ctx.needs_input_grad[4:]
        require_unchanged(ctx.experts.versions, ctx.versions)
        with torch.autocast(x.device.type, enabled=False):
            # The routing's weights are applied afterwards, since their gradients need the result.
            gradient = gradient.index_select(0, choices.tokens)
            activated = down.for_input(gradient, choices)  # its gradient, until `pass_gate`
            for_products, for_weights = ctx.experts.pass_gate(products, activated, weights)
            if down.bias is not None:
                for_weights += _dots(down.biases_for(choices, x.device), gradient)
            gradient.mul_(weights)
            if is_accumulating(down.parameter):
                down.add_gradient(activated, gradient, choices)
            for_down_bias = down.for_bias(gradient, choices) if trains_down_bias else None
            del activated, gradient
            if is_accumulating(up.parameter):
                up.add_gradient(x.index_select(0, choices.tokens), for_products, choices)
            for_up_bias = up.for_bias(for_products, choices) if trains_up_bias else None
            for_x = _sums(up.for_input(for_products, choices), choices.tokens, len(x))
        return None, None, for_x, for_weights.to(weights), None, for_up_bias, None, for_down_bias


def _runs(rows: Tensor) -> list[slice]:
    step = max(1, _GATE_ELEMENTS // rows.shape[1] if rows.is_cpu else len(rows))
    return [slice(start, start + step) for start in range(0, max(1, len(rows)), step)]


def _dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True, dtype=torch.promote_types(left.dtype, torch.float32))


def _sums(rows: Tensor, indices: Tensor, count: int) -> Tensor:
    """Returns `count` rows, to which these are added in the same order every time."""
    sums = rows.new_zeros((count, rows.shape[1]))
    if rows.is_cpu:
        return sums.index_add_(0, indices, rows)
    return sums.index_put_((indices,), rows, accumulate=True)
