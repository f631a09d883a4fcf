"""Runs a layer of experts: the drive reads, the GPU computes and the CPU computes, all at once."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch

from offload.base import tracing
from offload.experts.layer import Expert, ExpertLayer, Steps
from offload.experts.on_cpu import CpuExperts
from offload.experts.on_gpu import GpuExperts, GpuWork
from offload.experts.ram import RamCache
from offload.hybrid.planning.expert_schedule import ExpertCosts, count_to_copy
from offload.hybrid.planning.scheduler import EXCHANGED_TOKENS
from offload.kernels.isa import Isa
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import Routing
from offload.memory.cyclic import Span

Lookahead = Sequence[tuple[ExpertLayer, torch.Tensor]]  # later layers' choices, surest first

_CPU_MEMORY = 0.95  # of the CPU's observed speed, at each layer


class ExpertRunner:
    """Shares each layer's experts between the CPU and the GPU, and prefetches later layers'. It is
    not thread-safe, and after any exception `recover` must be called first."""

    def __init__(
        self, isa: Isa, layers: Sequence[ExpertLayer], ram: RamCache, gpu: GpuExperts | None
    ) -> None:
        self.usage, self.ram, self.gpu = ram.usage, ram, gpu
        self.cpu, self._cache = CpuExperts(isa, ram), ram.cache
        pairs = ((layer, expert) for layer in layers for expert in layer.experts)
        self._owners = {part: (layer, expert) for layer, expert in pairs for part in expert.parts}
        self._cpu_scale = 1.0  # its time, as observed against predicted

    @property
    def depth(self) -> int:
        """For how many layers ahead a prediction is of use."""
        is_in_vram = self.gpu and len(self.gpu.vram.slots.slot_of) == len(self.ram.experts)
        return 0 if is_in_vram else self._cache.depth

    def knows(self, part: Span) -> bool:
        return part in self._owners

    def traced(self, action: Callable[..., torch.Tensor], *arguments: object) -> torch.Tensor:
        """Calls `run` or `multiply`, and shows it and its reads in a trace that is active."""
        with tracing.span("experts"), self.ram.traced():
            return action(*arguments)

    def run(
        self,
        layer: ExpertLayer,
        steps: Steps,
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        lookahead: Lookahead,
        may_use_cpu: bool,
    ) -> torch.Tensor:
        """Returns the weighted sums on x's device. Each tensor has a row for each token."""
        assert layer.shape is not None
        gpu = None if x.is_cpu else self.gpu
        predictions = [prediction for _, prediction in lookahead]
        host_x: torch.Tensor | None = x
        if gpu:
            host_x, chosen, weights, predictions = _fetch(gpu, x, chosen, weights, predictions)
        chosen, weights = chosen.long().contiguous(), weights.float().contiguous()
        counts = self._cache.note(layer.number, chosen.data_ptr(), *chosen.shape)
        needed = list(itertools.compress(layer.experts, counts))
        self._cache.count([expert.number for expert in needed], bool(gpu))
        resident = [expert for expert in needed if expert.views] if gpu else []
        others = [expert for expert in needed if not expert.views] if gpu else needed
        batches = self.ram.deliver(others)
        if self.ram.native and self.depth:
            for depth, ((later, _), indices) in enumerate(zip(lookahead, predictions, strict=True)):
                self.ram.native.predict(depth, later.number, indices.tolist())
        if gpu:
            sums = x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
            work = GpuWork(layer.shape, steps, x, sums, chosen, weights, counts)
            setting, scale = gpu.scheduler.setting, self._cpu_scale
            costs = ExpertCosts.of(setting, layer.length, layer.itemsize, x.itemsize, scale)
            if not (others and gpu.vram.passing_slots):
                copied: set[Expert] = set()
            elif may_use_cpu and self.ram.slot_count:
                copied = self._choose_copies(costs, resident, others, counts)
            else:  # What streams from the drive can be read only once, and the link is faster.
                copied = set(others)
            routing = None
            if len(copied) < len(others):  # before the GPU is given work that this would wait for
                routing = _routing(x.cpu() if host_x is None else host_x, chosen, weights)
            gpu.run(work, resident)
            self._share_arrivals(gpu, work, routing, batches, copied, costs)
        else:
            routing = _routing(x.contiguous(), chosen, weights)
            if self.cpu.runs_whole(layer, x.dtype, max(counts)):
                self.cpu.run_whole(routing)
            else:
                for batch in batches:
                    self.cpu.run(routing, steps, batch, counts)
            sums = routing.sums
        return sums.to(x.dtype)

    def multiply(self, x: torch.Tensor, part: Span, matrix: Matrix) -> torch.Tensor:
        """Returns one matmul's result, for a model that runs its experts itself."""
        layer, expert = self._owners[part]
        gpu = None if x.is_cpu else self.gpu
        if part is expert.parts[0]:
            self.usage.note_one(layer.numbers, expert.number)
            if not layer.is_decoding:
                self.usage.discount(layer.numbers)
            self._cache.count([expert.number], bool(gpu))
        if gpu and expert.views:
            return gpu.multiply(x, expert, part, matrix)
        for _ in self.ram.deliver([expert]):
            is_large = x.numel() > EXCHANGED_TOKENS * matrix.inputs
            vram = gpu.vram if gpu and gpu.vram.passing_slots else None
            if gpu and vram and (is_large or vram.slot_to_keep(expert) is not None):
                out = gpu.multiply(x, expert, part, matrix)
            else:
                out = self.cpu.multiply(x.cpu(), expert, part, matrix).to(x.device)
        return out

    def _share_arrivals(
        self,
        gpu: GpuExperts,
        work: GpuWork,
        routing: Routing | None,
        batches: Iterable[Sequence[Expert]],
        copied: set[Expert],
        costs: ExpertCosts,
    ) -> None:
        """The GPU runs those that are `copied`, and the CPU any others, by its `routing`."""
        may_promote = True
        for batch in batches:
            gpu.run(work, [expert for expert in batch if expert in copied])
            if routing and (own := [expert for expert in batch if expert not in copied]):
                # The link is idle while the CPU works. One copy a layer cannot clog it.
                favourite = max(own, key=lambda each: self.usage.scores[each.number])
                if may_promote and self.ram.is_ready(favourite):
                    may_promote = not gpu.promote(favourite)
                before = self._cache.counts.kernel_seconds
                self.cpu.run(routing, work.steps, own, work.counts)
                expected = sum(costs.on_cpu(work.counts[expert.index]) for expert in own)
                taken = self._cache.counts.kernel_seconds - before
                self._cpu_scale *= (taken / expected) ** (1 - _CPU_MEMORY)
        if routing:
            part = torch.empty_like(work.sums)
            gpu.exchange.send(routing.sums.to(part.dtype), part)
            work.sums.add_(part)
        else:
            self._cpu_scale **= _CPU_MEMORY**0.1  # so that a CPU that was busy is tried again

    def _choose_copies(
        self, costs: ExpertCosts, resident: list[Expert], others: list[Expert], counts: list[int]
    ) -> set[Expert]:
        scores = self.usage.scores
        order = sorted(others, key=lambda each: (-counts[each.index], -scores[each.number]))
        tokens = ([counts[each.index] for each in group] for group in (resident, order))
        return set(order[: count_to_copy(costs, *tokens)[0]])


def _routing(x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> Routing:
    return Routing(x, chosen, weights, x.new_zeros(x.shape, dtype=torch.float64))


def _fetch(
    gpu: GpuExperts,
    x: torch.Tensor,
    chosen: torch.Tensor,
    weights: torch.Tensor,
    predictions: list[torch.Tensor],
) -> tuple[torch.Tensor | None, torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """Brings all that the host needs in one wait. A large `x` is left, as it may not be needed."""
    parts = [weights.float(), chosen, *predictions]
    if len(x) <= EXCHANGED_TOKENS:
        parts.append(x)
    packet = gpu.exchange.fetch(torch.cat([part.reshape(-1) for part in parts]))
    gpu.exchange.wait()
    gpu.launches += 3
    found = packet.split([part.numel() for part in parts])
    host_x = found[-1].view(x.shape).to(x.dtype, copy=True) if parts[-1] is x else None
    predictions = [prediction.long() for prediction in found[2 : 2 + len(predictions)]]
    weights, chosen = found[0].view(chosen.shape).clone(), found[1].view(chosen.shape).long()
    return host_x, chosen, weights, predictions
