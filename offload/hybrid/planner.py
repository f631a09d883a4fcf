"""Dividing a budget, from a description of what a model needs."""

from dataclasses import dataclass

from offload.base.sizes import format_size
from offload.hybrid.cost import TokenWork, predict
from offload.memory.budget import Budget
from offload.memory.cyclic import Demand
from offload.memory.probe import Rates


@dataclass(frozen=True)
class Needs:
    """A model, as far as planning goes. Sizes are in bytes."""

    name: str
    architecture: str
    dtype: str
    weight_bytes: int
    demand: Demand
    products: int  # for each token
    overhead: int  # small tensors, Python objects and threads
    context: int
    cache_bytes: int  # at that context
    step_bytes: int  # the activations and logits of one token
    least_workspace: int  # for any use that the least budget must allow, cache included

    def without_padding(self, length: int) -> int:
        """Units take a little more RAM than their weights, for alignment."""
        return min(length, length * self.weight_bytes // max(1, self.demand.total))

    @property
    def least(self) -> int:
        return self.overhead + self.least_workspace + self.demand.least

    @property
    def most(self) -> int:
        return self.overhead + self.least_workspace + self.demand.total


@dataclass(frozen=True)
class Plan:
    """Where a model's weights live under a budget, and how fast it should decode."""

    model: str
    architecture: str
    dtype: str
    context_tokens: int
    budget_bytes: int
    least_budget_bytes: int
    weight_bytes: int
    resident_bytes: int
    """Weights that stay in RAM."""
    streamed_bytes: int
    """Weights that are read from the drive for every token."""
    on_demand_bytes: int
    """Weights on the drive that are read once for a prompt, or by row."""
    buffer_bytes: int
    kv_cache_bytes: int
    other_bytes: int
    """Activations, logits, small tensors and, for a command, Python and torch."""
    tokens_per_second: float | None
    """For a model that does not generate, an upper bound on passes a second. None if the drive is
    the limit and could not be measured."""
    bottleneck: str

    def __str__(self) -> str:
        rows = [
            ("RAM", self.resident_bytes, "weights that stay"),
            ("RAM", self.buffer_bytes, "read-ahead buffer"),
            ("RAM", self.kv_cache_bytes, f"KV cache at {self.context_tokens} tokens"),
            ("RAM", self.other_bytes, "activations and runtime"),
            ("drive", self.streamed_bytes, "weights read for every token"),
            ("drive", self.on_demand_bytes, "weights read on demand"),
        ]
        rate = self.tokens_per_second
        speed = "unknown speed" if rate is None else f"{rate:.3g} tokens/s"
        return "\n".join(
            [
                f"{self.model}: {self.architecture}, {format_size(self.weight_bytes)} of weights, "
                f"{self.dtype} activations",
                f"Budget {format_size(self.budget_bytes)} "
                f"(the least that works is {format_size(self.least_budget_bytes)})",
                *(f"  {tier:<5} {format_size(size):>8}  {use}" for tier, size, use in rows if size),
                f"Predicted: {speed}, bound by {self.bottleneck}",
            ]
        )


def require_room(needs: Needs, budget: Budget) -> None:
    if needs.least > budget.limit - budget.outside:
        raise budget.refusal(needs.least, f"{needs.name}, with {needs.context} tokens of context,")


def make_plan(needs: Needs, budget: Budget, rates: Rates) -> Plan:
    demand = needs.demand
    other = budget.outside + needs.overhead + needs.step_bytes
    allowance = max(demand.least, budget.limit - other - needs.cache_bytes)
    ring = demand.ring_for(allowance)
    kept = min(demand.total, allowance - ring)
    streamed = needs.without_padding(max(0, demand.cycle - kept))
    on_demand = needs.without_padding(demand.total - max(kept, demand.cycle))
    # Half-way through the context, on average.
    work = TokenWork(needs.products, demand.cycle, streamed, needs.cache_bytes // 2)
    tokens_per_second, bottleneck = predict(work, rates)
    return Plan(
        model=needs.name,
        architecture=needs.architecture,
        dtype=needs.dtype,
        context_tokens=needs.context,
        budget_bytes=budget.limit,
        least_budget_bytes=budget.least_for(needs.least),
        weight_bytes=needs.weight_bytes,
        resident_bytes=needs.weight_bytes - streamed - on_demand,
        streamed_bytes=streamed,
        on_demand_bytes=on_demand,
        buffer_bytes=ring,
        kv_cache_bytes=needs.cache_bytes,
        other_bytes=other,
        tokens_per_second=tokens_per_second,
        bottleneck=bottleneck,
    )
