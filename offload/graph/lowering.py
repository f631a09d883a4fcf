"""Translates torch's operators into steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from offload.graph.steps import Along, Map, Step, Value

_MOST_DIMENSIONS = 6
_SAME = {"maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "where", "abs", "floor", "sqrt"}
_SAME |= {"rsqrt", "exp", "log", "cos", "sin", "tanh", "sigmoid", "silu"}
_FILLS = {"zero": 0, "zeros": 0, "zeros_like": 0, "new_zeros": 0}
_FILLS |= {"ones": 1, "ones_like": 1, "new_ones": 1}
# Steps compute in float32, which holds any position or index, but not a product of two.
_EXACT_ON_INTEGERS = {"copy", "add", "sub", "maximum", "minimum", "where"}
_DTYPES = {torch.float32, torch.bfloat16, torch.int64, torch.int32, torch.bool}


class _UnknownError(Exception):
    """No steps stand for this use of the operator."""


def _require(is_known: object) -> None:
    if not is_known:
        raise _UnknownError


def lower(
    name: str, outs: Sequence[Value], args: Sequence[Any], kwargs: dict[str, Any], is_on_gpu: bool
) -> list[Step] | None:
    """Returns an operator's steps, or None if it has none. Its tensors are given as values."""
    lowering = Lowering(_DTYPES | {torch.float16} if is_on_gpu else _DTYPES)
    try:
        if name in _SAME:
            lowering.map(name, outs[0], *args)
        elif name in _FILLS:
            lowering.map("copy", outs[0], _FILLS[name])
        elif rule := _RULES.get(name):
            rule(lowering, *outs, *args, **kwargs)
        elif "empty" not in name:
            return None
    except _UnknownError:
        return None
    return lowering.steps


class Lowering:
    """Each method that `_RULES` names takes the operator's results, and then its arguments."""

    def __init__(self, dtypes: set[torch.dtype]) -> None:
        self.steps: list[Step] = []
        self._dtypes = dtypes

    def map(self, function: str, out: Value, *ins: Any) -> Value:
        self._require_operands(out, *ins)
        _require(function in _EXACT_ON_INTEGERS or out.dtype not in (torch.int64, torch.int32))
        if 0 not in out.shape:
            expanded = (each.expand(out.shape) if type(each) is Value else each for each in ins)
            self.steps.append(Map((out,), tuple(expanded), function))
        return out

    def wide(self, function: str, shape: tuple[int, ...], *ins: Any) -> Value:
        return self.map(function, Value.new(shape, torch.float32), *ins)

    def along(self, kind: str, dim: int, outs: Sequence[Value], *ins: Value) -> None:
        values = (*outs, *ins)
        self._require_operands(*values)
        _require(all(each.shape and 0 not in each.shape for each in values))
        turned = [each.with_last(dim) for each in values]
        _require(len({each.shape[:-1] for each in turned}) == 1)
        self.steps.append(Along(tuple(turned[: len(outs)]), tuple(turned[len(outs) :]), kind))

    def _require_operands(self, *operands: Any) -> None:
        for each in operands:
            if type(each) is Value:
                _require(each.dtype in self._dtypes and len(each.shape) <= _MOST_DIMENSIONS)
            else:
                _require(type(each) in (int, float, bool))

    def copy(self, out: Value, source: Value, *_: Any, **__: Any) -> None:
        if out.dtype is source.dtype is torch.complex64:
            for target, part in zip(out.parts(), source.parts(), strict=True):
                self.map("copy", target, part)
        else:
            self.map("copy", out, source)

    def add(self, out: Value, a: Any, b: Any, alpha: float = 1, function: str = "add") -> None:
        self.map(function, out, a, b if alpha == 1 else self.wide("mul", out.shape, b, alpha))

    def mul(self, out: Value, a: Any, b: Any) -> None:
        if out.dtype is not torch.complex64:
            self.map("mul", out, a, b)
            return
        (real, imaginary), shape = out.parts(), out.shape
        if type(b) in (int, float):
            for target, part in zip((real, imaginary), a.parts(), strict=True):
                self.map("mul", target, part, b)
            return
        _require(a.dtype is getattr(b, "dtype", None) is out.dtype)
        terms = [self.wide("mul", shape, one, other) for one in a.parts() for other in b.parts()]
        self.map("sub", real, terms[0], terms[3])
        self.map("add", imaginary, terms[1], terms[2])

    def polar(self, out: Value, length: Value, angle: Value) -> None:
        self._require_operands(length, angle)
        for target, function in zip(out.parts(), ("cos", "sin"), strict=True):
            self.map("mul", target, self.wide(function, out.shape, angle), length)

    def div(self, out: Value, a: Any, b: Any, rounding_mode: str | None = None) -> None:
        _require(not rounding_mode)
        self.map("div", out, a, b)

    def pow(self, out: Value, x: Any, power: Any) -> None:
        if power in (2, 3):
            self.map("mul", out, x if power == 2 else self.wide("mul", out.shape, x, x), x)
        elif power in (0.5, -0.5):
            self.map("sqrt" if power > 0 else "rsqrt", out, x)
        else:
            self.map("pow", out, x, power)

    def clamp(self, out: Value, x: Value, min: Any = None, max: Any = None) -> None:
        x = x if min is None else self.map("maximum", out, x, min)
        if max is not None:
            self.map("minimum", out, x, max)

    def logic(self, function: str, out: Value, *ins: Any) -> None:
        _require(all(each.dtype is torch.bool for each in ins if type(each) is Value))
        self.map(function, out, *ins)

    def cat(self, out: Value, parts: Sequence[Value], dim: int = 0) -> None:
        start = 0
        for part in (each for each in parts if 0 not in each.shape):
            self.copy(out.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]

    def reduce(self, out: Value, x: Value, dims: Any = None, *_: Any, kind: str, **__: Any) -> None:
        _require(dims and len(dims) == 1 and out.dtype.is_floating_point)
        self.along(kind, dims[0], [_with_dim(out, x, dims[0])], x)

    def topk(
        self,
        best: Value,
        places: Value,
        x: Value,
        k: int,
        dim: int = -1,
        largest: bool = True,
        sorted: bool = True,
    ) -> None:
        _require(largest)
        self.along("topk" if sorted else "unsorted_topk", dim, [best, places], x)

    def max(self, *operands: Any, **_: Any) -> None:
        _require(len(operands) >= 4)
        best, places, x, dim = operands[:4]
        self.along("topk", dim, [_with_dim(each, x, dim) for each in (best, places)], x)

    def index(self, out: Value, source: Value, indices: Sequence[Any]) -> None:
        """Indexes a vector. A negative index counts from its end."""
        _require(len(source.shape) == 1 and out.shape and indices[0].dtype is torch.int64)
        shape, given = out.shape, indices[0]
        is_negative = self.map("lt", Value.new(shape, torch.bool), given, 0)
        places = self.map("add", Value.new(shape, torch.int64), given, source.shape[0])
        self.map("where", places, is_negative, places, given)
        self.along("gather", -1, [out], source.expand((*shape[:-1], source.shape[0])), places)

    def scatter(
        self, out: Value, x: Value, dim: int, places: Value, source: Any, **reduce: Any
    ) -> None:
        _require(not reduce)
        if out != x:
            self.copy(out, x)
        if type(source) is not Value:
            source = self.map("copy", Value.new((1,), out.dtype), source).expand(places.shape)
        self.along("scatter", dim, [out], places, source)

    def outer(self, out: Value, a: Value, b: Value) -> None:
        _require(a.shape[-1] == 1)
        self.map("mul", out, a, b)

    def layer_norm(self, out: Value, mean: Value, scale: Value, x: Value, *rest: Any) -> None:
        shape, weight, bias, epsilon = rest
        x = self.wide("copy", x.shape, x)
        own_mean = self._mean(x, shape)
        self.map("copy", mean, own_mean)
        self.map("sub", x, x, own_mean)
        self.rms_norm(out, scale, x, shape, weight, epsilon, bias=bias)

    def rms_norm(self, out: Value, scale: Value, x: Value, *rest: Any, bias: Any = None) -> None:
        shape, weight, epsilon = rest
        _require(epsilon is not None)
        x = self.wide("copy", x.shape, x)
        factor = self._mean(self.wide("mul", x.shape, x, x), shape)
        self.map("rsqrt", factor, self.map("add", factor, factor, epsilon))
        self.map("copy", scale, factor)
        terms = [each for each in (("mul", factor), ("mul", weight), ("add", bias)) if each[1]]
        for index, (function, term) in enumerate(terms, 1):
            self.map(function, out if index == len(terms) else x, x, term)

    def _mean(self, x: Value, shape: Sequence[int]) -> Value:
        _require(len(shape) == 1)
        mean = Value.new((*x.shape[:-1], 1), torch.float32)
        self.along("mean", -1, [mean], x)
        return mean


def _with_dim(reduced: Value, source: Value, dim: int) -> Value:
    return reduced if len(reduced.shape) == len(source.shape) else reduced.unsqueeze(dim)


def _fill(place: int) -> Callable[..., object]:
    return lambda self, out, *args, **_: self.map("copy", out, args[place])


_RULES: dict[str, Callable[..., object]] = {
    "_to_copy": Lowering.copy,
    "clone": Lowering.copy,
    "copy": lambda self, out, _, source, *__: self.copy(out, source),
    "scalar_tensor": _fill(0),
    "fill": _fill(1),
    "full": _fill(1),
    "full_like": _fill(1),
    "new_full": _fill(2),
    "add": Lowering.add,
    "sub": lambda self, out, a, b, alpha=1: self.add(out, a, b, alpha, "sub"),
    "rsub": lambda self, out, a, b, alpha=1: self.add(out, b, a, alpha, "sub"),
    "mul": Lowering.mul,
    "div": Lowering.div,
    "pow": Lowering.pow,
    "polar": Lowering.polar,
    "neg": lambda self, out, x: self.map("mul", out, x, -1),
    "reciprocal": lambda self, out, x: self.map("div", out, 1, x),
    "relu": lambda self, out, x: self.clamp(out, x, 0),
    "clamp": Lowering.clamp,
    "clamp_min": Lowering.clamp,
    "clamp_max": lambda self, out, x, most: self.clamp(out, x, None, most),
    "gelu": lambda self, out, x, approximate="none": self.map(
        "gelu" if approximate == "none" else "gelu_tanh", out, x
    ),
    "masked_fill": lambda self, out, x, mask, value: self.map("where", out, mask, value, x),
    "bitwise_not": lambda self, out, x: self.logic("eq", out, x, 0),
    "bitwise_and": lambda self, out, a, b: self.logic("minimum", out, a, b),
    "bitwise_or": lambda self, out, a, b: self.logic("maximum", out, a, b),
    "cat": Lowering.cat,
    "stack": lambda self, out, parts, dim=0: self.cat(out, [e.unsqueeze(dim) for e in parts], dim),
    "sum": partial(Lowering.reduce, kind="sum"),
    "mean": partial(Lowering.reduce, kind="mean"),
    "amax": partial(Lowering.reduce, kind="amax"),
    "max": Lowering.max,
    "_softmax": lambda self, out, x, dim, _: self.along("softmax", dim, [out], x),
    "topk": Lowering.topk,
    "gather": lambda self, out, x, dim, places, **_: self.along("gather", dim, [out], x, places),
    "index": Lowering.index,
    "scatter": Lowering.scatter,
    "mm": Lowering.outer,
    "bmm": Lowering.outer,
    "native_layer_norm": Lowering.layer_norm,
    "_fused_rms_norm": Lowering.rms_norm,
}
