"""The CPU's share of a layer's experts."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from offload.experts.layer import Expert, ExpertLayer, Steps
from offload.experts.ram import RamCache
from offload.kernels.isa import Isa
from offload.kernels.matmul import Matrix, start_matmul
from offload.kernels.mixture import ExpertShape, Routing, can_fuse
from offload.memory.cyclic import Span


class CpuExperts:
    """Runs experts from RAM, and adds their bytes and seconds to the cache's counts."""

    def __init__(self, isa: Isa, ram: RamCache) -> None:
        self.isa, self._ram, self._counts = isa, ram, ram.cache.counts

    def runs_whole(self, layer: ExpertLayer, dtype: torch.dtype, tokens: int) -> bool:
        """Whether the core runs the layer by itself, if no expert has more than so many tokens."""
        return all(self._is_fused(shape, dtype, tokens) for shape in layer.shapes)

    def run_whole(self, routing: Routing, steps: Steps) -> None:
        """Adds all the experts that were requested to the sums, each as it arrives."""
        assert self._ram.native
        self._ram.native.run(*self._arguments(routing, steps))

    def run(
        self, routing: Routing, steps: Steps, experts: Sequence[Expert], counts: list[int]
    ) -> None:
        """Adds these experts, which RAM has just delivered, to the sums."""
        fused = []
        for expert in experts:
            assert expert.shape is not None
            if self._is_fused(expert.shape, routing.x.dtype, counts[expert.index]):
                fused.append(expert.number)
                continue
            with self._counting(expert.length):
                self._run_in_steps(expert.shape, routing, steps, expert)
        if fused:
            assert self._ram.native
            self._ram.native.compute(*self._arguments(routing, steps), fused)

    def multiply(self, x: torch.Tensor, expert: Expert, part: Span, matrix: Matrix) -> torch.Tensor:
        """Returns one matmul's result, for a model that runs its experts itself."""
        with self._counting(part.length):
            return self._multiply(x, expert, part, matrix)

    def _arguments(self, routing: Routing, steps: Steps) -> tuple[int, int, Any, Any]:
        assert self.isa.index is not None
        lora = steps.lora.listed() if steps.lora else None
        return self.isa.index, torch.get_num_threads(), routing.listed(), lora

    def _is_fused(self, shape: ExpertShape | None, dtype: torch.dtype, tokens: int) -> bool:
        is_cached = self._ram.native is not None and self._ram.slot_count > 0
        return is_cached and shape is not None and can_fuse(self.isa, shape, dtype, tokens)

    @contextmanager
    def _counting(self, nbytes: int) -> Iterator[None]:
        start = time.perf_counter() - self._ram.stall_seconds
        yield
        self._counts.kernel_bytes += nbytes
        self._counts.kernel_seconds += time.perf_counter() - self._ram.stall_seconds - start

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
        if lora := steps.lora:
            lora.add(lora.up, expert.index, tokens, x, values)
        if shape.bias_dtype:
            values += self._ram.copy(expert, parts[2]).view(shape.bias_dtype)
        values = shape.gate.apply(values) if shape.gate else steps.activate(values)
        if shape.gate and shape.rotation:
            values = shape.rotation.apply(values)
        x, values = values, self._multiply(values, expert, parts[1], shape.down)
        if lora:
            lora.add(lora.down, expert.index, tokens, x, values)
        if shape.bias_dtype:
            values += self._ram.copy(expert, parts[3]).view(shape.bias_dtype)
        if steps.finish:
            values = steps.finish(values, expert.index)
        weights = routing.weights[tokens, places, None]
        routing.sums.index_add_(0, tokens, values.double().mul_(weights))

    def _multiply(
        self, x: torch.Tensor, expert: Expert, part: Span, matrix: Matrix
    ) -> torch.Tensor:
        matmul = start_matmul(self.isa, x, matrix, None)
        self._ram.read(expert, part, matmul.multiply)
        return matmul.result()
