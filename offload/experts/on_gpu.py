"""The GPU's share of a layer's experts. The host only queues it, and never waits for it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray

from offload.experts import gpu_loop
from offload.experts.layer import Expert, ExpertLayer, Steps
from offload.experts.policy import Numbers
from offload.experts.ram import RamCache
from offload.experts.vram import VramCache, part_offsets
from offload.experts.waves import Waves, most_copies, pairs_of
from offload.hybrid.split import Splitter
from offload.kernels.cuda import (
    grouped_experts,
    indexed_experts,
    matmul_check,
    matvec,
    trust,
)
from offload.kernels.cuda.building import FLOATS
from offload.kernels.matmul import Matrix
from offload.kernels.mixture import ExpertShape
from offload.memory.cyclic import Span

_INDEXED_TOKENS = 16  # With more, it pays to decode an expert's weights once for all its tokens.
# The values between the two matmuls may take this many times the first's inputs and outputs for
# each token, which the activations' claim covers.
_INNER_SHARE = 4
_ROTATION_COPIES = 8  # of those values, which torch rotates in float32


class GpuWork(NamedTuple):
    """The inputs of one layer's call, and the sums to which its experts are added."""

    layer: ExpertLayer
    steps: Steps
    x: torch.Tensor  # This and the next three are contiguous, and on the GPU.
    chosen: torch.Tensor  # int64
    weights: torch.Tensor
    sums: torch.Tensor  # float32 at least
    pairs: Numbers  # the places in `chosen`, flattened, in the order of their experts
    counts: Numbers  # how many of them each of the layer's experts has

    def pairs_of(self, indices: Numbers) -> Numbers:
        return pairs_of(self.pairs, self.counts, indices)


class GpuExperts:
    """Queues the kernels that run experts on the GPU, and the copies that they need."""

    def __init__(self, ram: RamCache, vram: VramCache, splitter: Splitter) -> None:
        """It shares the dense weights' exchange and scratch, and their scheduler's rates."""
        self.vram, self.exchange, self.scheduler = vram, splitter.exchange, splitter.scheduler
        self._ram, self._scratch = ram, splitter.get_scratch
        self.launches = 0

    def start(self, work: GpuWork, present: Numbers) -> Waves:
        """Starts a layer's first wave with the experts that VRAM has."""
        return Waves(self.vram, work.layer, present, partial(self._run_alike, work))

    def copy_ahead(self, numbers: Numbers) -> None:
        """Starts copying those of a later layer's experts that are in RAM, the most used first."""
        lacking = numbers[~self.vram.has(numbers) & self._ram.are_ready()[numbers]]
        if lacking.size:
            order = numpy.argsort(-self._ram.usage.scores[lacking], kind="stable")
            self.vram.bring(lacking[order[: most_copies(self.vram)]], held=numbers)

    def fetch(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns copies in RAM, for one wait. As bytes, they are joined in one launch."""
        parts = [each.contiguous().view(-1).view(torch.uint8) for each in tensors]
        packet = self.exchange.fetch(torch.cat(parts) if len(parts) > 1 else parts[0])
        self.exchange.wait()
        self.launches += min(2, len(parts))
        found = zip(packet.split([len(part) for part in parts]), tensors, strict=True)
        return [part.clone().view(each.dtype).view(each.shape) for part, each in found]

    def send(self, array: NDArray[numpy.generic]) -> torch.Tensor:
        """Returns a copy in VRAM, without waiting for the GPU."""
        self.launches += 1
        return self.exchange.upload(array)

    def multiply(self, x: torch.Tensor, expert: Expert, part: Span, matrix: Matrix) -> torch.Tensor:
        """Returns one matmul's result, for a model that runs its experts itself."""
        numbers = numpy.array([expert.number])
        if not self.vram.has(numbers).all():
            self.vram.bring(numbers)
        self.vram.use(numbers)
        flat = x.reshape(-1, matrix.inputs)
        out = flat.new_empty((len(flat), matrix.outputs))
        stored = self.vram.parts_of(expert)[expert.parts.index(part)]
        with self.vram.gpu.span("experts", part.length):
            self.launches += gpu_loop.multiply_part(out, flat, stored, matrix, self._scratch)
        return out.view(*x.shape[:-1], matrix.outputs)

    def _run_alike(
        self, work: GpuWork, shape: ExpertShape, indices: Numbers, slots: Numbers
    ) -> None:
        """Runs experts of one shape, given their indices in the layer and their addresses."""
        gpu, dtype = self.vram.gpu, work.x.dtype
        encodings = {each.encoding for each in shape.matrices}
        offsets = part_offsets(work.layer.experts[indices[0]])
        tokens, top_k = work.chosen.shape
        is_few = tokens <= _INDEXED_TOKENS and top_k <= indexed_experts.MOST_CHOICES
        if dtype not in FLOATS or work.weights.dtype not in FLOATS:
            self._run_in_steps(work, indices)
        elif (
            is_few
            and indexed_experts.can_run(shape)
            and not trust.failure_of(gpu, *map(matvec.path_of, encodings))
        ):
            self._run_indexed(work, shape, offsets, indices, slots)
        elif grouped_experts.can_run(gpu, shape, dtype) and not trust.failure_of(
            gpu, *(matmul_check.path_of(each, dtype) for each in encodings)
        ):
            self._run_grouped(work, shape, offsets, indices, slots)
        else:
            self._run_in_steps(work, indices)

    def _run_indexed(
        self,
        work: GpuWork,
        shape: ExpertShape,
        offsets: list[int],
        indices: Numbers,
        slots: Numbers,
    ) -> None:
        gpu, table = self.vram.gpu, numpy.zeros(len(work.counts), numpy.int64)
        table[indices] = slots
        inner = work.sums.new_empty((work.chosen.numel(), shape.down.inputs))
        sums, weights = torch.empty_like(work.sums), work.weights.float()
        operands = self.send(table), work.x, work.chosen, weights, inner, sums
        gpu.launch(indexed_experts.run(gpu, shape, offsets, *operands))
        work.sums.add_(sums)
        self.launches += 3

    def _run_grouped(
        self,
        work: GpuWork,
        shape: ExpertShape,
        offsets: list[int],
        indices: Numbers,
        slots: Numbers,
    ) -> None:
        gpu, x, counts = self.vram.gpu, work.x, work.counts[indices]
        width, copies = shape.down.inputs, _ROTATION_COPIES if shape.rotation else 1
        room = _INNER_SHARE * len(x) * (shape.up.inputs + shape.up.outputs)
        for part in _runs_within(counts, room // (copies * width)):
            pairs = work.pairs_of(indices[part])
            listed = self.send(grouped_experts.list_work(slots[part], counts[part], pairs, x.dtype))
            inner = x.new_empty((len(pairs), width))
            up, down = grouped_experts.run(
                shape, offsets, listed, x, work.weights, inner, work.sums
            )
            if shape.rotation:
                gpu.launch([up])
                inner.copy_(shape.rotation.apply(inner))
                gpu.launch([down])
            else:
                gpu.launch([up, down])
            self.launches += 2

    def _run_in_steps(self, work: GpuWork, indices: Numbers) -> None:
        """Each step takes no more memory than an expert that every token chose."""
        for part in _runs_within(work.counts[indices], max(work.chosen.shape)):
            pairs = self.send(work.pairs_of(indices[part]))
            self.launches += gpu_loop.run_in_steps(
                [work.layer.experts[index] for index in indices[part]],
                self.vram.parts_of,
                work.counts[indices[part]].tolist(),
                work.steps,
                work.x,
                pairs // work.chosen.shape[1],
                work.weights.view(-1)[pairs],
                work.sums,
                self._scratch,
            )


def _runs_within(counts: Numbers, most: int) -> Iterator[slice]:
    """Cuts the counts into runs whose sums are within `most`, or that have only one."""
    ends, start = numpy.cumsum(counts), 0
    while start < len(ends):
        before = ends[start - 1] if start else 0
        stop = max(start + 1, int(ends.searchsorted(before + most, "right")))
        yield slice(start, stop)
        start = stop
