"""Runs a recording. The device runs the stretches of steps that it can, and torch the rest."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch

from offload.graph.arguments import join
from offload.graph.cache_states import State, settings_of
from offload.graph.steps import Attend, Call, Recording, SelectKeys, Value
from offload.memory.governor import Governor

Cursors = dict[int, tuple[int, int]]  # by layer: the first token that is seen, and the new one

_PAUSE_SECONDS = 2e-4  # enough for a thread that waits for the governor's lock to wake and take it


class Executor(ABC):
    """Runs one recording on one device, with its buffers in an arena."""

    def __init__(self, recording: Recording, arena: torch.Tensor, governor: Governor) -> None:
        """The arena may be shared with executors that never run at the same time."""
        self.recording, self.arena, self._governor = recording, arena, governor
        self._has_weights = False  # Until `run`, as in a check, the host gets every such step.
        self.attends = [step for step in recording.steps if type(step) is Attend]
        self._masked = {(s.mask, s.layer) for s in self.attends if s.mask is not None}
        self.selections = [step for step in recording.steps if type(step) is SelectKeys]
        self._masked |= {(s.padding, s.layer) for s in self.selections if s.padding is not None}
        self._tensors: dict[Value, torch.Tensor] = {}
        self.states = list(dict.fromkeys(e for step in recording.steps for e in step.states))
        self._found_states: dict[State, torch.Tensor] = {}  # They are held only during a call.

    @abstractmethod
    def point_at(self, layers: Any, cursors: Cursors, leaves: list[Any]) -> bool:
        """Makes the steps use the cache and the masks of this call, if they can."""

    @abstractmethod
    def advance(self, place: int) -> int:
        """Runs from this step to the next that is left to the host, and returns its index."""

    def has_paused_at(self, place: int) -> bool:
        """Whether `advance` stopped at a step of its own, to let signals and other threads in."""
        return False

    def account(self) -> None:  # noqa: B027
        """Adds a finished call to the counters."""

    def release_cache(self) -> None:
        """Frees what grows with the context, and what an interrupted call has left."""
        self._found_states.clear()

    def run(self, leaves: list[Any]) -> tuple[Any] | None:
        """Returns the block's result in a tuple, or None if a cache or mask is not as recorded."""
        self._has_weights = True
        if not self.enter(leaves):
            return None
        for step in self.execute():
            self.deliver(step, step.compute(*map(self.operand, step.ins)))
        self.account()
        return (self.leave(leaves),)

    def enter(self, leaves: list[Any]) -> bool:
        """Loads a call's inputs, and returns whether its cache and masks are as recorded."""
        recording, cursors = self.recording, {}
        layers = () if recording.cache is None else leaves[recording.cache].layers
        for index, forms in recording.forms.items():
            if (cursor := layers[index].open(forms, 1)) is None:
                return False
            cursors[index] = cursor
        for argument, index in self._masked:
            shape, (first, place) = leaves[argument].shape, cursors[index]
            seen = layers[index].get_seq_length() if len(shape) == 2 else place - first
            if shape[-1] != seen + 1:
                return False
        if not self._find_states(layers):
            return False
        for index, value in recording.inputs.items():
            self.tensor(value).copy_(leaves[index])
        for index, value in recording.lengths.items():
            self.tensor(value).fill_(layers[index].get_seq_length())
        return self.point_at(layers, cursors, leaves)

    def _find_states(self, layers: Any) -> bool:
        if any(settings_of(layers[i]) != each for i, each in self.recording.settings.items()):
            return False
        found = {each: tensor for each in self.states if (tensor := each.find(layers)) is not None}
        self._found_states = found if len(found) == len(self.states) else {}
        return len(found) == len(self.states)

    def execute(self) -> Iterator[Call]:
        """Yields each step that is left to the host, which must `deliver` its result."""
        steps, run, place = self.recording.steps, self._governor.run, 0
        while (place := run(self.advance, place)) < len(steps):
            if self.has_paused_at(place):
                time.sleep(_PAUSE_SECONDS)
                continue
            yield steps[place]  # type: ignore[misc]
            place += 1

    def deliver(self, step: Call, result: Any) -> None:
        results = (result,) if isinstance(result, torch.Tensor) else result
        for value, tensor in zip(step.outs, results, strict=True):
            self.tensor(value).copy_(tensor)

    def leave(self, leaves: list[Any]) -> Any:
        """Returns the result. Only now do keys and values grow, so an interrupt leaves them be."""
        recording = self.recording
        outputs = [
            self.tensor(each).clone() if isinstance(each, Value) else leaves[each]
            for each in recording.outputs
        ]
        if recording.cache is not None:
            layers = leaves[recording.cache].layers
            for index in recording.forms:
                layers[index].commit(1)
        self._found_states.clear()
        return join(recording.result, iter(outputs))

    def operand(self, value: Any) -> Any:
        return self.tensor(value) if type(value) is Value else value

    def tensor(self, value: Value) -> torch.Tensor:
        """Returns a view of the value's buffer, with a version counter of its own."""
        if (tensor := self._tensors.get(value)) is None:
            buffer, dtype, shape, stride, offset = value
            holder = self._found_states[buffer.state] if buffer.state else self.arena
            storage = holder.untyped_storage() if buffer.constant is None else buffer.constant
            offset += int(holder.storage_offset()) if buffer.state else 0
            with torch.inference_mode(False):
                tensor = torch.empty(0, dtype=dtype, device=self.recording.device)
                tensor.set_(storage, buffer.start // dtype.itemsize + offset, shape, stride)
            if not buffer.state:
                self._tensors[value] = tensor
        return tensor
