"""The small steps as torch's kernels, which write into the arena and allocate nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from offload.graph.steps import Along, Map, Step, Value

aten = torch.ops.aten
Launch = Callable[[], object]

_TAKE_A_NUMBER_LAST = {"add", "sub", "mul", "div", "pow", "eq", "ne", "lt", "le", "gt", "ge"}
_NOT_IN_TORCH: dict[str, Any] = {
    "silu": aten.silu.out,
    "gelu": aten.gelu.out,
    "gelu_tanh": partial(aten.gelu.out, approximate="tanh"),
}


def launch_for(step: Step, tensor_of: Callable[[Value], torch.Tensor]) -> Launch:
    outs = [tensor_of(each) for each in step.outs]
    ins = [tensor_of(each) if type(each) is Value else each for each in step.ins]
    if type(step) is Map:
        return _map(step.function, outs[0], ins)
    assert type(step) is Along
    return _along(step.kind, outs, ins)


def _map(function: str, out: torch.Tensor, ins: list[Any]) -> Launch:
    if function == "copy":
        return partial(out.copy_ if torch.is_tensor(ins[0]) else out.fill_, ins[0])
    for place, each in enumerate(ins):
        if not (torch.is_tensor(each) or (place and function in _TAKE_A_NUMBER_LAST)):
            with torch.inference_mode(False):
                ins[place] = out.new_full((), each).expand(out.shape)
    return partial(_NOT_IN_TORCH.get(function) or getattr(torch, function), *ins, out=out)


def _along(kind: str, outs: list[torch.Tensor], ins: list[torch.Tensor]) -> Launch:
    out, x = outs[0], ins[0]
    match kind:
        case "sum" | "mean":
            return partial(getattr(torch, kind), x, -1, keepdim=True, dtype=out.dtype, out=out)
        case "amax":
            return partial(torch.amax, x, -1, keepdim=True, out=out)
        case "softmax":
            return partial(torch._softmax, x, -1, x.dtype is not out.dtype, out=out)
        case "gather":
            return partial(torch.gather, x, -1, ins[1], out=out)
        case "scatter":
            return partial(out.scatter_, -1, *ins)
    return partial(torch.topk, x, out.shape[-1], sorted=kind == "topk", out=tuple(outs))
