"""Binds a native program's layers of experts to their cache, with the routers that they ask."""

from collections.abc import Callable
from typing import Any, Protocol

from offload.experts.runner import ExpertRunner
from offload.graph.cpu_weights import Viewer
from offload.graph.predictions import Predictions
from offload.graph.steps import Experts, Recording
from offload.layers.expert_forward import call_of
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
        program: Any,
        runner: ExpertRunner,
        stream: CyclicStream,
        make_predictor: Callable[[Recording], Predictor],
    ) -> None:
        self._steps = [(n, each) for n, each in enumerate(recording.steps) if type(each) is Experts]
        self._program, self._runner, self._stream = program, runner, stream
        self._predictions = Predictions(runner, make_predictor)
        self._bound_for: tuple[bool, int] | None = None

    def prepare(self, view: Viewer, operand: Callable[[Any], Any], is_start: bool) -> None:
        """Binds the layers anew if their cache has changed, as `BoundWeights.prepare` does."""
        runner = self._runner
        if is_start and self._predictions.review():
            self._bound_for = None
        if (state := (bool(runner.ram.slot_count), self._stream.epoch)) == self._bound_for:
            return
        self._bound_for = None
        for place, step in self._steps:
            inputs = [*map(operand, step.ins)]
            call = call_of(step.module)
            layer = call.routed_layer(step.module, (*inputs[:3],))
            is_native = layer and runner.cpu.runs_whole(layer, inputs[0].dtype, len(inputs[0]))
            if (
                step.needs_host
                or not is_native
                or (lookaheads := self._lookaheads(step, inputs)) is None
            ):
                self._program.clear(place)
                continue
            views = [view(each) for each in (*step.ins[:3], *step.outs)]
            adapted = step.adapted or call.adapted
            lora = adapted.for_fused_steps() if adapted else None
            self._program.experts(place, runner.ram.native, layer.number, views, lookaheads, lora)
        self._bound_for = state

    def _lookaheads(self, step: Experts, inputs: list[Any]) -> list[tuple[Any, ...]] | None:
        """Returns None where the host would predict and the program cannot."""
        if (predictors := self._predictions.of(step, inputs)) is None:
            return None
        found = []
        for number, predictor in predictors:
            if not (bound := predictor.as_lookahead()):
                return None
            found.append((bound[0], number, *bound[1:]))
        return found
