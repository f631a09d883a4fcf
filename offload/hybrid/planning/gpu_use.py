"""Spends a GPU budget: on activations first, if it holds them, and then on weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from offload.base.sizes import MIB, round_up
from offload.hybrid.planning.cost import Setting
from offload.hybrid.planning.needs import USUAL_TOKENS, Needs, Working
from offload.hybrid.planning.placement import Placement, place
from offload.hybrid.planning.scheduler import EXCHANGED_TOKENS
from offload.kernels.on_device import FALLBACK_BYTES
from offload.machine.description import Card
from offload.machine.rates import Rates
from offload.memory.budget import Budget

_LEAST_TOKENS = 16  # the fewest that a matmul must hold when only its operands go to the GPU
_MOST_EXCHANGE_BYTES = 8 * MIB
_MOST_SCRATCH_BYTES = 32 * MIB
_MOST_HEADROOM = 8  # the part of the budget that weights leave for a prompt that may never come


@dataclass(frozen=True)
class GpuUse:
    """How one model uses a card within its budget. Sizes are in bytes."""

    needs: Needs
    card: Card
    budget: Budget
    holds_activations: bool  # whether they are in VRAM, with attention, norms and the KV cache
    # Without kernels for the formats, torch unpacks so slowly that only long prompts use the GPU.
    lacks_kernels: bool = False

    @classmethod
    def choose(cls, needs: Needs, card: Card, budget: Budget, choices: Sequence[bool]) -> "GpuUse":
        """Takes the first choice of `holds_activations` that fits, or raises BudgetError."""
        options = [cls(needs, card, budget, holds) for holds in choices]
        for option in options:
            if option.least <= budget.limit:
                return option
        purpose = f"{needs.name}, with {needs.context} tokens of context,"
        least = min(option.least for option in options)
        raise budget.refusal(least, purpose, ", or run on the CPU with gpu=0 (--gpu 0)")

    @property
    def working(self) -> Working:
        token = self.needs.token_bytes
        operands = Working(0, token, _LEAST_TOKENS * token, USUAL_TOKENS * token)
        return self.needs.in_vram if self.holds_activations else operands

    def prompt_bytes(self, tokens: int, chunk: int) -> int:
        """Returns roughly the VRAM for a prompt's KV cache and for one chunk's activations."""
        return self.needs.prompt_working_bytes(self.working, tokens, chunk)

    @property
    def scratch_bytes(self) -> int:
        """The VRAM in which weights are converted to the activations' dtype."""
        least = 2 * max(self.needs.demand.largest_unit, self.needs.experts.largest_unit)
        wanted = min(_MOST_SCRATCH_BYTES, self.needs.whole_bytes // 128)
        return round_up(max(least, wanted, 1), 256)

    @property
    def exchange_bytes(self) -> int:
        """The exchange's pinned RAM, each way. torch allocates it in powers of two."""
        wanted = min(_MOST_EXCHANGE_BYTES, EXCHANGED_TOKENS * self.needs.token_bytes)
        return 1 << (max(wanted, 4096) - 1).bit_length()

    @property
    def overhead(self) -> int:
        plain = self.needs.plain_bytes if self.holds_activations else 0
        unpacking = FALLBACK_BYTES if self.needs.unpacks else 0
        return self.card.runtime_bytes + plain + self.scratch_bytes + unpacking

    @property
    def least(self) -> int:
        return self.overhead + self.working.least + self.needs.least_ring.bytes

    @property
    def expert_bytes(self) -> int:
        """The VRAM that would hold every expert. They use the GPU only if the activations do."""
        return self.needs.experts.vram_total if self.holds_activations else 0

    @property
    def weight_allowance(self) -> int:
        """The most that weights ever get. The rest is headroom, so that prompts move none."""
        room, working, needs = self.budget.limit - self.overhead, self.working, self.needs
        if self.lacks_kernels:
            return needs.least_ring.bytes
        usual = room - min(working.usual, self.budget.limit // _MOST_HEADROOM)
        cycle = needs.matrix_bytes + self.expert_bytes
        if usual < cycle <= room - working.cache - working.step:
            return cycle
        return max(needs.least_ring.bytes, usual)

    def dense_share(self, allowance: int) -> int:
        """Returns the part of an allowance that the experts' reserve leaves to dense weights."""
        reserve = self.needs.experts.vram_reserve(allowance - self.needs.least_ring.bytes)
        return allowance - reserve if self.holds_activations else allowance

    @property
    def ram_needs(self) -> Needs:
        """The needs that are left for RAM."""
        needs, demand = self.needs, self.needs.demand
        # VRAM may have to give every weight up, so the least that RAM needs stays the same.
        total = max(demand.least, demand.total - self.weight_allowance)
        least = needs.returned_bytes + _LEAST_TOKENS * needs.experts.token_bytes
        return replace(
            needs,
            demand=replace(demand, total=total, cycle=min(total, demand.cycle)),
            overhead=needs.overhead + 2 * self.exchange_bytes,
            in_ram=Working(least=least) if self.holds_activations else needs.in_ram,
        )

    def place(self, rates: Rates, ram_allowance: int) -> Placement:
        if self.lacks_kernels:
            return Placement([0] * len(self.needs.matrices), [], self.needs.least_ring)
        needs, setting = self.needs, setting_for(self.needs, rates, self.holds_activations)
        # A long context must still find room beside the ring, which does not shrink.
        most_ring = self.budget.limit - self.overhead - self.working.least
        vram = self.dense_share(self.weight_allowance)
        ram_allowance = needs.experts.dense_share(ram_allowance, self.ram_needs.demand)
        return place(setting, vram, needs.demand, ram_allowance, most_ring, needs.prompt_bytes)


def setting_for(needs: Needs, rates: Rates, is_on_gpu: bool) -> Setting:
    """Returns the setting of a decoded token, half-way through the context."""
    state = min(needs.state_bytes, needs.in_ram.cache) if is_on_gpu else 0
    cache = (needs.in_ram.cache - state) // 2
    setting = Setting(needs.matrices, rates, 1, needs.itemsize, cache, is_on_gpu, fuses=needs.fuses)
    return replace(setting, activation_traffic=needs.activation_traffic, state_bytes=state)
