"""The GPU's share of a layer's experts. The host only queues it, and never waits for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray

from offload.experts.layer import Expert, Steps
from offload.experts.vram import VramCache
from offload.formats.encodings import storage_dtype_of
from offload.hybrid.split import Splitter
from offload.kernels.device_matmul import multiply_into
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape
from offload.memory.cyclic import Span
from offload.memory.gpu.slots import Slot

_WAVE_LAUNCHES = 8  # besides the matmuls


class GpuWork(NamedTuple):
    """The inputs of one layer's call, and the sums to which its experts are added."""

    shape: ExpertShape
    steps: Steps
    x: torch.Tensor
    sums: torch.Tensor  # float32 at least
    chosen: torch.Tensor  # this and the weights are on the CPU
    weights: torch.Tensor
    counts: list[int]


class GpuExperts:
    """Runs experts on the GPU, copying those that VRAM lacks."""

    def __init__(self, vram: VramCache, splitter: Splitter) -> None:
        """It shares the dense weights' exchange and scratch, and their scheduler's rates."""
        self.vram, self.exchange, self.scheduler = vram, splitter.exchange, splitter.scheduler
        self._scratch = splitter.get_scratch
        self.bytes = self.launches = 0

    def run(self, work: GpuWork, experts: Sequence[Expert]) -> None:
        """Runs experts that are in VRAM, or that RAM has just delivered. They go in waves, which
        share their small kernels. A wave takes no more memory than an expert that every token
        chose, and half of the passing slots at most, so that the next can be copied meanwhile."""
        most_rows, most_copies = max(work.chosen.shape), max(1, self.vram.passing_slots // 2)
        wave: list[Expert] = []
        rows = copies = 0
        for expert in experts:
            count, is_copied = work.counts[expert.index], expert.views is None
            if wave and (rows + count > most_rows or copies + is_copied > most_copies):
                self._run_wave(work, wave)
                wave, rows, copies = [], 0, 0
            wave.append(expert)
            rows, copies = rows + count, copies + is_copied
        if wave:
            self._run_wave(work, wave)

    def promote(self, expert: Expert) -> bool:
        """Copies an expert in RAM that the CPU has just run, if it has earned a place."""
        if (slot := self.vram.slot_to_keep(expert)) is None:
            return False
        self.vram.load(expert, slot)
        return True

    def multiply(self, x: torch.Tensor, expert: Expert, part: Span, matrix: Matrix) -> torch.Tensor:
        """Returns one matmul's result, for a model that runs its experts itself."""
        buffers, (views,) = self._bring([expert])
        flat = x.reshape(-1, matrix.inputs)
        out = flat.new_empty((len(flat), matrix.outputs))
        self._multiply(flat, views[expert.parts.index(part)], matrix, out)
        self.vram.release(buffers)
        self.bytes += part.length
        return out.view(*x.shape[:-1], matrix.outputs)

    def _bring(self, wave: list[Expert]) -> tuple[list[Slot], list[list[torch.Tensor]]]:
        """Returns each expert's buffer and parts, ready for kernels."""
        vram, held = self.vram, [expert.number for expert in wave]
        buffers, views = [], []
        for expert in wave:
            if expert.views:
                buffer, parts = vram.buffer_of(expert), expert.views
            else:
                buffer, parts = vram.load(expert, vram.slot_to_keep(expert, held))
            buffers.append(buffer)
            views.append(parts)
        for buffer in buffers:
            buffer.receive()
        return buffers, views

    def _run_wave(self, work: GpuWork, wave: list[Expert]) -> None:
        shape, steps, x = work.shape, work.steps, work.x
        buffers, views = self._bring(wave)
        chosen, counts = work.chosen.numpy(), [work.counts[expert.index] for expert in wave]
        pairs = numpy.concatenate([numpy.flatnonzero(chosen == expert.index) for expert in wave])
        weights = self._send(work.weights.numpy().reshape(-1, 1)[pairs])
        tokens = self._send(pairs // chosen.shape[1]) if len(chosen) > 1 else None
        values = x.expand(len(pairs), -1) if tokens is None else x.index_select(0, tokens)

        def multiply_each(inputs: torch.Tensor, step: int) -> torch.Tensor:
            out = inputs.new_empty((sum(counts), (shape.down if step else shape.up).outputs))
            each = zip(inputs.split(counts), out.split(counts), views, wave, strict=True)
            for rows, target, own, expert in each:
                matrices = expert.matrices(step)
                shares = target.chunk(2, 1) if len(matrices) > 1 else (target,)
                for (part, matrix), share in zip(matrices.items(), shares, strict=True):
                    self._multiply(rows, own[part], matrix, share)
                if shape.bias_dtype:
                    target.add_(own[2 + step].view(shape.bias_dtype))
                    self.launches += 1
            return out

        values = steps.activate(multiply_each(values, 0))
        values = multiply_each(values, 1)
        self.vram.release(buffers)
        if steps.finish:
            parts = zip(values.split(counts), wave, strict=True)
            values = torch.cat([steps.finish(part, expert.index) for part, expert in parts])
        values = values * weights
        if tokens is None:
            work.sums.add_(values.sum(0))
        else:
            work.sums.index_add_(0, tokens, values)
        self.bytes += sum(expert.length for expert in wave)
        self.launches += _WAVE_LAUNCHES

    def _multiply(
        self, x: torch.Tensor, stored: torch.Tensor, matrix: Matrix, out: torch.Tensor
    ) -> None:
        rows = matrix.inputs if matrix.transposed else matrix.outputs
        weight = stored.view(storage_dtype_of(matrix.encoding)).view(rows, -1)
        with self.vram.gpu.span("experts", stored.nbytes):
            self.launches += multiply_into(out, x, weight, matrix, self._scratch)

    def _send(self, array: NDArray[numpy.generic]) -> torch.Tensor:
        values = torch.from_numpy(array)
        target = torch.empty(values.shape, dtype=values.dtype, device=self.vram.gpu.device)
        self.exchange.send(values, target)
        return target
