"""Runs a recording. The device runs the stretches of steps that it can, and torch the rest."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from offload.graph.arguments import join
from offload.graph.cache_states import StateFinder
from offload.graph.steps import Attend, Call, Recording, SelectKeys, Value
from offload.kv_cache.layers import commit_all, open_all
from offload.memory.governor import Governor

Cursors = dict[int, tuple[int, int]]  # by layer: the first token that is seen, and the new one

_PAUSE_SECONDS = 2e-4  # enough for a thread that waits for the governor's lock to wake and take it


class Tokens(NamedTuple):
    """For how many tokens of one sequence a token's recording is run at once."""

    new: int = 1
    kept: int = 1  # So many of the last get logits.


ONE_TOKEN = Tokens()


class Executor(ABC):
    """Runs one recording on one device, with its buffers in an arena. That may be shared with
    executors that never run at the same time."""

    def __init__(self, recording: Recording, governor: Governor, tokens: Tokens) -> None:
        self.recording, self._governor, self.tokens = recording, governor, tokens
        self.count = recording.tokens * tokens.new  # the new tokens of each sequence
        self._has_weights = False  # Until `run`, as in a check, the host gets every such step.
        self.attends = [step for step in recording.steps if type(step) is Attend]
        self.selections = [step for step in recording.steps if type(step) is SelectKeys]
        masked = [(each.mask, each.layer) for each in self.attends]
        masked += [(each.padding, each.layer) for each in self.selections]
        self._masked: dict[int, list[int]] = {}  # the layers that use each mask
        for argument, layer in masked:
            if argument is not None:
                self._masked.setdefault(argument, []).append(layer)
        self.states = recording.states
        self._counts: dict[int, torch.Tensor] = {}  # of real tokens, by the mask's argument
        self._finder = StateFinder(self.states, recording.settings)
        self._found_states: dict[Any, torch.Tensor] = {}  # They are held only during a call.

    @abstractmethod
    def point_at(self, layers: Any, cursors: Cursors, leaves: list[Any]) -> bool:
        """Makes the steps use the cache and the masks of this call, if they can."""

    @abstractmethod
    def advance(self, place: int) -> int:
        """Runs from this step to the next that is left to the host, and returns its index."""

    @abstractmethod
    def tensor(self, value: Value) -> torch.Tensor:
        """Returns a view of the value. For several tokens, those are one more dimension."""

    def has_paused_at(self, place: int) -> bool:
        """Whether `advance` stopped at a step of its own, to let signals and other threads in."""
        return False

    def account(self) -> None:  # noqa: B027
        """Adds a finished call to the counters."""

    def release_cache(self) -> None:
        """Frees what an interrupted call has left."""
        self._found_states = {}

    def run(self, leaves: list[Any]) -> tuple[Any] | None:
        """Returns the block's result in a tuple, or None if a cache or mask is not as recorded."""
        self._has_weights = True
        if not self.enter(leaves):
            return None
        for step in self.execute():
            self.deliver(step, step.compute(*self.operands(step)))
        self.account()
        tapped = [(sink, self._tapped(value)) for sink, value in self.recording.taps]
        result = self.leave(leaves)
        for sink, states in tapped:
            sink(states)
        return (result,)

    def enter(self, leaves: list[Any]) -> bool:
        """Loads a call's inputs, and returns whether its cache and masks are as recorded."""
        recording, count = self.recording, self.count
        layers = () if recording.cache is None else leaves[recording.cache].layers
        if (cursors := self._open(layers, count)) is None:
            return False
        for argument, users in self._masked.items():
            shape = leaves[argument].shape
            for (first, place), index in {cursors[each]: each for each in users}.items():
                seen = layers[index].get_seq_length() if len(shape) == 2 else place - first
                if shape[-1] != seen + count:
                    return False
        if (states := self._finder.find(layers)) is None:
            return False
        self._found_states = states
        for index, value in recording.inputs.items():
            self._load(value, leaves[index])
        for index, value in recording.lengths.items():
            self._load_length(value, layers[index].get_seq_length())
        return self.point_at(layers, cursors, leaves)

    def execute(self) -> Iterator[Call]:
        """Yields each step that is left to the host, which must `deliver` its result."""
        steps, run, place = self.recording.steps, self._governor.run, 0
        while (place := run(self.advance, place)) < len(steps):
            if self.has_paused_at(place):
                time.sleep(_PAUSE_SECONDS)
                continue
            yield steps[place]  # type: ignore[misc]
            place += 1

    def operands(self, step: Call) -> list[Any]:
        return [*map(self.operand, step.ins)]

    def deliver(self, step: Call, result: Any) -> None:
        results = (result,) if isinstance(result, torch.Tensor) else result
        for value, tensor in zip(step.outs, results, strict=True):
            target = self.tensor(value)
            target.copy_(tensor if self.tokens.new == 1 else tensor.reshape(target.shape))

    def leave(self, leaves: list[Any]) -> Any:
        """Returns the result. Only now do keys and values grow, so an interrupt leaves them be."""
        recording = self.recording
        outputs = [
            self._result(e) if isinstance(e, Value) else leaves[e] for e in recording.outputs
        ]
        self._commit(leaves)
        self.release_cache()
        return join(recording.result, iter(outputs))

    def operand(self, value: Any) -> Any:
        return self.tensor(value) if type(value) is Value else value

    def _open(self, layers: Any, count: int) -> Cursors | None:
        """Makes room for so many tokens in a cache, unless it is not as recorded."""
        if count > 1 and any(layers[e.layer].window and not e.window for e in self.attends):
            return None
        return open_all(layers, self.recording.forms, count)

    def _commit(self, leaves: list[Any]) -> None:
        if (cache := self.recording.cache) is not None:
            commit_all(leaves[cache].layers, self.recording.forms, self.count)

    def _open_indexers(
        self, layers: Any, cursors: Cursors, leaves: list[Any]
    ) -> list[tuple[int, ...]] | None:
        """Returns the IndexEntry of csrc/steps/program.h for each selection, if all can be had."""
        paddings = {step.padding for step in self.selections if step.padding is not None}
        self._counts = {each: pad(leaves[each].bool().cumsum(-1), (1, 0)) for each in paddings}
        entries: list[tuple[int, ...]] = []
        for step in self.selections:
            if not (found := layers[step.layer].open_index(step.form, step.rule.group_size)):
                return None
            counts = 0 if step.padding is None else self._counts[step.padding].data_ptr()
            tokens = cursors[step.layer][1] + 1
            entries.append((found[0], counts, tokens + 1, tokens))
        return entries

    def _load(self, value: Value, given: torch.Tensor) -> None:
        self.tensor(value).copy_(given)

    def _load_length(self, value: Value, length: int) -> None:
        self.tensor(value).fill_(length)

    def _result(self, value: Value) -> torch.Tensor:
        return self.tensor(value).clone()

    def _tapped(self, value: Value) -> torch.Tensor:
        return self._result(value)

    def _outside(self, value: Value) -> torch.Tensor:
        """Returns a view of a constant, or of a state of this call's cache."""
        if state := value.buffer.state:
            holder = self._found_states[state]
            start = int(holder.storage_offset()) * holder.itemsize
            return value.within(holder.untyped_storage(), start)
        assert value.buffer.constant is not None
        return value.within(value.buffer.constant, 0)


def new_arena(device: torch.device, nbytes: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.zeros(nbytes, dtype=torch.uint8, device=device)


def mask_entry(mask: torch.Tensor) -> tuple[int, int, int, int]:
    """Returns the MaskEntry of csrc/steps/program.h, which the GPU's attention takes too."""
    sizes = zip(mask.shape, mask.stride(), strict=True)
    steps = [mask.itemsize * step if size > 1 else 0 for size, step in sizes]
    last = mask.data_ptr() + (mask.shape[-1] - 1) * steps[-1]
    return last, steps[0], steps[1] if len(steps) == 4 else 0, steps[-1]


def is_additive(mask: torch.Tensor) -> bool:
    return mask.ndim == 4 and mask.is_floating_point()
