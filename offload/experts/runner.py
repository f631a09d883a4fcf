"""Runs a layer of experts: the drive reads, the GPU computes and the CPU computes, all at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy
import torch

from offload.base import tracing
from offload.experts.cpu_training import CpuTraining, parts_in_order
from offload.experts.gpu_training import GpuTraining
from offload.experts.layer import Expert, ExpertLayer, Steps
from offload.experts.on_cpu import CpuExperts
from offload.experts.on_gpu import GpuExperts, GpuWork
from offload.experts.policy import Sweep
from offload.experts.ram import RamCache
from offload.experts.vram_slots import numbers_of
from offload.experts.waves import Waves, sort_pairs
from offload.hybrid.paged_matmul import is_in_backward
from offload.hybrid.planning.expert_schedule import LEAST_USES_AHEAD, ExpertCosts, count_to_copy
from offload.hybrid.planning.scheduler import EXCHANGED_TOKENS
from offload.kernels.isa import Isa
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import Routing
from offload.kernels.mixture_training import TrainingWork
from offload.memory.cyclic import Span

Lookahead = Sequence[tuple[ExpertLayer, torch.Tensor]]  # later layers' choices, surest first

_CPU_MEMORY = 0.95  # of the CPU's observed speed, at each layer
_LEAST_CPU_SHARE = 0.25


class ExpertRunner:
    """Shares each layer's experts between the CPU and the GPU, and prefetches later layers'. It is
    not thread-safe, and after any exception `recover` must be called first."""

    def __init__(
        self, isa: Isa, layers: Sequence[ExpertLayer], ram: RamCache, gpu: GpuExperts | None
    ) -> None:
        self.usage, self.ram, self.gpu = ram.usage, ram, gpu
        self.cpu, self._cache = CpuExperts(isa, ram), ram.cache
        self.cpu_training = CpuTraining(isa, ram)
        self.gpu_training = GpuTraining(gpu, self.cpu_training, ram, layers) if gpu else None
        pairs = ((layer, expert) for layer in layers for expert in layer.experts)
        self._owners = {part: (layer, expert) for layer, expert in pairs for part in expert.parts}
        self._cpu_scale = 1.0  # its time, as observed against predicted
        self._layers, self._last_number = layers, -1

    @property
    def depth(self) -> int:
        """For how many layers ahead a prediction is of use."""
        if self.gpu and (self.usage.is_in_vram[:-1] | self.ram.are_ready()).all():
            return 0
        return self._cache.depth

    def knows(self, part: Span) -> bool:
        return part in self._owners

    def traced(self, action: Callable[..., Any], *arguments: object) -> Any:
        """Calls one of its methods, and shows that and its reads in a trace that is active."""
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
        first_token: int = 0,
    ) -> torch.Tensor:
        """Returns the weighted sums on x's device. Each tensor has a row for each token, from this
        one of the pass on."""
        if steps.lora:
            steps = steps._replace(lora=steps.lora.narrow(first_token, len(x)))
        if self.gpu and not x.is_cpu:
            return self._run_shared(
                self.gpu, layer, steps, x, chosen, weights, lookahead, may_use_cpu
            )
        routing = Routing.of(x, chosen, weights)
        counts, needed = self._note(layer, routing.chosen, is_on_gpu=False)
        batches = self._request(needed, lookahead)
        if self.cpu.runs_whole(layer, x.dtype, max(counts)):
            self.cpu.run_whole(routing, steps)
        else:
            for batch in batches:
                self.cpu.run(routing, steps, batch, counts)
        return routing.sums.to(x.dtype)

    def can_train(self, layer: ExpertLayer, x: torch.Tensor) -> bool:
        """Whether there are kernels for the layer's gradients, with activations like these."""
        training = self.cpu_training if x.is_cpu else self.gpu_training
        return training is not None and training.can_run(layer, x.dtype)

    def train(self, layer: ExpertLayer, work: TrainingWork) -> None:
        """Runs a layer of frozen experts on the CPU, forward or backward."""
        assert layer.shape is not None
        counts, needed = self._note(layer, work.routing.chosen, is_on_gpu=False, is_training=True)
        batches = self.ram.deliver(needed, partial(parts_in_order, work))
        idle = [index for index, count in enumerate(counts) if not count]
        for lora, matrix in ((work.up, layer.shape.up), (work.down, layer.shape.down)):
            if lora and idle:
                lora.clear_gradients(idle, matrix)
        if self.cpu_training.runs_whole(layer):
            self.cpu_training.run_whole(work)
            return
        for batch in batches:
            self.cpu_training.run(work, batch)

    def multiply(self, x: torch.Tensor, part: Span, matrix: Matrix) -> torch.Tensor:
        """Returns one matmul's result, for a model that runs its experts itself."""
        layer, expert = self._owners[part]
        gpu, tokens = None if x.is_cpu else self.gpu, x.numel() // matrix.inputs
        if part is expert.parts[0]:
            if gpu:
                self._follow_passes(gpu, expert.number, tokens)
            self.usage.note_one(layer.numbers, expert.number)
            if not layer.is_decoding:
                self.usage.discount(layer.numbers)
            self._cache.count([expert.number], bool(gpu))
        if gpu and gpu.vram.has(numbers_of([expert])).all():
            return gpu.multiply(x, expert, part, matrix)
        for _ in self.ram.deliver([expert]):
            if gpu and gpu.vram.slots.count and tokens > EXCHANGED_TOKENS:
                out = gpu.multiply(x, expert, part, matrix)
            else:
                out = self.cpu.multiply(x.cpu(), expert, part, matrix).to(x.device)
        return out

    def _note(
        self, layer: ExpertLayer, chosen: torch.Tensor, is_on_gpu: bool, is_training: bool = False
    ) -> tuple[list[int], list[Expert]]:
        """Returns each expert's count of tokens, and the experts that have any."""
        tokens, top_k = chosen.shape
        sweep = Sweep.FORWARD if is_training else Sweep.INFERENCE
        if is_in_backward():
            sweep = Sweep.BACKWARD
        counts = self._cache.note(layer.number, chosen.data_ptr(), tokens, top_k, sweep)
        needed = list(compress(layer.experts, counts))
        self._cache.count([expert.number for expert in needed], is_on_gpu)
        return counts, needed

    def _request(self, needed: Sequence[Expert], lookahead: Lookahead) -> Iterator[list[Expert]]:
        batches = self.ram.deliver(needed)
        if self.ram.native and self.depth:
            for depth, (later, indices) in enumerate(lookahead):
                self.ram.native.predict(depth, later.number, indices.tolist())
        return batches

    def _follow_passes(self, gpu: GpuExperts, number: int, tokens: int) -> None:
        """Outside a graph, a token shows only in that the experts' numbers start again."""
        if number <= self._last_number and tokens <= EXCHANGED_TOKENS:
            gpu.vram.after_token()
            gpu.vram.settle()
        self._last_number = number

    def _run_shared(
        self,
        gpu: GpuExperts,
        layer: ExpertLayer,
        steps: Steps,
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        lookahead: Lookahead,
        may_use_cpu: bool,
    ) -> torch.Tensor:
        """The host waits once: for the choices, and for the inputs if the CPU may take part."""
        self._follow_passes(gpu, layer.numbers.start, len(x))
        x, chosen, weights = x.contiguous(), chosen.long().contiguous(), weights.contiguous()
        setting, uses = gpu.scheduler.setting, chosen.numel() // len(layer.experts)
        costs = ExpertCosts.of(setting, layer.length, layer.itemsize, x.itemsize, self._cpu_scale)
        copies_all = bool(gpu.vram.slots.count) and not (
            may_use_cpu and self._is_worth_sharing(gpu, layer, costs, uses)
        )
        wanted = [chosen, *(indices for _, indices in lookahead)]
        fetched = gpu.fetch(wanted if copies_all else [*wanted, weights, x])
        host_chosen = fetched[0]
        lookahead = [
            (later, each) for (later, _), each in zip(lookahead, fetched[1:], strict=False)
        ]

        counts, needed = self._note(layer, host_chosen, is_on_gpu=True)
        is_present = gpu.vram.has(numbers := numbers_of(needed))
        others = list(compress(needed, ~is_present))
        batches = self._request(others, lookahead)
        copied = set(others) if copies_all else set()
        if others and not copies_all and gpu.vram.slots.count:
            copied = self._choose_copies(costs, [*compress(needed, is_present)], others, counts)
        sums = x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
        pairs = sort_pairs(host_chosen.numpy(), len(counts))
        work = GpuWork(layer, steps, x, chosen, weights, sums, pairs, numpy.array(counts))
        waves = gpu.start(work, numbers[is_present])
        if len(copied) < len(others):
            routing = Routing.of(fetched[-1], host_chosen, fetched[-2])
            self._share_arrivals(gpu, work, waves, routing, batches, copied, costs)
        else:
            for batch in batches:
                waves.add(numbers_of(batch))
            waves.run()
            self._cpu_scale **= _CPU_MEMORY**0.1  # so that a CPU that was busy is tried again
        if copies_all and uses >= LEAST_USES_AHEAD and layer is not self._layers[-1]:
            gpu.copy_ahead(numbers_of(self._layers[layer.number + 1].experts))
        return sums.to(x.dtype)

    def _is_worth_sharing(
        self, gpu: GpuExperts, layer: ExpertLayer, costs: ExpertCosts, uses: int
    ) -> bool:
        """Whether the CPU may take a part of a layer whose average expert has so many tokens.

        A small part would gain less than copying ahead does, which hides behind the attention.
        """
        lacking = len(layer.experts) - int(self.usage.is_in_vram[layer.numbers].sum())
        if not (lacking and self.ram.slot_count):
            # What streams from the drive can be read only once, and the link is faster.
            return False
        if uses < LEAST_USES_AHEAD:
            return True
        resident = [uses] * (len(layer.experts) - lacking)
        copied = count_to_copy(costs, resident, [uses] * lacking)[0]
        return lacking - copied > _LEAST_CPU_SHARE * lacking

    def _share_arrivals(
        self,
        gpu: GpuExperts,
        work: GpuWork,
        waves: Waves,
        routing: Routing,
        batches: Iterable[Sequence[Expert]],
        copied: set[Expert],
        costs: ExpertCosts,
    ) -> None:
        """The GPU runs those that are `copied`, and the CPU the others, by its `routing`."""
        to_come, counts = len(copied), work.counts.tolist()
        if not to_come:
            waves.run()
        for batch in batches:
            own = [expert for expert in batch if expert not in copied]
            waves.add(numbers_of([expert for expert in batch if expert in copied]))
            if not (to_come := to_come - len(batch) + len(own)):
                waves.run()
            if own:
                before = self._cache.counts.kernel_seconds
                self.cpu.run(routing, work.steps, own, counts)
                expected = sum(costs.on_cpu(counts[expert.index]) for expert in own)
                taken = self._cache.counts.kernel_seconds - before
                self._cpu_scale *= (taken / expected) ** (1 - _CPU_MEMORY)
        part = torch.empty_like(work.sums)
        gpu.exchange.send(routing.sums.to(part.dtype), part)
        work.sums.add_(part)

    def _choose_copies(
        self, costs: ExpertCosts, resident: list[Expert], others: list[Expert], counts: list[int]
    ) -> set[Expert]:
        scores = self.usage.scores
        order = sorted(others, key=lambda each: (-counts[each.index], -scores[each.number]))
        tokens = ([counts[each.index] for each in group] for group in (resident, order))
        return set(order[: count_to_copy(costs, *tokens)[0]])
