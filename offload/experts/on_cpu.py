"""The CPU's share of a layer's experts."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from offload.base import tracing
from offload.base.native import tensor_at
from offload.experts.layer import Expert, Steps
from offload.experts.ram import RamCache, blocks_of
from offload.kernels.isa import Isa
from offload.kernels.matmul import Matrix, start_matmul
from offload.kernels.mixture import ExpertShape, Routing, can_fuse, locate, run_experts
from offload.memory.cyclic import Span


class CpuExperts:
    """Runs experts from RAM, and counts their bytes and seconds."""

    def __init__(self, isa: Isa, ram: RamCache) -> None:
        self.isa, self._ram = isa, ram
        self.bytes = 0
        self.seconds = 0.0

    def run(
        self, routing: Routing, steps: Steps, experts: Sequence[Expert], counts: list[int]
    ) -> None:
        """Adds these experts, which RAM has just delivered, to the sums."""
        start, fused = self._clock(), dict[ExpertShape, list[Any]]()
        for expert in experts:
            shape = expert.shape
            assert shape is not None
            self.bytes += expert.length
            fits = can_fuse(self.isa, shape, routing.x.dtype, counts[expert.index])
            if not (expert.is_ready and fits):
                self._run_in_steps(shape, routing, steps, expert)
                continue
            if expert.located is None:
                expert.located = locate(expert.index, [blocks_of(part) for part in expert.parts])
            fused.setdefault(shape, []).append(expert.located)
        for shape, located in fused.items():
            with tracing.span("experts", count=len(located)):
                run_experts(self.isa, shape, routing, located)
        self.seconds += self._clock() - start

    def multiply(self, x: torch.Tensor, expert: Expert, part: Span, matrix: Matrix) -> torch.Tensor:
        """Returns one matmul's result, for a model that runs its experts itself."""
        start = self._clock()
        out = self._multiply(x, expert, part, matrix)
        self.bytes += part.length
        self.seconds += self._clock() - start
        return out

    def _clock(self) -> float:
        return time.perf_counter() - self._ram.residency.stall_seconds

    def _run_in_steps(
        self, shape: ExpertShape, routing: Routing, steps: Steps, expert: Expert
    ) -> None:
        """Does what the fused kernel does, with any gate, and also for weights that stream."""
        tokens, places = (routing.chosen == expert.index).nonzero(as_tuple=True)
        x, parts = routing.x[tokens], expert.parts
        found = [
            self._multiply(x, expert, parts[n], each) for n, each in shape.first_matmul.items()
        ]
        values = torch.cat(found, 1) if len(found) > 1 else found[0]
        if shape.bias_dtype:
            values += self._read_bias(shape, expert, parts[2])
        values = shape.gate.apply(values) if shape.gate else steps.activate(values)
        if shape.gate and shape.rotation:
            values = shape.rotation.apply(values)
        values = self._multiply(values, expert, parts[1], shape.down)
        if shape.bias_dtype:
            values += self._read_bias(shape, expert, parts[3])
        if steps.finish:
            values = steps.finish(values, expert.index)
        weights = routing.weights[tokens, places, None]
        routing.sums.index_add_(0, tokens, values.double().mul_(weights))

    def _multiply(
        self, x: torch.Tensor, expert: Expert, part: Span, matrix: Matrix
    ) -> torch.Tensor:
        matmul = start_matmul(self.isa, x, matrix, None)
        with tracing.span("experts", count=1):
            self._ram.read(expert, part, matmul.multiply)
        return matmul.result()

    def _read_bias(self, shape: ExpertShape, expert: Expert, part: Span) -> torch.Tensor:
        assert shape.bias_dtype is not None
        found: list[torch.Tensor] = []
        self._ram.read(
            expert, part, lambda blocks: found.append(tensor_at(blocks[0][0], part.length).clone())
        )
        return found[0].view(shape.bias_dtype)
