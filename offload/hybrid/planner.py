"""Dividing the budgets, and predicting the speed that follows."""

from dataclasses import replace

from offload.hybrid.cost import Setting, Share, Timing, simulate
from offload.hybrid.gpu_use import GpuUse, setting_for
from offload.hybrid.needs import Needs
from offload.hybrid.placement import Fractions, with_ram
from offload.hybrid.plan import PROMPT_TOKENS, Plan
from offload.hybrid.scheduler import Scheduler
from offload.memory.budget import Budget
from offload.memory.rates import Rates
from offload.memory.shelves import Demand


def require_room(needs: Needs, budget: Budget) -> None:
    if needs.least > budget.limit - budget.outside:
        raise budget.refusal(needs.least, f"{needs.name}, with {needs.context} tokens of context,")


def ram_allowance(needs: Needs, budget: Budget) -> int:
    """For weights, while decoding at the planned context."""
    others = budget.outside + needs.overhead + needs.in_ram.step + needs.in_ram.cache
    return max(needs.demand.least, budget.limit - others)


def make_plan(needs: Needs, budget: Budget, rates: Rates, use: GpuUse | None = None) -> Plan:
    in_ram = use.ram_needs if use else needs
    allowance, is_on_gpu = ram_allowance(in_ram, budget), bool(use and use.holds_activations)
    setting = setting_for(needs, rates if use else replace(rates, gpu=None), is_on_gpu)
    resident, others, vram_ring = [0] * len(needs.matrices), 0, 0
    fractions = None
    if use:
        placement = use.place(rates, allowance)
        fractions = placement.fractions
        room = use.budget.limit - use.overhead - use.working.cache - use.working.step
        resident = placement.within(room, needs.matrices)
        setting = replace(setting, ring=placement.ring)
        spare = min(room, use.weight_allowance) - sum(resident)
        if sum(resident) < sum(matrix.length for matrix in needs.matrices):
            vram_ring = placement.ring.bytes
        elif spare < needs.prompt_bytes:
            vram_ring, others = placement.ring.bytes, max(0, spare - placement.ring.bytes)
        else:
            others = needs.prompt_bytes + needs.table_bytes * (
                spare >= needs.prompt_bytes + needs.table_bytes
            )
    setting = with_ram(setting, resident, needs.demand, allowance)
    shares, decoding = _predict(setting, resident, 1, fractions)
    prefill = _predict(setting, resident, PROMPT_TOKENS, None)[1]

    absent = sum(matrix.length for matrix in needs.matrices) - sum(resident)
    streamed = int(absent * setting.drive_share)
    rest = needs.prompt_bytes + needs.table_bytes - others
    demand = Demand(absent + rest, absent, needs.demand.largest_unit)
    ring = demand.ring_for(
        needs.without_padding(allowance) if allowance < needs.demand.total else allowance
    )
    on_demand = max(0, min(rest, absent + rest - (allowance - ring)))
    in_vram = sum(resident) + others + (needs.weight_bytes - needs.tiered_bytes) * is_on_gpu
    is_known = rates.drive is not None or not streamed
    plan = Plan(
        model=needs.name,
        architecture=needs.architecture,
        dtype=needs.dtype,
        context_tokens=needs.context,
        budget_bytes=budget.limit,
        least_budget_bytes=budget.least_for(in_ram.least),
        weight_bytes=needs.weight_bytes,
        resident_bytes=max(0, needs.weight_bytes - in_vram - streamed - on_demand),
        streamed_bytes=streamed,
        on_demand_bytes=on_demand,
        buffer_bytes=ring,
        kv_cache_bytes=(needs.in_vram if is_on_gpu else needs.in_ram).cache,
        other_bytes=budget.outside + in_ram.overhead + in_ram.in_ram.step,
        tokens_per_second=1 / decoding.seconds if is_known and decoding.seconds else None,
        bottleneck=decoding.bottleneck if is_known else "drive",
        prefill_tokens_per_second=(
            PROMPT_TOKENS / prefill.seconds if is_known and prefill.seconds else None
        ),
        cpu_bytes=absent - sum(share.streamed for share in shares),
    )
    if not use:
        return plan
    return replace(
        plan,
        gpu=use.card.name,
        gpu_budget_bytes=use.budget.limit,
        least_gpu_budget_bytes=use.budget.least_for(use.least),
        gpu_holds_activations=is_on_gpu,
        vram_bytes=in_vram,
        vram_buffer_bytes=vram_ring,
        vram_other_bytes=use.overhead + use.working.step,
        link_bytes=absent - plan.cpu_bytes,
        launches=decoding.launches,
        syncs=decoding.syncs,
    )


def _predict(
    setting: Setting, resident: list[int], tokens: int, planned: Fractions | None
) -> tuple[list[Share], Timing]:
    """With the decisions of the scheduler that would run."""
    shares = [Share()] * len(resident)
    if setting.rates.gpu:
        scheduler = Scheduler(setting, planned)
        scheduler.update(resident, setting.drive_share, setting.read_ahead_bytes, is_pinned=True)
        shares = scheduler.shares(tokens)
    return shares, simulate(replace(setting, tokens=tokens), shares)
