"""Runs only the neurons in a mask: hot ones where they lie, and cold ones as they arrive."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch
from numpy.typing import NDArray

from offload.base import tracing
from offload.hybrid.split import Splitter
from offload.kernels.isa import Isa
from offload.kernels.neurons import DeviceNeurons, NeuronMatmul, Neurons
from offload.memory.client import NO_CACHE, Client
from offload.memory.cyclic import CyclicStream
from offload.neurons.bundled import BundledBlocks
from offload.neurons.recent import ColdLayer, Numbers, RecentNeurons
from offload.storage.reader import Reader
from offload.tensor.weight import Weight

_AUDITED_STEPS = 8  # one in so many also runs a sample of the skipped neurons, to no effect
_AUDITED_SHARE = 0.02


@dataclass
class Counts:
    """Counts of neurons and of their bytes, over the tokens that could skip some."""

    offered: int = 0
    active: int = 0
    dense_bytes: int = 0  # that their blocks have
    used_bytes: int = 0  # that were multiplied, predictors included
    caught: float = 0  # in the audits: those that mattered and were run
    missed: float = 0
    cpu_bytes: int = 0
    cpu_seconds: float = 0

    @property
    def active_share(self) -> float:
        return self.active / max(1, self.offered)

    @property
    def recall(self) -> float | None:
        return self.caught / (self.caught + self.missed) if self.caught else None


class NeuronLayer:
    """Where each neuron of one block lies. They are numbered hottest first."""

    def __init__(self, bundles: Weight) -> None:
        self.bundles = bundles
        width = bundles.rows
        self.span, self.cold = bundles.span(0, width), ColdLayer(bundles.extents[0], width)
        self.addresses = numpy.zeros(width, numpy.int64)  # 0 unless RAM keeps the neuron
        self.in_vram = 0  # VRAM has the first so many
        self.is_cold = numpy.ones(width, bool)
        self.epoch = -1
        self.steps = 0


class Gatherer:
    """Runs the chosen neurons of a block. Its methods need the governor's `run`."""

    def __init__(
        self,
        isa: Isa,
        blocks: BundledBlocks,
        stream: CyclicStream,
        reader: Reader,
        splitter: Splitter | None,
    ) -> None:
        self._isa, self._stream, self._splitter = isa, stream, splitter
        self.layers = [NeuronLayer(each.bundles) for each in blocks]
        self.recent = RecentNeurons([each.cold for each in self.layers], reader)
        self.cache: Client = self.recent if blocks.skips else NO_CACHE
        self._request_bytes = 0
        self.counts = Counts()
        self._random = numpy.random.default_rng(0)

    def expect_drive(self, request_bytes: int) -> bool:
        """Takes the drive's `Rates.request_bytes`. Returns whether scattered reads are dear."""
        self._request_bytes = request_bytes
        return any(map(self._reads_gaps, self.layers))

    def prefetch_unasked(self, layer: NeuronLayer) -> bool:
        """Reads the hottest cold neurons as one run, where scattered reads are dear. Returns False
        if it is worth predicting which to read."""
        if self._reads_gaps(layer):
            self.recent.prefetch(layer.cold, self._lead(layer))
            return True
        return not layer.is_cold.any()

    def prefetch(self, layer: NeuronLayer, likeliest: Numbers) -> None:
        self._locate(layer)
        self.recent.prefetch(layer.cold, likeliest[layer.is_cold[likeliest]])

    def _reads_gaps(self, layer: NeuronLayer) -> bool:
        self._locate(layer)
        return self._request_bytes >= layer.cold.row_bytes and bool(layer.is_cold.any())

    def widen(self, layer: NeuronLayer, mask: torch.Tensor) -> torch.Tensor:
        """Adds the cold neurons that are quicker to read than to pass over."""
        if not self._reads_gaps(layer):
            return mask
        own = mask.numpy().copy()
        own[:, self._lead(layer)] = True
        read = balanced(own & layer.is_cold, self._request_bytes / layer.cold.row_bytes)
        return torch.from_numpy(own | read & layer.is_cold)

    def run(
        self,
        layer: NeuronLayer,
        x: torch.Tensor,
        neurons: Neurons,
        mask: torch.Tensor,
        matters: Callable[[torch.Tensor], torch.Tensor] | None,
    ) -> torch.Tensor:
        """Returns the block's output. `x` and `mask` have a row for each token, on one device. If
        the mask is predicted, `matters` gives the right one from true activations."""
        self._locate(layer)
        splitter, resident = self._splitter, layer.bundles.in_vram
        if not splitter or (resident is None and x.is_cpu):
            return self._run_on_cpu(layer, x, neurons, mask, matters)
        exchange, both = splitter.exchange, torch.cat([x, mask.to(x.dtype)], dim=1)
        if x.is_cpu:
            on_cpu, both = both, torch.empty_like(both, device=splitter.gpu.device)
            exchange.send(on_cpu, both)
        else:
            on_cpu = exchange.fetch(both)
        on_gpu = DeviceNeurons(both[:, : neurons.hidden], neurons, splitter.get_scratch)
        if resident is not None:
            rows = resident.view(layer.bundles.dtype).view(-1, layer.bundles.row_length)
            on_gpu.gather(rows, both[:, neurons.hidden :] != 0)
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
        chosen = self.widen(layer, chosen)
        neurons = neurons._replace(mask=chosen)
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
            layer.cold, wanted[is_cold], consume, lambda: consume(kept, layer.addresses[kept])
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
        layer.addresses[:], layer.in_vram = 0, 0
        for unit, _, first, count in layer.span.pieces:
            if unit.in_vram:
                layer.in_vram = first + count
            elif unit.resident_slot is not None:
                starts = row_bytes * numpy.arange(count)
                layer.addresses[first : first + count] = stream.address_of(unit) + starts
        layer.is_cold = layer.addresses == 0
        layer.is_cold[: layer.in_vram] = False
        layer.epoch = stream.epoch


def balanced(mask: NDArray[numpy.bool_], request: float) -> NDArray[numpy.bool_]:
    """Fills each row's shortest gaps until its runs take no longer than its places do. A drive
    works on both at once, and a run costs as much as `request` places."""
    places, far = numpy.arange(mask.shape[1]), 2 * mask.shape[1] + int(request)
    before = numpy.maximum.accumulate(numpy.where(mask, places, -far), 1)
    after = numpy.minimum.accumulate(numpy.where(mask, places, far)[:, ::-1], 1)[:, ::-1]
    gaps, filled = after - before - 1, mask.copy()
    for gap in range(1, int(request) + 1):
        runs = filled[:, 0] + (filled[:, 1:] > filled[:, :-1]).sum(1)
        if not (is_ragged := runs * request > filled.sum(1)).any():
            break
        filled[is_ragged] = gaps[is_ragged] <= gap
    return filled
