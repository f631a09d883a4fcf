"""The CPU's share of a layer of frozen experts in training, forward or backward."""

from collections.abc import Sequence
from typing import Any

import torch

from offload.experts.layer import Expert, ExpertLayer
from offload.experts.ram import RamCache
from offload.formats.native_table import has_kernel
from offload.kernels.isa import Isa
from offload.kernels.mixture import ExpertShape, is_native, locate
from offload.kernels.mixture_training import TrainingWork, can_train, train_expert
from offload.memory.cyclic import Span

_BIASES = 2, 3  # their places among an expert's parts


def parts_in_order(work: TrainingWork, expert: Expert) -> list[Span]:
    """Returns the parts of an expert that streams, in the order in which the work reads them."""
    assert expert.shape is not None
    first, biases = expert.shape.first_matmul, _BIASES if expert.shape.bias_dtype else ()
    matrices = (*first, 1) if work.gradient is None else (1, *first)
    return [expert.parts[place] for place in (*biases, *matrices)]


class CpuTraining:
    """Runs experts from RAM. Those that stream take the same kernels, and give the same bits."""

    def __init__(self, isa: Isa, ram: RamCache) -> None:
        self._isa, self._ram = isa, ram

    def can_run(self, layer: ExpertLayer, dtype: torch.dtype) -> bool:
        has_kernels = self._isa.index is not None and has_kernel(dtype)
        return has_kernels and all(each and can_train(each) for each in layer.shapes)

    def runs_whole(self, layer: ExpertLayer) -> bool:
        """Whether the core runs the layer by itself."""
        return all(map(self._is_fused, layer.shapes))

    def run_whole(self, work: TrainingWork) -> None:
        """Runs all the experts that were requested, each as it arrives."""
        self._run_cached(work, None)

    def run(self, work: TrainingWork, experts: Sequence[Expert]) -> None:
        """Runs these experts, which RAM has just delivered."""
        if all(self._is_fused(expert.shape) for expert in experts):
            self._run_cached(work, [expert.number for expert in experts])
            return
        for expert in experts:
            self._run_one(work, expert)

    def _is_fused(self, shape: ExpertShape | None) -> bool:
        is_cached = self._ram.native is not None and self._ram.slot_count > 0
        return is_cached and shape is not None and is_native(shape)

    def _run_cached(self, work: TrainingWork, numbers: list[int] | None) -> None:
        assert self._ram.native
        assert self._isa.index is not None
        threads = torch.get_num_threads()
        self._ram.native.train(self._isa.index, threads, work.routing.listed(), work.core, numbers)

    def _run_one(self, work: TrainingWork, expert: Expert) -> None:
        """Also serves an expert that streams, and a gate that only the model's code knows."""
        ram, shape, blocks = self._ram, expert.shape, expert.blocks(0)
        assert shape is not None
        places = _BIASES if shape.bias_dtype else ()
        biases = [ram.copy(expert, expert.parts[place]) for place in places]
        for place, bias in zip(places, biases, strict=True):
            blocks[place] = [(bias.data_ptr(), 0, 1)]

        def read(place: int, matmul: Any) -> None:
            ram.read(expert, expert.parts[place], matmul.multiply)

        train_expert(self._isa, shape, work, locate(expert.index, blocks), read)
