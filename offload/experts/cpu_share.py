"""The CPU's share of a layer that trains on the GPU, as a small layer of its own in RAM.

Each of its pairs is a token with one choice. Only those rows and those experts' factors cross.
"""

from collections.abc import Iterator

import numpy
import torch
from torch import Tensor

from offload.devices.interface import CPU
from offload.experts.layer import ExpertLayer
from offload.experts.on_gpu import GpuExperts
from offload.experts.policy import Numbers
from offload.kernels.cuda.training.experts import DeviceLora, LayerPass
from offload.kernels.mixture import Routing
from offload.kernels.mixture_training import FactorRows, TrainedLora, TrainingWork, products_dtype

# What RAM holds at most of an element: as it is fetched, in the core's dtypes, and as a result.
_INPUT_BYTES, _PRODUCT_BYTES = 32, 12


def bytes_of_pair(work: LayerPass) -> int:
    return _INPUT_BYTES * work.x.shape[1] + _PRODUCT_BYTES * work.products.shape[-1]


def bytes_of_expert(work: LayerPass) -> int:
    """Returns the bytes of one expert's factors, and of their gradients or a passing copy."""
    factors = (each for lora in (work.up, work.down) if lora for each in (lora.a, lora.b))
    return sum(2 * each.shape[1:].numel() * each.itemsize for each in factors)


class CpuShare:
    """Fetches its inputs when it is made. The CPU then runs `work` for each of `experts`."""

    def __init__(
        self, gpu: GpuExperts, layer: ExpertLayer, whole: LayerPass, chosen: Tensor, pairs: Numbers
    ) -> None:
        self._gpu, self._whole, self._count = gpu, whole, len(layer.experts)
        choices = chosen.view(-1, 1)[pairs]
        self._indices = choices.unique()
        self.experts = [layer.experts[index] for index in self._indices.tolist()]
        self._pairs, self._indices_there = gpu.send(pairs), gpu.send(self._indices.numpy())
        self._tokens = self._pairs // chosen.shape[1]
        self._products = whole.products.flatten(0, 1)
        wanted = [whole.x[self._tokens], whole.routing.view(-1, 1)[self._pairs]]
        if whole.gradient is not None:
            wanted += [whole.gradient[self._tokens], self._products[self._pairs]]
        loras = whole.up, whole.down
        wanted += [each[self._indices_there] for lora in loras if lora for each in lora[:2]]
        fetched = iter(gpu.fetch(wanted))
        routing, dtype = Routing.of(next(fetched), choices, next(fetched)), whole.x.dtype
        if whole.gradient is None:
            gradient = for_routing = None
            shape = len(pairs), self._products.shape[1]
            products = routing.x.new_empty(shape, dtype=products_dtype(dtype))
        else:
            gradient, products = next(fetched), next(fetched).to(products_dtype(dtype))
            for_routing = torch.zeros_like(routing.weights)
        self._factors = list(fetched)  # The tables point into these, and into the next.
        self._gradients: list[tuple[Tensor, Tensor]] = []  # each on the GPU, and its part here
        factors = iter(self._factors)
        up, down = (self._lora(e, next(factors), next(factors)) if e else None for e in loras)
        self.work = TrainingWork(routing, products, up, down, gradient, for_routing)

    def add_results(self) -> None:
        whole, work = self._whole, self.work
        whole.sums.index_add_(0, self._tokens, self._send(work.routing.sums, whole.sums))
        if whole.for_routing is None:
            assert work.products is not None
            self._products.index_copy_(0, self._pairs, self._send(work.products, whole.x))
            return
        assert work.for_weights is not None
        for_routing = self._send(work.for_weights, whole.for_routing)
        whole.for_routing.view(-1, 1).index_copy_(0, self._pairs, for_routing)
        for target, part in self._gradients:
            target.index_add_(0, self._indices_there, self._send(part, target))

    def _lora(self, lora: DeviceLora, a: Tensor, b: Tensor) -> TrainedLora:
        return TrainedLora(self._rows(a, lora.for_a), self._rows(b, lora.for_b), lora.scale)

    def _rows(self, factor: Tensor, target: Tensor | None) -> FactorRows:
        if target is None:
            return FactorRows(self._table(factor))
        self._gradients.append((target, part := torch.zeros_like(factor)))
        return FactorRows(self._table(factor), self._table(part))

    def _table(self, factor: Tensor) -> Tensor:
        """Returns the addresses of its rows by expert and rank, with 0 for the other experts."""
        start, rank = factor.data_ptr(), factor.shape[1]
        rows = torch.arange(start, start + factor.nbytes, factor[0, 0].nbytes, device=CPU)
        table = rows.new_zeros((self._count, rank))
        return table.index_copy_(0, self._indices, rows.view(-1, rank))

    def _send(self, values: Tensor, like: Tensor) -> Tensor:
        target = like.new_empty(values.shape)
        self._gpu.exchange.send(values.to(like.dtype), target)
        return target


def cut_pairs(
    work: LayerPass, chosen: Tensor, pairs: Numbers, most_bytes: int
) -> Iterator[Numbers]:
    """Cuts sorted pairs into runs whose shares fit so many bytes, or that have only one."""
    experts = chosen.view(-1).numpy()[pairs]
    is_first = numpy.diff(experts, prepend=-1) != 0
    start = 0
    while start < len(pairs):
        is_first[start] = True
        sizes = (bytes_of_pair(work) + bytes_of_expert(work) * is_first[start:]).cumsum()
        stop = start + max(1, int(sizes.searchsorted(most_bytes, "right")))
        yield pairs[start:stop]
        start = stop
