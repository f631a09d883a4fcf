"""A feed-forward block whose stored rows are its neurons: gate row, up row, and down column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from offload.base import native
from offload.devices.registry import gpu_of
from offload.formats.native_table import format_number, has_kernel
from offload.kernels import on_device
from offload.kernels.device_matmul import DeviceMatmul, Scratch
from offload.kernels.gate import Gate
from offload.kernels.isa import Isa
from offload.kernels.matmul import Block, Matrix

_NEURONS_AT_ONCE = 1024  # in torch on the GPU, which bounds its temporaries


class Neurons(NamedTuple):
    """Describes such a block. As with a transposed `Matrix`, its rows add up to the result."""

    encoding: torch.dtype
    hidden: int
    width: int
    gate: Gate
    bias: Tensor | None = None  # float32 [gate and up, width], in RAM
    mask: Tensor | None = None  # bool [tokens, width], in RAM: the neurons that count

    @property
    def transposed(self) -> bool:
        return True

    @property
    def inputs(self) -> int:
        return self.hidden

    @property
    def outputs(self) -> int:
        return self.hidden

    @property
    def row_length(self) -> int:
        return (3 if self.gate.has_up else 2) * self.hidden


class NeuronMatmul:
    """Runs any of a block's neurons on the CPU. Rows are numbered from the neuron `first`."""

    def __init__(
        self, isa: Isa, x: Tensor, neurons: Neurons, first: int = 0, notes_activations: bool = False
    ) -> None:
        self._isa, self._neurons, self._first = isa, neurons, first
        self._shape, self._dtype = x.shape, x.dtype
        self._is_native = isa.index is not None and has_kernel(x.dtype)
        self._x = x.reshape(-1, neurons.hidden).contiguous()
        wide = torch.promote_types(x.dtype, torch.float32)
        self._sums = torch.zeros_like(self._x, dtype=wide)
        shape = (len(self._x), neurons.width)
        self.activations = self._sums.new_zeros(shape) if notes_activations else None

    def multiply(self, blocks: Sequence[Block] | NDArray[numpy.int64]) -> None:
        table = numpy.array(blocks, numpy.int64).reshape(-1, 3)
        table[:, 1] += self._first
        if not self._is_native:
            return self._multiply_in_torch(table.tolist())
        neurons, x = self._neurons, self._x
        assert self._isa.index is not None
        optional = (neurons.bias, neurons.mask, self.activations)
        bias, mask, activations = (0 if each is None else each.data_ptr() for each in optional)
        shape = neurons.hidden, neurons.width, format_number(neurons.encoding)
        return native.core.run_neurons(
            self._isa.index,
            torch.get_num_threads(),
            native.core.Neurons(*shape, native.core.Gate(*neurons.gate), bias),
            *(x.data_ptr(), format_number(x.dtype), len(x)),
            *(mask, activations, self._sums.data_ptr(), table.ctypes.data, len(table)),
        )

    def result(self) -> Tensor:
        return self._sums.view(self._shape).to(self._dtype)

    def _multiply_in_torch(self, blocks: list[list[int]]) -> None:
        neurons, x = self._neurons, self._x.to(self._sums.dtype)
        nbytes = neurons.row_length * neurons.encoding.itemsize
        for address, first, count in blocks:
            stored = native.tensor_at(address, count * nbytes)
            for index, rows in enumerate(stored.view(neurons.encoding).view(count, -1).split(64)):
                start = first + 64 * index
                _add_rows(self._sums, x, rows.to(x.dtype), neurons, start, self.activations)


class DeviceNeurons(DeviceMatmul):
    """Runs a block's neurons on the GPU."""

    def __init__(self, x: Tensor, neurons: Neurons, scratch: Scratch) -> None:
        matrix = Matrix(neurons.encoding, neurons.hidden, neurons.hidden, transposed=True)
        super().__init__(x, matrix, 0, scratch)
        self._row_length = neurons.row_length
        bias, mask = (None if e is None else e.to(x.device) for e in (neurons.bias, neurons.mask))
        self._neurons = neurons._replace(bias=bias, mask=mask)

    def gather(self, rows: Tensor, mask: Tensor) -> None:
        """Runs the first neurons under a mask on the GPU. Triton loads only those in the mask."""
        self._neurons = neurons = self._neurons._replace(mask=mask)
        gpu, kernels = gpu_of(rows.device), on_device.triton_for_neurons(rows.device)
        if not (gpu and kernels) or len(self._x) > 1 or self._x.dtype is torch.float64:
            return self.multiply(rows, 0)
        try:
            with gpu.as_current():
                values = kernels.dots(rows, self._x, mask)
                if neurons.bias is not None:
                    values += neurons.bias[:, : len(rows)]
                activated = neurons.gate.apply(values.view(1, -1)) * mask[:, : len(rows)]
                sums = kernels.weighted_sum(rows, activated, neurons.hidden)
        except Exception as error:
            on_device.give_up(rows.device, error)
            return self.multiply(rows, 0)
        self.out += sums
        self.launches += 2
        return None

    def _multiply(self, block: Tensor, first_row: int) -> None:
        for start in range(0, len(block), _NEURONS_AT_ONCE):
            rows = block[start : start + _NEURONS_AT_ONCE]
            _add_rows(self.out, self._x, rows, self._neurons, first_row + start)
            self.launches += 3 if self._neurons.gate.has_up else 2


def _add_rows(
    sums: Tensor,
    x: Tensor,
    rows: Tensor,
    neurons: Neurons,
    first: int,
    activations: Tensor | None = None,
) -> None:
    *inputs, down = rows.split(neurons.hidden, dim=1)
    taken = slice(first, first + len(rows))
    values = torch.cat([torch.mm(x, part.t()) for part in inputs], dim=1)
    if neurons.bias is not None:
        values += neurons.bias[:, taken].reshape(-1)
    activated = neurons.gate.apply(values)
    if activations is not None:
        activations[:, taken] = activated
    if neurons.mask is not None:
        activated *= neurons.mask[:, taken]
    sums += torch.mm(activated, down)
