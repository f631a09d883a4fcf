"""Asks a later layer's router what it would choose for this layer's tokens.

Both layers normalise nearly the same residual, so one's input is the other's with another gain.
"""

import inspect
import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from offload.devices.registry import is_out_of_memory
from offload.layers.expert_modules import Calling, ExpertModule

MOST_TOKENS = 16  # So many tokens of a pass already name most of a layer's experts.

_LEAST_AGREEMENT = 0.9
_LEAST_GAIN = 1e-3


class _Affine(NamedTuple):
    gain: torch.Tensor
    shift: torch.Tensor

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self.shift, x, self.gain)


class EarlyRouter:
    """Predicts one layer's experts. A router that it cannot understand gives no prediction."""

    def __init__(self, found: ExpertModule) -> None:
        self._router = weakref.ref(found.router) if found.router else lambda: None
        self._block = weakref.ref(found.block) if found.block else lambda: None
        # Some blocks hand their router a bias of their own.
        others = [*inspect.signature(found.router.forward).parameters][1:] if found.router else []
        self._lent = [name for name in others if torch.is_tensor(getattr(found.block, name, None))]
        self._norms = [weakref.ref(norm) for norm in found.norms]
        # Such a layer scales its input by the router's score, which hides the norm that made it.
        self._is_scaled = found.calling is Calling.BATCHED
        self.is_calibrated = False
        # These map the bare normalised residual to the experts' input, and to the router's.
        self._input: _Affine | None = None
        self._routed: _Affine | None = None
        self._top_k = 0
        self._from: dict[tuple[EarlyRouter, torch.dtype], _Affine] = {}

    def calibrate(self, x: torch.Tensor, chosen: torch.Tensor) -> None:
        """Finds the norm, and checks that the router repeats its real choice."""
        x, chosen, self._top_k = x[-MOST_TOKENS:], chosen[-MOST_TOKENS:], chosen.shape[1]
        bare = _Affine(torch.ones_like(x[0], dtype=torch.float32), torch.zeros_like(x[0].float()))
        found = [bare, *filter(None, (_affine_of(norm(), x) for norm in self._norms))]
        own = found[-1] if self._is_scaled else min(found, key=partial(_distance_from_unit, x))
        for routed in (own, bare):
            predicted = self._ask(_between(own, routed, x.dtype).apply(x))
            if predicted is not None and _agreement(predicted, chosen) >= _LEAST_AGREEMENT:
                self._routed = routed
                break
        self._input, self.is_calibrated = own, True

    def predict(self, earlier: "EarlyRouter", x: torch.Tensor) -> torch.Tensor | None:
        """Returns expert indices, the surest first, from the input `x` of an earlier layer."""
        if not (self._routed and earlier._input) or x.shape[1] != len(self._routed.gain):
            return None
        key = earlier, x.dtype
        if (change := self._from.get(key)) is None:
            change = self._from[key] = _between(earlier._input, self._routed, x.dtype)
        predicted = self._ask(change.apply(x[-MOST_TOKENS:]))
        return None if predicted is None else predicted.t().reshape(-1)

    def _ask(self, x: torch.Tensor) -> torch.Tensor | None:
        router: Any = self._router()
        # In training it may draw random numbers, and a hook inside it would see our call.
        if router is None or router.training or any(e._forward_hooks for e in router.children()):
            return None
        lent = {name: getattr(self._block(), name) for name in self._lent}
        route = partial(router.forward, **lent)
        outputs = [each for each in tree_leaves(_attempt(route, x)) if torch.is_tensor(each)]
        outputs = [each for each in outputs if each.ndim == 2 and len(each) == len(x)]
        narrow = [each for each in outputs if each.shape[1] == self._top_k]
        indices = next((each for each in narrow if not each.is_floating_point()), None)
        if indices is None:
            scores = [e for e in outputs if e.is_floating_point() and e.shape[1] > self._top_k]
            return scores[0].topk(self._top_k).indices if scores else None
        weights = next((each for each in narrow if each.is_floating_point()), None)
        if weights is None:
            return indices
        return indices.gather(1, weights.argsort(1, descending=True))


def _attempt(function: Any, x: torch.Tensor) -> Any:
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
    return float((predicted[:, :, None] == chosen[:, None, :]).any(2).float().mean())
