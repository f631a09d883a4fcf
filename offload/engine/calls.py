"""Lets one thread at a time call a model, for a whole `forward` or a whole `generate`.

Inputs go to the model's device, and results come back to theirs.
"""

import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from offload.activations.generation import RetainedOutputs
from offload.base.errors import BudgetError
from offload.base.forks import Locked
from offload.base.sizes import format_size
from offload.devices.interface import CPU
from offload.devices.registry import is_out_of_memory
from offload.engine.parts import Parts
from offload.integrations.patching import Around, surround
from offload.machine.threads import decoding_threads
from offload.memory.governor import Governor
from offload.memory.gpu.vram_governor import VramGovernor
from offload.tensor.offloaded import PLAIN

# With these, `generate` runs the user's code on tensors, which should stay where the user put them.
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_SCALARS = (type(None), bool, int, float, str)


class CallGate(Locked):
    """Every call passes through it. It moves the inputs, and retries when VRAM runs out."""

    def __init__(self, parts: Parts, retained: RetainedOutputs) -> None:
        super().__init__()
        self._activation_budget, self._retained = parts.activation_budget, retained
        self._gpu = parts.gpu.gpu if parts.gpu else None
        self._device: torch.device | None = None  # where inputs must go, if there is a choice
        if self._gpu:
            self._device = self._gpu.device if parts.footprint.is_on_gpu else CPU
        self._outermost = threading.Lock()  # a flag that Ctrl-C cannot leave set
        self.outermost_calls = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """Holds the gate for several calls, which then count as one outermost call."""
        with (
            self._lock,
            self._outermost,
            decoding_threads.around_call(),
            nullcontext() if self._gpu is None else self._gpu.running_a_model(),
        ):
            self.outermost_calls += 1
            yield

    def surround(self, module: torch.nn.Module, name: str, around: Around) -> None:
        """Replaces the module's method by one that runs `around` inside the gate."""

        def gated(bound: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            run = functools.partial(around, bound, method)
            call = functools.partial(run, args, kwargs)
            if self._device and not (name == "generate" and any(map(kwargs.get, _CALLBACKS))):
                governor = self._activation_budget.governor
                call = functools.partial(_call_at, self._device, governor, run, args, kwargs)
            with self._lock:
                if self._outermost.locked():
                    return call()
                with self._outermost, decoding_threads.around_call():
                    try:
                        self._retained.reset()
                        self.outermost_calls += 1
                        return self._call_outermost(call, kwargs.get("streamer") is not None)
                    finally:
                        self._retained.reset()

        surround(module, name, gated)

    def _call_outermost(self, call: Callable[[], Any], has_streamer: bool) -> Any:
        activation_budget = self._activation_budget
        if not (vram := activation_budget.vram):
            return call()
        passes, generations = activation_budget.passes, self._retained.generations

        def has_left_no_trace() -> bool:
            has_streamed = has_streamer and self._retained.generations != generations
            return activation_budget.passes == passes and not has_streamed

        with vram.tier.gpu.running_a_model():
            return retrying(vram, call, has_left_no_trace)


def retrying(vram: VramGovernor, run: Callable[[], Any], take_back: Callable[[], bool]) -> Any:
    """Returns `run()`. `take_back` undoes what a failed run did, and says whether it could."""
    while True:
        try:
            return run()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Out here, the failed run's tensors are freed.
        can_repeat, has_shrunk = take_back(), vram.retreat()
        if not (has_shrunk and can_repeat):
            gpu = vram.tier.gpu
            hint = "Weights have made way, so call it again" if has_shrunk else "Shorten the input"
            raise BudgetError(
                f"{gpu.name} ran out of memory, and has {format_size(gpu.memory()[1])} free. "
                f"{hint}, or close other programs that use it. The model is still usable."
            )


def _call_at(
    target: torch.device, governor: Governor, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Calls `function` with its tensors on `target`, and moves the result to the inputs' device."""
    devices = [tensor.device for tensor in plain_tensors((args, kwargs))]
    if all(device == target for device in devices):
        return function(args, kwargs)
    result = function(*_moved((args, kwargs), target))
    if target in devices:
        return result
    if devices[0].type == "cpu":
        nbytes, client = sum(tensor.nbytes for tensor in plain_tensors(result)), object()
        governor.claim(client, nbytes, "The result", ", or put the inputs on model.device")
        governor.disclaim(client)
    return _moved(result, devices[0])


def plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    """Yields the plain tensors in nested containers. The others have no elements to move."""
    pending = [value]
    for each in pending:
        if type(each) in PLAIN:
            yield each
        elif type(each) in _SCALARS:
            continue
        elif isinstance(each, list | tuple):
            pending += each
        elif isinstance(each, dict | Mapping):
            pending += each.values()


def _moved(value: Any, device: torch.device) -> Any:
    """Moves the tensors in nested containers to `device`. A KV cache stays where it is."""
    if next(plain_tensors(value), None) is None:
        return value
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, Mapping):
        moved: Any = copy.copy(value)
        for key, item in value.items():
            moved[key] = _moved(item, device)
        return moved
    items = [_moved(item, device) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
