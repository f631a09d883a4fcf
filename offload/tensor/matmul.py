"""Multiplies by a loaded model's weights: on the CPU, split with a GPU, or as experts."""

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from offload.activations.budget import ActivationBudget
from offload.base import tracing
from offload.experts.layer import ExpertLayer, Steps
from offload.experts.runner import ExpertRunner, Lookahead
from offload.hybrid.paged_matmul import is_in_backward
from offload.hybrid.split import Splitter
from offload.kernels.cuda.training.experts import LayerPass
from offload.kernels.isa import Isa
from offload.kernels.matmul import Block, Matrix, start_matmul
from offload.kernels.mixture_training import TrainingWork
from offload.kernels.neurons import NativeBlock, Part
from offload.memory.cyclic import CyclicStream, Span
from offload.memory.governor import Governor
from offload.memory.gpu.exchange import Exchange
from offload.memory.paging.saved_activations import SavedActivations
from offload.tensor.weight import Weight


class WeightMatmul:
    """Claims each matmul's activations, and runs it under the governor's lock."""

    def __init__(
        self,
        isa: Isa,
        governor: Governor,
        stream: CyclicStream,
        activation_budget: ActivationBudget,
        splitter: Splitter | None,
        experts: ExpertRunner | None,
    ) -> None:
        self._isa, self._governor, self._activation_budget = isa, governor, activation_budget
        self.stream, self._splitter, self._experts = stream, splitter, experts
        self._unscheduled: Callable[..., torch.Tensor] = operator.call
        if splitter:
            self._unscheduled = splitter.run_unscheduled
        self._saved: SavedActivations | None = None
        self._saved_experts: SavedActivations | None = None
        self._cpu_bytes, self._cpu_seconds = 0, 0.0
        self.attention_seconds = 0.0  # spent in fused steps on the CPU

    @property
    def cpu_work(self) -> tuple[int, float]:
        """The bytes of dense weights that the CPU has multiplied, and the seconds that it took."""
        if self._splitter:
            return self._splitter.cpu_bytes, self._splitter.cpu_seconds
        return self._cpu_bytes, self._cpu_seconds

    @property
    def uses_gpu(self) -> bool:
        return self._splitter is not None

    @property
    def exchange(self) -> Exchange | None:
        return self._splitter.exchange if self._splitter else None

    @property
    def lookahead_depth(self) -> int:
        """For how many later layers it pays to predict the experts."""
        return self._experts.depth if self._experts else 0

    def is_one_expert(self, span: Span) -> bool:
        return self._experts is not None and self._experts.knows(span)

    def multiply(
        self, x: torch.Tensor, weight: Weight, span: Span, matrix: Matrix, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns x times the matrix that is stored in this span of the weight, plus the bias."""
        fits_gpu = self._activation_budget.claim_matmul(x, matrix, weight.is_head)
        run = self._governor.run
        if weight.holds_experts:
            assert self._experts
            out = run(
                self._unscheduled, self._experts.traced, self._experts.multiply, x, span, matrix
            )
            return out if bias is None else out.add_(bias)
        # A frozen weight has three places in the order of use, since a different weight follows it
        # in each: the forward pass, the recomputation and the backward pass.
        if is_in_backward():
            stop = span.first_row + span.length // weight.row_bytes
            span = weight.span(span.first_row, stop, turn=1 + matrix.transposed)
        if self._splitter:
            return run(self._splitter.multiply, x, weight, span, matrix, bias, fits_gpu)
        matmul = start_matmul(self._isa, x, matrix, bias)
        run(self._on_cpu, matmul.multiply, span)
        return matmul.result()

    def multiply_neurons(
        self,
        x: torch.Tensor,
        start: Callable[[torch.Tensor], NativeBlock],
        rows: dict[Part, tuple[Weight, Span]],
    ) -> torch.Tensor | None:
        """Runs a feed-forward block that skips neurons on the CPU, unless a GPU has a share."""
        if self._splitter:
            return self._governor.run(self._splitter.multiply_neurons, x, start, rows)
        block = start(x)
        for part, (_, span) in rows.items():
            self._governor.run(self._on_cpu, partial(block.multiply, part), span)
        return block.result()

    def run_experts(
        self,
        layer: ExpertLayer,
        steps: Steps,
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        lookahead: Lookahead,
    ) -> torch.Tensor:
        """Returns each token's weighted sum over its `chosen` experts."""
        assert self._experts
        cpu_tokens = self.claim_experts(layer, x)
        gpu = self._experts.gpu
        traced = partial(self._unscheduled, self._experts.traced, self._experts.run, layer, steps)
        run: Callable[..., torch.Tensor] = partial(self._governor.run, traced)
        if cpu_tokens == len(x) or (gpu and gpu.vram.slots.count):
            return run(x, chosen, weights, lookahead, cpu_tokens == len(x))
        parts = zip(*(each.split(cpu_tokens) for each in (x, chosen, weights)), strict=True)
        return torch.cat([run(*part, (), True, n * cpu_tokens) for n, part in enumerate(parts)])

    def claim_experts(self, layer: ExpertLayer, x: torch.Tensor) -> int:
        """Claims a layer's activations, and returns for how many tokens the CPU has room."""
        assert layer.shape is not None
        return self._activation_budget.claim_experts(x, layer.shape.up)

    def can_train_experts(self, layer: ExpertLayer, x: torch.Tensor) -> bool:
        return self._experts is not None and self._experts.can_train(layer, x)

    def train_experts(self, layer: ExpertLayer, work: TrainingWork) -> None:
        """Runs frozen experts forward or backward. `claim_experts` comes first."""
        assert self._experts
        self._governor.run(self._experts.traced, self._experts.train, layer, work)

    def claim_cpu_share(self, layer: ExpertLayer, x: torch.Tensor) -> int:
        """Claims a layer's activations on the GPU, and returns the RAM that the CPU's part has."""
        assert layer.shape is not None
        up, footprint = layer.shape.up, self._activation_budget.footprint
        return footprint.matmul(self.claim_experts(layer, x), up.inputs, up.outputs, x.itemsize)

    def train_experts_on_gpu(
        self, layer: ExpertLayer, chosen: torch.Tensor, work: LayerPass, cpu_bytes: int
    ) -> None:
        """Runs frozen experts forward or backward. `claim_cpu_share` comes first."""
        assert self._experts
        assert self._experts.gpu_training
        run = self._experts.gpu_training.run
        self._governor.run(self._experts.traced, run, layer, chosen, work, cpu_bytes)

    def count_fused(self, nbytes: int, seconds: float, attention_seconds: float) -> None:
        """Counts a fused step's matmuls, which ran without this class."""
        self._cpu_bytes += nbytes
        self._cpu_seconds += seconds
        self.attention_seconds += attention_seconds

    @contextmanager
    def saving_in(
        self, saved: SavedActivations | None, for_experts: SavedActivations | None = None
    ) -> Iterator[None]:
        """Within it, `run_or_restore` saves results the first time, and restores them later.
        Frozen experts' results are worth more, and may be saved when the others are not."""
        outer = self._saved, self._saved_experts
        try:
            self._saved, self._saved_experts = saved, for_experts or saved
            yield
        finally:
            self._saved, self._saved_experts = outer
            for each in filter(None, (saved, for_experts)):
                each.rewind()

    def run_or_restore_experts(
        self, run: Callable[[], Sequence[torch.Tensor]]
    ) -> Sequence[torch.Tensor]:
        return self._saved_experts.results(run) if self._saved_experts else run()

    def run_or_restore(self, multiply: Callable[..., torch.Tensor], *args: object) -> torch.Tensor:
        if self._saved is None:
            return multiply(*args)
        self._activation_budget.trim_heap_if_due()
        return self._saved.matmul(partial(multiply, *args))

    def _on_cpu(self, multiply: Callable[[list[Block]], None], span: Span) -> None:
        def consume(blocks: list[Block]) -> None:
            start = time.perf_counter()
            multiply(blocks)
            self._cpu_seconds += tracing.since(start, "product")

        self.stream.read(span, consume)
        self._cpu_bytes += span.length
