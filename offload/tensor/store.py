"""The three things that are done with a weight: multiply by it, copy it, and look up its rows."""

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, cast

import torch

from offload.activations.budget import ActivationBudget
from offload.base import tracing
from offload.base.native import bytes_at, tensor_at
from offload.experts.layer import ExpertLayer, Steps
from offload.experts.runner import ExpertRunner, Lookahead
from offload.hybrid.paged_matmul import is_in_backward
from offload.hybrid.split import Splitter
from offload.kernels.isa import Isa
from offload.kernels.matmul import Block, Matrix, NativeMatmul, ReferenceMatmul, start_matmul
from offload.kernels.neurons import NeuronMatmul, Neurons
from offload.kernels.unpacking import unpack
from offload.kv_cache.mode import KvCacheMode
from offload.memory.cyclic import Span
from offload.memory.governor import Governor
from offload.memory.ledger import Ledger
from offload.memory.paging.pager import Pager
from offload.memory.paging.saved_activations import SavedActivations
from offload.memory.paging.stripes import Scratch
from offload.memory.residency import STAGING_BYTES, State
from offload.storage.files import Extent, LocalFile
from offload.tensor.weight import Weight


class UpdateNeeds(NamedTuple):
    """What an optimizer takes, in bytes."""

    moments: int | None = None  # paged; by default AdamW's
    in_pass: int = 0  # beside the activations
    in_step: int = 0  # while there are none
    lingering: int = 0  # of weights that it would use twice in a row
    dropped_gradients: int = 0  # that go to another rank during backward


class Store:
    """Until `start`, and for weights without units, only `read` works, straight from the files."""

    governor: Governor
    activation_budget: ActivationBudget
    splitter: Splitter | None = None
    experts: ExpertRunner
    gpu_device: torch.device | None = None
    saved_activations: SavedActivations | None = None  # of the block that is running

    def __init__(self, isa: Isa, has_data: bool = True) -> None:
        self.isa = isa
        self.has_data = has_data  # without it, as in a plan, every weight reads as zeros
        self.is_started = False
        self.is_recording = False
        self.is_converting = False  # the whole model is changing its dtype
        self.scratch = Scratch.of(None)
        self.trains = False
        self.update_needs = UpdateNeeds()
        self.fuses = True
        self.kv_cache_mode = KvCacheMode()
        self.trainable: set[str] = set()  # the parameters that transformers would train
        self.pages_writes = False  # or else a weight that is changed stays in memory
        self.changes = 0  # how often a weight has ceased to be what is stored
        self.kernel_seconds = 0.0
        self.kernel_bytes = 0
        self.attention_seconds = 0.0
        self.graphs_failure: str | None = None  # why none is captured any more

    def start(
        self, governor: Governor, activation_budget: ActivationBudget, splitter: Splitter | None
    ) -> None:
        self.governor, self.activation_budget, self.splitter = governor, activation_budget, splitter
        self.gpu_device = activation_budget.vram.tier.gpu.device if activation_budget.vram else None
        self.is_started = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        """While transformers converts a checkpoint, operations on handles are only written down."""
        self.is_recording = True
        try:
            yield
        finally:
            self.is_recording = False

    @property
    def pager_if_any(self) -> Pager | None:
        return cast(Pager | None, self.governor.pager)

    @property
    def pager(self) -> Pager:
        self.governor.require_open()
        if pager := self.pager_if_any:
            return pager
        vram = self.activation_budget.vram
        gpu = vram.tier.gpu if vram and self.activation_budget.ledger is vram else None
        return Pager(self.governor, self.scratch, gpu)  # which the governor then holds

    @property
    def is_between_passes(self) -> bool:
        return self.is_started and not (self.activation_budget.is_in_pass or is_in_backward())

    def ledger_of(self, device: torch.device) -> Ledger:
        return (
            self.activation_budget.vram
            if self.activation_budget.vram and device.type != "cpu"
            else self.governor
        )

    def multiply(
        self, x: torch.Tensor, weight: Weight, span: Span, matrix: Matrix, bias: torch.Tensor | None
    ) -> torch.Tensor:
        fits_gpu = self.activation_budget.cover_matmul(x, matrix, weight.is_head)
        if weight.holds_experts:
            out = self.governor.run(self._unplanned, self.experts.multiply, x, span, matrix)
            return out if bias is None else out.add_(bias)
        if is_in_backward():  # another weight follows this one there
            stop = span.first_row + span.length // weight.row_bytes
            span = weight.span(span.first_row, stop, turn=1 + matrix.transposed)
        if self.splitter:
            return self.governor.run(
                self.splitter.multiply, x, weight, span, matrix, bias, fits_gpu
            )
        return self.governor.run(self._multiply, start_matmul(self.isa, x, matrix, bias), span)

    def multiply_neurons(
        self, x: torch.Tensor, weight: Weight, neurons: Neurons, fits_gpu: bool
    ) -> torch.Tensor:
        """By all of them."""
        span = weight.span(0, weight.rows)
        if self.splitter:
            return self.governor.run(
                self.splitter.multiply, x, weight, span, neurons, None, fits_gpu
            )
        return self.governor.run(self._multiply, NeuronMatmul(self.isa, x, neurons), span)

    def kept_blocks(self, weight: Weight, span: Span) -> list[Block] | None:
        """Where a span lies until the stream's next epoch, if nothing is to be sent or read ahead.
        Only within the governor's `run`."""
        stream = self.governor.stream
        if self.splitter or stream.drive_share or weight.holds_experts:
            return None
        if any(piece.unit.resident_slot is None for piece in span.pieces):
            return None
        return [(stream.address_of(unit) + skipped, *rows) for unit, skipped, *rows in span.pieces]  # type: ignore[misc]

    def count_fused(self, length: int, seconds: float, attention_seconds: float) -> None:
        """Of products on `kept_blocks`."""
        self.kernel_bytes += length
        self.governor.stream.bytes_used += length
        self.kernel_seconds += seconds
        self.attention_seconds += attention_seconds

    def run_or_restore(self, multiply: Callable[[], torch.Tensor]) -> torch.Tensor:
        if self.saved_activations is None:
            return multiply()
        self.activation_budget.tidy()
        return self.saved_activations.matmul(multiply)

    def run_experts(
        self,
        layer: ExpertLayer,
        steps: Steps,
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        lookahead: Lookahead,
    ) -> torch.Tensor:
        assert layer.shape is not None
        on_cpu, gpu = self.activation_budget.cover_experts(x, layer.shape.up), self.experts.gpu
        run = partial(self.governor.run, self._unplanned, self.experts.run, layer, steps)
        if on_cpu == len(x) or (gpu and gpu.vram.passing_slots):
            return run(x, chosen, weights, lookahead, on_cpu == len(x))
        parts = zip(*(each.split(on_cpu) for each in (x, chosen, weights)), strict=True)
        return torch.cat([run(*part, (), True) for part in parts])

    def read(self, weight: Weight, start: int, stop: int, device: torch.device) -> torch.Tensor:
        """A flat copy of these elements, in the weight's dtype."""
        if not self.has_data or start == stop:
            return torch.zeros((), dtype=weight.dtype, device=device).expand(stop - start)
        begin, end = weight.bytes_of(start, stop)
        count = (end - begin) // weight.carrier.itemsize
        if self._is_streamed(weight) and self.activation_budget.is_in_pass:
            out = torch.empty(count, dtype=weight.carrier, device=device)
            self.governor.run(self._read_streamed, weight, begin, out.view(torch.uint8))
        else:
            if self.is_started:
                self.governor.require_open()
            out = torch.empty(count, dtype=weight.carrier, device="cpu")
            address = out.data_ptr()
            for file, offset, length in weight.extents_of(start, stop):
                cast(LocalFile, file).read_into(offset, bytes_at(address, length))
                address += length
        if weight.is_packed:
            values = self._unpack(weight, out.view(-1, weight.row_bytes)).view(-1)
            out = values[start % weight.row_length :][: stop - start]
        return out.to(device)

    def gather(
        self, weight: Weight, first: int, count: int, indices: torch.Tensor
    ) -> torch.Tensor | None:
        """Looks up in `count` rows from `first`, on the GPU. None unless all of them are there."""
        if (found := self.governor.run(_gather, weight, first, count, indices)) is None:
            return None
        return self._unpack(weight, found.view(-1, found.shape[-1])).view(
            *indices.shape, weight.row_length
        )

    def can_look_up(self, weight: Weight) -> bool:
        size = max([weight.row_bytes, *(extent.file.step_bytes for extent in weight.extents)])
        return self._is_streamed(weight) and size <= STAGING_BYTES // 4

    def look_up(self, weight: Weight, rows: list[int]) -> torch.Tensor:
        """A copy of these rows. Of those that are not in RAM, nothing else is read."""
        out = torch.empty((len(rows), weight.row_bytes), dtype=torch.uint8, device="cpu")
        self.governor.run(self._look_up, weight, rows, out.data_ptr())
        return self._unpack(weight, out)

    def _unpack(self, weight: Weight, rows: torch.Tensor) -> torch.Tensor:
        return unpack(self.isa, rows, weight.encoding, weight.row_length)

    def _is_streamed(self, weight: Weight) -> bool:
        return self.is_started and bool(weight.units) and not weight.holds_experts

    def _unplanned(self, action: Callable[..., torch.Tensor], *arguments: object) -> torch.Tensor:
        """Keeps the experts' time out of what the dense scheduler observes."""
        if not (splitter := self.splitter):
            return action(*arguments)
        start = time.perf_counter() - splitter.exchange.wait_seconds
        out = action(*arguments)
        splitter.other_seconds += time.perf_counter() - splitter.exchange.wait_seconds - start
        return out

    def _multiply(
        self, matmul: NativeMatmul | ReferenceMatmul | NeuronMatmul, span: Span
    ) -> torch.Tensor:
        def consume(blocks: list[Block]) -> None:
            start = time.perf_counter()
            matmul.multiply(blocks)
            self.kernel_seconds += tracing.since(start, "product")

        self.governor.stream.read(span, consume)
        self.kernel_bytes += span.length
        return matmul.result()

    def _read_streamed(self, weight: Weight, start: int, out: torch.Tensor) -> None:
        first_row, skipped = divmod(start, weight.row_bytes)
        rows = -(-(skipped + out.nbytes) // weight.row_bytes)

        def place(source: torch.Tensor, position: int) -> None:
            begin, end = max(0, position), min(out.nbytes, position + len(source))
            if begin < end:
                out[begin:end] = source[begin - position : end - position]

        def consume(blocks: list[Block]) -> None:
            for address, row, count in blocks:
                place(
                    tensor_at(address, count * weight.row_bytes), row * weight.row_bytes - skipped
                )

        if weight.in_vram is not None:
            place(weight.in_vram, -start)
        self.governor.stream.read(weight.span(first_row, first_row + rows), consume)

    def _look_up(self, weight: Weight, rows: list[int], address: int) -> None:
        absent = []
        for index, row in enumerate(rows):
            unit, skipped = weight.locate(row)
            target = address + index * weight.row_bytes
            if unit.state is State.READY:
                ctypes.memmove(target, unit.address + skipped, weight.row_bytes)
            else:
                file, offset, _ = unit.extent
                absent.append((Extent(file, offset + skipped, weight.row_bytes), target))
        self.governor.stream.residency.copy_out(absent)


def _gather(weight: Weight, first: int, count: int, indices: torch.Tensor) -> torch.Tensor | None:
    start, end = first * weight.row_bytes, (first + count) * weight.row_bytes
    if (held := weight.in_vram) is None or held.shape[0] < end:
        return None
    return torch.embedding(held[start:end].view(weight.carrier).view(count, -1), indices)
