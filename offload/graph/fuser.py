"""Fuses the largest blocks that it can: the whole model, else its layers, else their parts."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from offload.activations.footprint import Call
from offload.graph.block import Block
from offload.graph.chains import ChainRunner
from offload.graph.cpu_packs import Member
from offload.graph.packs import PackRunner
from offload.graph.prompts import PromptRunner
from offload.graph.state import FusionState, Target
from offload.graph.stats import FusionStats
from offload.graph.steps import TorchOp
from offload.integrations.hooks import has_global_hooks
from offload.integrations.keywords import OUTPUTS, first_asked
from offload.integrations.patching import Forward
from offload.kernels.matmul import MATRIX_UNIT_TOKENS
from offload.kv_cache.deferral import Deferred
from offload.layers.adapters import adapters_of

MOST_SEQUENCES = MATRIX_UNIT_TOKENS - 1  # A larger batch spreads Python's cost well enough.

_ATTRIBUTE = "_offload_fuser"
_NOT_YET = "no token has been decoded yet"


class Fusers:
    """Finds the fuser of a model or of a copy of it. Each is kept on its own model."""

    def __init__(self, target: Target, is_on: bool) -> None:
        self.target, self.is_on = target, is_on
        self._all = weakref.WeakSet[Fuser]()
        self._latest: Callable[[], Fuser | None] = lambda: None

    def of(self, model: Any) -> "Fuser | None":
        if not self.is_on:
            return None
        if (fuser := vars(model).get(_ATTRIBUTE)) is None or fuser.model is not model:
            fuser = vars(model)[_ATTRIBUTE] = Fuser(model, self.target)
            fuser.attention.register()
            self._all.add(fuser)
        self._latest = weakref.ref(fuser)
        return fuser

    def stats(self) -> FusionStats:
        if fuser := self._latest():
            return fuser.stats()
        return FusionStats((), {"the model": _NOT_YET if self.is_on else "fuse is off"})

    def close(self) -> None:
        for fuser in self._all:
            fuser.release(keeps_small=False)
        if self.target.gpu:
            self.target.gpu.close()


class Fuser:
    """Fuses one model's decoding steps. It changes the model only for the length of a pass."""

    def __init__(self, model: Any, target: Target) -> None:
        self._state = FusionState(model, target)
        self.model, self.attention = model, self._state.attention
        self._blocks: dict[torch.nn.Module, Block] = {}
        self._root = Block(model, self._state, self._blocks)
        self._prompts = target.gpu and PromptRunner(self._root, self._state, target.gpu)
        self._chains = ChainRunner(self._root, self._state)
        self._packs = PackRunner(self._root, self._state)
        self._obstacle: str | None = _NOT_YET
        self._attention_obstacle: str | None = None
        self._is_step = self._may_fuse_prompt = False

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None  # a copy of the model makes its own

    def around_pass(self, given: dict[str, Any], call: Call, epoch: int) -> Any:
        """Returns the pass's context, in which the model's attention is ours if it can be."""
        obstacle = _call_obstacle(self.model, given, OUTPUTS)
        if not obstacle and (adapters := adapters_of(self.model)):
            obstacle = adapters.obstacle
        self._is_step = call.is_step
        self.attention.indexing.begin_pass(call.past + call.length)
        if not self._is_step or call.batch != self._state.batch:
            self.release()
        if self._is_step:
            is_large = call.batch > MOST_SEQUENCES
            self._obstacle = f"it has over {MOST_SEQUENCES} sequences" if is_large else obstacle
        self._may_fuse_prompt = call.batch == 1 and not obstacle
        if self._is_step or self._may_fuse_prompt:
            self._state.begin_pass(call.batch, epoch, self._is_step)
        if obstacle:  # Of the extra outputs, only attention weights rule our attention out.
            obstacle = _call_obstacle(self.model, given, OUTPUTS[:1])
        self._attention_obstacle = obstacle or self.attention.obstacle()
        return nullcontext() if self._attention_obstacle else self.attention.chosen()

    @property
    def tiles_attention(self) -> bool:
        return not (self._attention_obstacle or self.attention.has_failed)

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the pass within `around_pass`. A decoding step is fused."""
        if self._is_step and not self._obstacle:
            return self._root.call(forward, args, kwargs)
        return forward(*args, **kwargs)

    def repeat_step(self, given: dict[str, Any], only_caches: bool) -> tuple[Any] | None:
        """Runs a step on the CPU outside any pass, as `Block.repeat` does. This is for a model that
        no user can reach. The caller has the model to itself, and has claimed the memory."""
        if self._obstacle or self._state.target.gpu or _call_obstacle(self.model, given, ()):
            return None
        return self._root.repeat(given, only_caches)

    def run_prompt(self, forward: Forward, /, **given: Any) -> Any:
        """Runs a chunk of a prompt within `around_pass`, as `PromptRunner.run` takes it."""
        if self._prompts and self._may_fuse_prompt and self.tiles_attention:
            return self._prompts.run(forward, given)
        return forward(**given)

    def run_chain(
        self, forward: Forward, given: dict[str, Any], deferred: Deferred
    ) -> tuple[Any] | None:
        """Runs draft tokens within `around_pass`, as `ChainRunner.run` does."""
        is_fusable = self._may_fuse_prompt and self.tiles_attention
        return self._chains.run(forward, given, deferred) if is_fusable else None

    def run_pack(
        self, forward: Forward, given: dict[str, Any], members: Sequence[Member]
    ) -> tuple[Any] | None:
        """Runs a packed batch that only decodes within `around_pass`, as `PackRunner.run` does."""
        if not (self._may_fuse_prompt and self.tiles_attention):
            return None
        if result := self._packs.run(forward, given, members):
            self._obstacle = None
        return result

    def release_packs(self) -> bool:
        """Gives back the claim that packed batches keep, and returns whether there was one."""
        return self._packs.release()

    def release(self, keeps_small: bool = True) -> None:
        """Gives back what a step's claim has covered, before a pass of another kind."""
        if self._state.batch > 1 or not keeps_small:
            self._state.drop_arena()
            self._chains.drop_executors()
            self._packs.release()
        for block in (self._root, *self._blocks.values()):
            if self._state.arena is None:
                block.drop_executors()
            for executor in block.executors.values():
                executor.release_cache()

    def stats(self) -> FusionStats:
        names = {module: path for path, module in self.model.named_modules()}
        names[self.model] = type(self.model).__name__
        fused, unfused, in_torch, graphs = [], {}, set[str](), 0
        if self._obstacle:
            unfused[names[self.model]] = self._obstacle
        for block in () if self._obstacle else (self._root, *self._blocks.values()):
            if block.step == self._state.steps and (name := names.get(block.module)):
                if block.obstacle:
                    unfused[name] = block.obstacle
                elif recording := block.latest:
                    fused.append(name)
                    in_torch |= {step.name for step in recording.steps if type(step) is TorchOp}
                    graphs += getattr(block.executors.get(recording), "graphs", 0)
        if not self.tiles_attention:
            unfused["attention"] = self._attention_obstacle or "it does more than offload's"
        if (gpu := self._state.target.gpu) and gpu.capture_failure:
            unfused["CUDA graphs"] = gpu.capture_failure
        if self._chains.obstacle:
            unfused["draft tokens"] = self._chains.obstacle
        if self._packs.obstacle:
            unfused["the packed batch"] = self._packs.obstacle
        obstacle = self._prompts.obstacle if self._prompts else None
        return FusionStats(tuple(fused), unfused, tuple(sorted(in_torch)), graphs, obstacle)


def _call_obstacle(model: Any, given: dict[str, Any], outputs: tuple[str, ...]) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are on"
    if torch._C._is_any_autocast_enabled():
        return "autocast is on"
    if has_global_hooks() or torch.compiler.is_compiling():
        return "torch's operations are being watched"
    name = first_asked(model, given, outputs)
    return f"{name} is set" if name else None
