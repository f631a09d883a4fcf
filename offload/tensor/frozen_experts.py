"""A layer of frozen experts as one autograd function, with LoRA's factors applied inside it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from offload.base.first_order import first_order
from offload.experts.layer import ExpertLayer
from offload.kernels.mixture import Routing
from offload.kernels.mixture_training import FactorRows, TrainedLora, TrainingWork, products_dtype
from offload.tensor.gradients import require_unchanged
from offload.tensor.matmul import WeightMatmul
from offload.tensor.row_tables import Factor, GradientRows, reading_rows, rows_and_gradients


class StackLora(NamedTuple):
    """PEFT's factors for a stack. Each has a row, or a column, for each expert and rank: the rows
    go expert by expert, and the columns rank by rank."""

    a: Factor  # multiplies the input
    b: Factor
    scale: float


class FrozenExperts(NamedTuple):
    """A layer whose stacks are as they are stored, and the adapters of its two stacks."""

    matmul: WeightMatmul
    layer: ExpertLayer
    up: StackLora | None
    down: StackLora | None
    activate: Callable[[torch.Tensor], torch.Tensor]  # the model's own, for a gate without a kernel

    def run(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Returns each token's weighted sum over its `chosen` experts."""
        parameters = [each.parameter for each in self.factors]
        if torch.is_grad_enabled() and any(e.requires_grad for e in (x, weights, *parameters)):
            return _Function.apply(self, x, chosen, weights, *parameters)
        return self.forward(x, chosen, weights, None)

    @property
    def factors(self) -> list[Factor]:
        return [factor for lora in (self.up, self.down) if lora for factor in (lora.a, lora.b)]

    @property
    def versions(self) -> list[int]:
        return [each.version for each in self.factors]

    def forward(
        self,
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        products: torch.Tensor | None,
    ) -> torch.Tensor:
        """Returns the sums, and writes the results of the first matmul to `products`."""
        self.matmul.claim_experts(self.layer, x)
        routing = Routing.of(x, chosen, weights)
        with reading_rows(self.factors) as tables:
            up, down = self._loras(tables, [None] * len(tables))
            work = TrainingWork(routing, products, up, down, activate=self.activate)
            self.matmul.train_experts(self.layer, work)
        return routing.sums.to(x.dtype)

    def backward(
        self,
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        products: torch.Tensor,
        gradient: torch.Tensor,
    ) -> list[torch.Tensor | None]:
        """Returns the gradients of x, of the weights and of each factor that is not paged."""
        self.matmul.claim_experts(self.layer, x)
        routing = Routing.of(x, chosen, weights)
        gradient, for_weights = gradient.contiguous(), torch.zeros_like(routing.weights)
        with rows_and_gradients(self.factors) as (tables, gradients):
            up, down = self._loras(tables, gradients)
            work = TrainingWork(routing, products, up, down, gradient, for_weights, self.activate)
            self.matmul.train_experts(self.layer, work)
        for_factors = (each.for_autograd() if each else None for each in gradients)
        return [routing.sums.to(x.dtype), for_weights.to(weights.dtype), *for_factors]

    def _loras(
        self, tables: Sequence[torch.Tensor], gradients: Sequence[GradientRows | None]
    ) -> Iterator[TrainedLora | None]:
        rows = map(self._rows, self.factors, tables, gradients)
        for lora in (self.up, self.down):
            yield TrainedLora(next(rows), next(rows), lora.scale) if lora else None

    def _rows(
        self, factor: Factor, table: torch.Tensor, gradient: GradientRows | None
    ) -> FactorRows:
        def by_expert(addresses: torch.Tensor) -> torch.Tensor:
            if factor.by_columns:
                return addresses.view(-1, len(self.layer.experts)).t().contiguous()
            return addresses.view(len(self.layer.experts), -1)

        if gradient is None:
            return FactorRows(by_expert(table))
        return FactorRows(by_expert(table), by_expert(gradient.addresses), gradient.is_blank)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        experts: FrozenExperts,
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        *_: torch.Tensor,
    ) -> torch.Tensor:
        def run() -> tuple[torch.Tensor, torch.Tensor]:
            assert experts.layer.shape
            shape = *chosen.shape, experts.layer.shape.up.outputs
            products = x.new_empty(shape, dtype=products_dtype(x.dtype))
            return experts.forward(x, chosen, weights, products), products

        out, products = experts.matmul.run_or_restore_experts(run)
        ctx.experts, ctx.versions = experts, experts.versions
        ctx.save_for_backward(x, chosen, weights, products)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        require_unchanged(ctx.experts.versions, ctx.versions)
        for_x, for_weights, *for_factors = ctx.experts.backward(*ctx.saved_tensors, gradient)
        return None, for_x, None, for_weights, *for_factors
