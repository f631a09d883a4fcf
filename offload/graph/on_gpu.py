"""Runs a recording on a GPU. Each stretch between the host's steps is replayed as one graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from offload.base.errors import one_line
from offload.base.notices import say_once
from offload.devices import self_test
from offload.devices.registry import is_out_of_memory
from offload.graph.executor import Cursors, Executor
from offload.graph.gpu_attention import CacheSlots
from offload.graph.steps import Along, Append, Attend, Call, Map, Matmul, Recording, Step
from offload.hybrid.split import Splitter
from offload.kernels.device_matmul import can_capture, multiply_into
from offload.kernels.matmul import Matrix
from offload.memory.cyclic import Span
from offload.memory.governor import Governor
from offload.memory.gpu.vram import VramTier
from offload.memory.self_tests import GRAPHS
from offload.tensor.offloaded import OffloadedTensor

Launch = Callable[[], object]

_LEAST_CAPTURED = 3  # Fewer steps are launched as quickly one by one.
_TAKE_A_NUMBER_LAST = {"add", "sub", "mul", "div", "pow", "eq", "ne", "lt", "le", "gt", "ge"}
_NOT_IN_TORCH: dict[str, Any] = {
    "silu": torch.ops.aten.silu.out,
    "softplus": torch.ops.aten.softplus.out,
    "gelu": torch.ops.aten.gelu.out,
    "gelu_tanh": partial(torch.ops.aten.gelu.out, approximate="tanh"),
}


@dataclass
class CaptureStatus:
    """Whether a model's executors still capture GPU graphs."""

    failure: str | None = None  # why they have stopped

    def note(self, failure: str | None) -> None:
        self.failure = failure


@dataclass
class _Stretch:
    steps: list[Step]
    spans: list[Span]  # the weights that it multiplies
    uses_cache: bool
    has_states: bool
    is_tried: bool = False
    replay: Launch | None = None


class GpuExecutor(Executor):
    """Captures and replays graphs. It holds no view of a weight or of the cache, which could then
    not be freed. A graph holds only their addresses, and is dropped when they move."""

    def __init__(
        self,
        recording: Recording,
        arena: Tensor,
        governor: Governor,
        splitter: Splitter,
        tier: VramTier,
        status: CaptureStatus,
    ) -> None:
        super().__init__(recording, arena, governor)
        self._splitter, self._tier, self._status = splitter, tier, status
        self.slots = CacheSlots(recording, self.attends, self.operand)
        self._launches: dict[Step, Launch] = {}
        self._stretches: dict[int, _Stretch] = {}  # by their first steps
        self._version: int | None = None
        self._moves = 0  # for how many calls in a row the cache has moved
        status.note(status.failure or self_test.failure_of(self._tier.gpu, GRAPHS))

    @property
    def graphs(self) -> int:
        return sum(stretch.replay is not None for stretch in self._stretches.values())

    def point_at(self, layers: Any, cursors: Cursors, leaves: list[Any]) -> bool:
        has_moved = self.slots.have_moved(layers, cursors)
        self._moves = self._moves + 1 if has_moved and self._has_weights else 0
        if has_moved:
            self._release_slots()
        self.slots.fill(layers, cursors, leaves)
        return True

    def release_cache(self) -> None:
        super().release_cache()
        self._release_slots()

    def _release_slots(self) -> None:
        self._stretches = {n: each for n, each in self._stretches.items() if not each.uses_cache}
        self.slots.release()

    def advance(self, place: int) -> int:
        version = self._tier.version if self._has_weights else None
        if self._version != version:
            self._stretches, self._version = {}, version
        while True:
            if (stretch := self._stretches.get(place)) is None:
                stretch = self._stretches[place] = self._find_stretch(place)
            if not stretch.steps:
                return place
            self._run_stretch(stretch)
            place += len(stretch.steps)

    def _run_stretch(self, stretch: _Stretch) -> None:
        with self._tier.gpu.span("fused steps"):
            if stretch.replay:
                stretch.replay()
            elif stretch.is_tried or not self._may_capture(stretch):
                self._launch(stretch)
            else:
                self._capture(stretch)
        self._splitter.note_fused(stretch.spans, 1 if stretch.replay else len(stretch.spans))

    def _find_stretch(self, first: int) -> _Stretch:
        """Steps on the cache's states make stretches of their own, which are never captured: a
        capture is checked by running it twice, and states move more often than pages do."""
        steps, spans, has_states = list[Step](), [], False
        for step in self.recording.steps[first:]:
            if steps and bool(step.states) != has_states:
                break
            has_states = bool(step.states)
            if isinstance(step, Call):
                if not (self._has_weights and type(step) is Matmul and self._can_capture(step)):
                    break
                if isinstance(step.weight, OffloadedTensor) and (operand := step.weight.operand()):
                    spans.append(operand.span)
            steps.append(step)
        uses_cache = any(type(step) in (Append, Attend) for step in steps)
        return _Stretch(steps, spans, uses_cache, has_states)

    def _operands(self, step: Matmul) -> tuple[Tensor, Tensor, Tensor, Matrix] | None:
        """Returns the first arguments of `multiply_into`, if all of the weight is in VRAM."""
        x, out, weight = self.operand(step.ins[0]), self.tensor(step.outs[0]), step.weight
        x, out = x.view(-1, x.shape[-1]), out.view(-1, out.shape[-1])
        if not isinstance(weight, OffloadedTensor):
            return out, x, weight, Matrix(weight.dtype, x.shape[1], out.shape[1], False)
        operand = weight.operand()
        stored = self._splitter.whole_in_vram(*operand[:2]) if operand else None
        return (out, x, stored, operand.matrix) if operand and stored is not None else None

    def _can_capture(self, step: Matmul) -> bool:
        operands = self._operands(step)
        return operands is not None and can_capture(operands[1], operands[3])

    def _multiply(self, step: Matmul) -> None:
        operands = self._operands(step)
        assert operands
        multiply_into(*operands, self._splitter.get_scratch)
        if (bias := self.operand(step.ins[1])) is not None:
            operands[0].add_(bias)

    def _launch(self, stretch: _Stretch) -> None:
        for step in stretch.steps:
            if type(step) is Append:
                self.slots.append(step)
            elif type(step) is Attend:
                self.slots.attend(step)
            elif type(step) is Matmul:
                self._multiply(step)
            elif stretch.has_states:
                self._launch_for(step)()
            else:
                if step not in self._launches:
                    self._launches[step] = self._launch_for(step)
                self._launches[step]()

    def _launch_for(self, step: Step) -> Launch:
        """Returns torch's kernel for a small step. It writes to the arena, allocating nothing."""
        outs, ins = [*map(self.tensor, step.outs)], [*map(self.operand, step.ins)]
        if type(step) is Map:
            return _map(step.function, outs[0], ins)
        assert type(step) is Along
        return _along(step.kind, outs, ins)

    def _may_capture(self, stretch: _Stretch) -> bool:
        is_worth_it = self._has_weights and len(stretch.steps) >= _LEAST_CAPTURED
        # While several caches take turns, a graph would never be replayed.
        is_worth_it &= not (stretch.uses_cache and self._moves > 1)
        return is_worth_it and not stretch.has_states and self._status.failure is None

    def _capture(self, stretch: _Stretch) -> None:
        """Runs the stretch one launch at a time, and then again as a graph from the same state."""
        arena, stretch.is_tried = self.arena[: self.recording.arena_bytes], True
        before = arena.clone()
        self._launch(stretch)
        expected = arena.clone()
        try:
            replay = self._tier.gpu.capture(partial(self._launch, stretch))
            arena.copy_(before)
            replay()
            if not torch.equal(arena, expected):
                raise RuntimeError("a replay gave other values")
            stretch.replay = replay
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            reason = one_line(error)
            self._status.note(reason)
            say_once(f"Decoding goes on without CUDA graphs, which is slower: {reason}")
            arena.copy_(before)
            self._launch(stretch)


def _map(function: str, out: Tensor, ins: list[Any]) -> Launch:
    if function == "copy":
        return partial(out.copy_ if torch.is_tensor(ins[0]) else out.fill_, ins[0])
    for place, each in enumerate(ins):
        if not (torch.is_tensor(each) or (place and function in _TAKE_A_NUMBER_LAST)):
            with torch.inference_mode(False):
                ins[place] = out.new_full((), each).expand(out.shape)
    return partial(_NOT_IN_TORCH.get(function) or getattr(torch, function), *ins, out=out)


def _along(kind: str, outs: list[Tensor], ins: list[Tensor]) -> Launch:
    out, x = outs[0], ins[0]
    match kind:
        case "sum" | "mean":
            return partial(getattr(torch, kind), x, -1, keepdim=True, dtype=out.dtype, out=out)
        case "amax":
            return partial(torch.amax, x, -1, keepdim=True, out=out)
        case "softmax":
            return partial(torch._softmax, x, -1, x.dtype is not out.dtype, out=out)
        case "gather":
            return partial(torch.gather, x, -1, ins[1], out=out)
        case "scatter":
            return partial(out.scatter_, -1, *ins)
    return partial(torch.topk, x, out.shape[-1], sorted=kind == "topk", out=tuple(outs))
