"""Latent attention without expanding its cache: the projection moves to the query and the result.

The model makes each head's keys and values from one cached vector c, as K c and V c. Since
q . (K c) = (q K) . c, and V distributes over the weighted sum, the cache is attended to as it is.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from offload.graph.steps import Attend, ByHead, Value
from offload.graph.tracer import Tracer
from offload.tensor.offloaded import OffloadedTensor
from offload.tensor.storage import Conversion


class Expansion(NamedTuple):
    """A matmul on a layer's cached latent vectors, which the recorder has met."""

    layer: int
    weight: torch.Tensor
    result: torch.Tensor

    def gave(self, rest: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> bool:
        """Whether these are each head's part of the result, the keys followed by `rest`."""
        batch, heads, length, size = keys.shape
        own = size - rest.shape[-1]
        if rest.shape[1] != 1 or self.result.shape[-1] != heads * (own + values.shape[-1]):
            return False
        by_head = self.result.view(batch, length, heads, -1).transpose(1, 2)
        joined = torch.cat((by_head[..., :own], rest.expand(-1, heads, -1, -1)), -1)
        return torch.equal(keys, joined) and torch.equal(values, by_head[..., own:])


class Half(NamedTuple):
    """The rows of each head's projection that make its keys, or its values."""

    weight: torch.Tensor
    rows: slice
    is_transposed: bool


def halves_of(weight: torch.Tensor, heads: int, key_size: int) -> tuple[Half, Half]:
    """Returns the keys' half and the values'. A GGUF stores them apart, the first transposed."""
    rank, value_size = weight.shape[1], len(weight) // heads - key_size
    storage = weight.offloaded_storage if isinstance(weight, OffloadedTensor) else None
    origin = storage.origin if storage and not storage.is_changed else None
    if isinstance(origin, Conversion) and origin.inputs[0].shape == (heads, rank, key_size):
        keys, values = (each.lazy_copy(weight.dtype, weight.device) for each in origin.inputs)
        turned = Half(keys.view(-1, key_size), slice(0, rank), False)
        return turned, Half(values, slice(0, value_size), False)
    values_half = Half(weight, slice(key_size, key_size + value_size), False)
    return Half(weight, slice(0, key_size), True), values_half


def multiply_by_head(half: Half, x: torch.Tensor) -> torch.Tensor:
    weight, rows, is_transposed = half
    by_head = weight.view(len(x), -1, weight.shape[1])[:, rows]
    return torch.bmm(x.to(weight.dtype), by_head if is_transposed else by_head.mT)


def absorb(
    tracer: Tracer, step: Attend, halves: tuple[Half, Half], rank: int, key_size: int
) -> None:
    """Records `step`, which is for expanded keys and values, as one on the cache itself."""
    (query, *others), (out,) = step.ins, step.outs
    batch, heads, _, size = query.shape
    dtype = torch.float32 if tracer.device.type == "cpu" else query.dtype

    def by_head(half: Half, x: Value, outputs: int) -> Value:
        """Adds a step that projects each head. Both `x` and the result are [batch, heads, size]."""
        x = tracer.contiguous(x.permute(1, 0, 2), dtype)
        found = Value.new((heads, batch, outputs), dtype)
        compute = partial(multiply_by_head, half)
        tracer.steps.append(ByHead((found,), (x,), compute, *half))
        return found.permute(1, 0, 2)

    query, rest = query.view(batch, heads, size), size - key_size
    asked = Value.new((batch, heads, rank + rest), dtype)
    tracer.copy(asked.narrow(2, 0, rank), by_head(halves[0], query.narrow(2, 0, key_size), rank))
    tracer.copy(asked.narrow(2, rank, rest), query.narrow(2, key_size, rest))
    summed = Value.new((batch, heads, rank), dtype)
    outs, ins = (summed.unsqueeze(2),), (asked.unsqueeze(2), *others)
    tracer.steps.append(replace(step, outs=outs, ins=ins, is_latent=True))
    tracer.copy(out.view(batch, heads, out.shape[-1]), by_head(halves[1], summed, out.shape[-1]))
