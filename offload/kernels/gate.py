"""The activation between an expert's two matmuls, and recognising it in a model's own code."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

_GELU = 2 * math.sqrt(2 / math.pi)  # its tanh form is a sigmoid of this times x + 0.044715 x^3
_SAMPLES = 2048


class Gate(NamedTuple):
    """An activation function, gated or not. csrc/kernels/format_kernels.h explains the fields."""

    has_up: bool
    interleaved: bool = False
    relu_power: int = 0
    linear: float = 1
    cubic: float = 0
    limit: float = math.inf
    cap: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0

    def apply(self, values: Tensor) -> Tensor:
        """Computes in torch what the native kernel does."""
        gate = up = wide = values.to(torch.promote_types(values.dtype, torch.float32))
        if self.has_up:
            gate, up = (wide[..., ::2], wide[..., 1::2]) if self.interleaved else wide.chunk(2, -1)
        gate = gate.clamp(max=self.limit)
        if self.relu_power:
            gate = gate.relu_().pow_(self.relu_power)
        else:
            gate *= gate.square().mul_(self.cubic).add_(self.linear).mul_(gate).sigmoid_()
        gate.clamp_(max=self.cap)
        if self.has_up:
            gate *= self.up_factor(up)
        return gate.to(values.dtype)

    def up_factor(self, up: Tensor) -> Tensor:
        """Returns what the gate's activation is multiplied by."""
        return up.clamp(-self.up_limit, self.up_limit).add_(self.up_offset)


def recognise(
    function: Callable[[Tensor], Tensor], width: int, has_up: bool, numbers: Iterable[float]
) -> Gate | None:
    """Returns the gate that gives the function's values for inputs from tiny to huge, if one does.
    Any slope or limit in it must be one of `numbers`."""
    expected = function(_samples(width, has_up)).detach().float()
    positive = frozenset(number for number in numbers if number > 0)
    return _search(width, has_up, positive, expected.numpy().tobytes(), expected.shape)


def _samples(width: int, has_up: bool) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    shape = math.ceil(_SAMPLES / width), 2 * width if has_up else width
    signs = torch.randint(2, shape, generator=generator, device="cpu") * 2 - 1
    return signs * 10 ** (torch.rand(shape, generator=generator, device="cpu") * 7 - 2)


@lru_cache(maxsize=8)
def _search(
    width: int, has_up: bool, numbers: frozenset[float], results: bytes, shape: torch.Size
) -> Gate | None:
    """The `results` are bytes, so that all the layers that give the same share one search."""
    values = _samples(width, has_up)
    expected = torch.frombuffer(bytearray(results), dtype=torch.float32).view(shape)
    for gate in _candidates(has_up, numbers):
        found = gate.apply(values)
        # A difference in the activation is multiplied by `up`.
        allowed = 1e-4 * expected.abs() + 2e-6 * gate._replace(relu_power=1).apply(values.abs())
        if found.shape == expected.shape and bool(((found - expected).abs() <= allowed).all()):
            return gate
    return None


def _candidates(has_up: bool, numbers: frozenset[float]) -> Iterator[Gate]:
    curves = [(0, 1.0, 0.0), (0, _GELU, 0.044715 * _GELU), (1, 1.0, 0.0), (2, 1.0, 0.0)]
    curves += [(0, slope, 0.0) for slope in {1.702, *numbers}]
    limits = [(math.inf,) * 3]
    limits += [each for n in numbers for each in ((n, math.inf, n), (math.inf, n, n))]
    for offset, interleaved, limit, curve in itertools.product(
        (0.0, 1.0), {False, has_up}, limits, curves
    ):
        yield Gate(has_up, interleaved, *curve, *limit, offset)
