"""Everything that an open model has on the GPU, put together."""

import itertools
from dataclasses import dataclass, replace

from offload.devices.interface import Gpu
from offload.engine.inventory import Use, WeightInventory
from offload.hybrid.planning.gpu_use import GpuUse, setting_for
from offload.hybrid.planning.placement import Placement
from offload.hybrid.planning.scheduler import Scheduler
from offload.hybrid.routes import RowDivider
from offload.hybrid.split import Splitter
from offload.kernels.isa import Isa
from offload.machine.rates import Rates
from offload.memory.governor import Governor
from offload.memory.gpu.exchange import Exchange
from offload.memory.gpu.vram import GpuShard, VramClient, VramTier
from offload.memory.gpu.vram_governor import VramGovernor
from offload.memory.residency import Unit
from offload.tensor.weight import Weight


@dataclass(frozen=True)
class GpuChoice:
    """What was decided before anything is read."""

    gpu: Gpu
    use: GpuUse
    rates: Rates
    placement: Placement


class GpuParts:
    """Made in two steps, since RAM's policy must know which units VRAM may take."""

    vram: VramGovernor
    splitter: Splitter

    def __init__(self, choice: GpuChoice, inventory: WeightInventory) -> None:
        self.gpu, self.use, self._choice = choice.gpu, choice.use, choice
        self._cycle = cycle = inventory.tiers[Use.EVERY_TOKEN]
        placement = choice.placement
        self._shards = [_make_shard(cycle[i], placement.resident[i]) for i in placement.ranking]
        self._multiplied: int | None = None  # the lodgers after which no product needs the ring
        if placement.resident == [weight.nbytes for weight in cycle]:
            self._shard_others(inventory)
        self._shards = [shard for shard in self._shards if shard.units]

    @property
    def units(self) -> list[Unit]:
        return [unit for shard in self._shards for unit in shard.units]

    @property
    def expert_allowance(self) -> int:
        """The most that experts ever get."""
        ring = self._choice.placement.ring.bytes * (self._multiplied is None)
        return self.use.weight_allowance - ring - sum(shard.length for shard in self._shards)

    @property
    def current_rates(self) -> Rates:
        """The probe's rates, as the scheduler has corrected them."""
        return self.splitter.scheduler.setting.rates

    def start(self, isa: Isa, governor: Governor, cache: VramClient | None) -> None:
        use, stream, ring = self.use, governor.stream, self._choice.placement.ring
        tier = VramTier(self.gpu, stream, self._shards, ring, self._multiplied, cache)
        self.vram = VramGovernor(governor, tier, use.budget, use.overhead)
        setting = setting_for(use.needs, self._choice.rates, use.holds_activations)
        scheduler = Scheduler(replace(setting, ring=ring), self._choice.placement.fractions)
        row_divider, exchange = (
            RowDivider(stream, scheduler, self._cycle, use.lacks_triton),
            Exchange(self.gpu, use.exchange_bytes),
        )
        self.splitter = Splitter(
            isa, stream, tier, scheduler, row_divider, exchange, use.scratch_bytes
        )
        governor.upper_tiers.append(self.splitter)

    def _shard_others(self, inventory: WeightInventory) -> None:
        """An encoder's weights, and then tables, while they fit beside the experts."""
        room = self.use.weight_allowance - sum(shard.length for shard in self._shards)
        room -= self.use.needs.experts.vram_total * self.use.holds_activations
        for tier in (Use.EVERY_PROMPT, Use.BY_ROW):
            if tier is Use.BY_ROW:
                self._multiplied = len(self._shards)
            for weight in inventory.tiers[tier]:
                if (room := room - weight.nbytes) < 0:
                    return
                self._shards.append(_make_shard(weight, weight.nbytes))


def _make_shard(weight: Weight, length: int) -> GpuShard:
    ends = itertools.accumulate(unit.extent.length for unit in weight.units)
    weight.shard = GpuShard(weight.units[: sum(end <= length for end in ends)])
    return weight.shard
