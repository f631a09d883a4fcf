"""The two parts of a split product that take their rows from RAM, block by block."""

import time

import torch

from offload.base import tracing
from offload.base.native import tensor_at
from offload.devices.interface import Event, Lane
from offload.hybrid.routes import Stored
from offload.kernels.device_matmul import DeviceProduct
from offload.kernels.isa import Level
from offload.kernels.matmul import Block, Matrix, NativeProduct, ReferenceProduct, start_product
from offload.kernels.neurons import NeuronProduct, Neurons
from offload.memory.gpu.exchange import Exchange
from offload.memory.gpu.staging_ring import Slot, Uplink
from offload.memory.residency import Residency


class CpuShare:
    """Asks for the input at once, and waits for it only when the GPU has been given its work."""

    def __init__(
        self,
        level: Level,
        exchange: Exchange,
        x: torch.Tensor,
        matrix: Matrix | Neurons,
        split: int,
    ) -> None:
        self._level, self._exchange, self._matrix, self._split = level, exchange, matrix, split
        self._x = x if x.is_cpu else exchange.fetch(x)
        self._product: NativeProduct | ReferenceProduct | NeuronProduct | None = None
        self.seconds = 0.0

    def multiply(self, blocks: list[Block]) -> None:
        if self._product is None:
            self._exchange.wait()
            self._product = self._start(self._x.reshape(-1, self._matrix.inputs))
        start = time.perf_counter()
        self._product.multiply(blocks)
        self.seconds += tracing.since(start, "product")

    def result(self) -> torch.Tensor:
        assert self._product is not None
        return self._product.result()

    def _start(self, x: torch.Tensor) -> NativeProduct | ReferenceProduct | NeuronProduct:
        if isinstance(self._matrix, Neurons):
            return NeuronProduct(self._level, x, self._matrix, self._split)
        encoding, inputs, outputs, transposed = self._matrix
        if transposed:
            x, inputs = x[:, self._split :], inputs - self._split
        else:
            outputs -= self._split
        return start_product(self._level, x, Matrix(encoding, inputs, outputs, transposed), None)


class Feed:
    """Sends rows to the GPU as the drive delivers them, and multiplies each full slot."""

    def __init__(
        self,
        uplink: Uplink,
        residency: Residency,
        product: DeviceProduct,
        weight: Stored,
        end_row: int,
    ) -> None:
        self._uplink, self._is_pinned = uplink, residency.is_pinned
        self._multiply, self._weight, self._end_row = product.multiply, weight, end_row
        self._slot: Slot | None = None
        self._first_row = self._rows = 0

    def send(self, blocks: list[Block]) -> Event:
        """The blocks may be overwritten after the event."""
        uplink, row_bytes = self._uplink, self._weight.row_bytes
        for address, first, rows in blocks:
            if (self._rows + rows) * row_bytes > uplink.shape.slot_bytes:
                self._flush()
            if self._slot is None:
                self._slot, self._first_row = uplink.claim(), first
            source = tensor_at(address, rows * row_bytes)
            uplink.copy(self._slot, self._rows * row_bytes, source, self._is_pinned(address))
            self._rows += rows
        copied = uplink.gpu.mark(Lane.COPY)
        if self._first_row + self._rows == self._end_row:
            self._flush()
        return copied

    def _flush(self) -> None:
        slot, rows, weight = self._slot, self._rows, self._weight
        assert slot is not None
        self._uplink.publish(slot)
        with self._uplink.gpu.span("product", length := rows * weight.row_bytes):
            self._multiply(slot.matrix(rows, length, weight.carrier), self._first_row)
        self._uplink.release(slot)
        self._slot, self._rows = None, 0
