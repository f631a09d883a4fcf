"""Runs only the neurons in a mask: hot ones where they lie, and cold ones as they arrive."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy
import torch
from numpy.typing import NDArray

from offload.base import tracing
from offload.hybrid.split import Splitter
from offload.kernels.isa import Isa
from offload.kernels.neurons import DeviceNeurons, NeuronMatmul, Neurons
from offload.memory.cyclic import CyclicStream, Span
from offload.neurons.recent import ColdLayer, Numbers, RecentNeurons
from offload.storage.files import Extent

_AUDITED_STEPS = 8  # one in so many also runs a sample of the skipped neurons, to no effect
_AUDITED_SHARE = 0.02


@dataclass
class Counts:
    """Of neurons, over the tokens that could skip some."""

    offered: int = 0
    active: int = 0
    dense_bytes: int = 0  # that their blocks have
    used_bytes: int = 0  # that were multiplied, predictors included
    caught: float = 0  # in the audits: those that mattered and were run
    missed: float = 0
    cpu_bytes: int = 0
    cpu_seconds: float = 0


class NeuronLayer:
    def __init__(self, extent: Extent, span: Span, width: int) -> None:
        """`span` has every neuron, hottest first."""
        self.span, self.cold = span, ColdLayer(extent, width)
        self.resident_slots = numpy.zeros(
            width, numpy.int64
        )  # the addresses of those that RAM keeps
        self.in_vram = 0  # the first so many
        self.is_cold = numpy.ones(width, bool)
        self.epoch = -1
        self.steps = 0


class Gatherer:
    """Not thread-safe. Its methods run within the governor's `run`."""

    splitter: Splitter | None = None
    request_bytes = 0  # as in Rates

    def __init__(self, isa: Isa, layers: Sequence[NeuronLayer], stream: CyclicStream) -> None:
        self._isa, self._stream = isa, stream
        self.recent = RecentNeurons([each.cold for each in layers], stream.residency.reader)
        self.counts = Counts()
        self._random = numpy.random.default_rng(0)

    def prefetch_unasked(self, layer: NeuronLayer) -> bool:
        """Where scattered reads are dear, the hottest cold neurons come as one run. False if it is
        worth predicting which to read."""
        if self.reads_gaps(layer):
            self.recent.prefetch(layer.cold, self._lead(layer))
            return True
        return not layer.is_cold.any()

    def prefetch(self, layer: NeuronLayer, likeliest: Numbers) -> None:
        self._locate(layer)
        self.recent.prefetch(layer.cold, likeliest[layer.is_cold[likeliest]])

    def reads_gaps(self, layer: NeuronLayer) -> bool:
        self._locate(layer)
        return self.request_bytes >= layer.cold.row_bytes and bool(layer.is_cold.any())

    def widen(self, layer: NeuronLayer, mask: torch.Tensor) -> torch.Tensor:
        """Adds the cold neurons that are quicker to read than to pass over."""
        if not self.reads_gaps(layer):
            return mask
        own = mask.numpy().copy()
        own[:, self._lead(layer)] = True
        read = balanced(own & layer.is_cold, self.request_bytes / layer.cold.row_bytes)
        return torch.from_numpy(own | read & layer.is_cold)

    def run(
        self,
        layer: NeuronLayer,
        x: torch.Tensor,
        neurons: Neurons,
        mask: torch.Tensor,
        resident: torch.Tensor | None,
        matters: Callable[[torch.Tensor], torch.Tensor] | None,
    ) -> torch.Tensor:
        """`x` and `mask` have a row for each token, on one device. `resident` has the neurons in
        VRAM. If the mask is a guess, `matters` gives the right one from true activations."""
        self._locate(layer)
        if not (splitter := self.splitter) or (resident is None and x.is_cpu):
            return self._run_on_cpu(layer, x, neurons, mask, matters)
        exchange, both = splitter.exchange, torch.cat([x, mask.to(x.dtype)], dim=1)
        if x.is_cpu:
            on_cpu, both = both, torch.empty_like(both, device=splitter.device)
            exchange.send(on_cpu, both)
        else:
            on_cpu = exchange.fetch(both)
        on_gpu = DeviceNeurons(both[:, : neurons.hidden], neurons, splitter.get_scratch)
        if resident is not None:
            on_gpu.gather(resident, both[:, neurons.hidden :] != 0)
        exchange.wait()
        own, mask = on_cpu[:, : neurons.hidden], on_cpu[:, neurons.hidden :] != 0
        from_cpu = self._run_on_cpu(layer, own, neurons, mask, matters)
        return splitter.join(x, neurons, layer.in_vram, on_gpu, from_cpu)

    def _run_on_cpu(
        self,
        layer: NeuronLayer,
        x: torch.Tensor,
        neurons: Neurons,
        chosen: torch.Tensor,
        matters: Callable[[torch.Tensor], torch.Tensor] | None,
    ) -> torch.Tensor:
        neurons = neurons._replace(mask=(chosen := self.widen(layer, chosen)))
        counts, mask, row_bytes = self.counts, chosen.numpy(), layer.cold.row_bytes
        is_audited = matters is not None and layer.steps % _AUDITED_STEPS == 0
        layer.steps += 1
        is_sampled = self._random.random(mask.shape[1]) < _AUDITED_SHARE if is_audited else False
        wanted = numpy.flatnonzero(mask.any(0) | is_sampled)
        counts.offered += mask.size
        counts.active += int(numpy.count_nonzero(mask))
        counts.dense_bytes += layer.span.length
        counts.used_bytes += len(wanted) * row_bytes
        wanted = wanted[wanted >= layer.in_vram]
        counts.cpu_bytes += len(wanted) * row_bytes
        matmul = NeuronMatmul(self._isa, x, neurons, notes_activations=is_audited)

        def consume(numbers: Numbers, addresses: Numbers) -> None:
            if len(numbers):
                start = time.perf_counter()
                matmul.multiply(numpy.stack([addresses, numbers, numpy.ones_like(numbers)], 1))
                counts.cpu_seconds += tracing.since(start, "neurons")

        is_cold, fetched = layer.is_cold[wanted], self.recent.fetched
        kept = wanted[~is_cold]
        self.recent.deliver(
            layer.cold, wanted[is_cold], consume, lambda: consume(kept, layer.resident_slots[kept])
        )
        self._stream.bytes_used += len(wanted) * row_bytes
        self._stream.bytes_missed += (self.recent.fetched - fetched) * row_bytes
        if matters and matmul.activations is not None:
            right = matters(matmul.activations).numpy()
            counts.caught += numpy.count_nonzero(right & mask)
            counts.missed += numpy.count_nonzero(right & ~mask & is_sampled) / _AUDITED_SHARE
        return matmul.result()

    def _lead(self, layer: NeuronLayer) -> Numbers:
        return numpy.flatnonzero(layer.is_cold)[: self.recent.most_early(layer.cold)]

    def _locate(self, layer: NeuronLayer) -> None:
        stream, row_bytes = self._stream, layer.cold.row_bytes
        if layer.epoch == stream.epoch:
            return
        layer.resident_slots[:], layer.in_vram = 0, 0
        for unit, _, first, count in layer.span.pieces:
            if unit.in_vram:
                layer.in_vram = first + count
            elif unit.resident_slot is not None:
                starts = row_bytes * numpy.arange(count)
                layer.resident_slots[first : first + count] = stream.address_of(unit) + starts
        layer.is_cold = layer.resident_slots == 0
        layer.is_cold[: layer.in_vram] = False
        layer.epoch = stream.epoch


def balanced(mask: NDArray[numpy.bool_], request: float) -> NDArray[numpy.bool_]:
    """Each row, with its shortest gaps filled until its runs take no longer than its places do. A
    drive works on both at once, and a run costs as much as `request` places."""
    places, far = numpy.arange(width := mask.shape[1]), 2 * width + int(request)
    before = numpy.maximum.accumulate(numpy.where(mask, places, -far), 1)
    after = numpy.minimum.accumulate(numpy.where(mask, places, far)[:, ::-1], 1)[:, ::-1]
    gaps, filled = after - before - 1, mask.copy()
    for gap in range(1, int(request) + 1):
        runs = filled[:, 0] + (filled[:, 1:] > filled[:, :-1]).sum(1)
        if not (is_ragged := runs * request > filled.sum(1)).any():
            break
        filled[is_ragged] = gaps[is_ragged] <= gap
    return filled
