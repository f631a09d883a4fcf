"""Binds a native program's layers of experts to their cache, with the later routers that they ask.

A prediction is a small recording of its own, which runs only while some experts are on the drive.
It is not checked as other recordings are, since a wrong one can change only the speed.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from offload.experts.runner import ExpertRunner
from offload.graph.arguments import split
from offload.graph.cpu_weights import Viewer
from offload.graph.dry_run import running_dry
from offload.graph.layout import lay_out
from offload.graph.recorder import Recorder
from offload.graph.steps import Buffer, Experts, Map, Recording, UnfusableError, Value
from offload.layers.expert_forward import call_of
from offload.layers.router_inputs import RouterInputs
from offload.memory.cyclic import CyclicStream


class Predictor(Protocol):
    """Runs the recording of a prediction."""

    def as_lookahead(self) -> tuple[Any, int, int] | None:
        """Returns its program, and its result's address and length, unless it needs the host."""


class BoundExperts:
    """Gives the program each layer of experts that the cache can run and predict from by itself."""

    def __init__(
        self,
        recording: Recording,
        arena: torch.Tensor,
        program: Any,
        runner: ExpertRunner,
        stream: CyclicStream,
        make_predictor: Callable[[Recording], Predictor],
    ) -> None:
        self._steps = [(n, each) for n, each in enumerate(recording.steps) if type(each) is Experts]
        self._arena, self._program, self._runner, self._stream = arena, program, runner, stream
        self._make_predictor = make_predictor
        self._predictors: dict[tuple[int, Any, bool], Predictor | None] = {}
        self._depth = 0  # the most layers that the cache has wanted to look ahead
        self._bound_for: tuple[bool, int, int] | None = None
        self._awaits_calibration = False

    def prepare(
        self, view: Viewer, tensor: Callable[[Value], torch.Tensor], is_start: bool
    ) -> None:
        """Binds the layers anew if their cache has changed, as `BoundWeights.prepare` does."""
        runner = self._runner
        if is_start:
            self._depth = max(self._depth, runner.depth)
        state = bool(runner.ram.slot_count), self._stream.epoch, self._depth
        if state == self._bound_for and not (is_start and self._awaits_calibration):
            return
        self._bound_for, self._awaits_calibration = None, False
        for place, step in self._steps:
            call, x, tokens = call_of(step.module), step.ins[0], step.ins[0].shape[0]
            layer = call.routed_layer(step.module, (*map(tensor, step.ins[:3]),))
            is_native = layer and runner.cpu.runs_whole(layer, x.dtype, tokens)
            if not is_native or (lookaheads := self._lookaheads(place, step, call)) is None:
                self._program.clear(place)
                continue
            views = [view(each) for each in (*step.ins[:3], *step.outs)]
            self._program.experts(place, runner.ram.native, layer.number, views, lookaheads)
        self._bound_for = state

    def _lookaheads(self, place: int, step: Experts, call: Any) -> list[tuple[Any, ...]] | None:
        """Returns None where the host would predict and the program cannot."""
        if not self._depth:
            return []
        laters, given = call.later_calls(self._depth), RouterInputs(*step.ins[3:])
        if not all(each.router.is_calibrated for each in (call, *laters)):
            # A layer that the host runs while experts are missing calibrates its router.
            self._awaits_calibration = True
            return None
        if laters and call.lacks(given):
            return None
        given, found = call.usable(given), []
        for later in laters:
            if not later.router.prepare(call.router, step.ins[0].dtype):
                break
            key = place, later, given.streams is None
            if key not in self._predictors:
                recording = _record(call.router, later.router, [step.ins[0], *given], self._arena)
                self._predictors[key] = self._make_predictor(recording) if recording else None
            predictor = self._predictors[key]
            if not (predictor and (bound := predictor.as_lookahead())):
                return None
            found.append((bound[0], later.layer.number, *bound[1:]))
        return found


def _record(earlier: Any, later: Any, given: list[Any], arena: torch.Tensor) -> Recording | None:
    """Records a prediction from these values in the arena, or returns None if that cannot be."""

    def predict(x: torch.Tensor, *inputs: Any) -> torch.Tensor:
        if (indices := later.predict(earlier, x, RouterInputs(*inputs))) is None:
            raise UnfusableError("its router cannot be recorded")
        return indices.long().contiguous()

    values, leaves = [each for each in given if each], list[Any]()
    try:
        with running_dry():
            made_up = [e and torch.ones(e.shape, dtype=e.dtype, device=arena.device) for e in given]
            description = split(({f"input_{n}": e for n, e in enumerate(made_up)}, {}), "", leaves)
            recorder = Recorder(torch.nn.Module(), arena.device, values[0].shape[0])
            recording = recorder.record(predict, description, leaves)
    except UnfusableError:
        return None
    outer = Buffer(0, arena.untyped_storage())
    for own, value in zip(recording.inputs.values(), values, strict=True):
        offset = value.buffer.start // value.dtype.itemsize + value.offset
        recording.steps.insert(
            0, Map((own,), (value._replace(buffer=outer, offset=offset),), "copy")
        )
    recording.inputs.clear()
    lay_out(recording)
    return recording
