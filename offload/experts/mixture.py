"""Puts all of a model's experts under its budgets."""

from collections.abc import Callable, Sequence
from itertools import compress

from offload.experts.layer import Expert, ExpertLayer
from offload.experts.on_gpu import GpuExperts
from offload.experts.ram import RamCache
from offload.experts.runner import ExpertRunner
from offload.experts.vram import VramCache
from offload.experts.vram_slots import numbers_of
from offload.hybrid.planning.expert_needs import ExpertNeeds
from offload.hybrid.split import Splitter
from offload.kernels.isa import Isa
from offload.memory.client import Client
from offload.memory.far_tier import FarTier
from offload.memory.resident_sets import Demand
from offload.storage.reader import Reader


class Mixture(Client):
    """The experts' caches and their runner. It is the cache that shares RAM with dense weights."""

    def __init__(
        self,
        isa: Isa,
        layers: Sequence[ExpertLayer],
        needs: ExpertNeeds,
        most_bytes: int,
        reader: Reader,
        far: FarTier,
        splitter: Splitter | None,
        most_vram: int,
    ) -> None:
        """A `splitter` is given if the activations are on its GPU."""
        self._layers, self._needs, self.least = layers, needs, needs.least
        gpu = splitter.gpu if splitter else None
        self.ram = RamCache(isa, layers, needs, most_bytes, reader, gpu, far)
        self.usage = self.ram.usage
        self.vram, on_gpu, self._is_filled = None, None, False
        if splitter:
            rates = splitter.scheduler.setting.rates.gpu
            assert rates is not None
            self.vram = VramCache(splitter.gpu, self.ram, most_vram, rates.link)
            on_gpu = GpuExperts(self.ram, self.vram, splitter)
        self.runner = ExpertRunner(isa, layers, self.ram, on_gpu)

    @property
    def total(self) -> int:
        return self._needs.total

    @property
    def held_bytes(self) -> int:
        return self.ram.held_bytes

    @property
    def far_bytes(self) -> int:
        return self.ram.residency.far.nbytes

    def ready_bytes(self) -> int:
        return self.ram.cache.ready_size

    def dense_share(self, allowance: int, dense: Demand) -> int:
        return self._needs.dense_share(allowance, dense)

    def resize(self, near: int, far: int = 0, spare: int = 0) -> None:
        """RAM may hold copies of what is in VRAM, so that experts can leave VRAM without a read.
        They are the first to go, and are of no use if VRAM holds all."""
        needs, allowance, vram = self._needs, near + far, self.vram
        if vram and (vram.is_whole if self._is_filled else vram.slots.count == needs.count):
            allowance = min(allowance, 2 * needs.slot_bytes)
        self.ram.resize(max(needs.least, allowance), far)

    def fill_order(self) -> list[Expert]:
        """Returns the experts from the most used on. Without a profile, each layer gets the same
        share of any number of the first."""
        places = {}
        for layer in self._layers:
            for expert in layer.experts:
                score = self.usage.scores[expert.number]
                places[expert] = not layer.is_decoding, -score, expert.index / len(layer.experts)
        return sorted(places, key=places.__getitem__)

    def bytes_to_fill(self, order: list[Expert]) -> int:
        return sum(expert.size for part in self._first_contents(order) for expert in part)

    def fill(self, order: list[Expert], on_read: Callable[[int], object]) -> None:
        """Loads the first experts into VRAM and RAM, reading each at most once."""
        for_vram, for_ram = self._first_contents(order)
        if vram := self.vram:
            for batch in self.ram.deliver(sorted(for_vram, key=lambda expert: expert.number)):
                vram.bring(numbers_of(batch))
                on_read(sum(expert.size for expert in batch))
            vram.bytes_sent = 0
        self.ram.fill(for_ram, on_read)
        self.ram.finish_loading()
        self._is_filled = True

    def hold(self, is_holding: bool) -> None:
        self.ram.hold(is_holding)

    def recover(self) -> None:
        if self.vram:
            self.vram.recover()
        self.ram.recover()

    def close(self) -> None:
        if self.vram:
            self.vram.resize(0)
        self.ram.residency.close()

    def _first_contents(self, order: list[Expert]) -> tuple[list[Expert], list[Expert]]:
        """Returns the experts to load into VRAM and into RAM."""
        if not self.vram:
            return [], order[: self.ram.slot_count]
        fits = self.vram.slots.first_contents(numbers_of(order))
        return [*compress(order, fits)], [*compress(order, ~fits)][: self.ram.slot_count]
