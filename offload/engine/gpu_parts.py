"""Everything that an open model has on the GPU, put together."""

import itertools
from dataclasses import dataclass, replace

from offload.devices.interface import Gpu
from offload.hybrid.planning.gpu_use import GpuUse, setting_for
from offload.hybrid.planning.placement import Placement
from offload.hybrid.planning.scheduler import Scheduler
from offload.hybrid.routes import Router
from offload.hybrid.split import Splitter
from offload.kernels.isa import Level
from offload.layers.inventory import Survey, Use
from offload.machine.rates import Rates
from offload.memory.governor import Governor
from offload.memory.gpu.exchange import Exchange
from offload.memory.gpu.vram import Guest, Lodger, VramTier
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


class GpuSide:
    """Made in two steps, since RAM's policy must know which units VRAM may take."""

    vram: VramGovernor
    splitter: Splitter

    def __init__(self, choice: GpuChoice, survey: Survey) -> None:
        self.gpu, self.use, self._choice = choice.gpu, choice.use, choice
        self._cycle = cycle = survey.tiers[Use.EVERY_TOKEN]
        placement = choice.placement
        self._lodgers = [_lodge(cycle[i], placement.resident[i]) for i in placement.ranking]
        self._multiplied: int | None = None  # the lodgers after which no product needs the ring
        if placement.resident == [weight.nbytes for weight in cycle]:
            self._lodge_others(survey)
        self._lodgers = [lodger for lodger in self._lodgers if lodger.units]

    @property
    def units(self) -> list[Unit]:
        return [unit for lodger in self._lodgers for unit in lodger.units]

    @property
    def expert_allowance(self) -> int:
        """The most that experts ever get."""
        ring = self._choice.placement.ring.bytes * (self._multiplied is None)
        return self.use.weight_allowance - ring - sum(lodger.length for lodger in self._lodgers)

    def start(self, level: Level, governor: Governor, guest: Guest | None) -> None:
        use, stream, ring = self.use, governor.stream, self._choice.placement.ring
        tier = VramTier(self.gpu, stream, self._lodgers, ring, self._multiplied, guest)
        self.vram = VramGovernor(governor, tier, use.budget, use.overhead)
        setting = setting_for(use.needs, self._choice.rates, use.holds_activations)
        scheduler = Scheduler(replace(setting, ring=ring), self._choice.placement.fractions)
        router, exchange = (
            Router(stream, scheduler, self._cycle, use.lacks_triton),
            Exchange(self.gpu, use.exchange_bytes),
        )
        self.splitter = Splitter(
            level, stream, tier, scheduler, router, exchange, use.scratch_bytes
        )
        governor.upper_tiers.append(self.splitter)

    def _lodge_others(self, survey: Survey) -> None:
        """An encoder's weights, and then tables, while they fit beside the experts."""
        room = self.use.weight_allowance - sum(lodger.length for lodger in self._lodgers)
        room -= self.use.needs.experts.vram_total * self.use.holds_activations
        for tier in (Use.EVERY_PROMPT, Use.BY_ROW):
            if tier is Use.BY_ROW:
                self._multiplied = len(self._lodgers)
            for weight in survey.tiers[tier]:
                if (room := room - weight.nbytes) < 0:
                    return
                self._lodgers.append(_lodge(weight, weight.nbytes))


def _lodge(weight: Weight, length: int) -> Lodger:
    ends = itertools.accumulate(unit.extent.length for unit in weight.units)
    weight.lodger = Lodger(weight.units[: sum(end <= length for end in ends)])
    return weight.lodger
