"""Asks a later layer's router what it would choose for this layer's tokens.

Both layers normalise nearly the same residual, so one's input is the other's with another gain.
Behind hyper-connections each layer reads its own mix of the residual streams, so the later layer's
hyper-connection is run on this layer's streams.
"""

import inspect
import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from offload.devices.registry import is_out_of_memory
from offload.layers.expert_modules import Calling, ExpertModule
from offload.layers.router_inputs import RouterInputs, hyper_connection_of

MOST_TOKENS = 16  # So many tokens of a pass already name most of a layer's experts.

_LEAST_AGREEMENT = 0.9
_LEAST_GAIN = 1e-3
_MOST_READING_ERROR = 0.02


class _Affine(NamedTuple):
    gain: torch.Tensor
    shift: torch.Tensor

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gain + self.shift


class _Reading(NamedTuple):
    """How a hyper-connection's outputs become the router's input."""

    output: int
    norm: Callable[[], Any] | None  # a weak reference


class EarlyRouter:
    """Predicts one layer's experts. A router that it cannot understand gives no prediction."""

    def __init__(self, found: ExpertModule) -> None:
        self._router = weakref.ref(found.router) if found.router else lambda: None
        self._block = weakref.ref(found.block) if found.block else lambda: None
        # Some blocks hand their router a bias of their own.
        others = [*inspect.signature(found.router.forward).parameters][1:] if found.router else []
        self._lent = [name for name in others if torch.is_tensor(getattr(found.block, name, None))]
        self._takes_ids = "input_ids" in others
        mixer = hyper_connection_of(found)
        self._hyper_connection = weakref.ref(mixer) if mixer else lambda: None
        self._reading: _Reading | None = None
        self._has_seen_streams = False
        self._norms = [weakref.ref(norm) for norm in found.norms]
        # Such a layer scales its input by the router's score, which hides the norm that made it.
        self._is_scaled = found.calling is Calling.BATCHED
        self.is_calibrated = False
        # These map the bare normalised residual to the experts' input, and to the router's.
        self._input: _Affine | None = None
        self._routed: _Affine | None = None
        self._top_k = 0
        self._has_batch_axis = False  # whether the router insists on one
        self._from: dict[tuple[EarlyRouter, torch.dtype], _Affine] = {}

    def calibrate(
        self, x: torch.Tensor, inputs: RouterInputs, chosen: torch.Tensor, weights: torch.Tensor
    ) -> None:
        """Finds the norm, and checks that the router repeats its real choice."""
        x, self._top_k = _router_input(x, inputs), chosen.shape[1]
        # A choice without weight may stand in for one that runs no expert.
        chosen = chosen.masked_fill(weights == 0, -1)[-MOST_TOKENS:]
        bare = _Affine(torch.ones_like(x[0], dtype=torch.float32), torch.zeros_like(x[0].float()))
        found = [bare, *filter(None, (_affine_of(norm(), x) for norm in self._norms))]
        own = found[-1] if self._is_scaled else min(found, key=partial(_distance_from_unit, x))
        for self._has_batch_axis, routed in itertools.product((False, True), (own, bare)):
            predicted = self._ask(_between(own, routed, x.dtype).apply(x), inputs)
            if predicted is not None and _agreement(predicted, chosen) >= _LEAST_AGREEMENT:
                self._routed = routed
                break
        self._input, self.is_calibrated = own, True

    def calibrate_streams(self, x: torch.Tensor, inputs: RouterInputs) -> None:
        """Finds, the first time that there are streams, how the layer reads them."""
        if inputs.streams is not None and not self._has_seen_streams:
            self._reading = self._find_reading(_router_input(x, inputs), inputs.streams)
            self._has_seen_streams = True

    def prepare(self, earlier: "EarlyRouter", dtype: torch.dtype) -> bool:
        """Works out how an earlier layer's input becomes this router's. Returns whether it can."""
        if not (self._routed and earlier._input):
            return False
        if len(earlier._input.gain) != len(self._routed.gain):
            return False
        if (earlier, dtype) not in self._from:
            self._from[earlier, dtype] = _between(earlier._input, self._routed, dtype)
        return True

    def predict(
        self, earlier: "EarlyRouter", x: torch.Tensor, inputs: RouterInputs
    ) -> torch.Tensor | None:
        """Returns expert indices, the surest first, from what an earlier layer was given."""
        x = _router_input(x, inputs)
        if not self.prepare(earlier, x.dtype):
            return None
        reading, streams = None if self._takes_ids else self._reading, inputs.streams
        if reading and streams is not None and (outputs := self._mix(streams)):
            x = _read(reading, outputs)
        else:
            change = self._from[earlier, x.dtype]
            if x.shape[1] != len(change.gain):
                return None
            x = change.apply(x)
        predicted = self._ask(x, inputs)
        return None if predicted is None else predicted.t().reshape(-1)

    def _find_reading(self, x: torch.Tensor, streams: torch.Tensor) -> _Reading | None:
        """Finds which output of the hyper-connection, through which norm, gives the input `x`."""
        outputs = self._mix(streams)
        fitting = (index for index, each in enumerate(outputs) if each.shape[1:] == x.shape)
        for index, norm in itertools.product(fitting, [None, *self._norms]):
            read = _attempt(partial(_read, reading := _Reading(index, norm)), outputs)
            if read is not None and (read - x).norm() <= _MOST_READING_ERROR * x.norm():
                return reading
        return None

    def _mix(self, streams: torch.Tensor) -> list[torch.Tensor]:
        """Returns the hyper-connection's outputs for the last tokens, as a batch of one."""
        module: Any = self._hyper_connection()
        if not _may_call(module):
            return []
        last = streams.flatten(0, 1)[None, -MOST_TOKENS:]
        outputs = tree_leaves(_attempt(partial(type(module).forward, module), last))
        return [each for each in outputs if torch.is_tensor(each)]

    def _ask(self, x: torch.Tensor, inputs: RouterInputs) -> torch.Tensor | None:
        router: Any = self._router()
        if not _may_call(router):
            return None
        lent = {name: getattr(self._block(), name) for name in self._lent}
        if self._takes_ids and inputs.input_ids is not None:
            lent["input_ids"] = inputs.input_ids.reshape(-1)[-MOST_TOKENS:]
        route = partial(router.forward, **lent)
        found = _attempt(route, x[None] if self._has_batch_axis else x)
        outputs = [each for each in tree_leaves(found) if torch.is_tensor(each)]
        outputs = [each for each in outputs if each.ndim == 2 and len(each) == len(x)]
        narrow = [each for each in outputs if each.shape[1] == self._top_k]
        indices = next((each for each in narrow if not each.is_floating_point()), None)
        if indices is None:
            scores = [e for e in outputs if e.is_floating_point() and e.shape[1] > self._top_k]
            return scores[0].topk(self._top_k).indices if scores else None
        weights = next((each for each in narrow if each.is_floating_point()), None)
        if weights is None:
            return indices
        return indices.gather(1, weights.topk(self._top_k).indices)


def _may_call(module: Any) -> bool:
    """In training a module may draw random numbers, and a hook inside it would see our call."""
    if module is None or module.training:
        return False
    return not any(each._forward_hooks for each in module.children())


def _router_input(x: torch.Tensor, inputs: RouterInputs) -> torch.Tensor:
    return (x if inputs.hidden is None else inputs.hidden.flatten(0, -2))[-MOST_TOKENS:]


def _read(reading: _Reading, outputs: list[torch.Tensor]) -> torch.Tensor:
    mixed = outputs[reading.output]
    return (reading.norm().forward(mixed) if reading.norm else mixed)[0]


def _attempt(function: Any, x: Any) -> Any:
    try:
        return function(x)
    except Exception as error:  # it takes other arguments than we know to give
        if is_out_of_memory(error):
            raise
        return None


def _affine_of(norm: Any, x: torch.Tensor) -> _Affine | None:
    """Measures a norm's gain and shift, which are all that it does to alternating signs."""
    signs = (torch.arange(x.shape[1], device=x.device) % 2 * 2 - 1).float()
    both = _attempt(getattr(norm, "forward", None), torch.stack((signs, -signs))[None].to(x.dtype))
    if not torch.is_tensor(both) or both.shape != (1, 2, x.shape[1]):
        return None
    plus, minus = both[0].float()
    return _Affine((plus - minus) / 2 * signs, (plus + minus) / 2)


def _inverse(gain: torch.Tensor) -> torch.Tensor:
    return gain / (gain.square() + (_LEAST_GAIN * gain.abs().mean()).square() + 1e-30)


def _distance_from_unit(x: torch.Tensor, affine: _Affine) -> float:
    bare = (x - affine.shift) * _inverse(affine.gain)
    return float(bare.square().mean(1).log().abs().mean().nan_to_num(1e9))


def _between(source: _Affine, target: _Affine, dtype: torch.dtype) -> _Affine:
    gain = target.gain * _inverse(source.gain)
    return _Affine(gain.to(dtype), (target.shift - source.shift * gain).to(dtype))


def _agreement(predicted: torch.Tensor, chosen: torch.Tensor) -> float:
    is_found = (chosen[:, :, None] == predicted[:, None, :]).any(2) | (chosen < 0)
    return float(is_found.float().mean())
