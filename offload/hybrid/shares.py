"""The two parts of a split matmul that take their rows from RAM, block by block."""

import time
from collections.abc import Callable

import torch

from offload.base import tracing
from offload.base.native import tensor_at
from offload.devices.interface import Event, GpuStream
from offload.hybrid.routes import Stored
from offload.kernels.device_matmul import DeviceMatmul
from offload.kernels.isa import Isa
from offload.kernels.matmul import Block, Matrix, NativeMatmul, ReferenceMatmul, start_matmul
from offload.kernels.neurons import NeuronMatmul, Neurons
from offload.memory.gpu.exchange import Exchange
from offload.memory.gpu.slots import Slot
from offload.memory.gpu.staging_ring import StagingRing


class CpuShare:
    """Asks for the input at once, and waits for it only when the GPU has been given its work."""

    def __init__(
        self,
        isa: Isa,
        exchange: Exchange,
        x: torch.Tensor,
        matrix: Matrix | Neurons,
        split: int,
    ) -> None:
        self._isa, self._exchange, self._matrix, self._split = isa, exchange, matrix, split
        self._x = x if x.is_cpu else exchange.fetch(x)
        self._matmul: NativeMatmul | ReferenceMatmul | NeuronMatmul | None = None
        self.seconds = 0.0

    def multiply(self, blocks: list[Block]) -> None:
        if self._matmul is None:
            self._exchange.wait()
            self._matmul = self._start(self._x.reshape(-1, self._matrix.inputs))
        start = time.perf_counter()
        self._matmul.multiply(blocks)
        self.seconds += tracing.since(start, "product")

    def result(self) -> torch.Tensor:
        assert self._matmul is not None
        return self._matmul.result()

    def _start(self, x: torch.Tensor) -> NativeMatmul | ReferenceMatmul | NeuronMatmul:
        if isinstance(self._matrix, Neurons):
            return NeuronMatmul(self._isa, x, self._matrix, self._split)
        encoding, inputs, outputs, transposed = self._matrix
        if transposed:
            x, inputs = x[:, self._split :], inputs - self._split
        else:
            outputs -= self._split
        return start_matmul(self._isa, x, Matrix(encoding, inputs, outputs, transposed), None)


class Feed:
    """Sends rows to the GPU as the drive delivers them, and multiplies each full slot."""

    def __init__(
        self,
        staging_ring: StagingRing,
        is_pinned: Callable[[int], bool],
        matmul: DeviceMatmul,
        weight: Stored,
        end_row: int,
    ) -> None:
        self._staging_ring, self._is_pinned = staging_ring, is_pinned
        self._multiply, self._weight, self._end_row = matmul.multiply, weight, end_row
        self._slot: Slot | None = None
        self._first_row = self._rows = 0

    def send(self, blocks: list[Block]) -> Event:
        """Copies the blocks, and returns an event after which they may be overwritten."""
        staging_ring, row_bytes = self._staging_ring, self._weight.row_bytes
        for address, first, rows in blocks:
            if (self._rows + rows) * row_bytes > staging_ring.shape.slot_bytes:
                self._flush()
            if self._slot is None:
                self._slot, self._first_row = staging_ring.claim(), first
            source = tensor_at(address, rows * row_bytes)
            staging_ring.copy(self._slot, self._rows * row_bytes, source, self._is_pinned(address))
            self._rows += rows
        copied = staging_ring.gpu.mark(GpuStream.COPY)
        if self._first_row + self._rows == self._end_row:
            self._flush()
        return copied

    def _flush(self) -> None:
        slot, ring = self._slot, self._staging_ring
        assert slot is not None
        slot.publish()
        slot.receive()
        nbytes = self._rows * self._weight.row_bytes
        rows = ring.matrix(slot, self._rows, nbytes, self._weight.storage_dtype)
        with ring.gpu.span("product", nbytes):
            self._multiply(rows, self._first_row)
        ring.release(slot)
        self._slot, self._rows = None, 0
