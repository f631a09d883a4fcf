"""All of a model's experts, as the governors see them."""

from collections.abc import Callable, Sequence

from offload.devices.interface import Gpu
from offload.experts.layer import Expert, ExpertLayer
from offload.experts.on_gpu import GpuExperts
from offload.experts.policy import Usage
from offload.experts.ram import RamCache
from offload.experts.runner import ExpertRunner
from offload.experts.vram import VramCache
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.hybrid.split import Splitter
from offload.kernels.isa import Isa
from offload.memory.cxl.budget import CxlBudget
from offload.memory.resident_sets import Demand
from offload.storage.reader import Reader


class Mixture:
    def __init__(
        self,
        isa: Isa,
        layers: Sequence[ExpertLayer],
        needs: ExpertNeeds,
        most_bytes: int,
        reader: Reader,
        gpu: Gpu | None,
        most_vram: int,
        cxl: CxlBudget | None = None,
    ) -> None:
        """With a `gpu`, `share_gpu` must follow."""
        self._layers, self._needs = layers, needs
        experts = [expert for layer in layers for expert in layer.experts]
        self.usage = usage = Usage(len(experts))
        self.ram = ram = RamCache(experts, needs, usage, most_bytes, reader, gpu, cxl)
        self.vram = VramCache(gpu, experts, needs, usage, ram, most_vram) if gpu else None
        self.runner = ExpertRunner(isa, layers, usage, ram)
        self.least, self.total = needs.least, needs.total

    def share_gpu(self, splitter: Splitter) -> None:
        if self.vram:
            self.runner.gpu = GpuExperts(self.vram, splitter.exchange, splitter.get_scratch)
            self.runner.scheduler = splitter.scheduler

    @property
    def held_bytes(self) -> int:
        return self.ram.held_bytes

    @property
    def cxl_bytes(self) -> int:
        return self.ram.residency.cxl_bytes

    def ready_bytes(self) -> int:
        return self.ram.ready_bytes()

    def dense_share(self, allowance: int, dense: Demand) -> int:
        return self._needs.dense_share(allowance, dense)

    def resize(self, allowance: int, on_cxl: int = 0) -> None:
        """RAM may hold copies of what is in VRAM, so that experts can leave VRAM without a read.
        They are the first to go, and are of no use if VRAM has room for all."""
        needs = self._needs
        if self.vram and self.vram.slots.count == needs.count:
            allowance = min(allowance, 2 * needs.slot_bytes)
        self.ram.resize(max(needs.least, allowance), on_cxl)

    def bytes_to_fill(self) -> int:
        return sum(expert.size for part in self._first_contents() for expert in part)

    def fill(self, on_read: Callable[[int], object]) -> None:
        """Reads each expert at most once."""
        for_vram, for_ram = self._first_contents()
        if vram := self.vram:
            empty = iter(range(vram.slots.count))
            for batch in self.ram.deliver(sorted(for_vram, key=lambda expert: expert.number)):
                for expert in batch:
                    vram.load(expert, next(empty))
                    on_read(expert.size)
            vram.bytes_sent = 0
        self.ram.fill(for_ram, on_read)
        self.ram.residency.stall_seconds = 0

    def recover(self) -> None:
        if self.vram:
            self.vram.recover()
        self.ram.recover()
        self.runner.recover()

    def close(self) -> None:
        if self.vram:
            self.vram.shrink(0)
        self.ram.residency.close()

    def _first_contents(self) -> tuple[list[Expert], list[Expert]]:
        """The most used first; without a profile, the same share of each layer."""
        places = {
            expert: (
                not layer.is_decoding,
                -self.usage.scores[expert.number],
                expert.index / len(layer.experts),
            )
            for layer in self._layers
            for expert in layer.experts
        }
        order, count = (
            sorted(places, key=places.__getitem__),
            self.vram.slots.count if self.vram else 0,
        )
        return order[:count], order[count : count + self.ram.slots.count]
