"""Fuses the largest blocks that it can: the whole model, else its layers, else their parts."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from offload.activations.context import context_limit, position_limit
from offload.activations.footprint import Call
from offload.devices.interface import CPU
from offload.engine.stats import FusionStats
from offload.graph.block import Block
from offload.graph.dry_run import Forward
from offload.graph.executor import Executor
from offload.graph.on_cpu import CpuExecutor
from offload.graph.on_gpu import GpuExecutor
from offload.graph.steps import Foreign, Recording
from offload.integrations.hooks import has_global_hooks
from offload.integrations.keywords import OUTPUTS
from offload.kernels.matmul import MATRIX_UNIT_TOKENS
from offload.layers.attention import OwnAttention
from offload.tensor.store import Store

MOST_SEQUENCES = MATRIX_UNIT_TOKENS - 1  # more share the cost of Python among them

_ATTRIBUTE = "_offload_fuser"
_NOT_YET = "no token has been decoded yet"
_FARTHEST_POSITION = 2**15


class Fusers:
    """Each copy of a model keeps its own. They are not kept here, where a copy could not go."""

    def __init__(self, store: Store, is_on_gpu: bool) -> None:
        self._store, self._is_on_gpu = store, is_on_gpu
        self._all = weakref.WeakSet[Fuser]()
        self._latest: Callable[[], Fuser | None] = lambda: None

    def of(self, model: Any) -> "Fuser | None":
        if not self._store.fuses:
            return None
        if (fuser := vars(model).get(_ATTRIBUTE)) is None or fuser.model is not model:
            fuser = vars(model)[_ATTRIBUTE] = Fuser(model, self._store, self._is_on_gpu)
            self._all.add(fuser)
        self._latest = weakref.ref(fuser)
        return fuser

    def stats(self) -> FusionStats:
        if fuser := self._latest():
            return fuser.stats()
        return FusionStats((), {"the model": _NOT_YET if self._store.fuses else "fuse is off"})

    def close(self) -> None:
        for fuser in self._all:
            fuser.release(keeps_small=False)


class Fuser:
    """Of one model. It changes nothing in it but for the length of a pass."""

    def __init__(self, model: Any, store: Store, is_on_gpu: bool) -> None:
        self.store, self.model = store, model
        self.device = store.gpu_device if is_on_gpu and store.gpu_device else CPU
        self.attention = OwnAttention(model, store.isa, store.activation_budget)
        self.positions = min(
            filter(None, (position_limit(model), context_limit(model.config), _FARTHEST_POSITION))
        )
        self.blocks: dict[torch.nn.Module, Block] = {}
        self.turn = 0  # rises with each call that the user makes, and each weight that changes
        self.batch = self.steps = 0
        self.is_busy = False  # so that a module which a step or a rehearsal calls runs as it is
        self._root = Block(self, model)
        self._arena: torch.Tensor | None = None
        self._obstacle: str | None = _NOT_YET
        self._attention_obstacle: str | None = None
        self._is_step = False

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None  # a copy of the model makes its own

    def around_pass(self, given: dict[str, Any], call: Call, turn: int) -> Any:
        """A context in which the model's attention is ours, if it can be."""
        obstacle = _call_obstacle(self.model, given, OUTPUTS)
        self._is_step = call.is_step
        if not self._is_step or call.batch != self.batch:
            self.release()
        if self._is_step:
            is_large = call.batch > MOST_SEQUENCES
            self._obstacle = f"it has over {MOST_SEQUENCES} sequences" if is_large else obstacle
            self.batch, self.turn, self.is_busy = call.batch, turn + self.store.changes, False
            self.steps += 1
        obstacle = obstacle and _call_obstacle(self.model, given, OUTPUTS[:1])
        self._attention_obstacle = obstacle or self.attention.obstacle()
        return nullcontext() if self._attention_obstacle else self.attention.chosen()

    @property
    def tiles_attention(self) -> bool:
        return not (self._attention_obstacle or self.attention.has_failed)

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Within `around_pass`. Only a pass over one more token of each sequence is fused."""
        if self._is_step and not self._obstacle:
            return self._root.call(forward, args, kwargs)
        return forward(*args, **kwargs)

    def make_executor(self, recording: Recording) -> Executor:
        if self._arena is None or len(self._arena) < recording.arena_bytes:
            with torch.inference_mode(False):
                size = max(recording.arena_bytes, 1)
                self._arena = torch.zeros(size, dtype=torch.uint8, device=self.device)
        kind = CpuExecutor if self.device == CPU else GpuExecutor
        return kind(recording, self.store, self._arena)

    def release(self, keeps_small: bool = True) -> None:
        """Gives back what a step's claim has covered, before a pass of another kind."""
        if self.batch > 1 or not keeps_small:
            self._arena = None
        for block in (self._root, *self.blocks.values()):
            if self._arena is None:
                block.executors.clear()
            for executor in block.executors.values():
                executor.rest()

    def stats(self) -> FusionStats:
        names = {module: path for path, module in self.model.named_modules()}
        names[self.model] = type(self.model).__name__
        fused, unfused, foreign, graphs = [], {}, set[str](), 0
        if self._obstacle:
            unfused[names[self.model]] = self._obstacle
        for block in () if self._obstacle else (self._root, *self.blocks.values()):
            if block.step == self.steps and (name := names.get(block.module)):
                if block.obstacle:
                    unfused[name] = block.obstacle
                elif recording := block.latest:
                    fused.append(name)
                    foreign |= {step.name for step in recording.steps if type(step) is Foreign}
                    graphs += sum(getattr(each, "graphs", 0) for each in block.executors.values())
        attention = self._attention_obstacle or (
            "it does more than offload's" if self.attention.has_failed else None
        )
        unfused |= {"attention": attention} if attention else {}
        unfused |= {"CUDA graphs": why} if (why := self.store.graphs_failure) else {}
        return FusionStats(tuple(fused), unfused, tuple(sorted(foreign)), graphs)


def _call_obstacle(model: Any, given: dict[str, Any], outputs: tuple[str, ...]) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are on"
    if torch._C._is_any_autocast_enabled():
        return "autocast is on"
    if has_global_hooks() or torch.compiler.is_compiling():
        return "torch's operations are being watched"
    settings = vars(model.config)
    for name in outputs:
        value = given.get(name)
        if settings.get(name, settings.get(f"_{name}")) if value is None else value:
            return f"{name} is set"
    return None
