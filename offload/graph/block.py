"""A module that may be fused: recording it, checking it, and falling back on its parts."""

import inspect
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from offload.graph.arguments import split
from offload.graph.caching import only_caching
from offload.graph.check import Check
from offload.graph.dry_run import running_dry
from offload.graph.executor import Executor
from offload.graph.guards import Guard, find_obstacle
from offload.graph.indexer import IndexRecorder
from offload.graph.layout import lay_out
from offload.graph.state import FusionState
from offload.graph.steps import Recording, UnfusableError
from offload.integrations.hooks import has_users_forward
from offload.integrations.patching import Forward, replaced_forward, set_forward, with_forwards
from offload.kernels.attention import is_native
from offload.layers.expert_forward import call_of
from offload.layers.peft_layers import is_from_peft, transpose_frozen_factors

_KEPT_RECORDINGS = 3
_LEAST_STEPS = 4  # fewer are quicker in torch
# An attempt takes as long as many calls, so a block that keeps changing must stop making them.
_FREE_ATTEMPTS = 4
_CALLS_FOR_AN_ATTEMPT = 8


class Block:
    """A module, with a recording for each way in which it is called, or the reason for none."""

    def __init__(
        self, module: torch.nn.Module, state: FusionState, blocks: dict[torch.nn.Module, "Block"]
    ) -> None:
        """`blocks` is shared, and has the block of each submodule that has been tried."""
        self.module, self._state, self._blocks = module, state, blocks
        self._names = list(inspect.signature(type(module).forward).parameters)[1:]
        self._recordings: dict[Hashable, Recording | str] = {}
        self.executors: dict[Recording, Executor] = {}
        self._caching = weakref.WeakKeyDictionary[Recording, Executor]()  # for `repeat`
        self._guard: Guard | None = None
        self._epoch = -1
        self._children: list[Block] | None = None
        self._credit = _FREE_ATTEMPTS * _CALLS_FOR_AN_ATTEMPT
        self._postponed: Hashable = None
        self._inner: Forward | None = None
        self._wrapper = self._wrap  # always the same object, since the guard compares it
        # These three describe the latest call, for the statistics.
        self.obstacle: str | None = None
        self.latest: Recording | None = None
        self.step = -1

    def call(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Runs the module's recording, or else its own code with its parts fused."""
        state, leaves = self._state, list[Any]()
        self.step, self.obstacle, self.latest = state.steps, None, None
        try:
            state.enter_block()
            named = dict(zip(self._names, args, strict=False))
            if len(named) < len(args):
                raise UnfusableError("its arguments have no names")
            call = named, dict(sorted(kwargs.items()))
            found = self.recording_for(forward, split(call, "", leaves), leaves)
            if isinstance(found, str):
                self.obstacle = found or None
            else:
                if (executor := self.executors.get(found)) is None:
                    executor = self.executors[found] = state.make_executor(found)
                if result := executor.run(leaves):
                    self.latest = found
                    return result[0]
                self.obstacle = "its cache or its mask is not of the usual shape"
        except UnfusableError as error:
            self.obstacle = str(error)
        finally:
            state.leave_block()
        return self._call_in_parts(forward, args, kwargs)

    def repeat(self, given: dict[str, Any], only_caches: bool) -> tuple[Any] | None:
        """Runs a call that has been recorded before, and returns its result in a tuple, or else
        None. If it `only_caches` its token, that result is None."""
        leaves = list[Any]()
        try:
            found = self._recordings.get(split(({}, dict(sorted(given.items()))), "", leaves))
        except UnfusableError:
            return None
        if not (isinstance(found, Recording) and self._guard and self._guard.seems_to_hold()):
            return None
        executors = self._caching if only_caches else self.executors
        if (executor := executors.get(found)) is None:
            recording = only_caching(found) if only_caches else found
            executor = executors[found] = self._state.make_executor(recording)
        try:
            self._state.enter_block()
            return executor.run(leaves)
        finally:
            self._state.leave_block()

    def note_fused_step(self, recording: Recording) -> None:
        """Tells the statistics that a longer form of this recording has run a decoding step."""
        self._state.steps += 1
        self.step, self.obstacle, self.latest = self._state.steps, None, recording

    def drop_executors(self) -> None:
        self.executors.clear()
        self._caching.clear()

    def _review(self) -> None:
        """Drops the recordings if the module has changed. Only a new epoch checks in full."""
        guard, epoch = self._guard, self._state.epoch
        if not (guard and (guard.seems_to_hold() if epoch == self._epoch else guard.holds())):
            transpose_frozen_factors(self.module)
            self._guard, self._children, self._postponed = Guard(self.module), None, None
            self._recordings.clear()
            self.drop_executors()
        self._epoch = epoch
        self._credit = min(self._credit + 1, _FREE_ATTEMPTS * _CALLS_FOR_AN_ATTEMPT)

    def recording_for(self, forward: Forward, description: Any, leaves: Any) -> Recording | str:
        """Returns the recording or the reason for none, which is "" if the block is too small."""
        self._review()
        if (found := self._recordings.get(description)) is not None:
            return found
        if obstacle := find_obstacle(self.module):
            found = obstacle
        elif self._credit < _CALLS_FOR_AN_ATTEMPT:
            if description != self._postponed:
                self._credit, self._postponed = 0, description
            return "it, or the shape of its input, keeps changing"
        else:
            self._credit -= _CALLS_FOR_AN_ATTEMPT
            try:
                with running_dry():
                    found = self._record(forward, description, leaves)
            except UnfusableError as error:
                found = str(error)
        if len(self._recordings) >= _KEPT_RECORDINGS:
            self.executors.pop(self._recordings.pop(next(iter(self._recordings))), None)  # type: ignore[arg-type]
        self._recordings[description] = found
        return found

    def _record(self, forward: Forward, description: Any, leaves: list[Any]) -> Recording | str:
        state, attention = self._state, self._state.attention
        device, dtype = state.target.device, state.model.dtype
        if not (gpu := state.target.gpu) and not is_native(state.target.isa, dtype):
            return "the native core does not run this dtype, or is not in use"
        if gpu and (obstacle := gpu.obstacle(dtype)):
            return obstacle
        recorder = IndexRecorder(self.module, device, state.batch)
        recording = attention.redirect(recorder, recorder.record, forward, description, leaves)
        del recorder
        lay_out(recording)
        if len(recording.steps) < _LEAST_STEPS:
            return ""
        executor = state.make_executor(recording)
        check = Check(self.module, executor, state.positions, dtype)
        with attention.chosen(is_ours=False):
            check.require_agreement(forward, description, leaves)
        self.executors[recording] = executor
        return recording

    def _call_in_parts(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self._children is None:
            self._children = list(self._find_children(self.module))
        with with_forwards({part.module: part._prepare_wrapper() for part in self._children}):
            result = forward(*args, **kwargs)
        if all(part.step != self._state.steps for part in self._children):
            # It reaches past its parts, as OPT does to its model's decoder.
            skipped = [each.module for each in self._children]
            self._children = [child for each in skipped for child in self._find_children(each)]
        return result

    def _prepare_wrapper(self) -> Forward:
        if replaced_forward(self.module) is self._wrapper:  # An interrupt has left it there.
            set_forward(self.module, self._inner)
        self._inner = replaced_forward(self.module)
        return self._wrapper

    def _wrap(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._inner or type(self.module).forward.__get__(self.module)
        if self._state.is_busy or not self._state.target.activation_budget.is_in_pass:
            return forward(*args, **kwargs)
        result = self.call(forward, args, kwargs)
        # What only watches the module's arguments is part of `forward`, which a recording skips.
        if self.latest and (observe := getattr(getattr(forward, "around", None), "observe", None)):
            observe(args)
        return result

    def _find_children(self, module: torch.nn.Module) -> Iterator["Block"]:
        for child in module.children():
            is_small = type(child) in (torch.nn.Linear, torch.nn.Embedding)
            if is_small or call_of(child) or is_from_peft(child):
                continue
            is_container = type(child).forward is torch.nn.Module.forward
            if is_container or has_users_forward(child):
                yield from self._find_children(child)
            elif child._modules or child._parameters or child._buffers:
                if child not in self._blocks:
                    self._blocks[child] = Block(child, self._state, self._blocks)
                yield self._blocks[child]
